"""tokenloom download URL OUT"""

from dataclasses import dataclass
from pathlib import Path

import tyro


@dataclass(frozen=True)
class Arguments:
    """Copy a run from its mirror to a run folder, for `generate`, `export` and the rest. It needs no training data."""

    mirror: tyro.conf.Positional[str]
    """The URL or folder that the run had as --checkpoint.mirror."""
    out: tyro.conf.Positional[str]
    """A new or empty folder, or an earlier copy of the same run."""


def run(arguments: Arguments) -> None:
    from tokenloom.config.train import refuse_url_as_out
    from tokenloom.trainer.setup.mirror import download

    refuse_url_as_out(arguments.out)
    step = download(arguments.mirror, Path(arguments.out).expanduser().absolute())
    print(f"At step {step:,}: {arguments.out}")
