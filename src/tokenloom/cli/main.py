"""The entry point of the `tokenloom` command. It imports only the command that it runs, so that help is fast."""

import importlib
import io
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from tokenloom.core.errors import InputError, TokenloomError, require, suggest
from tokenloom.core.log import reporting
from tokenloom.core.printable import printable

COMMANDS = {
    "train": "Pretrain or fine-tune a model on your files, or resume a run",
    "data": "Show what a model will see of your data, or tokenize it once for many runs",
    "generate": "Generate text from a prompt",
    "chat": "Chat with a model in the terminal",
    "eval": "Measure a model's loss, or its scores on benchmarks or on your questions",
    "rollout": "Score a robot policy in a Gymnasium environment",
    "inspect": "Show what a run or a checkpoint holds",
    "serve": "Serve a text model or a policy to other programs",
    "report": "Write one HTML page about one or more runs",
    "export": "Write a model for transformers, llama.cpp and Ollama, or LeRobot",
    "download": "Copy a run from its mirror in object storage",
    "codec": "Fit an action codec to robot data, or report on one",
}
_USAGE = """usage: tokenloom COMMAND [OPTIONS]

{commands}

Start with: tokenloom train --data.path books/ --out runs/books
Options:    tokenloom COMMAND --help
Completion: eval "$(tokenloom --completion bash)", or zsh"""


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A terminal's encoding may lack a character of the text.
    sys.exit(run(sys.argv[1:]))


def run(arguments: Sequence[str]) -> int:
    """Run a command line, and return its exit status: 2 for a user's mistake, and 1 for another known failure."""
    status = None
    try:
        status = _dispatch(*arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has closed the pipe, as `head` does. Without this, Python's last flush would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (TokenloomError, OSError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return 2 if isinstance(error, InputError | PermissionError | NotADirectoryError) else 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return status or 0


def import_command(name: str) -> ModuleType:
    """Import the module of a command. `tokenloom.cli.commands` says what such a module defines."""
    require(name in COMMANDS, f"There is no command {name!r}. {suggest(name, COMMANDS)}")
    return importlib.import_module(f"tokenloom.cli.commands.{name}")


def _dispatch(name: str = "--help", *words: str) -> int | None:
    if name in ("-h", "--help"):
        print(_USAGE.format(commands="\n".join(f"  {each:10} {summary}" for each, summary in COMMANDS.items())))
    elif name == "--version":
        from importlib.metadata import version

        print("tokenloom", version("tokenloom"))
    elif name == "--completion":
        from tokenloom.cli.completion import print_script

        print_script("".join(words), {each: import_command(each).Arguments for each in COMMANDS})
    else:
        from tokenloom.cli.parsing import parse

        command = import_command(name)
        if hasattr(command, "preprocess"):
            words = command.preprocess(words)
        with reporting():
            return command.run(parse(command.Arguments, f"tokenloom {name}", words))
    return None
