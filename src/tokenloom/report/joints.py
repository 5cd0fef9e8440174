"""Builds the Plotly figure of one joint over the frames of some episodes."""

from typing import Any

import numpy as np

from tokenloom.data.preview import JointPlot
from tokenloom.report.charts import MAX_POINTS, downsample, plain_text
from tokenloom.report.runs import COLORS

_STYLES: dict[str, dict[str, Any]] = {
    "commanded": {"line": {"width": 1.5}},
    "measured": {"line": {"width": 1.5, "dash": "dot"}},
    "idle": {"line": {"width": 9}, "opacity": 0.25, "hoverinfo": "skip", "hovertemplate": ""},
    "spike": {"mode": "markers", "marker": {"symbol": "x", "size": 9, "color": "#d4464b"}},
    "demonstrated": {"line": {"width": 1.5, "color": "#8a90a0"}},
    "predicted": {"line": {"width": 2}},
}


def joint_figure(plot: JointPlot, color: str | None = None) -> dict[str, Any]:
    """Each episode has a colour of its own, unless `color` is given."""
    # The curves of one episode and role become one trace, in which a null ends each line.
    lines: dict[tuple[int, str], tuple[list[int | None], list[float | None]]] = {}
    for curve in plot.curves:
        points = downsample(np.column_stack([curve.frames, curve.values]), MAX_POINTS)
        x, y = lines.setdefault((curve.episode, curve.role), ([], []))
        x += [*points[:, 0].astype(int).tolist(), None]
        y += [*(float(f"{value:.5g}") for value in points[:, 1]), None]
    traces = []
    for (episode, role), (x, y) in lines.items():
        name = plain_text(f"{plot.episodes[episode]}: {role}" if plot.episodes[1:] else role)
        marker = {"color": color or COLORS[episode % len(COLORS)]}
        traces.append({"name": name, "x": x, "y": y, "marker": marker, "hovertemplate": "%{y:.5~g}"} | _STYLES[role])
    return {"data": traces, "layout": {"showlegend": False, "xaxis": {"title": {"text": "Frame"}}}}
