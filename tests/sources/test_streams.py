import gzip
import subprocess
import sys

import pytest

from tokenloom.core.errors import InputError
from tokenloom.sources.io import streams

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
def test_same_text_however_saved(read, caplog, text, encoding, newline):
    assert read("a.txt", text.replace("\n", newline).encode(encoding)) == [text]
    assert ("--data.encoding" in caplog.text) == (encoding != "utf-8-sig")


@pytest.mark.parametrize(
    "text",
    [
        "é",
        "BMI,âge\n",  # chardet takes these first two bytes for a bitmap.
        "1 +AGEAYg- 2 ~{<:~}",  # This is valid UTF-7 and HZ.
        '<meta charset="koi8-r"> café',
        "\x1b[1mbold\x1b[0m\n" * 100_000 + FRENCH,
        *("a" * shift + CHINESE * 1000 for shift in range(3)),  # The sample ends inside a character.
    ],
    ids=range(8),
)
def test_utf8_is_read_without_a_warning(read, caplog, text):
    assert read("a.txt", text) == [text]
    assert not caplog.text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Le café était très animé.\n" * 5000 + FRENCH, "cp1252"),
        (JAPANESE * 1000 + "①～C:\\data", "cp932"),
        ("臺灣的天氣很好，我們今天下午一起去看電影～約翰‧史密斯也會來。\n" * 3, "cp950"),
    ],
    ids=["cp1252", "cp932", "cp950"],
)
def test_characters_that_only_the_windows_code_page_has(read, text, encoding):
    assert read("a.txt", text.encode(encoding)) == [text]


def test_cp1252_with_one_accent_is_not_taken_for_a_rare_code_page(read):
    rows = "".join(f"{i // 3},{i % 3 / 20},saisir le café,{i - 2.5},{i * 1.25}\n" for i in range(6))
    text = "episode,time,task,action_x,action_y\n" + rows
    assert read("a.txt", text.encode("cp1252")) == [text]


def test_ascii_does_not_load_the_detector(tmp_path):
    (tmp_path / "a.txt").write_text("steps = 5")
    script = """
import pathlib, sys
from tokenloom.core.toml import parse_toml
from tokenloom.sources.io.streams import read_text
path = pathlib.Path("a.txt")
assert parse_toml(path) and list(read_text(path)) and not {"chardet", "xopen"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_blocks_may_split_characters_and_line_ends(read, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 5)
    assert read("a.md.gz", gzip.compress((CHINESE * 5).replace("\n", "\r\n").encode())) == [CHINESE * 5]


def test_encoding_is_chosen_at_the_first_accent(read):
    text = "plain\n" * 300_000 + FRENCH
    assert read("a.txt", text.encode("cp1252")) == [text]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Příliš žluťoučký kůň", "cp1250"), ("Привет, мир", "cp1251"), ("it’s “so” good", "mac_roman")],
)
def test_a_guess_is_named_and_the_setting_overrides_it(read, caplog, text, encoding):
    (guessed,) = read("a.txt", text.encode(encoding))
    _, named = caplog.records[0].args
    assert guessed == text.encode(encoding).decode(named)
    assert f"as {named}. If that is wrong, set --data.encoding" in caplog.text
    caplog.clear()
    assert read("a.txt", text.encode(encoding), encoding=encoding) == [text]
    assert not caplog.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_wins_over_the_setting(read, encoding):
    assert read("a.txt", FRENCH.encode(encoding), encoding="cp1252") == [FRENCH]


@pytest.mark.parametrize(
    ("content", "line"), [(FRENCH.encode() + b"caf\xe9 au lait", 3), (b"one\rit\xe2?\x99s here", 2)]
)
def test_damaged_utf8_is_warned_about_and_the_setting_locates_it(read, caplog, content, line):
    read("a.txt", content)
    assert "--data.encoding" in caplog.text
    with pytest.raises(InputError, match=f"line {line}: this is not valid utf-8"):
        read("a.txt", content, encoding="utf-8")


def test_the_setting_reads_text_that_begins_like_a_binary_file(read, caplog):
    assert read("a.txt", "BMI,âge".encode("cp1252"), encoding="cp1252") == ["BMI,âge"]
    assert not caplog.text


def test_setting_that_contradicts_the_file_warns(read, caplog):
    read("a.txt", "café", encoding="cp1252")
    assert "looks like UTF-8" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(FRENCH.encode() * 30_000 + b"caf\xe9 au lait", "line 60001: this is not valid utf-8", id="late"),
        (FRENCH.encode() + b"caf\xc3", "line 3: this is not valid utf-8"),
        (b"one\n\0two and three\n", "line 2: this is binary"),
        (b"\x7fELF\x02\x01\x01" + bytes(9) + bytes(range(256)), "binary"),
        (b"%PDF-1.4\n", "binary"),
        (gzip.compress(FRENCH.encode(), mtime=0)[:-9], "truncated"),
        (gzip.compress(b"", mtime=0)[:10] + b"\xff" * 20, "damaged gzip"),
    ],
)
def test_refusals(read, content, message):
    with pytest.raises(InputError, match=message):
        read("corpus", content)


def test_unknown_encoding(read):
    with pytest.raises(InputError, match="'base64' is unknown"):
        read("a.txt", "a", encoding="base64")
