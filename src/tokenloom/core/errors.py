"""The errors that tokenloom raises on purpose. The command prints them without a traceback."""

import difflib
import importlib
import numbers
from collections.abc import Iterable, Sequence
from typing import Any


class TokenloomError(Exception):
    """A failure whose cause is known and named in the message, such as a full disk."""


class InputError(TokenloomError, ValueError):
    """A mistake in a setting, an argument or a file. The message names the cause and the fix."""


class DamagedError(InputError):
    """Something that tokenloom stored is incomplete, or no longer matches its checksum."""


class MissingExtra(InputError):
    """A feature needs a package that is not installed."""


class WorkerLost(TokenloomError):
    """Another worker of the run has ended. The cause lies with that one."""


class WorkerStalled(TokenloomError):
    """The workers have waited too long for `ranks`, which are empty if they are not known."""

    def __init__(self, message: str, ranks: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.ranks = ranks


def require(condition: object, message: str) -> None:
    """Raise `InputError(message)` unless `condition` holds."""
    if not condition:
        raise InputError(message)


def require_integer(name: str, value: object, minimum: int = 1) -> None:
    """Refuse anything but an integer of at least `minimum`. Booleans and 64.0 are not integers."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}.")


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Import a module of an optional package, or name the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        # pip finds the installed tokenloom, from wherever it came, and adds only the extra's packages.
        raise MissingExtra(f'{purpose} needs {error.name}. Run: pip install "tokenloom[{extra}]"') from None


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to `word`, or all of them if none is near."""
    choices = list(choices)
    nearest = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(choices)}."
