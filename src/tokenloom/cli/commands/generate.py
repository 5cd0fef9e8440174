"""tokenloom generate MODEL --prompt TEXT"""

import sys
from dataclasses import asdict, dataclass, fields
from typing import Any

from tokenloom.cli.shared import InferenceFlags, OutputFlags, print_result, print_text


@dataclass(frozen=True, kw_only=True)
class SamplingFlags:
    """Each is the option of that name of `TextModel.generate`."""

    max_tokens: int = 200
    """The most new tokens to generate."""
    temperature: float = 0.8
    """The sampling temperature. 0 is greedy decoding."""
    top_k: int | None = None
    """Top-k sampling: sample only from this many of the likeliest tokens."""
    top_p: float | None = None
    """Nucleus (top-p) sampling: sample only from the likeliest tokens that together have this probability."""
    min_p: float | None = None
    """Min-p sampling: sample only from the tokens that have at least this share of the likeliest one's probability."""
    repetition_penalty: float = 1.0
    """Divide the logit of each token that is in the prompt or the text by this. 1 turns it off."""
    frequency_penalty: float = 0.0
    """Subtract this from a token's logit for each time that it has been generated."""
    presence_penalty: float = 0.0
    """Subtract this from the logit of each token that has been generated."""
    stop: tuple[str, ...] = ()
    """Stop sequences: end the text just before the first of these strings."""
    seed: int | None = None
    """The random seed of sampling, which makes the text repeatable."""


@dataclass(frozen=True, kw_only=True)
class GenerationFlags(SamplingFlags, InferenceFlags):
    """The flags that `generate` and `chat` share."""

    def load_model(self) -> Any:
        from tokenloom.tasks.trained.load import load_text_model

        return load_text_model(self.model, rule=self.rule, device=self.device, int8=self.int8, dtype=self.dtype)

    def sampling_options(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(SamplingFlags)}


@dataclass(frozen=True, kw_only=True)
class Arguments(OutputFlags, GenerationFlags):
    """Generate a continuation of the prompt, and stream it to standard output."""

    prompt: str = ""
    """The text for the model to continue. Default: the start of a document."""


def run(arguments: Arguments) -> None:
    model, options = arguments.load_model(), arguments.sampling_options()
    if arguments.json:
        print_result(asdict(model.complete(arguments.prompt, **options)), as_json=True)
        return
    for piece in model.stream(arguments.prompt, **options):
        print_text(piece, end="")
    if sys.stdout.isatty():
        print()
