"""tokenloom report RUN... [--out FILE]"""

from dataclasses import dataclass

import tyro

from tokenloom.cli.shared import print_text


@dataclass(frozen=True)
class Arguments:
    """Write one self-contained HTML page about a run, finished or in progress. Several runs are overlaid."""

    runs: tyro.conf.Positional[tuple[str, ...]]
    """The run folders to report on."""
    out: str = "report.html"
    """The HTML file to write the report to."""


def run(arguments: Arguments) -> None:
    from tokenloom.report.page import write_report

    print_text(str(write_report(arguments.runs, arguments.out)))
