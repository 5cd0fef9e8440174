"""tokenloom chat MODEL"""

import contextlib
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from tokenloom.cli.commands.generate import Writing
from tokenloom.cli.parsing import parse
from tokenloom.core.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Arguments(Writing):
    """Talk with a model, a line for each turn. /new starts again, Ctrl-C cuts a reply short, and Ctrl-D ends."""

    system: str | None = None
    """The system prompt. Default: the one in the model's template, if any."""
    max_tokens: int = 512
    """The most tokens in a reply."""


def run(arguments: Sequence[str]) -> None:
    options = asdict(parse(Arguments, "chat", arguments))
    from tokenloom.tasks.trained.load import load_text_model
    from tokenloom.inference.text.conversation import Conversation

    model = load_text_model(options.pop("model"), **{name: options.pop(name) for name in ("rule", "device", "int8")})
    system, terminal = options.pop("system"), sys.stdin.isatty()
    conversation = Conversation(model, system)
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (It gives `input` editing and a history.)
    with contextlib.suppress(EOFError):
        while (line := input("> " if terminal else "").strip()) not in ("/quit", "/exit"):
            if line == "/new":
                conversation = Conversation(model, system)
            elif line:
                try:
                    for piece in conversation.say(line, **options):
                        print(piece, end="", flush=True)
                except KeyboardInterrupt:  # It may have struck in the middle of a step, so the cache is let go.
                    messages, conversation = conversation.messages, Conversation(model)
                    conversation.messages = messages
                except InputError as error:
                    if not terminal:
                        raise
                    print(f"error: {error}", end="", file=sys.stderr)
                print("\n" if terminal else "", flush=True)
