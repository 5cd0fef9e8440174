"""The patterns of --data.include and --data.exclude, which pick among the files that the walk has found."""

import logging
import os
import re
from collections.abc import Sequence
from fnmatch import translate
from functools import cache
from pathlib import Path

from tokenloom.core.errors import require
from tokenloom.sources.io.file_choice import NEWER_FORMATS, VENDORED
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.io.split_names import common_folder
from tokenloom.sources.io.walk import Paths, absolute_path, as_paths, name_paths

log = logging.getLogger(__name__)

# Stored runs name these two lists as "vendored", so a change to either would change their data.
_INSTALLED = (
    *("node_modules", "site-packages", "__pycache__", "*.egg-info", "*.dist-info"),
    *("package.json", "package-lock.json", "composer.json", "tsconfig*.json", "jsconfig.json"),
)
# These names mean that much only among source code.
_GENERATED = (
    *("vendor", "_vendor", "vendored", "third_party", "third-party", "venv", "build", "_build", "dist", "target"),
    *("*.min.js", "*.min.css", "*.js.map", "*.css.map", "*.lock", "pnpm-lock.yaml", "go.sum", "*_pb2.py", "*.pb.go"),
)


def matching(files: Sequence[Path], paths: Paths, patterns: Sequence[str]) -> dict[Path, str]:
    """The files of `paths` that a pattern matches in any letter case, each with the name or the pattern that did.

    A pattern is a suffix, or a glob for the name of a file or of a folder below `paths`, or a glob with slashes.
    """
    patterns = [pattern.removeprefix("./").removeprefix("**/").rstrip("/") for pattern in patterns]
    if not files or not patterns:
        return {}
    globs = [f"*{each}" if each.startswith(".") else each for each in patterns if "/" not in each]
    by_name = re.compile("|".join(map(translate, globs)) or "(?!)", re.IGNORECASE)
    given = [absolute_path(path) for path in as_paths(paths)]
    own = [common_folder(files).absolute(), *filter(Path.is_dir, given)]
    above = {each for folder in own for each in (folder, *folder.parents)}
    root = Path(os.path.commonpath([*own, *given]))
    by_path = {each: _path_expression(each, root) for each in patterns if "/" in each}

    @cache
    def by_folder(folder: Path) -> str | None:
        if folder.absolute() in above:
            return None
        return by_folder(folder.parent) or (folder.name if by_name.match(folder.name) else None)

    def reason(file: Path) -> str | None:
        whole = (each for each, expression in by_path.items() if expression.match(file.absolute().as_posix()))
        return by_folder(file.parent) or (file.name if by_name.match(file.name) else next(whole, None))

    return {file: found for file in files if (found := reason(file))}


def _path_expression(pattern: str, root: Path) -> re.Pattern[str]:
    """A glob begins at any folder below `root`, or spells the way there. So src/*.c is not all of /usr/src/linux."""
    ends = [pattern.replace("**/", "*") + end for end in ("", "/*")]
    spelled = [folder / end for folder in (root, *root.parents) for end in ends]
    anchored = [path.relative_to(root).as_posix() for path in spelled if path.is_relative_to(root)]
    below = "|".join(map(translate, [*anchored, *(f"*/{end}" for end in ends)]))
    return re.compile(f"{re.escape(root.as_posix().rstrip('/'))}/({below})", re.IGNORECASE)


def excluded_files(
    files: Sequence[Path], paths: Paths, exclude: Sequence[str], is_code: bool = False
) -> dict[Path, str]:
    """The files that --data.exclude names, as `matching` gives them. A file that is given alone is never excluded."""
    vendored = [*_INSTALLED, *(_GENERATED if is_code else ())]
    patterns = [each for pattern in exclude for each in (vendored if pattern == VENDORED else [pattern])]
    is_alone = len(files) == 1 and Path(as_paths(paths)[0]).name == files[0].name
    return {} if is_alone else matching(files, paths, patterns)


def without_excluded(
    files: Sequence[Path], paths: Paths, exclude: Sequence[str], notes: Notes, is_code: bool = False
) -> list[Path]:
    """Leave out and count what --data.exclude names."""
    if excluded := excluded_files(files, paths, exclude, is_code):
        names = name_paths(list(dict.fromkeys(excluded.values())))
        text = f"file(s) are left out by data.exclude ({' '.join(exclude)}): {names}. --data.exclude none keeps them."
        require(len(excluded) < len(files), f"{name_paths(paths)}: all {len(files):,} {text}")
        notes.warn(text, len(excluded))
        if tuple(exclude) == NEWER_FORMATS:  # The notes in this run's store are older too.
            log.warning("This run began before tokenloom could read %s, so it goes on without them.", names)
    return [file for file in files if file not in excluded]
