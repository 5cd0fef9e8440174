"""tokenloom report RUN... [--out FILE]"""

from collections.abc import Sequence
from dataclasses import dataclass

import tyro

from tokenloom.cli.parsing import parse


@dataclass(frozen=True)
class Arguments:
    """Write one self-contained HTML page about a run, finished or in progress. Several runs are overlaid."""

    runs: tyro.conf.Positional[tuple[str, ...]]
    """Run folders."""
    out: str = "report.html"
    """The page to write."""


def run(arguments: Sequence[str]) -> None:
    given = parse(Arguments, "report", arguments)
    from tokenloom.report.page import write_report

    print(write_report(given.runs, given.out))
