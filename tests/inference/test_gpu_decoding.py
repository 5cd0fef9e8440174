"""The decoding path of a GPU, on the CPU. All of it runs here but the capture of a CUDA graph."""

import random

import pytest
import torch
import torch.nn.functional as F
from helpers import random_model

from tokenloom import InputError, load
from tokenloom.inference.text import batcher
from tokenloom.inference.text.decoders import CachedDecoder
from tokenloom.inference.text.sampling import Sampling, sample_on_device, sample_on_host
from tokenloom.models.gpt import cuda_graph
from tokenloom.models.gpt.network import GPT, attend_folded

CPU = torch.device("cpu")
SAMPLINGS = [
    Sampling(0),
    Sampling(1),
    Sampling(0.7, 5),
    Sampling(2, None, 0.8),
    Sampling(1, 9, 0.5),
    Sampling(1, 99, 1),
]


@pytest.fixture
def captures(monkeypatch):
    """The captured steps. Like a graph, each runs once as it is captured, and then always writes to one tensor."""
    captured = []

    def capture(forward):
        captured.append(forward)
        output = forward()
        return lambda: output.copy_(forward())

    monkeypatch.setattr(cuda_graph, "Capture", lambda device: capture)
    monkeypatch.setattr(cuda_graph, "_MIN_CAPACITY", 8)
    return captured


@torch.no_grad()
def test_slots_give_the_logits_of_eager_decoding_as_rows_join_leave_and_outgrow_the_context(captures):
    model, rng, rows = random_model("gpt", context=20), random.Random(0), 0
    slotted, eager = CachedDecoder(model, cuda_graph.CudaGraphStep(model), CPU), CachedDecoder(model, model, CPU)
    for step in range(120):
        if not rows or rng.random() < 0.2:
            # Prompts share their start, so that a lone one reuses the cache.
            prompts = [[1, 2, *rng.choices(range(50), k=rng.randint(1, 3))] for _ in range(rng.randint(1, 2))]
            for decoder in (slotted, eager):
                decoder.add(prompts, 2 + step // 4, keep=bool(rows))
            rows += len(prompts)
        tokens = {row: rng.randrange(50) for row in range(rows) if rng.random() < 0.85}
        if rows := len(tokens):
            for decoder in (slotted, eager):
                decoder.advance(tokens)
        torch.testing.assert_close(slotted.logits, eager.logits, atol=1e-4, rtol=1e-4)
    assert captures


@torch.no_grad()
def test_joining_and_leaving_neither_captures_again_nor_moves_the_cache(captures):
    model = random_model("gpt")
    decoder = CachedDecoder(model, cuda_graph.CudaGraphStep(model), CPU)
    decoder.add([[1], [2], [3], [4]], 7, keep=False)
    for _ in range(5):
        decoder.advance({1: 5, 2: 6, 3: 7})
        decoder.add([[8]], 7, keep=True)
    assert sorted(len(step.args[1]) for step in captures) == [3, 4]
    assert {step.args[3].data_ptr() for step in captures} == {decoder._state.entries.data_ptr()}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_slots_and_device_sampling_give_the_text_of_the_plain_path(finished_run, captures, monkeypatch, dtype):
    loaded, prompts = load(finished_run, device="cpu", dtype=dtype), ["a", "the cat", "a", "old"]
    options = {"seed": 1, "stop": "e", "max_tokens": 25}
    monkeypatch.setattr(GPT, "fast_decode_step", lambda model: None)
    expected = loaded.generate(prompts, **options)
    monkeypatch.setattr(GPT, "fast_decode_step", lambda model: cuda_graph.CudaGraphStep(model))
    monkeypatch.setattr(batcher, "sample_on_host", sample_on_device)
    assert loaded.generate(prompts, **options) == expected and len(set(map(len, expected))) > 1
    assert {step.args[3].dtype for step in captures} == {getattr(torch, dtype)}


def test_the_device_draws_what_the_host_does_alone_and_among_other_samplers():
    def second_best(logits, generator):
        return logits.topk(2).indices[1]

    def samplers(rows):
        return {row: ([*SAMPLINGS, second_best][row % 7], torch.Generator().manual_seed(row)) for row in rows}

    logits = 2 * torch.randn(210, 40, generator=torch.Generator().manual_seed(0))
    logits[:, ::7] = -torch.inf
    expected = sample_on_host(logits, samplers(range(1, 210)))
    assert sample_on_device(logits, samplers(range(1, 210))) == expected
    assert all(sample_on_device(logits, samplers([row])) == {row: expected[row]} for row in range(1, 15))


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_device_sampling_reads_nothing_back_and_refuses_nan(sampling):
    assert sampling.choose(torch.empty(2, 40, device="meta"), [torch.Generator()] * 2).shape == (2,)
    with pytest.raises(InputError, match="not numbers"):
        sample_on_device(torch.full((1, 40), torch.nan), {0: (sampling, torch.Generator())})


@pytest.mark.parametrize("time", [1, 3])
def test_folded_heads_attend_as_grouped_ones_do(time):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(2, *shape, 8, generator=generator) for shape in [(6, time), (2, 7), (2, 7)])
    mask = torch.arange(7) <= (torch.tensor([[1], [4]]) + torch.arange(time))[:, None, :, None]
    expected = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, enable_gqa=True)
    torch.testing.assert_close(attend_folded(q, k, v, mask), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_off_the_cpu_attention_is_called_as_a_fused_kernel_takes_it(monkeypatch, dtype):
    """FlashAttention takes grouped heads, but no mask and no float32. The memory-efficient kernel is the reverse."""
    model, masked = random_model("gpt", layers=1).to("meta", dtype), []

    def attention(q, k, v, attn_mask=None, **options):
        assert q.dtype == k.dtype == v.dtype == dtype
        assert q.shape[1] == k.shape[1] or (attn_mask is None and dtype == torch.bfloat16)
        masked.append(attn_mask is not None)
        return q

    monkeypatch.setattr(F, "scaled_dot_product_attention", attention)
    state = model.new_state(2, 12)
    for time in (5, 1, 3):
        model(torch.zeros(2, time, dtype=torch.int64, device="meta"), state)
    assert masked == [False, True, True]
