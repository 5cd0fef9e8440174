"""The report of a fit: token counts, reconstruction errors, and anomalies in the data."""

from collections.abc import Iterator
from dataclasses import dataclass

_SHOWN_JUMPS = 5


@dataclass(frozen=True)
class ComponentError:
    """The reconstruction error of a component: the distance from its true path, in physical units."""

    component: str
    worst: float
    rms: float
    worst_in_tolerances: float
    """This is at most 1, except between the frames of a codec that resamples."""


@dataclass(frozen=True)
class ProfileReport:
    name: str
    episodes: int
    frames: int
    budget: int
    vocabulary_used: int
    held_out: int
    """The number of episodes that tokens were counted on before the vocabulary saw them. 0 if none was held out."""
    tokens_per_chunk: float
    """The mean for one arm."""
    errors: tuple[ComponentError, ...]
    """The reconstruction errors over all frames."""
    tokens_per_second: float | None = None
    """The mean for one arm, if the data's fps is known."""


@dataclass(frozen=True)
class Jump:
    """A step ten times larger than nearly all of its column's: a glitch, a reset, or an angle that wraps."""

    episode: str
    frame: int
    column: int
    size: float


@dataclass(frozen=True)
class ConstantColumns:
    space: str
    columns: tuple[int, ...]


@dataclass(frozen=True)
class StepLimits:
    """The largest step that constrained decoding allows by default, for each dimension of a profile."""

    profile: str
    steps: tuple[int, ...]
    """In grid units for each frame of the codec. A level has no limit, and its entry is not used."""


@dataclass(frozen=True)
class Report:
    """The statistics of a fit, by profile. Print it to read them."""

    episodes: int
    frames: int
    profiles: tuple[ProfileReport, ...]
    kept: tuple[str, ...]
    """The profiles that this data did not reach. They keep their ids."""
    constant: tuple[ConstantColumns, ...]
    jump_count: int
    jumps: tuple[Jump, ...]
    """The first twenty jumps."""
    bootstrap_context: bool = False
    bootstrap_frames: int = 0
    """The frames that supplied a boundary to some profile. `frames` leaves them out, as does that profile's count."""
    step_limits: tuple[StepLimits, ...] = ()
    """What a fit found. They are kept here, outside the fingerprint, as they do not change the meaning of any id."""

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        yield f"{self.episodes:,} episodes, {self.frames:,} frames"
        if self.bootstrap_context:
            yield f"bootstrap_context took {self.bootstrap_frames:,} further frame(s) for the episodes' boundaries"
        for p in self.profiles:
            ids = f"{p.vocabulary_used:,} of {p.budget:,} ids in use"
            yield f"Profile {p.name}: {p.episodes:,} episodes, {p.frames:,} frames, {ids}"
            rate = f", {p.tokens_per_second:.1f} a second" if p.tokens_per_second else ""
            where = f"{p.held_out:,} held-out episode(s)" if p.held_out else "all of them, none held out"
            yield f"  {p.tokens_per_chunk:.1f} tokens a chunk{rate}, on {where}"
            for e in p.errors:
                worst = f"{e.worst:.3g} ({e.worst_in_tolerances:.3f} tolerances)"
                yield f"  {e.component}: worst error {worst}, RMS {e.rms:.3g}"
        if self.kept:
            yield f"Not in this data, and unchanged: {', '.join(self.kept)}"
        for constant in self.constant:
            yield f"Constant columns of {constant.space}: {', '.join(map(str, constant.columns))}"
        if self.jumps:
            yield f"{self.jump_count:,} suspicious jump(s). They are encoded within the bound, but may be faults:"
        for jump in self.jumps[:_SHOWN_JUMPS]:
            yield f"  {jump.episode}, frame {jump.frame}, column {jump.column}: {jump.size:.3g}"
