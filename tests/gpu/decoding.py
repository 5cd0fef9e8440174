"""The fast decoding step, which is a CUDA graph on a GPU, against eager decoding.

Greedy text is no test in bfloat16, where rounding decides a near tie and the texts then part for good. So both sides
are fed the same tokens, and their logits are compared with those of eager decoding in float32.
"""

import random
from pathlib import Path
from unittest import mock

import torch
from cases import configure

from tokenloom import load, train
from tokenloom.inference.text.generator import TextGenerator
from tokenloom.inference.text.sampling import Sampling

CONTEXT = 512
# For each row: the step at which it joins, the length of its prompt, and its new tokens. Rows leave from the front and
# the middle, and later ones take their places. The cache must grow in both directions, and the last row outlasts the
# context.
ROWS = [
    (0, 3, 6),
    (0, 9, 30),
    (0, 1, 12),
    (4, 5, 4),
    (9, 20, 50),
    (10, 2, 25),
    (10, 7, 9),
    (14, 250, 12),
    (28, 500, 20),
]
SAMPLINGS = [{"temperature": 0}, {"temperature": 1}, {"temperature": 0.8, "top_k": 5}, {"temperature": 1, "top_p": 0.7}]
FLOAT32_ERROR = 1e-3  # As a share of the logits' spread.
BFLOAT16_FACTOR = 3  # How many times as far from float32 as eager decoding is.


def graphed(dtype, device, folder):
    run = _new_run(device, folder)
    exact, _ = _decode(_scrambled(run, device, "float32"), fast=False)
    loaded = _scrambled(run, device, dtype)
    eager, steps = _decode(loaded, fast=False)
    with _counting("replay") as replays, _counting("capture_begin") as captures:
        fast, _ = _decode(loaded, fast=True)

    eager_error, error = (float(_errors(logits, exact).max()) for logits in (eager, fast))
    limit = max(FLOAT32_ERROR, BFLOAT16_FACTOR * eager_error)
    summary = f"{len(exact)} tokens, at most {error:.1e} from float32, where eager decoding is {eager_error:.1e}"
    assert limit < 0.5, f"Eager decoding is itself far from float32: {summary}."
    assert error <= limit, f"The fast step differs: {summary}."
    if device == "cuda":
        # The first logits come from the prefill, and each later step must be a replay.
        assert replays.call_count >= steps - 1, f"A graph ran in only {replays.call_count} of {steps - 1} steps."
        return f"{summary}; {replays.call_count} replays of {captures.call_count} graphs"
    assert dtype != "float32" or error > 0, "The logits are eager decoding's to the bit, so the fast step did not run."
    return summary


def sampling(device, folder):
    """The built-in sampling, which runs on the device, against the same as a user's sampler, which runs on the host."""
    loaded, prompts = _scrambled(_new_run(device, folder), device, "float32"), ["the", "a cat", "the old red house"]
    for options in SAMPLINGS:
        texts = loaded.generate(prompts, max_tokens=20, seed=0, **options)
        expected = loaded.generate(prompts, max_tokens=20, seed=0, sampler=Sampling(**options).__call__)
        assert any(expected) and texts == expected, f"With {options}, it wrote {texts} for {expected}."
    return f"the host's text in {len(SAMPLINGS)} ways of sampling"


def _new_run(device, folder):
    config = configure("gpt", device, Path(folder)).override({"model.context": CONTEXT, "stop_at": 1})
    train(config)
    return config.out


def _scrambled(run, device, dtype):
    """The run's model with random matrices, which make every cached token matter. They are the same in each dtype."""
    loaded, generator = load(run, device=device, dtype=dtype), torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in loaded.model.parameters():
            values = torch.randn(parameter.shape, generator=generator) / parameter.shape[-1] ** 0.5
            parameter.copy_(values.bfloat16() if parameter.ndim == 2 else torch.ones_like(values))
    return loaded


def _decode(loaded, fast):
    """The logits that each row was to sample from, as (tokens, vocabulary), and the number of steps."""
    generator = TextGenerator(loaded.model, loaded.tokenizer, loaded.context, fast=fast)
    letters, rng = loaded.tokenizer.encode("the cat follows a bird"), random.Random(0)
    seen, waiting = [], []
    for joins, prompt_length, new_tokens in ROWS:
        prompt, script = rng.choices(letters, k=prompt_length), rng.choices(letters, k=new_tokens)
        seen.append([])
        (generation,) = generator.generations([prompt], max_tokens=new_tokens, sampler=_scripted(script, seen[-1]))
        waiting.append((joins, generation))
    batcher, step = generator.new_batcher(), 0
    while batcher.active or step == 0:
        if joining := [generation for joins, generation in waiting if joins == step]:
            batcher.add(joining)
        batcher.step()
        step += 1
    assert [len(row) for row in seen] == [new_tokens for *_, new_tokens in ROWS], "A row ended early or late."
    return torch.stack([logits for row in seen for logits in row])[:, sorted(set(letters))], step


def _scripted(tokens, seen):
    def sample(logits, generator):
        seen.append(logits.float().cpu().clone())
        return tokens[len(seen) - 1]

    return sample


def _errors(logits, exact):
    """For each token, the root mean square of the differences, as a share of the logits' spread."""
    return (logits - exact).square().mean(1).sqrt() / exact.std()


def _counting(method):
    """Count the calls of a method of every CUDA graph."""
    graph = torch.cuda.CUDAGraph
    return mock.patch.object(graph, method, autospec=True, side_effect=getattr(graph, method))
