"""tokenloom generate MODEL --prompt TEXT"""

import sys
from dataclasses import dataclass
from typing import Any

from tokenloom.cli.shared import InferenceFlags, print_text


@dataclass(frozen=True, kw_only=True)
class GenerationFlags(InferenceFlags):
    """The flags that `generate` and `chat` share."""

    max_tokens: int = 200
    """The most new tokens to generate."""
    temperature: float = 0.8
    """The sampling temperature. 0 is greedy decoding."""
    top_k: int | None = None
    """Top-k sampling: sample only from this many of the likeliest tokens."""
    top_p: float | None = None
    """Nucleus (top-p) sampling: sample only from the likeliest tokens that together have this probability."""
    stop: tuple[str, ...] = ()
    """Stop sequences: end the text just before the first of these strings."""
    seed: int | None = None
    """The random seed of sampling, which makes the text repeatable."""

    def load_model(self) -> Any:
        from tokenloom.tasks.trained.load import load_text_model

        return load_text_model(self.model, rule=self.rule, device=self.device, int8=self.int8, dtype=self.dtype)

    def sampling_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("max_tokens", "temperature", "top_k", "top_p", "stop", "seed")}


@dataclass(frozen=True, kw_only=True)
class Arguments(GenerationFlags):
    """Generate a continuation of the prompt, and stream it to standard output."""

    prompt: str = ""
    """The text for the model to continue. Default: the start of a document."""


def run(arguments: Arguments) -> None:
    for piece in arguments.load_model().stream(arguments.prompt, **arguments.sampling_options()):
        print_text(piece, end="")
    if sys.stdout.isatty():
        print()
