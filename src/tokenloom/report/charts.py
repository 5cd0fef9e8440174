"""Chooses the charts of a report, and builds each one as a Plotly figure.

A figure is the plain JSON that plotly.js takes: https://plotly.com/javascript/reference/. The style that all
figures share is in `page.js`. Every run name and metric name must pass through `plain_text` on its way into a figure.
"""

import html
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenloom.checkpoint.rules import QUESTION_ACCURACY
from tokenloom.core.printable import printable
from tokenloom.report.runs import Run, Series

MAX_POINTS = 1000  # A longer curve is downsampled, so the page does not grow with the length of a run.

_MAX_MARKERS = 60  # A curve of up to this many points is not smoothed, and has a marker on each.
_MAX_SMOOTHED_POINTS = 150
_EVENT_SYMBOLS = {"checkpoint": "triangle-up", "resume": "diamond", "skipped step": "x"}
_PHASE_SHADING = {"yref": "paper", "y0": 0, "y1": 1, "fillcolor": "gray", "opacity": 0.13, "line": {"width": 0}}
_WITHOUT_CHART = {"tokens", "val_tokens", "val_perplexity", "skipped"}  # Other charts already show what these say.


@dataclass(frozen=True)
class Chart:
    """A chart of one key of metrics.jsonl, with a curve for each run."""

    metric: str
    title: str
    y_label: str
    note: str = ""
    baseline: str | None = None
    """Another metric to draw as a dashed line, for comparison."""
    from_zero: bool = False
    """Whether the y axis includes zero. If not, it turns logarithmic when the values span a wide range."""


def choose_charts(runs: Sequence[Run]) -> list[Chart]:
    """The charts for which some run has data. A metric that has no built-in chart gets one under its own name."""
    metrics = {metric for run in runs for metric in run.series}
    error_charts = []
    for part in sorted(metric.removeprefix("val_error/") for metric in metrics if metric.startswith("val_error/")):
        title, note = f"Validation action error: {part}", "dashed: a robot that holds still"
        error_charts.append(Chart(f"val_error/{part}", title, "RMS error", note, f"val_still/{part}", from_zero=True))
    schedule = ", ".join(f"{phase} to step {end:,}" for phase, _, end in runs[0].phases)
    if any(run.phases != runs[0].phases for run in runs):
        schedule += f" ({runs[0].name})"
    charts = [
        Chart("loss", "Training loss", "Loss", "▲ checkpoint, ◆ resume, ✖ skipped"),
        Chart("val_loss", "Validation loss", "Loss", "dashed: smoothed training loss", baseline="loss"),
        *error_charts,
        *(
            Chart(metric, metric.replace(QUESTION_ACCURACY, "Question accuracy").replace("/", ": "), "Share right")
            for metric in sorted(metrics)
            if metric.partition("/")[0] == QUESTION_ACCURACY
        ),
        Chart("rollout_score", "Rollout score", "Mean over episodes"),
        Chart("rollout_success", "Rollout success rate", "Share of episodes", from_zero=True),
        Chart("reward_margin", "Training reward margin", "Chosen minus rejected", from_zero=True),
        Chart("val_reward_margin", "Validation reward margin", "Chosen minus rejected", from_zero=True),
        Chart("reward_accuracy", "Training reward accuracy", "Share of pairs", from_zero=True),
        Chart("val_reward_accuracy", "Validation reward accuracy", "Share of pairs", from_zero=True),
        Chart("val_bits_per_byte", "Validation bits per byte", "Bits per byte", "comparable across tokenizers"),
        Chart("lr", "Learning rate", "Learning rate", schedule, from_zero=True),
        Chart("grad_norm", "Gradient norm", "L2 norm", "before clipping"),
        Chart("tokens_per_second", "Throughput", "Tokens per second", from_zero=True),
    ]
    unknown = metrics - _WITHOUT_CHART - {key for chart in charts for key in (chart.metric, chart.baseline)}
    for metric in sorted(unknown, key=lambda metric: (metric.removeprefix("val_"), metric.startswith("val_"))):
        charts.append(Chart(metric, metric, metric))
    return [chart for chart in charts if chart.metric in metrics]


