"""Measuring and sampling during a run. Neither moves anything that training depends on."""

import contextlib
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from tokenloom.core.errors import InputError
from tokenloom.core.seeds import derive_seed
from tokenloom.data.batches import collate, seed_all
from tokenloom.data.examples import StoredExamples, as_example
from tokenloom.infer.rollout import groups, run_group, summarize
from tokenloom.infer.text_model import TextModel
from tokenloom.models.policy import PolicyNetwork
from tokenloom.text.tokenizer import Tokenizer, unknown_id
from tokenloom.train.context import TrainContext
from tokenloom.train.kernels import autocast

_PROMPT_TOKENS = 8
_JUDGED_CHUNKS = 64


def validate(context: TrainContext) -> dict[str, Any]:
    """The loss on the fixed subset, the same on any number of workers. It updates the best so far."""
    config, examples, progress = context.config, context._task.validation_examples, context._progress
    micro_batches = context._task.validation_micro_batches()
    if not micro_batches:
        return {}
    names = getattr(context._objective, "sums", ())
    tallies = torch.zeros(len(micro_batches), 2 + len(names), device=context.device)
    with _evaluating(context.model), autocast(config.train.precision, context.device):
        for number in range(context.rank, len(micro_batches), context.world_size):
            seed_all(derive_seed("validation", number), context.device)
            batch = collate(examples, micro_batches[number].tolist(), config.model.vocab_size)
            for place, value in enumerate(context._objective(context.model, batch.to(context.device))):
                tallies[number, place] = value
    losses, counts, *more = zip(*context._team.combine(tallies), strict=True)
    if not all(map(math.isfinite, losses)) or not any(counts):
        progress.stale += 1
        return {"val_loss": None}

    loss, best = math.fsum(losses) / math.fsum(counts), progress.best_loss
    progress.stale = 0 if best is None or loss < best - config.validation.min_delta else progress.stale + 1
    if best is None or loss < best:
        progress.best_loss, progress.best_step = loss, context.step
    sums, count = {name: math.fsum(values) for name, values in zip(names, more, strict=True)}, math.fsum(counts)
    metrics = {"val_loss": loss} | ({} if "tokens" in sums else {"val_perplexity": perplexity(loss)})
    metrics["val_tokens"] = round(sums.pop("tokens", count))
    metrics |= {f"val_{name}": value / count for name, value in sums.items()}
    if isinstance(examples, StoredExamples):
        metrics["val_bits_per_byte"] = bits_per_byte(loss, examples)
    return metrics


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # Any more would overflow.


def bits_per_byte(loss: float, examples: StoredExamples) -> float:
    """A loss for each token as bits for each UTF-8 byte, which compares across tokenizers."""
    store, split = examples.store, examples.split
    return loss / math.log(2) * store.count(split, "tokens") / store.count(split, "bytes")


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
    with _evaluating(context.model), contextlib.suppress(InputError):  # Diverged logits cannot be sampled.
        texts = writer.generate(prompts, max_tokens=config.tokens, temperature=config.temperature, seed=0)
        return {"samples": [{"prompt": p, "text": text} for p, text in zip(prompts, texts, strict=True)]}
    return {}


def _write_replies(context: TrainContext, tokenizer: Tokenizer) -> dict[str, Any]:
    """Answer the given prompts as a user's turns, or else held-out conversations up to their first answer."""
    config, task = context.config.samples, context._task
    writer = TextModel(context.model, tokenizer, context.config.model.context, _quick=False)
    examples, samples = task.validation_examples if len(task.validation_examples) else task.examples, []
    drawn = [as_example(examples[derive_seed("prompt", n) % len(examples)]) for n in range(config.count)]
    with _evaluating(context.model), contextlib.suppress(InputError):
        prompts = [writer._chat_prompt([{"role": "user", "content": text}]) for text in config.prompts]
        for ids in prompts or [np.asarray(each.ids)[: np.argmax(np.asarray(each.scored))].tolist() for each in drawn]:
            jobs = writer._jobs([ids], max_tokens=config.tokens, temperature=config.temperature, seed=0)
            samples.append(
                {"prompt": tokenizer.decode(ids), "text": "".join(piece for _, piece in writer._write(jobs))}
            )
    return {"samples": samples} if samples else {}


def try_policy(context: TrainContext) -> dict[str, Any]:
    """The errors on some held-out chunks, and the rollouts that the settings ask for."""
    from tokenloom.train.judging import chunk_errors  # Only policies wait for the codec's compiler.

    config, metrics = context.config.rollout, {}
    if context._progress.skipped:
        return {}
    if context.rank == 0:
        examples: Any = context._task.validation_examples
        with _evaluating(context.model):
            errors = chunk_errors(_policy(context)._planner, examples, _JUDGED_CHUNKS)
        metrics = {f"val_{name}": value for name, value in errors.items()}
    return metrics | (roll_out(context, config.episodes, config.max_steps) if config.env else {})


def roll_out(context: TrainContext, episodes: int, max_steps: int | None) -> dict[str, Any]:
    """The workers share the episodes in fixed groups, so their number cannot change the result."""
    config = context.config.rollout
    options: dict[str, Any] = {"task": config.task, "robot": config.robot, "command": config.command or None}
    with _evaluating(context.model):
        policy, outcomes = _policy(context), []
        for seeds in groups(config.seed, episodes)[context.rank :: context.world_size]:
            outcomes += run_group(policy, config.env or "", seeds, json.loads(config.options), max_steps, **options)
    result = summarize(outcome for share in context._team.exchange(outcomes) for outcome in share)
    return {"rollout_score": result.score, "rollout_success": result.success_rate}


def _policy(context: TrainContext) -> Any:
    from tokenloom.infer.policy import Policy

    assert isinstance(context.model, PolicyNetwork) and context._task.translator
    return Policy(context.model, context._task.translator)


def _draw_prompt(context: TrainContext, tokenizer: Tokenizer, number: int) -> str:
    """The start of a held-out example, or of a document if one begins in it."""
    task = context._task
    examples = task.validation_examples if len(task.validation_examples) else task.examples
    ids = np.asarray(as_example(examples[derive_seed("prompt", number) % len(examples)]).ids).tolist()
    if tokenizer.eot_id in ids[:-1]:
        ids = ids[ids.index(tokenizer.eot_id) + 1 :]
    text = [token for token in ids[:_PROMPT_TOKENS] if token not in (tokenizer.eot_id, unknown_id(tokenizer))]
    return tokenizer.decode(text).strip("\N{REPLACEMENT CHARACTER}")


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train()
