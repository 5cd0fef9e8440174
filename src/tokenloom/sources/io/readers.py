"""The registry of record formats: which reader a file needs, according to its suffix."""

from pathlib import Path

from tokenloom.sources.io.arrow import read_arrow_records
from tokenloom.sources.io.delimited import read_csv_records
from tokenloom.sources.io.jsonfiles import read_json_records, read_jsonl_records
from tokenloom.sources.io.parquet import read_parquet_records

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
}
COLUMNAR_SUFFIXES = (".parquet", ".arrow")
PLAIN_TEXT_SUFFIXES = (".txt", ".text", ".md", ".markdown")
TOKEN_SUFFIX = ".bin"  # Token ids, as nanoGPT and llm.c write them.


def format_suffix(path: Path) -> str:
    """Return the suffix that tells the format of a file, such as `.csv` for `Poems.CSV.gz`."""
    stem, dot, suffix = path.name.lower().removesuffix(".gz").rpartition(".")
    return dot + suffix if stem else ""


def record_location(path: Path, number: int) -> str:
    """Name the place of a record in an error message."""
    return f"{path}, {'row' if format_suffix(path) in COLUMNAR_SUFFIXES else 'line'} {number}"
