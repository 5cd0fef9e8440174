"""Which charts a report has, and which metrics each of them draws."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from tokenloom.report.runs import Run
from tokenloom.report.svg import Curve, Mark, chart

_WIDE, _SMALL = (1080, 320), (520, 220)
_COUNTS = {"tokens", "val_tokens", "val_perplexity", "skipped"}  # These would make charts that say nothing new.
_SPLITS = "line: training, dots: held out"


@dataclass(frozen=True)
class Figure:
    title: str
    note: str
    styles: dict[str, Any]  # By metric.
    zero: bool = False


_LOSS = Figure(
    "Loss",
    f"{_SPLITS}, ▲ kept checkpoint, ┆ resume, × skipped step",
    {"loss": "noisy", "val_loss": "dots"},
)
_RESULTS = (
    Figure("Rollout score", "the mean over episodes", {"rollout_score": "dots"}),
    Figure("Rollout success", "the share of episodes", {"rollout_success": "dots"}, zero=True),
    Figure("Reward margin", _SPLITS, {"reward_margin": "noisy", "val_reward_margin": "dots"}, zero=True),
    Figure("Reward accuracy", _SPLITS, {"reward_accuracy": "noisy", "val_reward_accuracy": "dots"}, zero=True),
    Figure("Bits per byte", "held out; it compares across tokenizers", {"val_bits_per_byte": "dots"}),
)
_HEALTH = (
    Figure("Learning rate", "", {"lr": "line"}, zero=True),
    Figure("Gradient norm", "before clipping", {"grad_norm": "noisy"}),
    Figure("Throughput", "tokens a second", {"tokens_per_second": "noisy"}, zero=True),
)


def figures(runs: Sequence[Run]) -> Iterator[str]:
    """The HTML of each chart for which any run has data."""
    first = min((int(points[0, 0]) - 1 for run in runs for points in run.series.values()), default=0)
    last = max(first + 1, *(run.step for run in runs))
    marks = [mark for index, run in enumerate(runs) for mark in _marks(index, run) if first <= mark.step <= last]
    for figure in _choose(sorted({key for run in runs for key in run.series})):
        curves = [
            Curve(index, f"{run.name}, {key}", run.series[key], style)
            for index, run in enumerate(runs)
            for key, style in figure.styles.items()
            if key in run.series
        ]
        if not curves:
            continue
        wide, note, phases = figure is _LOSS, figure.note, []
        if "lr" in figure.styles:
            phases = runs[0].phases
            note = ", ".join(f"{name} to {end:,}" for name, _, end in phases)
            note += f" ({runs[0].name})" if any(run.phases != phases for run in runs) else ""
        shown = [mark for mark in marks if wide or mark.kind == "resume"]
        drawing = chart(figure.title, curves, (first, last), _WIDE if wide else _SMALL, shown, phases, figure.zero)
        caption = f"<figcaption><b>{escape(figure.title)}</b> {escape(note)}</figcaption>"
        yield f'<figure class="{"wide" if wide else "small"}">{caption}{drawing}</figure>'


def _choose(keys: Sequence[str]) -> list[Figure]:
    """The built-in charts, one for each part of a robot, and one for each sum of a user's own objective."""
    note = "RMS on held-out chunks; dashed: holding still"
    errors = [
        Figure(f"Error: {name}", note, {f"val_error/{name}": "dots", f"val_still/{name}": "dashed"}, zero=True)
        for name in (key.removeprefix("val_error/") for key in keys if key.startswith("val_error/"))
    ]
    known = [_LOSS, *errors, *_RESULTS, *_HEALTH]
    rest = set(keys) - _COUNTS - {key for figure in known for key in figure.styles}
    names = sorted({key.removeprefix("val_") for key in rest})
    return known + [Figure(name, _SPLITS, {name: "noisy", f"val_{name}": "dots"}) for name in names]


def _marks(index: int, run: Run) -> Iterator[Mark]:
    yield from (Mark(index, "resume", launch["step"]) for launch in run.launches[1:])
    yield from (Mark(index, "checkpoint", step) for step in run.checkpoints)
    yield from (Mark(index, "skipped", int(step)) for step, _ in run.series.get("skipped", ()))