def build_figure(chart: Chart, runs: Sequence[Run], x_axis: str) -> dict[str, Any]:
    """The Plotly figure of a chart. `x_axis` is "Step" or "Tokens"."""

    def to_x(run: Run, steps: Any) -> list[int]:
        return np.round(run.tokens_at(steps) if x_axis == "Tokens" else steps).astype(int).tolist()

    traces: list[dict[str, Any]] = []
    for index, run in enumerate(runs):
        # The traces of a run share a legend group, so a click on its name hides them all.
        shared = {"name": plain_text(run.name), "legendgroup": str(index), "showlegend": False}
        for points, style in [*_curves(chart, run), *_events(chart, run, row=index % 8)]:
            marker = {"color": run.color, **style.get("marker", {})}
            y = [float(f"{value:.6g}") for value in points[:, 1]]
            traces.append(shared | style | {"x": to_x(run, points[:, 0]), "y": y, "marker": marker})

    # Every chart spans the same steps. A run that was branched from another does not start at step 0.
    ends = [x for run in runs for points in run.series.values() for x in to_x(run, [points[0, 0] - 1, run.step])]
    values = [y for trace in traces if "yaxis" not in trace for y in trace["y"]]
    logarithmic = not chart.from_zero and 0 < 20 * min(values) < max(values)
    layout = {
        "showlegend": len(runs) > 1,
        "xaxis": {"title": {"text": x_axis}, "range": [min(ends), max(ends)]},
        "yaxis": {
            "title": {"text": plain_text(chart.y_label) + (" (log scale)" if logarithmic else "")},
            "type": "log" if logarithmic else "linear",
            "rangemode": "tozero" if chart.from_zero else "normal",
        },
    }
    phases = runs[0].phases if chart.metric == "lr" else []
    shaded = [to_x(runs[0], steps) for phase, *steps in phases if phase not in ("stable", "done")]
    return {"data": traces, "layout": layout | {"shapes": [_PHASE_SHADING | {"x0": x0, "x1": x1} for x0, x1 in shaded]}}


def downsample(points: Series, count: int) -> Series:
    """About `count` of the logged points: both ends, and the lowest and the highest of each stretch of steps.

    This is min-max decimation. A spike of a single step survives it, and hovering shows values that were really logged.
    """
    if len(points) <= count:
        return points
    kept = {0, len(points) - 1}
    for rows in np.array_split(np.arange(len(points)), count // 2):
        kept |= {rows[points[rows, 1].argmin()], rows[points[rows, 1].argmax()]}
    return points[sorted(kept)]


def _smooth(points: Series) -> Series:
    """The means of consecutive stretches of at least five points. A short curve is returned as it is."""
    if len(points) <= _MAX_MARKERS:
        return points
    stretches = np.array_split(points, min(_MAX_SMOOTHED_POINTS, len(points) // 5))
    return np.array([stretch.mean(axis=0) for stretch in stretches])


def _curves(chart: Chart, run: Run) -> Iterator[tuple[Series, dict[str, Any]]]:
    """The points and the Plotly attributes of each curve that `run` has in `chart`."""
    if (points := run.series.get(chart.metric)) is None:
        return
    if chart.baseline in run.series:
        dashed = {"line": {"dash": "dash", "width": 1}, "hovertemplate": "%{y:.5~g} at %{x} (dashed)"}
        yield _smooth(run.series[chart.baseline]), dashed
    if len(points) <= _MAX_MARKERS:
        yield points, {"showlegend": True, "mode": "lines+markers"}
    elif chart.metric == "lr":
        yield downsample(points, MAX_POINTS), {"showlegend": True}
    else:
        # As in TensorBoard, a smoothed curve lies over the faint logged values. Hovering reads the logged ones.
        yield downsample(points, MAX_POINTS), {"line": {"width": 1}, "opacity": 0.35}
        yield _smooth(points), {"showlegend": True, "hoverinfo": "skip", "hovertemplate": ""}


def _events(chart: Chart, run: Run, row: int) -> Iterator[tuple[Series, dict[str, Any]]]:
    """Markers along the top of a chart: resumes on every chart, and the other events on the training loss.

    Each run has its own `row`, since runs often save checkpoints at the same steps.
    """
    events = {"resume": [launch["step"] for launch in run.launches[1:]]}
    if chart.metric == "loss":
        events["checkpoint"] = [checkpoint.step for checkpoint in run.checkpoints]
        events["skipped step"] = [step for step, _ in run.series.get("skipped", ())]
    for event, steps in events.items():
        # Of events that would be drawn on the same spot, only the last is kept.
        spaced = {step * MAX_POINTS // max(run.step, 1): step for step in steps}.values()
        style = {"mode": "markers", "marker": {"symbol": _EVENT_SYMBOLS[event], "size": 8}, "yaxis": "y2"}
        if spaced:
            yield np.array([(step, row) for step in spaced]), style | {"hovertemplate": event + " at %{x}"}


def plain_text(text: str) -> str:
    """Escape text for Plotly, which would read HTML tags and `%{...}` templates in its labels."""
    return html.escape(printable(text), quote=False).replace("%", "&#37;")
