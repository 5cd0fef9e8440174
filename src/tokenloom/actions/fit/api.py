"""Fitting a codec to episodes, and measuring a codec on them."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tokenloom.actions.coder import CodecSpec, Coder, FittedSpace
from tokenloom.actions.fit.cache import EpisodeCache
from tokenloom.actions.fit.episodes import CheckedEpisode
from tokenloom.actions.fit.limits import fit_step_limits
from tokenloom.actions.fit.profiles import fit_profile, measure_profile
from tokenloom.actions.report import ProfileReport, Report
from tokenloom.actions.vocabulary import levels_by_dimension
from tokenloom.core.errors import InputError, require, require_integer, suggest

log = logging.getLogger(__name__)

Budgets = int | Mapping[str, int]
WorkDir = str | os.PathLike[str] | None

_DEFAULT_HORIZON = 30


def fit_codec(
    episodes: Iterable[CheckedEpisode],
    horizon: int | None,
    budgets: Budgets,
    rate: float | None = None,
    work_dir: WorkDir = None,
    old: CodecSpec | None = None,
) -> tuple[CodecSpec, Report]:
    """Fit the profiles that the episodes use. Those of an `old` codec keep their place and their budget."""
    with _cached(episodes, rate, work_dir) as cache:
        rates = {fitted.space: {fitted.fps} for fitted in old.spaces} if old else {}
        rates |= {space: rates.get(space, set()) | seen for space, seen in cache.rates.items()}
        horizon = horizon or round(max((fps or 0) for seen in rates.values() for fps in seen)) or _DEFAULT_HORIZON
        profiles = {profile.name: profile for profile in old.profiles} if old else {}
        sizes = _budgets(budgets, [name for name in cache.files if name not in profiles])
        sizes |= {name: profile.budget for name, profile in profiles.items()}
        reports = []
        for name, file in cache.files.items():
            profiles[name], report = fit_profile(name, sizes[name], levels_by_dimension(name, [*rates]), file, horizon)
            reports.append(report)
        limits = tuple(fit_step_limits(profiles[name], file) for name, file in cache.files.items())
    spaces = tuple(FittedSpace(space, next(iter(seen)) if len(seen) == 1 else None) for space, seen in rates.items())
    spec = CodecSpec(horizon, spaces, tuple(profiles.values()), rate)
    return spec, replace(_report(cache, spec, reports), step_limits=limits)


def measure_codec(episodes: Iterable[CheckedEpisode], spec: CodecSpec) -> Report:
    with _cached(episodes, spec.rate, None) as cache:
        for space, rates in cache.rates.items():
            Coder(spec, space, next(iter(rates)))  # This refuses a space that does not fit the profiles.
        used = [profile for profile in spec.profiles if profile.name in cache.files]
        return _report(cache, spec, [measure_profile(p, cache.files[p.name], spec.horizon, False) for p in used])


@contextlib.contextmanager
def _cached(episodes: Iterable[CheckedEpisode], rate: float | None, work_dir: WorkDir) -> Iterator[EpisodeCache]:
    """Read the episodes once, into a temporary folder that is removed however the block ends."""
    if work_dir is not None:
        try:
            Path(work_dir).mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            raise InputError(f"work_dir must be a folder, and {work_dir} is a file or lies in one.") from None
    with tempfile.TemporaryDirectory(prefix="tokenloom-fit-", dir=work_dir) as folder:
        yield EpisodeCache(episodes, Path(folder), rate)


def _report(cache: EpisodeCache, spec: CodecSpec, profiles: Sequence[ProfileReport]) -> Report:
    kept = tuple(profile.name for profile in spec.profiles if profile.name not in cache.files)
    return Report(
        episodes=cache.episodes,
        frames=cache.frames - cache.bootstrap_frames,
        profiles=tuple(profiles),
        kept=kept,
        constant=tuple(cache.constant_columns()),
        jump_count=cache.jump_count,
        jumps=tuple(cache.jumps),
        bootstrap_context=cache.bootstrapped,
        bootstrap_frames=cache.bootstrap_frames,
    )


def _budgets(budgets: Budgets, names: Sequence[str]) -> dict[str, int]:
    """The vocabulary size of each new profile: an even share of a total, or the size that it is given by name."""
    if not isinstance(budgets, Mapping):
        if not names:
            log.warning("vocab_size is not used: this data has no new profile, and the others keep their budgets.")
        return {name: (int(budgets) + number) // len(names) for number, name in enumerate(names)}
    for name, size in budgets.items():
        if name not in names:
            raise InputError(f"vocab_size names {name!r}, which is no new profile of this data. {suggest(name, names)}")
        require_integer(f"The vocab_size of {name!r}", size)
    for name in names:
        require(name in budgets, f"The profile {name!r} has no budget. Give it one: vocab_size={{{name!r}: 4096}}.")
    return {name: int(budgets[name]) for name in names}
