"""The settings of a source that decide which files of its folders are read, and the words that they may hold."""

from dataclasses import dataclass

ALL = "all"
VENDORED = "vendored"
NEWER_FORMATS = ("*.zst", "*.zstd", "*.xz", "*.bz2", "*.feather", "*.arrows", "*.bin")
"""What a run excludes if it is older than data.exclude, since its tokenloom skipped these files."""


@dataclass(frozen=True)
class FileChoice:
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = (VENDORED,)
    column: str | None = None
    encoding: str | None = None
