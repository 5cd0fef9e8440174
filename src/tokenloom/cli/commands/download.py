"""tokenloom download URL OUT"""

from dataclasses import dataclass
from pathlib import Path

import tyro

from tokenloom.cli.shared import print_text


@dataclass(frozen=True)
class Arguments:
    """Copy a run from its mirror to a run folder, for `generate`, `export` and the rest. It needs no training data."""

    mirror: tyro.conf.Positional[str]
    """The URL or folder that the run had as --checkpoint.mirror."""
    out: tyro.conf.Positional[str]
    """A new or empty folder, or an earlier copy of the same run."""


def run(arguments: Arguments) -> None:
    from tokenloom.checkpoint.locate import locate
    from tokenloom.checkpoint.standing import standing
    from tokenloom.config.train import refuse_url_as_out
    from tokenloom.trainer.setup.mirror import download

    refuse_url_as_out(arguments.out)
    out = Path(arguments.out).expanduser().absolute()
    step = download(arguments.mirror, out)
    reached = standing(locate(out, "latest"))
    rest = f" of {reached.planned_steps:,}, unfinished" if reached and not reached.finished else ""
    print_text(f"At step {step:,}{rest}: {arguments.out}")
