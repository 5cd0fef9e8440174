"""The `tokenloom` command. It imports only the verb that it runs, so help comes at once."""

import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from tokenloom.core.errors import InputError, TokenloomError, suggest
from tokenloom.core.log import reporting

VERBS = {
    "train": "Train a model on your files, or resume its run",
    "generate": "Write text with a model",
    "chat": "Talk with a model",
    "eval": "Measure a model's loss on held-out data",
    "rollout": "Score a robot policy in a Gymnasium environment",
    "inspect": "Show what a run or a checkpoint holds",
    "serve": "Serve a text model or a policy to other programs",
    "report": "Write one HTML page about one or more runs",
    "export": "Write a model in Hugging Face format",
    "codec": "Fit an action codec to robot data, or report on one",
}
USAGE = "\n".join(
    [
        "usage: tokenloom VERB [OPTIONS]\n",
        *(f"  {verb:10} {summary}" for verb, summary in VERBS.items()),
        "\nStart with: tokenloom train --data.path books/ --out runs/books",
        "Options:    tokenloom VERB --help",
        'Completion: eval "$(tokenloom --completion bash)", or zsh',
    ]
)


def main() -> NoReturn:
    sys.exit(run(sys.argv[1:]))


def run(arguments: Sequence[str]) -> int:
    """Returns the exit status: 2 for a user's mistake, and 1 for another failure with a known cause."""
    verb, *rest = arguments or ["--help"]
    try:
        if verb in ("-h", "--help"):
            print(USAGE)
        elif verb == "--version":
            print("tokenloom", importlib.import_module("importlib.metadata").version("tokenloom"))
        elif verb == "--completion":
            print(importlib.import_module("tokenloom.cli.completion").script("".join(rest), VERBS))
        elif verb in VERBS:
            with reporting():
                importlib.import_module(f"tokenloom.cli.commands.{verb}").run(rest)
        else:
            raise InputError(f"There is no verb {verb!r}. {suggest(verb, VERBS)}")
        sys.stdout.flush()
    except BrokenPipeError:  # The reader has all it wants, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (TokenloomError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError | PermissionError | NotADirectoryError) else 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0
