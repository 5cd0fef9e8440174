"""Writing a store: reusing one that is current, or else building it beside its place and moving it there whole."""

import logging
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tokenloom.core.errors import DamagedError, InputError
from tokenloom.core.fingerprints import file_fingerprint
from tokenloom.data.blocks import REPAIR, write_index
from tokenloom.data.store import VERSION, Store, StoreWriter, files_fingerprint
from tokenloom.data.writing.journal import JOURNAL, SCRATCH
from tokenloom.storage.atomic import discard, sync
from tokenloom.storage.records import write_record
from tokenloom.storage.run_folder import STORE_RECORD

log = logging.getLogger(__name__)


def prepare_store(folder: Path, writer: StoreWriter, accept: Callable[[Store], object] | None = None) -> Store:
    """Reuse the store in `folder` if it is intact and current, and otherwise replace it atomically.

    `accept` sees a new store before that takes the place of an older one, and may raise to refuse it.
    """
    staging = folder.with_name(f"{folder.name}.unfinished")
    try:
        if not _is_current(folder, writer):
            if not ((staging / STORE_RECORD).exists() and _is_current(staging, writer)):
                _write(staging, writer)
            if accept:
                accept(Store.open(staging))
            shutil.rmtree(staging / SCRATCH, ignore_errors=True)
            if folder.exists():
                discard(folder)
            staging.replace(folder)
            sync(folder.parent)
    except BaseException as error:
        # The work is kept, as a file that could not be read may only have been away. A refused store is of no use.
        is_whole = (staging / STORE_RECORD).exists()
        is_refused = is_whole and isinstance(error, InputError)
        if is_refused or not (is_whole or (staging / JOURNAL).exists()):
            shutil.rmtree(staging, ignore_errors=True)
        raise
    shutil.rmtree(staging, ignore_errors=True)  # It may be left of other data, which the user has gone back on.
    return Store.open(folder)


def _is_current(folder: Path, writer: StoreWriter) -> bool:
    store = intact_store(folder, writer)
    return store is not None and store.kind == writer.kind and writer.is_current(store)


def intact_store(folder: Path, writer: StoreWriter, thorough: bool = False) -> Store | None:
    """The store in `folder`, unless there is none or it is damaged. One of another kind is not checked."""
    try:
        if folder.exists():
            if (store := Store.open(folder)).kind == writer.kind:
                store.verify(type(writer), thorough)
            return store
    except DamagedError as error:
        log.warning("%s The token store will be written again.", str(error).removesuffix(f" {REPAIR}"))
    return None


def _write(folder: Path, writer: StoreWriter) -> None:
    if not (folder / JOURNAL).exists() or not writer.keeps_journal:
        shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    record = writer.write(folder)
    write_record(folder / STORE_RECORD, "store", VERSION, record | _checksums(folder, writer.large_suffixes))


def _checksums(folder: Path, large_suffixes: tuple[str, ...]) -> dict[str, Any]:
    """Hash and index the files, and force them to the disk. Returns the record's `files` and `indexed`."""

    def paths() -> list[Path]:
        return sorted(path for path in folder.rglob("*") if path.is_file() and path.parent.name != SCRATCH)

    names = [path.relative_to(folder).as_posix() for path in paths()]
    indexed = [name for name in names if name.endswith(large_suffixes)]
    with ThreadPoolExecutor() as pool:
        files = dict(zip(names, pool.map(file_fingerprint, paths()), strict=True))
    for name in indexed:
        write_index(folder, name, files_fingerprint(files))
    for path in [*paths(), *{path.parent for path in paths()}]:
        sync(path)
    return {"files": files, "indexed": indexed}
