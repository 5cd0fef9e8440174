"""Tell a file's encoding from its bytes, or decline to: a wrong guess would corrupt the text unseen."""

import codecs
import re

# UTF-32 comes first, since its little-endian mark begins with that of UTF-16.
_WIDE = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_CONTROL = re.compile("[\x00-\x08\x0e-\x1a]")
_ASCII = re.compile("[\x00-\x7f]+")

# Read as cp1252, Czech or Turkish gives a mix of accents that no one Western language has.
_WESTERN_COMMON = set("éäöüçß‘’“”„–—…•€£¢©®™°±×µ§«»·½\xa0")
_WESTERN_ALPHABETS = ("àâèêëîïôùûœ", "áíóúñ¿¡ºª", "àáâãêíóôõúºª", "àèìòù", "åæø")
_NOT_WESTERN = re.compile("[a-z][À-Þ]|[À-ÿ]{4}")

_LATIN = ("cp1250", "cp1252", "cp1254", "cp1257")
_EAST_ASIAN = ("gb18030", "cp950", "cp932", "euc_jp", "euc_kr")
_ALPHABETIC = ("cp1251", "koi8_r", "cp866", "iso8859_5", "cp1253", "cp1255", "cp1256", "cp874")


def marked_encoding(head: bytes) -> str | None:
    """The encoding that a byte-order mark declares, if there is one."""
    return next((name for name in ("utf-8", *_WIDE) if head.startswith("\ufeff".encode(name))), None)


def wide_encoding(head: bytes) -> str | None:
    """Recognise UTF-16 and UTF-32 without a mark: only the right byte order yields spaces and ASCII."""
    narrow = _decode(head.replace(b"\0", b""), "utf-8")
    if narrow and not _CONTROL.search(narrow) and head.count(0) < len(head) / 4:
        return None  # ordinary text, at most with a stray zero
    scores = {}
    for name in _WIDE:
        if (text := _decode(head, name)) and not _CONTROL.search(text):
            scores[name] = sum(map(text.count, " \n\r")) + text.isascii()
    return max(scores, key=scores.__getitem__) if any(scores.values()) else None


def is_mostly_utf8(sample: bytes) -> bool:
    """Whether `sample` is UTF-8, perhaps damaged. Legacy text forms valid sequences only by chance."""
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(sample)
    broken = text.count("\ufffd")
    # One bad byte can spoil the rest of its character, so up to four in one spot are a single fault.
    one_fault = text.rfind("\ufffd") - text.find("\ufffd") < 4
    return one_fault or 2 * broken <= len(_ASCII.sub("", text))


def contradicts(head: bytes, encoding: str) -> bool:
    """Whether `head` is valid UTF-8 that `encoding` would read as something else."""
    text = _decode(head, "utf-8") or ""
    return not text.isascii() and text != _decode(head, encoding)


def legacy_encoding(sample: bytes) -> str | None:
    """The legacy encoding of `sample`, if it is the only plausible one."""
    if (text := _decode(sample, "cp1252")) and not _NOT_WESTERN.search(text):
        accents = set(_ASCII.sub("", text).lower()) - _WESTERN_COMMON
        if any(accents <= set(alphabet) for alphabet in _WESTERN_ALPHABETS):
            return "cp1252"

    from charset_normalizer import from_bytes

    # The statistics need enough evidence, whole characters, and no ASCII lines to dilute them.
    lines = sample.splitlines()
    sample = b"\n".join(line for line in lines[:-1] or lines if not line.isascii())
    if sum(byte > 127 for byte in sample) < 64:
        return None
    matches = list(from_bytes(sample, cp_isolation=[*_EAST_ASIAN, *_ALPHABETIC, *_LATIN]))
    if not matches or matches[0].encoding in _LATIN:
        return None
    best, *rivals = matches
    clear = all(best.chaos + 0.1 < rival.chaos or best.coherence > rival.coherence + 0.1 for rival in rivals)
    return best.encoding if clear else None


def _decode(sample: bytes, encoding: str) -> str | None:
    """The text of a sample that may end inside a character; None if it is invalid."""
    try:
        return codecs.getincrementaldecoder(encoding)().decode(sample)
    except UnicodeError:
        return None
