"""The files of a corpus of text or chats, and the fingerprint by which a store knows what it was written from."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from tokenloom.core.fingerprints import file_fingerprint, fingerprint
from tokenloom.data.config import DataConfig
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.text.files import select_files

_ALWAYS_HASH_BYTES = 16_000_000  # A larger file is hashed again only if its size or its times have changed.
_ALWAYS_HASH_CORPUS_BYTES = 64_000_000  # So is every file of a larger corpus.

FileHash = tuple[str, int, int, int]  # The SHA-256, the size, and the modification and change times.


class CorpusFiles:
    """Finds the files of each source, and counts those that it leaves out in that source's `notes`."""

    def __init__(self, data: DataConfig, reads_chats: bool, notes: Sequence[Notes]) -> None:
        self._data = data
        self.sources = [
            select_files(
                source.path, source.validation_path, bool(data.split_files), reads_chats, own, source.file_choice
            )
            for source, own in zip(data.sources, notes, strict=False)
        ]
        self._hashes: dict[str, FileHash] = {}

    @property
    def hashes_to_keep(self) -> dict[str, FileHash]:
        """The hashes that `fingerprint` has computed, and that are too costly to compute at every launch."""
        if sum(entry[1] for entry in self._hashes.values()) > _ALWAYS_HASH_CORPUS_BYTES:
            return self._hashes
        return {name: entry for name, entry in self._hashes.items() if entry[1] > _ALWAYS_HASH_BYTES}

    def hashes_in_order(self) -> list[list[str]]:
        """The hashes of each source's files, in the order in which they are read."""
        return [[self._hash(path, {}) for path in (*files.train, *files.validation)] for files in self.sources]

    def match(self, stored: str, known: Mapping[str, FileHash], before_arrow: bool) -> bool:
        """Whether a store whose inputs had the fingerprint `stored` was written from these files."""
        return bool(self.sources) and stored == self.fingerprint(known, before_arrow)

    def fingerprint(self, known: Mapping[str, FileHash], before_arrow: bool = False) -> str:
        """A hash of the files' contents and of how they are read. It does not depend on their names.

        What an older store knew nothing of is left out, so that it stays current: the options that are not set, and
        with `before_arrow` the Arrow files.
        """
        data, sources = self._data, []

        def contents(paths: Iterable[Path]) -> list[list[str]]:
            return sorted([self._hash(path, known), *path.suffixes] for path in paths)

        for source, files in zip(data.sources, self.sources, strict=True):
            found = [path for path in files.found if not (before_arrow and path.suffix == ".arrow")]
            options = {
                "train": data.split_files and contents(files.train),
                "validation": contents(files.validation),
                "prompt_column": source.prompt_column,
                "answer_column": source.answer_column,
                "rejected_column": source.rejected_column,
                "skip_bad_records": data.skip_bad_records,
                "keep_undesirable": data.keep_undesirable,
                "add_bos": data.add_bos,
                "by_content": data.file_order == "content",
            }
            entry = [source.column, source.encoding, contents(found)]
            sources.append([*entry, options] if any(options.values()) else entry)
        return fingerprint(sources)

    def _hash(self, path: Path, known: Mapping[str, FileHash]) -> str:
        stat = path.stat()
        entry = self._hashes.get(str(path)) or known.get(str(path))
        stamp = (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        self._hashes[str(path)] = entry if entry and entry[1:] == stamp else (file_fingerprint(path), *stamp)
        return self._hashes[str(path)][0]
