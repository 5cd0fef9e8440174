"""Find the files that a data file names, and read frames from a list of image files."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tokenloom.sources.io.streams import blame_file
from tokenloom.sources.robot.cameras.footage import (
    Indices,
    NoFootage,
    Picture,
    Pictures,
    StoredFrames,
    pair_by_number,
    stamp_files,
)
from tokenloom.sources.robot.cameras.pixels import decode_image

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")


def find_named(source: Path, name: object) -> Path:
    """Return the local regular file that `source` names, relative to the nearest folder above it that has one."""
    if (path := _search(source, name)) is None:
        raise NoFootage(f"{source} names {str(name)[:200]!r}, but no folder above it holds that file. Download it too.")
    return path


def stamp_named(source: Path, names: Iterable[object]) -> str:
    """Stamp a data file and the files that it names."""
    return stamp_files([source, *(_search(source, name) for name in names)])


def read_named(source: Path, name: object) -> Picture:
    path = find_named(source, name)
    with blame_file(path, "unreadable"), path.open("rb") as file:
        return decode_image(path, file)


def _search(source: Path, name: object) -> Path | None:
    with suppress(OSError):  # The name may be too long for a path.
        paths = (folder / str(name).replace("\\", "/") for folder in source.parents)
        return next((path for path in paths if path.is_file()), None)
    return None


@dataclass(frozen=True)
class ImageFiles(StoredFrames):
    """A column of a table or a JSON file that names an image file for each frame."""

    source: Path
    names: tuple[object, ...]

    def stamp(self) -> str:
        return f"{stamp_named(self.source, self.names)} {self.names}"

    def size(self) -> tuple[int, int]:
        for name in self.names:
            find_named(self.source, name)
        return super().size()

    def pair(self, rows: int) -> tuple[Indices, None]:
        return pair_by_number(f"The list of images in {self.source}", len(self.names), rows)

    def read(self, indices: Indices) -> Pictures:
        return (read_named(self.source, self.names[index]) for index in indices)
