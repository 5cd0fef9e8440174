"""tokenloom train [CONFIG.toml] --data.path PATH --out DIR"""

from collections.abc import Sequence

from tokenloom.cli.settings import read_arguments


def run(arguments: Sequence[str]) -> None:
    config, dry = read_arguments(arguments)
    if dry:
        from tokenloom.trainer.dry_run import dry_run

        print(dry_run(config))
        return
    from tokenloom.trainer.api import train

    context = train(config)
    if context.rank == 0:
        outcome = "Stopped" if not context.finished else "Finished"
        early = " early" if context.finished and context.step < (context.config.train.steps or 0) else ""
        loss = context.metrics.get("val_loss")
        score = "" if loss is None else f", validation loss {loss:.4f}"
        print(f"{outcome}{early} at step {context.step:,}{score}: {context.config.out}")
