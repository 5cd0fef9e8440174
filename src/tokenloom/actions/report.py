"""What fitting found in the data, and what the codec makes of it."""

from collections.abc import Iterator
from dataclasses import dataclass

_SHOWN_JUMPS = 5


@dataclass(frozen=True)
class Error:
    """How far a component's decoded path is from the true one, in physical units."""

    component: str
    worst: float
    rms: float
    worst_in_tolerances: float
    """At most 1, except between the frames of a codec rate."""


@dataclass(frozen=True)
class ProfileReport:
    name: str
    episodes: int
    frames: int
    budget: int
    vocabulary_used: int
    held_out: int
    """The episodes that the token counts are from, unseen by the vocabulary that counted. 0: none was held out."""
    tokens_per_chunk: float
    """For one arm."""
    errors: tuple[Error, ...]
    """Over every frame."""
    tokens_per_second: float | None = None
    """For one arm. It needs the data's fps."""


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
class Report:
    """The figures of a fit, by profile. Print it to read them."""

    episodes: int
    frames: int
    profiles: tuple[ProfileReport, ...]
    kept: tuple[str, ...]
    """The profiles that this data did not reach. They keep their ids."""
    constant: tuple[ConstantColumns, ...]
    jump_count: int
    jumps: tuple[Jump, ...]
    """The first twenty."""

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        yield f"{self.episodes:,} episodes, {self.frames:,} frames"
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
