"""`prepare_data`: write a token store once, for any number of runs to share.

The store is written as a run would write its own, in a subfolder. Its files are then moved up, with the record last.
"""

import contextlib
import logging
import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tokenloom.checkpoint.locate import Origin
from tokenloom.config.stored import changes
from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import DamagedError, InputError, require
from tokenloom.core.log import reporting
from tokenloom.core.settings import from_dict, to_dict
from tokenloom.data.blocks import INDEX, write_index
from tokenloom.data.shared import open_shared
from tokenloom.data.store import VERSION, Store, files_fingerprint
from tokenloom.data.writing.seal import intact_store
from tokenloom.storage.atomic import sync
from tokenloom.storage.lock import locked
from tokenloom.storage.records import read_record, write_record
from tokenloom.storage.run_folder import FRAMES, STORE_RECORD, UNFINISHED, RunFolder, is_run, is_store, other_files
from tokenloom.tasks.base import Overrides, Task
from tokenloom.trainer.setup.prepare import find_start
from tokenloom.trainer.setup.shared_store import SECTIONS

log = logging.getLogger(__name__)

_OTHER_DATA = (
    "{} is a token store of other files or settings, which runs may still need. Nothing was changed. Give another "
    "--out, or delete that store."
)


def prepare_data(config: TrainConfig) -> Path:
    """Write the token store of `config.data` to the folder `config.out`, and return that folder.

    Give it to `train` as `data.path`. After an interruption, the same call goes on from where that was. On a finished
    store it checks every byte, and writes the store again only if it is damaged.
    """
    if not config.out:
        raise InputError("Give the store a folder: --out stores/NAME.")
    require(open_shared(config.data) is None, "--data.path is a token store already. Give it to `tokenloom train`.")
    require(not config.resume_from, "To prepare data for the weights of a run, give that run as --init.")
    folder = Path(config.out).expanduser().absolute()
    work = RunFolder(folder / UNFINISHED)
    with reporting(), _claimed(folder):
        if (work.path / STORE_RECORD).exists():
            _move_up(work, folder)
        start = find_start(config, work, Overrides())
        if _is_written(folder, start.task, start.origin):
            log.info("The token store is whole, and was written from this data.")
            _warn_of_other_settings(Store.open(folder), _settings(start.task, folder))
        else:
            work.path.mkdir(exist_ok=True)
            start.task.write_store(start.origin, partial(_require_same_tokens, folder))
            write_record(work.path / STORE_RECORD, "store", VERSION, _final_record(start.task))
            _move_up(work, folder)
        shutil.rmtree(work.path, ignore_errors=True)
        _report(Store.open(folder), start.task.config.data.source_names)
    return folder


@contextlib.contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    require(folder.is_dir() or not folder.exists(), f"--out {folder} is a file. Give a new or empty folder.")
    is_new, others = not folder.exists(), other_files(folder)
    require(
        is_store(folder) or not others,
        f"{folder} is not a token store, and holds other files ({', '.join(others[:3])}). Nothing was changed. Give a "
        "new or empty folder as --out.",
    )
    require(not is_run(folder.parent), f"{folder} lies in a run folder. Give a new or empty folder elsewhere as --out.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with locked(folder, patience=2) if os.access(folder, os.W_OK) else contextlib.nullcontext():
            yield
    finally:
        with contextlib.suppress(OSError):  # It holds work to go on with.
            (folder / UNFINISHED).rmdir()
        if is_new and not other_files(folder):
            shutil.rmtree(folder, ignore_errors=True)


def _is_written(folder: Path, task: Task, origin: Origin | None) -> bool:
    """Whether the folder holds this store, undamaged. Runs may be reading another, so that is never replaced."""
    writer = task.store_writer(origin) if (folder / STORE_RECORD).exists() else None
    if writer is None or (store := intact_store(folder, writer, thorough=True)) is None:
        return False
    require(store.kind == writer.kind and writer.is_current(store), _OTHER_DATA.format(folder))
    return True


def _require_same_tokens(folder: Path, new: Store) -> None:
    """A damaged store is only replaced by what it was, if its record still tells that."""
    with contextlib.suppress(DamagedError):
        require(Store.open(folder).fingerprint == new.fingerprint, _OTHER_DATA.format(folder))


def _warn_of_other_settings(store: Store, settings: dict[str, Any]) -> None:
    """They may differ in what shapes no token, such as the weights of a mixture. Runs may rely on the stored ones."""
    old, new = (from_dict(TrainConfig, each or {}) for each in (store.settings, settings))
    if differing := [str(change) for change in changes(old, new) if not change.key.endswith("path")]:
        log.warning(
            f"The store keeps the settings that it has. Give these to each run instead: {'; '.join(differing)}."
        )


def _settings(task: Task, store: Path) -> dict[str, Any]:
    config = replace(task, folder=store).with_store_choices().config
    return {name: to_dict(getattr(config, name)) for name in SECTIONS}


def _final_record(task: Task) -> dict[str, Any]:
    store = Store.open(task.folder)
    pixels = [f"{FRAMES}/{path.name}" for path in sorted(store.frames.glob("*.pixels"))]
    # Every launch parses the record, and the hashes of a corpus of many files would be most of it.
    return store.record | {"settings": _settings(task, task.folder), "hashes": {}, "indexed": [*store.indexed, *pixels]}


def _move_up(work: RunFolder, folder: Path) -> None:
    """After an interruption, this may be called again."""
    record = read_record(work.path / STORE_RECORD, "store", VERSION)
    (folder / STORE_RECORD).unlink(missing_ok=True)
    for path in [*work.store.iterdir(), *work.path.glob(FRAMES)]:
        if path.name != STORE_RECORD:
            shutil.rmtree(folder / path.name, ignore_errors=True)  # It is left of a damaged store.
            path.replace(folder / path.name)
    for path in folder.glob(f"{FRAMES}/*.pixels"):
        write_index(folder, f"{FRAMES}/{path.name}", files_fingerprint(record["files"]))
    for path in [*folder.glob(f"{FRAMES}/*"), *folder.glob(f"{INDEX}/*"), folder]:
        sync(path)
    (work.path / STORE_RECORD).replace(folder / STORE_RECORD)
    sync(folder)


def _report(store: Store, source_names: list[str]) -> None:
    log.info(
        f"{store.count('train', 'tokens'):,} training tokens, and {store.count('validation', 'tokens'):,} held out."
    )
    store.log_notes(source_names)
