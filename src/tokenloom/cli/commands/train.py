"""tokenloom train [CONFIG.toml] --data.path PATH --out DIR"""

import contextlib
from dataclasses import dataclass
from typing import Annotated

import tyro

from tokenloom.cli.settings import settings_as_flags
from tokenloom.cli.train_config import given_settings, read_config
from tokenloom.cli.train_flags import preprocess_settings
from tokenloom.config.train import TrainConfig, refuse_url_as_out
from tokenloom.core.errors import require
from tokenloom.core.printable import printable
from tokenloom.distributed.signals import exiting_on_preemption

_FILE = tyro.conf.arg(metavar="[CONFIG.toml]", help_behavior_hint="")


@dataclass(frozen=True)
class Arguments(settings_as_flags(TrainConfig)):  # type: ignore[misc]
    """Train a model on your files, or resume the run in --out.

    For example:
      # Pretrain on text. Every setting that you leave out is chosen from the data.
      tokenloom train --data.path books/ --out runs/books
      # Choose the model's size and the training budget.
      tokenloom train --data.path web/ --out big --model.size 50m --train.tokens 1B
      # Fine-tune with LoRA. Chats give SFT, and preference pairs give DPO.
      tokenloom train --data.path chat.jsonl --out sft --init big --lora.rank 16
      # Resume a run.
      tokenloom train --out runs/books

    The flags that most runs need:
      --data.path books/          The training data: a file, a folder or a glob.
      --out runs/books            The run folder. A run that it holds is resumed.
      --init runs/base            Fine-tune this run or Hugging Face model.
      --lora.rank 16              Train LoRA adapters instead of all the weights.
      --model.size 50m            The size of a new model, in parameters.
      --model.context 1024        The context length, in tokens.
      --train.steps 20k           The budget; or --train.tokens, --train.epochs.
      --train.batch-size 64       The global batch size, over all workers.
      --train.micro-batch-size 8  Gradient accumulation: lower it to save memory.
      --train.precision bf16      Mixed precision; or fp32.
      --optimizer.lr 3e-4         The peak learning rate.
      --dry-run                   Show the settings, memory and time, and stop.

    Counts may be written as 20k, 10M or 1e7. All the flags follow, by group.
    """

    file: Annotated[str | None, tyro.conf.Positional, _FILE] = None
    """A TOML file of settings, which the flags override."""
    dry_run: bool = False
    """Show the resolved settings and the estimated memory and time, without training or writing anything."""
    unfinished_exit_code: int = 0
    """The exit status when the run saves and stops before it is finished, as on a signal or a time limit."""


preprocess = preprocess_settings


def run(arguments: Arguments) -> int:
    require(0 <= arguments.unfinished_exit_code <= 255, "--unfinished-exit-code must be from 0 to 255.")
    changes = given_settings(arguments)
    refuse_url_as_out(changes.get("out"))  # The run's stored settings are looked for in it next.
    config = read_config(arguments.file, changes)
    if arguments.dry_run:
        from tokenloom.trainer.dry_run import dry_run

        print(dry_run(config))
        return 0
    from tokenloom.trainer.api import train

    status = arguments.unfinished_exit_code
    with exiting_on_preemption(status) if status else contextlib.nullcontext():
        context = train(config)
    if context.rank == 0:
        outcome = "Finished" if context.finished else "Stopped"
        early = " early" if context.finished and context.step < (context.config.train.steps or 0) else ""
        loss = context.metrics.get("val_loss")
        score = "" if loss is None else f", validation loss {loss:.4f}"
        with contextlib.suppress(BrokenPipeError):  # A closed pipe must not cost the exit status.
            print(printable(f"{outcome}{early} at step {context.step:,}{score}: {context.config.out}"))
    return 0 if context.finished else status
