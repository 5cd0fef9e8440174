"""Presents the result of `tokenloom data show`, in a terminal or as an offline HTML page."""

import base64
import io
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tokenloom.core.errors import import_extra
from tokenloom.core.printable import printable
from tokenloom.data.preview import FilmStrip, JointPlot
from tokenloom.report.episode_summary import common_folder, print_diagnoses, print_tables, tables
from tokenloom.report.joints import joint_figure
from tokenloom.report.render import html_file, render
from tokenloom.report.runs import COLORS
from tokenloom.storage.atomic import write_text

_TERMINAL_CHARACTERS = 1200  # A longer piece of an example is shortened in the middle.
_PAGE_CHARACTERS = 20_000
_BAR_WIDTH = 40
_SCORED_STYLE = "black on green"


def print_summary(summary: dict[str, Any]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    table = Table("Split", "Source", box=None, pad_edge=False)
    for heading in ("Examples", "Tokens"):
        table.add_column(heading, justify="right")
    for row in summary["counts"]:
        table.add_row(row["split"], printable(row["source"]), f"{row['examples']:,}", f"{row['tokens']:,}")
    console.print(_title(summary), style="bold")
    console.print(table)
    print_tables(summary)

    if lengths := summary["lengths"]:
        console.print(f"\n{_describe_lengths(summary)}", style="bold", soft_wrap=True)
        for label, share, count in _bars(lengths):
            console.print(f"  {label:>17}  {'#' * round(share * _BAR_WIDTH):{_BAR_WIDTH}}  {count:,}", soft_wrap=True)
    console.print("\nLeft out or changed" if summary["notes"] else "\nNothing is noted as left out.", style="bold")
    for note in summary["notes"]:
        console.print(f"  {_describe_note(note, summary)}", style="yellow" if note["warning"] else "", soft_wrap=True)
    print_diagnoses(summary, console)

    # Without colour, as in a pipe, brackets show the loss mask.
    opening, closing = ("", "") if console.color_system and not console.no_color else ("[[", "]]")
    legend = f"{opening}scored{closing}"
    for number, example in enumerate(summary["examples"]):
        title = Text(f"\n{_describe_example(number, example, summary)}; ", style="bold")
        console.print(title.append(legend, _SCORED_STYLE).append(" text is in the loss"), soft_wrap=True)
        text = Text()
        for piece in example["pieces"]:
            shown = _shortened(piece["text"], _TERMINAL_CHARACTERS)
            text.append(*((opening + shown + closing, _SCORED_STYLE) if piece["scored"] else (shown,)))
        console.print(text, soft_wrap=True)


def write_page(summary: dict[str, Any], plots: Sequence[JointPlot], strips: Sequence[FilmStrip], out: str) -> None:
    target = html_file(out, "--html")
    folder = common_folder(summary)
    plots = [replace(plot, episodes=[name.removeprefix(folder) for name in plot.episodes]) for plot in plots]
    page = render(
        "data.html",
        has_plots=bool(plots),
        tables=list(tables(summary)),
        diagnoses=summary.get("diagnoses", []),
        plotted=dict.fromkeys(pair for plot in plots for pair in zip(plot.episodes, COLORS, strict=False)),
        plots=[(plot.title, joint_figure(plot)) for plot in plots],
        strips=[(f"{each.camera}, in {each.episode.removeprefix(folder)}", _pictures(each)) for each in strips],
        title=_title(summary),
        counts=summary["counts"],
        lengths=summary["lengths"] and _describe_lengths(summary),
        bars=summary["lengths"] and list(_bars(summary["lengths"])),
        notes=[(_describe_note(note, summary), note["warning"]) for note in summary["notes"]],
        examples=[
            (
                _describe_example(number, example, summary),
                [(_shortened(piece["text"], _PAGE_CHARACTERS), piece["scored"]) for piece in example["pieces"]],
            )
            for number, example in enumerate(summary["examples"])
        ],
    )
    write_text(target, page)


def _pictures(strip: FilmStrip) -> list[tuple[int, str]]:
    """The number of each frame, and its pixels as a PNG file in base64."""
    pillow = import_extra("PIL.Image", "cameras", "A page with camera frames")
    pictures = []
    for frame, pixels in zip(strip.frames, strip.pixels, strict=True):
        pillow.fromarray(pixels).save(png := io.BytesIO(), "PNG")
        pictures.append((frame, base64.b64encode(png.getvalue()).decode()))
    return pictures


def _title(summary: dict[str, Any]) -> str:
    context = f", for a context of {summary['context']:,} tokens" if summary["context"] else ""
    return f"{summary['kind'].capitalize()} data{context}"


def _describe_lengths(summary: dict[str, Any]) -> str:
    figures = ", ".join(f"{name} {value:,}" for name, value in summary["lengths"].items() if name != "histogram")
    return f"Lengths in the {summary['split']} split, in tokens: {figures}"


def _bars(lengths: dict[str, Any]) -> Iterator[tuple[str, float, int]]:
    """The label of each bin, its count as a share of the largest, and its count."""
    largest = max(each["count"] for each in lengths["histogram"])
    for each in lengths["histogram"]:
        yield f"{each['from']:,} to {each['to']:,}", each["count"] / largest, each["count"]


def _describe_note(note: dict[str, Any], summary: dict[str, Any]) -> str:
    is_mixture = len({row["source"] for row in summary["counts"]}) > 1
    source = f"{note['source']}: " if is_mixture and note["source"] else ""
    return printable(f"{source}{note['count']:,} {note['text']}")


def _describe_example(number: int, example: dict[str, Any], summary: dict[str, Any]) -> str:
    name = f"Example {number + 1}"
    if summary["kind"] == "preference":
        name = f"Pair {number // 2 + 1}, {('chosen', 'rejected')[number % 2]}"
    return printable(f"{name}, from {example['source']}: {len(example['ids']):,} tokens")


def _shortened(text: str, limit: int) -> str:
    if len(text) > limit:
        half = limit // 2
        text = f"{text[:half]}\n[... {len(text) - 2 * half:,} more characters, which --json has ...]\n{text[-half:]}"
    return printable(text)
