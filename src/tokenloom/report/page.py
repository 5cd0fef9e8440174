"""Renders the report page from `page.html`, with plotly.js inlined so that the page works offline."""

import base64
import hashlib
import os
import re
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from plotly.offline import get_plotlyjs

from tokenloom.checkpoint.rules import StrPath
from tokenloom.core.errors import require
from tokenloom.report.charts import build_figure, choose_charts
from tokenloom.report.runs import Run, read_runs
from tokenloom.storage.atomic import write_text

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")  # Control characters and lone surrogates.


def write_report(runs: StrPath | Sequence[StrPath], out: StrPath = "report.html") -> Path:
    """Write the training curves of a run, or of several overlaid, as one offline HTML page, and return its path.

    The runs may still be training.
    """
    paths = [Path(run).expanduser() for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    target = Path(out).expanduser()
    require(paths, "Give at least one run's folder: tokenloom report runs/NAME.")
    is_html_file = target.suffix.lower() in (".html", ".htm") and not target.is_dir()
    require(is_html_file, f"--out must name an .html file, and {target} does not.")
    write_text(target, _render(read_runs(paths)))
    return target


def _render(runs: Sequence[Run]) -> str:
    # Autoescaping keeps names, settings and samples from becoming markup. As a second line of defence, the page's
    # content security policy forbids every request, and every script except ours, which it knows by its hash.
    loader = jinja2.PackageLoader("tokenloom.report", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, finalize=_printable)
    script = f"{get_plotlyjs()};\n{environment.get_template('page.js').render()}"
    charts = choose_charts(runs)
    keys = sorted({key for run in runs for key in run.settings})
    return environment.get_template("page.html").render(
        runs=runs,
        summaries=[(run, _summary(run)) for run in runs],
        launches=[(run, launch) for run in runs for launch in run.launches],
        charts=charts,
        figures={axis: [build_figure(chart, runs, axis) for chart in charts] for axis in ("Step", "Tokens")},
        setting_keys=keys,
        differing_keys=[key for key in keys if any(run.settings.get(key) != runs[0].settings.get(key) for run in runs)],
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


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
    for heading, metric, best in (("Best validation loss", "val_loss", min), ("Best rollout", "rollout_score", max)):
        if metric in series:
            step, value = best(series[metric], key=lambda point: point[1])
            row[heading] = f"{value:.4g} at {step:,.0f}"
    if "skipped" in series:
        row["Skipped steps"] = f"{len(series['skipped']):,}"
    if kept := [f"{checkpoint.step:,}" for checkpoint in run.checkpoints]:
        row["Checkpoints"] = " · ".join(kept if len(kept) <= 5 else ["…", *kept[-4:]])
    return row


def _printable(value: Any) -> Any:
    """Replace what a page cannot show, in each text that the template prints. The script is left as it is."""
    return _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", value) if type(value) is str else value
