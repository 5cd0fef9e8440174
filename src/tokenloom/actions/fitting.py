"""Fitting a codec's profiles to a source, or measuring them on it."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from tokenloom.actions.profile import Profile
from tokenloom.actions.profile_fit import fit_profile
from tokenloom.actions.records import Record
from tokenloom.actions.report import ProfileReport, Report
from tokenloom.actions.staging import Staged
from tokenloom.actions.storage import Contents, Fitted
from tokenloom.actions.vocabulary import levels_by_dimension
from tokenloom.core.errors import InputError, require, require_integer, suggest

Budgets = int | Mapping[str, int]
WorkDir = str | os.PathLike[str] | None

_USUAL_HORIZON = 30


@contextlib.contextmanager
def staged(records: Iterable[Record], rate: float | None, work_dir: WorkDir) -> Iterator[Staged]:
    """The source, read once into a folder that is removed however the block ends."""
    if work_dir is not None:
        try:
            Path(work_dir).mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            raise InputError(f"work_dir must be a folder, and {work_dir} is a file or lies in one.") from None
    with tempfile.TemporaryDirectory(prefix="tokenloom-spool-", dir=work_dir) as folder:
        yield Staged(records, Path(folder), rate)


def fit(
    source: Staged, old: Contents | None, horizon: int | None, budgets: Budgets, rate: float | None
) -> tuple[Contents, Report]:
    """Fit the profiles that the source reaches. Those of `old` keep their place and their budget."""
    rates = {fitted.space: {fitted.fps} for fitted in old.spaces} if old else {}
    rates = rates | {space: rates.get(space, set()) | seen for space, seen in source.rates.items()}
    spaces = tuple(Fitted(space, next(iter(seen)) if len(seen) == 1 else None) for space, seen in rates.items())
    horizon = horizon or round(max((fps or 0) for seen in rates.values() for fps in seen)) or _USUAL_HORIZON
    profiles: dict[str, Profile] = {profile.name: profile for profile in old.profiles} if old else {}
    sizes = _budgets(budgets, [name for name in source.spools if name not in profiles])
    sizes |= {name: profile.budget for name, profile in profiles.items()}
    reports = []
    for name, spool in source.spools.items():
        profiles[name], report = fit_profile(name, sizes[name], levels_by_dimension(name, list(rates)), spool, horizon)
        reports.append(report)
    contents = Contents(horizon, spaces, tuple(profiles.values()), rate)
    return contents, summarize(source, contents, reports)


def summarize(source: Staged, contents: Contents, profiles: Sequence[ProfileReport]) -> Report:
    kept = tuple(profile.name for profile in contents.profiles if profile.name not in source.spools)
    odd = source.constant_columns, source.jump_count, tuple(source.jumps)
    return Report(source.episodes, source.frames, tuple(profiles), kept, *odd)


def _budgets(budgets: Budgets, names: Sequence[str]) -> dict[str, int]:
    """For the new profiles: an even share of a total, or the size that each is given."""
    if not isinstance(budgets, Mapping):
        return {name: (int(budgets) + number) // len(names) for number, name in enumerate(names)}
    for name, size in budgets.items():
        require(
            name in names, f"vocab_size names {name!r}, which is no new profile of this data. {suggest(name, names)}"
        )
        require_integer(f"The vocab_size of {name!r}", size)
    for name in names:
        require(name in budgets, f"The profile {name!r} has no budget. Give it one: vocab_size={{{name!r}: 4096}}.")
    return {name: int(budgets[name]) for name in names}
