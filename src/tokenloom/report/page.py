"""The page: a summary, the charts, the settings, the launches and the samples. All text from a run is escaped."""

import html
import json
import os
import re
from collections.abc import Iterable, Sequence
from importlib import resources
from pathlib import Path

import numpy as np

from tokenloom.checkpoint.rules import StrPath
from tokenloom.core.errors import require
from tokenloom.report.figures import figures
from tokenloom.report.runs import Run, read_runs
from tokenloom.report.svg import color, number
from tokenloom.storage.atomic import write_text

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'"
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_MOST_SAMPLED_STEPS = 12
_NOTHING = "–"


def write_report(runs: StrPath | Sequence[StrPath], out: StrPath = "report.html") -> Path:
    """Write one self-contained HTML page about a run, or several overlaid. They may be in progress."""
    paths = [Path(run).expanduser() for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    target = Path(out).expanduser()
    require(paths, "Give at least one run's folder: tokenloom report runs/NAME.")
    page = target.suffix.lower() in (".html", ".htm") and not target.is_dir()
    require(page, f"--out must name an .html file, and {target} does not.")
    write_text(target, _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", _page(read_runs(paths))))
    return target


def _page(runs: Sequence[Run]) -> str:
    title = _text(" · ".join(run.name for run in runs))
    keys = sorted({key for run in runs for key in run.settings})
    differing = [key for key in keys if any(run.settings.get(key) != runs[0].settings.get(key) for run in runs)]
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>{resources.files("tokenloom.report").joinpath("style.css").read_text(encoding="utf-8")}</style>
<header><p>tokenloom report</p><h1>{title}</h1></header>
{_summary(runs)}
<main>{"".join(figures(runs)) or "<p>No step has been taken yet.</p>"}</main>
{_section("Settings that differ", _settings(runs, differing))}
{_section("Launches", _launches(runs))}
{_section("Samples", _samples(runs))}
<details><summary>All settings</summary>{_settings(runs, keys)}</details>
</html>
"""


def _summary(runs: Sequence[Run]) -> str:
    rows = [_figures_of(run) for run in runs]
    heads = list(dict.fromkeys(head for row in rows for head in row))
    cells = [[_name(runs, i), *(_text(row.get(head, _NOTHING)) for head in heads)] for i, row in enumerate(rows)]
    return _table(["Run", *heads], cells)


def _figures_of(run: Run) -> dict[str, str]:
    series = run.series
    row = {"Step": f"{run.step:,} of {run.settings['train.steps']:,}"} if run.phases else {"Step": "preparing"}
    for head, key in (("Tokens", "tokens"), ("Last loss", "loss")):
        if key in series:
            row[head] = number(series[key][-1, 1])
    for head, key, best in (("Best held out", "val_loss", np.argmin), ("Best rollout", "rollout_score", np.argmax)):
        if key in series:
            step, value = series[key][best(series[key][:, 1])]
            row[head] = f"{value:.4g} at {step:,.0f}"
    if "tokens_per_second" in series:
        row["Tokens a second"] = f"{np.median(series['tokens_per_second'][:, 1]):,.0f}"
    if "skipped" in series:
        row["Skipped steps"] = f"{len(series['skipped']):,}"
    kept = [f"{step:,}" for step in run.checkpoints]
    return row | {"Checkpoints": " · ".join(kept if len(kept) <= 5 else ["…", *kept[-4:]]) or _NOTHING}


def _settings(runs: Sequence[Run], keys: Sequence[str]) -> str:
    def cell(value: object) -> str:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        return _NOTHING if value is None else f"<code>{_text(text)}</code>"

    rows = [[_text(key), *(cell(run.settings.get(key)) for run in runs)] for key in keys]
    return _table(["Setting", *(_name(runs, index) for index in range(len(runs)))], rows)


def _launches(runs: Sequence[Run]) -> str:
    columns = {"Began": "time", "After step": "step", "Had reached": "reached", "Workers": "workers", "On": "device"}
    rows = [
        [_name(runs, index), *(_text(launch.get(key, _NOTHING)) for key in columns.values())]
        for index, run in enumerate(runs)
        for launch in run.launches
    ]
    return _table(["Run", *columns], rows)


def _samples(runs: Sequence[Run]) -> str:
    """Each run's first and last, and some spread evenly between, side by side."""

    def column(index: int, run: Run) -> str:
        steps, entries = sorted(run.samples), []
        for place in np.unique(np.linspace(0, len(steps) - 1, _MOST_SAMPLED_STEPS).round().astype(int)):
            samples = run.samples[steps[place]]
            texts = "".join(f"<pre><b>{_text(each['prompt'])}</b>{_text(each['text'])}</pre>" for each in samples)
            entries.append([f"{steps[place]:,}", texts])
        return _table(["Step", _name(runs, index)], entries)

    columns = "".join(column(index, run) for index, run in enumerate(runs) if run.samples)
    return columns and f'<div class="samples">{columns}</div>'


def _section(title: str, body: str) -> str:
    return body and f"<section><h2>{title}</h2>{body}</section>"


def _table(heads: Iterable[str], rows: Sequence[Sequence[str]]) -> str:
    """From cells that are HTML already. Without rows there is no table."""
    head = "".join(f"<th>{cell}</th>" for cell in heads)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>\n" for row in rows)
    return body and f'<div class="table"><table><tr>{head}</tr>\n{body}</table></div>'


def _name(runs: Sequence[Run], index: int) -> str:
    return f'<span class="name {color(index)}">{_text(runs[index].name)}</span>'


def _text(value: object) -> str:
    return html.escape(str(value))
