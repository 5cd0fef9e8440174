"""Writing an export whole, or not at all."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError

from tokenloom.core.errors import InputError, TokenloomError
from tokenloom.storage.atomic import atomic_write


@contextlib.contextmanager
def writing(target: Path) -> Iterator[Path]:
    """As `atomic_write`, and a failure names the output. The error of a write has the cause, but often no file."""
    try:
        with atomic_write(target) as folder:
            yield folder
    except (OSError, SafetensorError) as error:
        kind = InputError if isinstance(error, PermissionError | NotADirectoryError) else TokenloomError
        raise kind(f"Could not export to {target}: {error}. Nothing of it was kept.") from error
