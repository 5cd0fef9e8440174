"""The frames of one camera in one episode, and the interface that each way of storing them implements."""

import hashlib
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tokenloom.core.errors import InputError, require

Picture = NDArray[np.uint8]  # It is C-contiguous RGB, of shape (height, width, 3).
Pictures = Generator[Picture, None, None]
Indices = NDArray[np.int64]

_FIRST_FRAME_IS_LATE = "store the frame after each action, so each is given the frame before, and the first its own"


class NoFootage(InputError):
    """A camera is listed, but its file is absent."""


class NotPictures(InputError):
    """A camera's key holds something that is no colour or grey picture, such as 16-bit or float depth."""


@dataclass(frozen=True)
class Probe:
    """What is known of a camera's frames before they are decoded."""

    size: tuple[int, int]  # The height and width of the first frame, as stored.
    pairing: str | None  # None if frames pair with rows by number, or else the end of "N episode(s) of camera X ...".


class StoredFrames(Protocol):
    """Where a camera's frames of one recording are stored. It holds no pixels and no open files."""

    def stamp(self) -> str:
        """Return a text without absolute paths that changes when the frames may have changed."""

    def size(self) -> tuple[int, int]:
        """Return the height and width of the first frame. Unless a header tells them, it is decoded."""
        (first,) = self.read(np.arange(1))
        return first.shape[0], first.shape[1]

    def pair(self, rows: int) -> tuple[Indices, str | None]:
        """Return the number of each row's frame, which never decreases, and the phrase for `Probe.pairing`."""

    def read(self, indices: Indices) -> Pictures:
        """Yield the frames with these strictly increasing numbers."""


@dataclass(frozen=True, eq=False)
class Footage:
    """One camera's frames in one episode. Nothing is opened until a method is called, and nothing stays open."""

    stored: StoredFrames
    rows: int  # The number of stored actions.
    is_late: bool = False  # Whether each row holds the frame after its action, as in LIBERO.
    dropped: int = 0  # The number of leading actions that the episode leaves out.

    def stamp(self) -> str:
        """Return a hash that changes when the pixels or their pairing may have changed. Moving the data keeps it."""
        described = f"{self.stored.stamp()} {self.rows} {self.is_late} {self.dropped}"
        return hashlib.sha256(described.encode(errors="backslashreplace")).hexdigest()[:32]

    def probe(self) -> Probe:
        """Check the headers and the length, and decode one frame at most. Raise `InputError` for a problem."""
        _, pairing = self._pair()
        return Probe(self.stored.size(), pairing)

    def frames(self) -> Iterator[Picture]:
        """Stream one frame for each action. A frame that serves several actions is the same object each time."""
        indices, repeats = np.unique(self._pair()[0], return_counts=True)
        with closing(self.stored.read(indices)) as pictures:
            for picture, count in zip(pictures, repeats.tolist(), strict=True):
                for _ in range(count):
                    yield picture

    def _pair(self) -> tuple[Indices, str | None]:
        indices, pairing = self.stored.pair(self.rows)
        if self.is_late:
            indices = np.concatenate([indices[:1], indices[:-1]])
            if not self.dropped:
                pairing = _FIRST_FRAME_IS_LATE
        return indices[self.dropped :], pairing


@dataclass(frozen=True)
class Unreadable(StoredFrames):
    """A camera whose frames are known to be unreadable. That is an error only if they are asked for."""

    problem: str
    error: type[InputError] = InputError

    def stamp(self) -> str:
        return "unreadable"

    def pair(self, rows: int) -> tuple[Indices, str | None]:
        raise self.error(self.problem)

    def read(self, indices: Indices) -> Pictures:
        raise self.error(self.problem)


def pair_by_number(name: object, count: int, rows: int) -> tuple[Indices, None]:
    """Give row N frame N. One more frame is the outcome of the last action, and is left out."""
    require(count in (rows, rows + 1), f"{name} has {count} frames, but there are {rows} actions. Export it again.")
    return np.arange(rows), None


def stamp_files(paths: Iterable[Path | None]) -> str:
    """Hash the sizes and modification times of files. A file may be absent."""
    digest = hashlib.sha256()
    for path in paths:
        stamp = "absent"
        with suppress(OSError):
            if path is not None:
                status = path.stat()
                stamp = f"{status.st_size} {status.st_mtime_ns}"
        digest.update(f"{stamp},".encode())
    return digest.hexdigest()
