"""Records from Parquet, a batch at a time."""

import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from tokenloom.core.errors import InputError
from tokenloom.sources.io.decoding import BLOCK_BYTES, check_unpacking, read_blocks
from tokenloom.sources.text.columns import fold


def read_parquet(
    path: Path, encoding: str | None = None, names: Collection[str] = ()
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row after its number, from 1. If any columns have one of the folded `names`, only those are read.

    `encoding` is unused: Parquet strings are always UTF-8.
    """
    import pyarrow
    import pyarrow.parquet

    row = 1
    with ExitStack() as stack:
        source: Path | IO[bytes] = path
        if path.suffix.lower() == ".gz":  # Parquet is read from its end, and gzip cannot seek
            source = stack.enter_context(tempfile.TemporaryFile())
            source.writelines(read_blocks(path))
        try:
            file = pyarrow.parquet.ParquetFile(
                source, buffer_size=BLOCK_BYTES, pre_buffer=False, page_checksum_verification=True
            )
            stack.enter_context(file)
            columns = [name for name in file.schema_arrow.names if fold(name) in names] or None
            # A dictionary can repeat one huge value in every row of a batch.
            rows = 1 if check_size(path, file.metadata) > max(BLOCK_BYTES, 20 * path.stat().st_size) else 256
            for batch in file.iter_batches(batch_size=rows, columns=columns, use_threads=False):
                yield from enumerate(batch.to_pylist(), row)
                row += len(batch)
        except InputError:
            raise
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            problem = f"damaged, or not a Parquet file ({error}). Copy or export it again."
            raise InputError(f"{path}, row {row}: {problem}") from None


def check_size(path: Path, metadata: Any) -> int:
    """The unpacked bytes that the footer declares. Runs of one value take no room in it, so values count too."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = [group.column(number) for group in groups for number in range(group.num_columns)]
    size = sum(chunk.total_uncompressed_size for chunk in chunks)
    check_unpacking(path, max(size, 8 * sum(chunk.num_values for chunk in chunks)), path.stat().st_size)
    return size
