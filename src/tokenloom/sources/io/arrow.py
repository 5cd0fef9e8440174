"""Stream the rows of an Arrow file as records. It is the format of `save_to_disk` in Hugging Face's `datasets`."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from tokenloom.sources.io.fields import Records, normalize_name
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.io.streams import blame_file, decompressed

BATCH_ROWS = 256
_FILE_MAGIC = b"ARROW1"  # Arrow's file format begins with this, and its stream format does not.


def read_arrow_records(path: Path, encoding: str | None, names: Collection[str], notes: Notes) -> Records:
    """Yield each row after its number, from 1. `encoding` is unused, because Arrow strings are always UTF-8."""
    import pyarrow.ipc

    row = 1
    problem = "damaged, or not an Arrow file"
    with decompressed(path) as plain, blame_file(path, problem), pyarrow.memory_map(str(plain)) as file:
        if file.read_at(len(_FILE_MAGIC), 0) == _FILE_MAGIC:
            table = pyarrow.ipc.open_file(file)
            batches: Iterator[Any] = map(table.get_batch, range(table.num_record_batches))
        else:
            batches = _read_stream(file, path, notes)
        for batch in batches:
            batch.validate(full=True)  # Arrow trusts the offsets in a file, and would crash on wrong ones.
            wanted = batch.select(select_columns(batch.schema.names, len(batch), names, notes))
            for start in range(0, len(wanted), BATCH_ROWS):
                yield from enumerate(to_records(wanted.slice(start, BATCH_ROWS)), row + start)
            row += len(batch)


def _read_stream(file: Any, path: Path, notes: Notes) -> Iterator[Any]:
    """The marker at the end of a stream is optional, so Arrow does not notice a file that is cut between batches."""
    import pyarrow.ipc

    end = 0
    for batch in pyarrow.ipc.open_stream(file):
        end = file.tell()
        yield batch
    if end == file.size():
        notes.warn(f"Arrow file has no end marker, so it may be cut short: {path.name}.")


def select_columns(columns: list[str], rows: int, names: Collection[str], notes: Notes) -> list[str]:
    """The columns that have one of the normalized `names`, or all if none has. The rest are counted as unused."""
    wanted = [column for column in columns if normalize_name(column) in names] or columns
    for column in columns:
        if column not in wanted:
            notes.unused_key(column, count=rows)
    return wanted


def to_records(batch: Any) -> Iterator[dict[str, Any]]:
    """The rows of a record batch, as they were before they were put in a table."""
    nested = [field.name for field in batch.schema if field.type.num_fields]
    for record in batch.to_pylist():
        for column in nested:
            record[column] = _without_padding(record[column])
        yield record


def _without_padding(value: Any) -> Any:
    """All objects in a column share one set of keys, so each is padded with a null for every key of the others."""
    if isinstance(value, dict):
        return {key: _without_padding(each) for key, each in value.items() if each is not None}
    return [_without_padding(each) for each in value] if isinstance(value, list) else value
