import gzip

import pytest

from tokenloom.core.errors import InputError
from tokenloom.sources.io import decoding

FRENCH = "Le café était très animé.\n“À bientôt”, dit-elle.\n"
CHINESE = "孤征越清江，游子悲路长。二旬倏已满，三千眇未央。\n草杂今古色，岩留冬夏霜。寄怀中山旧，举酒莫相忘。\n"
JAPANESE = "吾輩は猫である。名前はまだ無い。どこで生れたかとんと見当がつかぬ。\n" * 3
WIDE = ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [(text, encoding) for text in (FRENCH, CHINESE) for encoding in WIDE]
    + [(FRENCH, "cp1252"), (CHINESE * 2, "gbk"), (JAPANESE, "shift_jis")],
)
def test_same_text_however_saved(read, text, encoding, newline):
    assert read("a.txt", text.replace("\n", newline).encode(encoding)) == [text]


def test_blocks_may_split_characters_and_line_ends(read, monkeypatch):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 5)
    assert read("a.md.gz", gzip.compress((CHINESE * 5).replace("\n", "\r\n").encode())) == [CHINESE * 5]


def test_encoding_is_chosen_at_the_first_accent(read):
    text = "plain\n" * 300_000 + FRENCH
    assert read("a.txt", text.encode("cp1252")) == [text]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Příliš žluťoučký kůň", "cp1250"), ("Привет, мир", "cp1251"), ("it’s “so” good", "mac_roman")],
)
def test_unsafe_guess_needs_the_setting(read, text, encoding):
    with pytest.raises(InputError, match=r"--data\.encoding"):
        read("a.txt", text.encode(encoding))
    assert read("a.txt", text.encode(encoding), encoding=encoding) == [text]


def test_setting_that_contradicts_the_file_warns(read, caplog):
    read("a.txt", "café", encoding="cp1252")
    assert "looks like UTF-8" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FRENCH.encode() + b"caf\xe9 au lait", "line 3: this is not valid utf-8"),
        (b"one\rit\xe2?\x99s here", "line 2: this is not valid utf-8"),
        (b"one\n\0two and three\n", "line 2: this is binary"),
        (b"\x7fELF\x02\x01\x01" + bytes(9) + bytes(range(256)), "binary"),
        (b"%PDF-1.4\n", "binary"),
        pytest.param(gzip.compress(FRENCH.encode(), mtime=0)[:-9], "truncated", id="truncated-gzip"),
        (b"", "no text"),
        (b"\xef\xbb\xbf \n", "no text"),
    ],
)
def test_refusals(read, content, message):
    with pytest.raises(InputError, match=message):
        read("corpus", content)


def test_unknown_encoding(read):
    with pytest.raises(InputError, match="'base64' is unknown"):
        read("a.txt", "a", encoding="base64")
