"""The account of what a data set holds and training does not use. Nothing is left out without a count here."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tokenloom.core.errors import InputError

log = logging.getLogger(__name__)

_MAX_NAMED_KEYS = 50
_MAX_NAMED_RECORDS = 3
# A key is bookkeeping if its last word is one of these, as in "id", "tool_call_id" and "createdAt".
_BOOKKEEPING = re.compile(
    r"(.*[\W_])?(ids?|uuid|idx|index|urls?|date|time|timestamp|at|created|source|subset|version|licen[cs]e"
    r"|lang|language|meta|metadata|hash|sha\d*|path|filename|count|length|score|dump|level_0_+|unnamed: 0|column 1)"
)


@dataclass(frozen=True)
class Note:
    """It reads as a sentence that begins with its count."""

    count: int
    text: str
    warning: bool

    def __str__(self) -> str:
        return f"{self.count:,} {self.text}"


def log_notes(notes: Sequence[Sequence[Note]], source_names: Sequence[str]) -> None:
    """Log the notes of each source. Those of a mixture name their source."""
    for name, own in zip(source_names, notes, strict=False):
        for note in own:
            log.log(logging.WARNING if note.warning else logging.INFO, "%s", f"{name}: {note}" if notes[1:] else note)


class Notes:
    """Counts what is left out while one source is read. With `skip_bad_records`, that includes broken records."""

    def __init__(self, skip_bad_records: bool | None = False) -> None:
        """None is for a file to which that setting does not apply."""
        self._skip_bad_records = skip_bad_records
        self._counts: Counter[tuple[str, bool]] = Counter()
        self._unused_keys: Counter[tuple[str, str]] = Counter()
        self._bad_records = 0
        self._first_errors: list[str] = []

    def warn(self, text: str, count: int = 1) -> None:
        """Count something that the user may have meant to train on."""
        self._counts[text, True] += count

    def remark(self, text: str, count: int = 1) -> None:
        """Count something that nobody means to train on, such as a blank record."""
        self._counts[text, False] += count

    def unused_key(self, key: str, owner: str = "record", count: int = 1) -> None:
        if (owner, key) in self._unused_keys or len(self._unused_keys) < _MAX_NAMED_KEYS:
            self._unused_keys[owner, key] += count
        else:
            self.warn("value(s) of further keys are not used.", count)

    def reject(self, error: InputError) -> None:
        """Raise the error of a bad record, or count that record as skipped."""
        if self._skip_bad_records is None:
            raise error
        if not self._skip_bad_records:
            raise InputError(f"{error} (--data.skip-bad-records leaves out such records, and counts them.)") from None
        self._bad_records += 1
        if len(self._first_errors) < _MAX_NAMED_RECORDS:
            self._first_errors.append(str(error))

    def state(self) -> list[Any]:
        """The counts so far as JSON values, for `add`."""
        counters = ([[*key, count] for key, count in each.items()] for each in (self._counts, self._unused_keys))
        return [*counters, self._bad_records, list(self._first_errors)]

    def add(self, state: Sequence[Any]) -> None:
        """Add the counts of another process, or of an earlier one."""
        counts, unused_keys, bad_records, errors = state
        for text, is_warning, count in counts:
            self._counts[text, is_warning] += count
        for owner, key, count in unused_keys:
            self.unused_key(key, owner, count)
        self._bad_records += bad_records
        self._first_errors = [*self._first_errors, *errors][:_MAX_NAMED_RECORDS]

    def summary(self) -> list[Note]:
        notes = [Note(count, text, warning) for (text, warning), count in self._counts.items() if count]
        bookkeeping: Counter[str] = Counter()
        for (owner, key), count in self._unused_keys.items():
            if _BOOKKEEPING.fullmatch(re.sub("(?<=[a-z])(?=[A-Z])", "_", key).lower()):
                bookkeeping[f"{key!r:.60}"] += count
            else:
                notes.append(Note(count, f"{owner}(s) have the key {key!r:.60}, which is not used.", True))
        if bookkeeping:
            keys = ", ".join(bookkeeping)
            notes.append(Note(bookkeeping.total(), f"value(s) of the bookkeeping keys {keys} are not used.", False))
        if self._bad_records:
            errors = "".join(f"\n  {error}" for error in self._first_errors)
            notes.append(Note(self._bad_records, f"bad record(s) are skipped, such as:{errors}", True))
        return notes
