"""tokenloom data show (RUN | STORE | [CONFIG.toml] --data.path PATH), and tokenloom data prepare"""

import json
import logging
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import tyro

from tokenloom.cli.settings import settings_as_flags
from tokenloom.cli.shared import OutputFlags
from tokenloom.cli.train_config import given_settings, read_config
from tokenloom.cli.train_flags import preprocess_settings
from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import require, require_integer
from tokenloom.core.printable import printable
from tokenloom.core.settings import flatten
from tokenloom.distributed.signals import exiting_on_preemption

_SOURCE = tyro.conf.arg(metavar="[RUN|STORE|CONFIG.toml]", help_behavior_hint="")

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Arguments(OutputFlags, settings_as_flags(TrainConfig)):  # type: ignore[misc]
    """Show what a model will really see, or tokenize the data once for many runs.

    `show` prints counts, lengths, what is left out, and examples with their loss mask. Of robot data it prints the
    episodes, the range of each column, and what contradicts the action space.

    `prepare` writes a token store to --out, on all cores. After an interruption, the same command goes on.

    For example:
      # Files, with any settings of `train`. Nothing is written.
      tokenloom data show --data.path chats.jsonl --init Qwen/Qwen3-0.6B
      # What a run is trained on.
      tokenloom data show runs/tuned --split validation --count 10 --html data.html
      # A store that any number of runs take as their --data.path.
      tokenloom data prepare --data.path web/ --out stores/web

    --split, --count, --json and --html are for `show`. The other flags are those of `train`.
    """

    action: tyro.conf.Positional[Literal["show", "prepare"]]
    """What to do with the data."""
    source: Annotated[str | None, tyro.conf.Positional, _SOURCE] = None
    """A run folder, a token store, or a TOML file of settings, which the flags override."""
    split: Literal["train", "validation"] = "train"
    """The split to show the lengths, the examples and the plots of."""
    count: int = 3
    """The number of examples to show."""
    html: str | None = None
    """Also write all of it to this HTML file, as one offline page, with a robot's joints and camera frames."""


def preprocess(words: Sequence[str]) -> list[str]:
    return preprocess_settings(words) or ["--help"]


def run(arguments: Arguments) -> None:
    (_show if arguments.action == "show" else _prepare)(arguments)


def _prepare(arguments: Arguments) -> None:
    from tokenloom.trainer.prepare_data import prepare_data

    changes = given_settings(arguments)
    usual = Arguments(action="prepare")
    shown = [name for name in ("split", "count", "json", "html") if getattr(arguments, name) != getattr(usual, name)]
    require(not shown, f"--{', --'.join(shown)} is for `tokenloom data show`.")
    require(changes.get("out"), "Give the store a folder: --out stores/NAME.")  # That of a settings file is a run's.
    require(arguments.source or "path" in changes["data"], "Give the data to prepare as --data.path.")
    with exiting_on_preemption():
        folder = prepare_data(read_config(arguments.source, changes))
    print(printable(f"To train on the store: tokenloom train --data.path {shlex.quote(str(folder))} --out RUN"))


def _show(arguments: Arguments) -> None:
    from tokenloom.report.data_summary import print_summary, write_page
    from tokenloom.trainer.show_data import show_files, show_stored

    require_integer("--count", arguments.count, 0)
    changes = given_settings(arguments)
    if arguments.source and (folder := Path(arguments.source).expanduser()).is_dir():
        require(not flatten(changes), f"{folder} is shown as it was stored, so it takes no settings.")
        summary = show_stored(folder, arguments.split, arguments.count)
    else:
        summary = show_files(read_config(arguments.source, changes), arguments.split, arguments.count)
    plots, strips = summary.pop("plots"), summary.pop("strips")
    if arguments.html:
        write_page(summary, plots, strips, arguments.html)
        log.info("The page is in %s.", arguments.html)
    if arguments.json:
        print(json.dumps(summary))
    else:
        print_summary(summary)
