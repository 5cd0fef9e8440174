"""The journal that lets the writing of a store go on after a kill or a power cut.

A writer only appends to its files. Now and then the journal forces them to the disk, and records their sizes and
checksums with the writer's state. Whatever was appended after that is cut off when the journal is opened again.
"""

import os
import shutil
import time
import zlib
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from tokenloom.core.errors import DamagedError
from tokenloom.storage.atomic import sync
from tokenloom.storage.integrity import confine
from tokenloom.storage.records import parse_record, read_record, write_record

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 60)]

VERSION = 1
SCRATCH = "scratch"
"""The subfolder for the files that the finished store does without."""
JOURNAL = f"{SCRATCH}/journal.json"

_SECONDS_BETWEEN_SAVES = 5.0
_READ_BYTES = 1 << 20


class _Record(msgspec.Struct):
    sizes: dict[str, int]
    state: dict[str, Any]
    checksums: dict[str, int] = {}


class Journal:
    """`state` holds JSON values. It is that of the last save, or empty if there was none or its files are gone."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.state: dict[str, Any] = {}
        self._sizes: dict[str, int] = {}
        self._checksums: dict[str, int] = {}  # The CRC-32 of each file that `append` writes.
        self._changed: set[str] = set()
        self._due = time.monotonic() + _SECONDS_BETWEEN_SAVES
        try:
            self._go_back_to(parse_record(read_record(folder / JOURNAL, "journal", VERSION), _Record, folder))
        except DamagedError:
            self.clear()

    def clear(self) -> None:
        shutil.rmtree(self.folder)
        (self.folder / SCRATCH).mkdir(parents=True)
        self.state, self._sizes, self._checksums = {}, {}, {}

    def entry(self, name: str, schema: type[T], initial: T) -> T:
        """A validated copy of a part of `state`, which takes its place, for the caller to change.

        It is a copy of `initial` if no save had that part.
        """
        self.state[name] = value = parse_record(self.state.get(name, initial), schema, self.folder / JOURNAL)
        return value

    def append(self, name: str, data: bytes | memoryview) -> None:
        with self.changing(name).open("ab") as file:
            if not file.tell():  # An older journal has files without a checksum, and they stay so.
                self._checksums[name] = 0
            file.write(data)
        if name in self._checksums:
            self._checksums[name] = zlib.crc32(data, self._checksums[name])

    def changing(self, name: str) -> Path:
        """The path of a file that the caller will append to, and close, before the next save."""
        self._changed.add(name)
        (self.folder / name).parent.mkdir(exist_ok=True)
        return self.folder / name

    def check_size(self, name: str, size: int) -> None:
        """Refuse a file that does not have the size which `state` calls for."""
        if not (path := self.folder / name).is_file() or path.stat().st_size != size:
            raise DamagedError(f"{path} disagrees with its journal.")

    def verify(self) -> None:
        """Refuse files that were damaged since the last save. The finished store's checksums would hide that."""
        for name in self._sizes.keys() & self._checksums.keys():
            checksum = 0
            with (self.folder / name).open("rb") as file:
                while block := file.read(_READ_BYTES):
                    checksum = zlib.crc32(block, checksum)
            if checksum != self._checksums[name]:
                raise DamagedError(f"{self.folder / name} is damaged: it does not match its checksum.")

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def save(self) -> None:
        """Call this only where `state` describes exactly what the files hold."""
        began = time.monotonic()
        while self._changed:
            name = self._changed.pop()
            sync(self.folder / name)
            self._sizes[name] = (self.folder / name).stat().st_size
        record = {"sizes": self._sizes, "checksums": self._checksums, "state": self.state}
        write_record(self.folder / JOURNAL, "journal", VERSION, record)
        # On a slow disk, or with the hashes of a million files in the state, saving still takes a small share.
        self._due = time.monotonic() + max(_SECONDS_BETWEEN_SAVES, 20 * (time.monotonic() - began))

    def _go_back_to(self, record: _Record) -> None:
        paths = {path.relative_to(self.folder).as_posix(): path for path in self.folder.rglob("*") if not path.is_dir()}
        confine(self.folder, paths.values())
        if any(name not in paths or not 0 <= size <= paths[name].stat().st_size for name, size in record.sizes.items()):
            raise DamagedError(f"{self.folder} lacks a part of what its journal lists.")
        for name, path in paths.items():
            if name in record.sizes:
                os.truncate(path, record.sizes[name])
            elif name != JOURNAL:
                path.unlink()
        self.state, self._sizes, self._checksums = record.state, record.sizes, record.checksums
