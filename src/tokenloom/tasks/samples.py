"""Text that a run writes at each validation, to read as it learns."""

import contextlib
from typing import Any

import numpy as np

from tokenloom.core.errors import InputError
from tokenloom.core.seeds import derive_seed
from tokenloom.data.examples import Example, as_example
from tokenloom.inference.text.model import TextModel
from tokenloom.text.tokenizer import Tokenizer, unknown_id
from tokenloom.trainer.context import TrainContext
from tokenloom.trainer.validation import evaluating

_PROMPT_TOKENS = 8


def write_samples(context: TrainContext) -> dict[str, Any]:
    """Continue the same prompts with the same random numbers each time, so only the model differs."""
    config, tokenizer = context.config.samples, context.tokenizer
    if context.rank or tokenizer is None or not config.tokens or context._progress.skipped:
        return {}
    if context.config.data.kind in ("chat", "preference"):
        return _write_replies(context, tokenizer)
    prompts = list(config.prompts) or [_draw_prompt(context, tokenizer, n) for n in range(config.count)]
    if not prompts:
        return {}
    writer = TextModel(context.model, tokenizer, context.config.model.context, _quick=False)
    with evaluating(context.model), contextlib.suppress(InputError):  # Diverged logits cannot be sampled.
        texts = writer.generate(prompts, max_tokens=config.tokens, temperature=config.temperature, seed=0)
        return {"samples": [{"prompt": p, "text": text} for p, text in zip(prompts, texts, strict=True)]}
    return {}


def _write_replies(context: TrainContext, tokenizer: Tokenizer) -> dict[str, Any]:
    """Answer the given prompts as a user's turns, or else held-out conversations up to their first answer."""
    config, samples = context.config.samples, []
    writer = TextModel(context.model, tokenizer, context.config.model.context, _quick=False)
    drawn = [_draw(context, number) for number in range(config.count)]
    with evaluating(context.model), contextlib.suppress(InputError):
        prompts = [writer._chat_prompt([{"role": "user", "content": text}]) for text in config.prompts]
        for ids in prompts or [np.asarray(each.ids)[: np.argmax(np.asarray(each.scored))].tolist() for each in drawn]:
            jobs = writer._replies([ids], max_tokens=config.tokens, temperature=config.temperature, seed=0)
            text = "".join(piece for _, piece in writer._write(jobs))
            samples.append({"prompt": tokenizer.decode(ids), "text": text})
    return {"samples": samples} if samples else {}


def _draw(context: TrainContext, number: int) -> Example:
    """A held-out example, if there are any."""
    task = context._task
    examples = task.validation_examples if len(task.validation_examples) else task.examples
    return as_example(examples[derive_seed("prompt", number) % len(examples)])


def _draw_prompt(context: TrainContext, tokenizer: Tokenizer, number: int) -> str:
    """The start of a held-out example, or of a document if one begins in it."""
    ids = np.asarray(_draw(context, number).ids).tolist()
    if tokenizer.eot_id in ids[:-1]:
        ids = ids[ids.index(tokenizer.eot_id) + 1 :]
    text = [token for token in ids[:_PROMPT_TOKENS] if token not in (tokenizer.eot_id, unknown_id(tokenizer))]
    return tokenizer.decode(text).strip("\N{REPLACEMENT CHARACTER}")
