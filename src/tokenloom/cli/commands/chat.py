"""tokenloom chat MODEL"""

import contextlib
import sys
from dataclasses import dataclass

from tokenloom.cli.commands.generate import GenerationFlags
from tokenloom.cli.shared import print_text
from tokenloom.core.errors import InputError
from tokenloom.core.printable import printable


@dataclass(frozen=True, kw_only=True)
class Arguments(GenerationFlags):
    """Chat with a model, one line for each turn. /new starts again, Ctrl-C cuts a reply short, and Ctrl-D exits."""

    system: str | None = None
    """The system prompt of the conversation. Default: the one in the model's chat template, if it has one."""
    max_tokens: int = 512
    """The most new tokens in one reply."""


def run(arguments: Arguments) -> None:
    from tokenloom.inference.text.model import Conversation

    model = arguments.load_model()
    is_terminal = sys.stdin.isatty()
    conversation = Conversation(model, arguments.system)
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (Importing it gives `input` line editing and a history.)
    with contextlib.suppress(EOFError):
        while (line := input("> " if is_terminal else "").strip()) not in ("/quit", "/exit"):
            if line == "/new":
                conversation = Conversation(model, arguments.system)
            elif line:
                try:
                    for piece in conversation.say(line, **arguments.sampling_options()):
                        print_text(piece, end="")
                except KeyboardInterrupt:
                    # The interrupt may have left the KV cache half updated, so only the messages are kept.
                    messages, conversation = conversation.messages, Conversation(model)
                    conversation.messages = messages
                except InputError as error:
                    if not is_terminal:
                        raise
                    print(printable(f"error: {error}"), end="", file=sys.stderr)
                print("\n" if is_terminal else "", flush=True)
