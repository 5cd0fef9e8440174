"""Turn --data.path into the list of text and chat files to read."""

import logging
from collections import Counter
from pathlib import Path

from tokenloom.core.errors import require
from tokenloom.sources.io.readers import PLAIN_TEXT_SUFFIXES, RECORD_READERS, format_suffix
from tokenloom.sources.io.walk import find_paths

log = logging.getLogger(__name__)

SUFFIXES = (*PLAIN_TEXT_SUFFIXES, *RECORD_READERS)


def find_files(path: str) -> list[Path]:
    """Return the readable files of a file name, a folder (searched recursively) or a glob, sorted.

    A file that is named directly, or by a glob such as `*.py`, may have any suffix.
    """
    files, skipped = find_paths(path, _is_text_file)
    reasons = ", ".join(f"{count} {reason}" for reason, count in Counter(skipped.values()).most_common())
    require(
        files,
        f"{path} holds no readable file{f' (skipped: {reasons})' if reasons else ''}. "
        f"Point --data.path at files that end in {', '.join(SUFFIXES)}, gzipped or not.",
    )
    if skipped:
        log.info("Skipped %d item(s) in %s: %s.", len(skipped), path, reasons)
    return sorted(files)


def _is_text_file(entry: Path, named: bool) -> bool:
    if not named and format_suffix(entry) not in SUFFIXES:
        return False
    is_file = entry.is_file()
    require(is_file or entry.is_dir(), f"{entry} is a broken link or not a file. Restore it or remove it.")
    return is_file
