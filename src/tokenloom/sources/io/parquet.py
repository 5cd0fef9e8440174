"""Stream the rows of a Parquet file as records, one batch at a time."""

from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tokenloom.core.errors import InputError
from tokenloom.sources.io.arrow import BATCH_ROWS, select_columns, to_records
from tokenloom.sources.io.fields import Records
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.io.streams import BLOCK_BYTES, UnreadableFile, check_decompressed_size, decompressed


def read_parquet_records(path: Path, encoding: str | None, names: Collection[str], notes: Notes) -> Records:
    """Yield each row after its number, from 1. If some columns have the normalized `names`, only those are read.

    `encoding` is unused, because Parquet strings are always UTF-8.
    """
    import pyarrow.parquet

    row = 1
    with ExitStack() as stack:
        source = stack.enter_context(decompressed(path))
        try:
            file = pyarrow.parquet.ParquetFile(
                source, buffer_size=BLOCK_BYTES, pre_buffer=False, page_checksum_verification=True
            )
            stack.enter_context(file)
            columns = select_columns(file.schema_arrow.names, file.metadata.num_rows, names, notes)
            # Dictionary encoding can repeat one huge value in every row, so such a file is read a row at a time.
            highly_compressed = check_parquet_size(path, file.metadata) > max(BLOCK_BYTES, 20 * path.stat().st_size)
            for batch in file.iter_batches(1 if highly_compressed else BATCH_ROWS, columns=columns, use_threads=False):
                yield from enumerate(to_records(batch), row)
                row += len(batch)
        except InputError:
            raise
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            problem = f"damaged, or not a Parquet file ({error}). Copy or export it again."
            raise UnreadableFile(f"{path}, row {row}: {problem}") from None


def check_parquet_size(path: Path, metadata: Any) -> int:
    """Refuse a decompression bomb, and return the uncompressed size that the footer declares.

    Run-length encoded values add almost nothing to that size, so the check also counts each value as 8 bytes.
    """
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = [group.column(number) for group in groups for number in range(group.num_columns)]
    size = sum(chunk.total_uncompressed_size for chunk in chunks)
    check_decompressed_size(path, max(size, 8 * sum(chunk.num_values for chunk in chunks)), path.stat().st_size)
    return size
