"""The registry of record formats: which reader a file needs, according to its suffix."""

from functools import cache
from pathlib import Path

from tokenloom.sources.io.arrow import read_arrow_records
from tokenloom.sources.io.compression import is_compressed, uncompressed_name
from tokenloom.sources.io.delimited import read_csv_records
from tokenloom.sources.io.jsonfiles import read_json_records, read_jsonl_records
from tokenloom.sources.io.parquet import read_parquet_records
from tokenloom.sources.io.streams import read_blocks

# A reader takes a path, an encoding, the normalized names of the fields that the caller expects, and the `Notes` in
# which it counts what it leaves out.
RECORD_READERS = {
    ".json": read_json_records,
    ".jsonl": read_jsonl_records,
    ".ndjson": read_jsonl_records,
    ".csv": read_csv_records,
    ".tsv": read_csv_records,
    ".parquet": read_parquet_records,
    ".arrow": read_arrow_records,
    ".arrows": read_arrow_records,
    ".feather": read_arrow_records,
}
COLUMNAR_SUFFIXES = (".parquet", ".arrow", ".arrows", ".feather")
PLAIN_TEXT_SUFFIXES = (".txt", ".text", ".md", ".markdown")
TOKEN_SUFFIX = ".bin"  # Token ids, as nanoGPT and llm.c write them.


def format_suffix(path: Path) -> str:
    """Return the suffix that tells the format of a file, such as `.csv` for `Poems.CSV.gz`."""
    suffix = suffix_in_name(path)
    # Dumps such as Pushshift's RC_2023-01.zst are JSON Lines without saying so. A bare .gz has always been plain text.
    if not suffix and is_compressed(path) and path.suffix.lower() != ".gz" and path.is_file():
        return ".jsonl" if _begins_with_object(path, path.stat().st_mtime_ns) else ""
    return suffix


def record_location(path: Path, number: int) -> str:
    """Name the place of a record in an error message."""
    return f"{path}, {'row' if suffix_in_name(path) in COLUMNAR_SUFFIXES else 'line'} {number}"


def suffix_in_name(path: Path) -> str:
    """Like `format_suffix`, but it never opens the file."""
    stem, dot, suffix = uncompressed_name(path).rpartition(".")
    return dot + suffix if stem else ""


@cache
def _begins_with_object(path: Path, modified: int) -> bool:
    """`modified` only keeps the cache from answering for a file that has changed."""
    return next(read_blocks(path), b"").startswith(b'{"')
