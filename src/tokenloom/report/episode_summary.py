"""The parts of `tokenloom data show` that describe episodes: tables, for a terminal and a page alike, and findings."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.table import Table

from tokenloom.core.printable import printable

_TERMINAL_EPISODES = 20
_TERMINAL_COLUMNS = 100
_TERMINAL_CELL = 60
_NUMBERS = ("Frames", "Idle", "Spikes", "Min", "Max")


@dataclass(frozen=True)
class TextTable:
    title: str
    rows: list[dict[str, str]]
    """Each maps headings to cells."""
    terminal_rows: int

    @property
    def headings(self) -> list[str]:
        """Those under which some row has something."""
        return [heading for heading in self.rows[0] if any(row[heading] for row in self.rows)]


def tables(summary: dict[str, Any]) -> Iterator[TextTable]:
    episodes, left_out, columns = (summary.get(key, []) for key in ("episodes", "left_out", "columns"))
    folder = common_folder(summary)
    has_robots = len({column["robot"] for column in columns}) > 1
    if episodes:
        rows = [
            {
                "Episode": each["name"].removeprefix(folder),
                "Robot": each["robot"] if has_robots else "",
                "Split": each["split"],
                "Frames": f"{each['frames']:,}",
                "Success": {True: "yes", False: "no", None: ""}[each["success"]],
                "Idle": f"{each['idle'] / max(1, each['frames']):.0%}",
                "Spikes": f"{len(each['spikes']):,}",
                "Tasks": "; ".join(each["tasks"]),
            }
            for each in episodes
        ]
        frames = sum(each["frames"] for each in episodes)
        rate = f" at {summary['fps']:g} fps" if summary["fps"] and not has_robots else ""
        title = f"{len(episodes):,} episode(s) with {frames:,} frames{rate}" + (f", in {folder}" if folder else "")
        yield TextTable(title, rows, _TERMINAL_EPISODES)
    if left_out:
        rows = [
            {"Episode": each["name"].removeprefix(folder), "Frames": f"{each['frames']:,}", "Reason": each["reason"]}
            for each in left_out
        ]
        yield TextTable(f"{len(left_out):,} episode(s) are left out", rows, _TERMINAL_EPISODES)
    if columns:
        rows = [
            {
                "Robot": each["robot"] if has_robots else "",
                "Column": (label := f"{each['kind']} {each['number']}"),
                "Name": "" if each["name"] == label else each["name"],
                "Min": f"{each['min']:.4g}",
                "Max": f"{each['max']:.4g}",
                "Read as": each.get("read_as", ""),
            }
            for each in columns
        ]
        cameras = f"; cameras: {', '.join(summary['cameras'])}" if summary["cameras"] else ""
        yield TextTable(f"Columns, in stored units{cameras}", rows, _TERMINAL_COLUMNS)
    if used := summary.get("used_cameras"):
        yield TextTable("Cameras that the policy sees", list(map(_camera_row, used)), _TERMINAL_COLUMNS)


def _camera_row(camera: dict[str, Any]) -> dict[str, str]:
    height, width = camera["recorded"]
    box = [round(share * side) for share, side in zip(camera["crop"], (width, height) * 2, strict=True)]
    return {
        "Camera": camera["name"],
        "Rotated": f"{camera['rotate']}°" if camera["rotate"] else "",
        "Flipped": "" if camera["flip"] == "none" else camera["flip"],
        "Frames of": f"{height}x{width} {camera['channels']}",
        "Cropped to": "" if box == [0, 0, width, height] else ",".join(map(str, box)),
        "Resized to": "{}x{}".format(*camera["size"]),
    }


def common_folder(summary: dict[str, Any]) -> str:
    """The folder with which every episode's name begins. It is said once, and left off the names."""
    names = [each["name"] for key in ("episodes", "left_out") for each in summary.get(key, [])]
    prefix = os.path.commonprefix(names)  # noqa: RUF071 (A name is more than a path, and is cut at a separator below.)
    return prefix[: prefix.rfind(os.sep) + 1]


def print_tables(summary: dict[str, Any]) -> None:
    # So wide that a row is never wrapped, and can be found with grep.
    console = Console(markup=False, emoji=False, highlight=False, width=10 * _TERMINAL_CELL)
    for table in tables(summary):
        console.print(f"\n{printable(table.title)}", style="bold", soft_wrap=True)
        shown, headings = Table(box=None, pad_edge=False), table.headings
        for heading in headings:
            shown.add_column(heading, justify="right" if heading in _NUMBERS else "left")
        for row in table.rows[: table.terminal_rows]:
            shown.add_row(*(_cell(row[heading]) for heading in headings))
        console.print(shown)
        if (more := len(table.rows) - table.terminal_rows) > 0:
            console.print(f"... and {more:,} more, which --html and --json have.")


def print_diagnoses(summary: dict[str, Any], console: Console) -> None:
    for diagnosis in summary.get("diagnoses", []):
        title = f"\nThe data contradicts the action space of {printable(diagnosis['robot'])}"
        console.print(title, style="bold", soft_wrap=True)
        for finding in diagnosis["findings"]:
            console.print(f"  {printable(finding)}", style="yellow", soft_wrap=True)
        if diagnosis["space"]:
            console.print(
                "\n# Check this space, save it as space.toml, and give --robot.space space.toml", soft_wrap=True
            )
            console.print(printable(diagnosis["space"]), end="", soft_wrap=True)


def _cell(text: str) -> str:
    text = printable(text).replace("\n", " ")
    return text if len(text) <= _TERMINAL_CELL else f"{text[: _TERMINAL_CELL // 2]}...{text[-_TERMINAL_CELL // 2 :]}"
