"""Curves over steps as inline SVG, of a size that does not grow with their length."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any, Literal

import numpy as np

from tokenloom.report.runs import Series

_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 28, 18, 26
_MOST_DOTS = 60
_COLORS = 8

Scale = Callable[[Any], Any]


@dataclass(frozen=True)
class Curve:
    """A noisy curve is drawn as its local mean, inside a band from its least to its greatest value."""

    run: int
    label: str
    points: Series
    style: Literal["line", "noisy", "dots", "dashed"]


@dataclass(frozen=True)
class Mark:
    run: int
    kind: Literal["resume", "checkpoint", "skipped"]
    step: int


def color(run: int) -> str:
    """The class that gives an element its run's colour."""
    return f"run{run % _COLORS}"


def number(value: float) -> str:
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e12:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}"


def chart(
    title: str,
    curves: Sequence[Curve],
    steps: tuple[int, int],
    size: tuple[int, int],
    marks: Sequence[Mark] = (),
    phases: Sequence[tuple[str, int, int]] = (),
    zero: bool = False,
) -> str:
    """`steps` is the range of the horizontal axis. With `zero`, the vertical one includes 0."""
    (width, height), (first, last) = size, steps
    right, floor = width - _RIGHT, height - _BOTTOM
    y, levels = _vertical(np.concatenate([curve.points[:, 1] for curve in curves]), floor, zero)

    def x(step: Any) -> Any:
        return _LEFT + (np.clip(step, first, last) - first) / (last - first) * (right - _LEFT)

    parts = []
    for name, begin, end in phases:
        left, span = x(begin), x(end) - x(begin)
        parts.append(f'<rect class="{name}" x="{left:.1f}" y="{_TOP}" width="{span:.1f}" height="{floor - _TOP}"/>')
        if span > 45:
            parts.append(f'<text x="{left + span / 2:.1f}" y="{_TOP - 6}">{name}</text>')
    for level in levels:
        parts.append(f'<path class="grid" d="M{_LEFT} {y(level):.1f}H{right}"/>')
        parts.append(f'<text class="level" x="{_LEFT - 8}" y="{y(level) + 4:.1f}">{number(level)}</text>')
    for step in (tick for tick in _ticks(first, last, width // 90) if tick % 1 == 0):
        parts.append(f'<text x="{x(step):.1f}" y="{floor + 19}">{step:,.0f}</text>')
    for curve in sorted(curves, key=lambda curve: curve.style != "noisy"):
        parts.append(f'<g class="{color(curve.run)}">{"".join(_draw(curve, x, y, width // 3))}</g>')
    for mark in {(mark.run, mark.kind, round(x(mark.step))): mark for mark in marks}.values():  # One a pixel.
        triangle = f"m0 {-1 - 4 * (mark.run % _COLORS)}l4 7h-8z"  # Runs often save at the same steps.
        shape = {"resume": f"V{_TOP}", "checkpoint": triangle, "skipped": "m-3 -3l6 6m0 -6l-6 6"}[mark.kind]
        parts.append(
            f'<path class="{mark.kind} {color(mark.run)}" d="M{x(mark.step):.1f} {floor}{shape}">'
            f"<title>{mark.kind} at step {mark.step:,}</title></path>"
        )
    return f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'


def downsample(points: Series, count: int) -> Series:
    """At most `count` rows of (step, mean, least, greatest), so that a spike of one step still shows."""
    starts = np.unique(np.linspace(0, len(points), count, endpoint=False).astype(int))
    means = np.add.reduceat(points, starts) / np.diff(starts, append=len(points))[:, None]
    return np.column_stack([means, *(way.reduceat(points[:, 1], starts) for way in (np.minimum, np.maximum))])


def _draw(curve: Curve, x: Scale, y: Scale, count: int) -> Iterator[str]:
    def path(steps: Series, values: Series) -> str:
        return " ".join(f"{a:.1f},{b:.1f}" for a, b in zip(x(steps), y(values), strict=True))

    steps, means, least, greatest = downsample(curve.points, count).T
    if curve.style == "noisy" or len(curve.points) > count:
        yield f'<polygon class="band" points="{path(steps, greatest)} {path(steps[::-1], least[::-1])}"/>'
    if curve.style == "noisy" and len(curve.points) > _MOST_DOTS:
        steps, means = downsample(curve.points, min(count // 2, len(curve.points) // 5)).T[:2]
    label = escape(curve.label)
    yield f'<polyline class="{curve.style}" points="{path(steps, means)}"><title>{label}</title></polyline>'
    if len(curve.points) <= (_MOST_DOTS if curve.style == "dots" else 1):
        for step, value in curve.points:
            tip = f"<title>{label}: {value:.5g} at step {step:,.0f}</title>"
            yield f'<circle class="{curve.style}" cx="{x(step):.1f}" cy="{y(value):.1f}" r="3.2">{tip}</circle>'


def _vertical(values: Series, floor: int, zero: bool) -> tuple[Scale, list[float]]:
    """The scale and its ticks. It is logarithmic where a spike or a steep start would flatten the rest."""
    low, high = float(values.min()), float(values.max())
    if low > 0 and high > 20 * low and not zero:
        bottom, top = math.log10(low), math.log10(high)
        powers = range(math.floor(bottom), math.ceil(top) + 1, math.ceil((top - bottom) / 6))
        ticks = [digit * 10.0**power for power in powers for digit in ((1, 2, 5) if top - bottom < 3 else (1,))]
        return _onto(np.log10, bottom, top, floor), [tick for tick in ticks if low <= tick <= high]
    low, high = (min(low, 0), max(high, 0)) if zero else (low, high)
    if math.isclose(low, high, abs_tol=1e-30):
        high = low + (abs(low) or 1)
    return _onto(np.asarray, low, high, floor), _ticks(low, high, 6)


def _onto(transform: Scale, bottom: float, top: float, floor: int) -> Scale:
    return lambda value: floor - 6 - (transform(value) - bottom) / (top - bottom) * (floor - _TOP - 12)


def _ticks(low: float, high: float, most: int) -> list[float]:
    """Multiples of 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10((high - low) / most))
    gap = next(digit * power for digit in (1, 2, 5, 10, 20) if digit * power * most >= high - low)
    return [n * gap for n in range(math.ceil(low / gap - 1e-9), math.floor(high / gap + 1e-9) + 1)]
