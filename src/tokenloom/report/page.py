"""Renders the report page from `page.html`, with plotly.js inlined so that the page works offline."""

import os
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np

from tokenloom.checkpoint.recovery import run_settings
from tokenloom.checkpoint.rules import QUESTION_ACCURACY, StrPath
from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import InputError, require
from tokenloom.core.registry import TASKS
from tokenloom.data.shared import data_section, store_folder
from tokenloom.report.charts import build_figure, choose_charts
from tokenloom.report.joints import joint_figure
from tokenloom.report.render import html_file, render
from tokenloom.report.runs import Run, read_runs
from tokenloom.storage.atomic import write_text
from tokenloom.tasks.base import Overrides
from tokenloom.tasks.select import get_task


def write_report(runs: StrPath | Sequence[StrPath], out: StrPath = "report.html") -> Path:
    """Write the training curves of a run, or of several overlaid, as one offline HTML page, and return its path.

    The runs may still be training.
    """
    paths = [Path(run).expanduser() for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    require(paths, "Give at least one run's folder: tokenloom report runs/NAME.")
    target = html_file(out, "--out")
    write_text(target, _render(read_runs(paths)))
    return target


def _render(runs: Sequence[Run]) -> str:
    charts = choose_charts(runs)
    keys = sorted({key for run in runs for key in run.settings})
    return render(
        "page.html",
        has_plots=True,
        runs=runs,
        summaries=[(run, _summary(run)) for run in runs],
        launches=[(run, launch) for run in runs for launch in run.launches],
        charts=charts,
        figures={axis: [build_figure(chart, runs, axis) for chart in charts] for axis in ("Step", "Tokens")},
        setting_keys=keys,
        differing_keys=[key for key in keys if any(run.settings.get(key) != runs[0].settings.get(key) for run in runs)],
        predictions=[(run, *each) for run in runs for each in _predictions(run)],
    )


def _predictions(run: Run) -> list[tuple[str, list[tuple[str, dict[str, Any]]]]]:
    """A caption and the figures of each held-out episode that the run's task plots, or the reason why there is none."""
    kind = run.settings.get("data.kind")
    if kind not in TASKS:
        return []
    try:
        shared = filter(None, map(store_folder, data_section(run_settings(run.folder)).sources))
        folder = next(shared, run.folder.store)
        groups = get_task(kind)(TrainConfig(), Overrides(), folder).plot_predictions(run.folder.path)
    except (InputError, OSError) as error:  # The curves are worth seeing without it.
        return [(f"There is no plot. {error}", [])]
    legend = "Grey: demonstrated. Colour: the chunks that the policy predicts from the recorded observations."
    return [
        (f"{plots[0].episodes[0]}. {legend}", [(plot.title, joint_figure(plot, run.color)) for plot in plots])
        for plots in groups
    ]


def _summary(run: Run) -> dict[str, str]:
    """The row of a run in the summary table, by column heading. Only what is known is included."""
    series = run.series
    row = {"Step": f"{run.step:,} of {run.settings['train.steps']:,}" if run.phases else "preparing"}
    if parameters := run.parameter_count():
        row["Parameters"] = f"{parameters:,}"
    if "tokens" in series:
        row["Tokens"] = f"{series['tokens'][-1, 1]:,.0f}"
    if "tokens_per_second" in series:
        bound = "" if all("seconds" in launch for launch in run.launches) else "≥ "
        row["Wall time"] = f"{bound}{timedelta(seconds=int(run.wall_time()))}"
        row["Median tokens/s"] = f"{np.median(series['tokens_per_second'][:, 1]):,.0f}"
    if "loss" in series:
        row["Last loss"] = f"{series['loss'][-1, 1]:.4g}"
    for heading, metric, best in (
        ("Best validation loss", "val_loss", min),
        ("Best question accuracy", QUESTION_ACCURACY, max),
        ("Best rollout", "rollout_score", max),
    ):
        if metric in series:
            step, value = best(series[metric], key=lambda point: point[1])
            row[heading] = f"{value:.4g} at {step:,.0f}"
    if "skipped" in series:
        row["Skipped steps"] = f"{len(series['skipped']):,}"
    if kept := [f"{checkpoint.step:,}" for checkpoint in run.checkpoints]:
        row["Checkpoints"] = " · ".join(kept if len(kept) <= 5 else ["…", *kept[-4:]])
    return row
