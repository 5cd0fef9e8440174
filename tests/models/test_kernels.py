"""Each quicker way computes what the plain one does."""

import contextlib
import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import outcome, random_model, tiny

from tokenloom import Example, TrainConfig, load, train
from tokenloom.data.batches import collate
from tokenloom.inference.text.decoders import decode_step
from tokenloom.models import losses, onednn
from tokenloom.models.gpt.cuda_graph import fixed_step
from tokenloom.models.int8 import quantize_int8
from tokenloom.tasks import objectives
from tokenloom.trainer.orthogonalize import newton_schulz, polar_express
from tokenloom.trainer.precision import kernel_settings

WIDE = {"width": 128, "mlp_width": 1030, "vocab_size": 1031}  # Wide enough for oneDNN and for threads.
gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=gpu)]


def close(ours, theirs, tolerance=1e-4):
    torch.testing.assert_close(ours.double(), theirs.double(), rtol=0, atol=tolerance * float(theirs.abs().max()))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["gpt", "lstm"])
@pytest.mark.parametrize("chunked", [False, True])
def test_the_loss_and_its_gradient_are_those_of_stock_float64(kind, chunked, device, monkeypatch):
    monkeypatch.setattr(onednn, "_preferred", True)
    if chunked:
        monkeypatch.setattr(losses, "MAX_LOGITS", {"cpu": 1031 * 25, "gpu": 1031 * 25})
    model, generator = random_model(kind, **WIDE).to(device).train(), torch.Generator().manual_seed(0)
    ids = torch.randint(1031, (8, 17), generator=generator)
    batch = collate([Example(row.numpy(), (row % 5 > 0).numpy()) for row in ids], range(8)).to(torch.device(device))
    plain = copy.deepcopy(model).double()
    expected = F.cross_entropy(plain(batch.inputs)[0].flatten(0, 1), batch.targets.flatten(), reduction="sum")
    loss, _ = objectives.next_token(model, batch)
    (loss + expected).backward()
    close(loss.detach(), expected.detach())
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        close(ours.grad, theirs.grad, 2e-3)


def test_a_gpu_gets_deterministic_kernels_without_filled_memory_and_then_the_callers_settings(monkeypatch):
    def switches():
        return torch.are_deterministic_algorithms_enabled(), torch.utils.deterministic.fill_uninitialized_memory

    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.random, "fork_rng", contextlib.nullcontext)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    with kernel_settings(TrainConfig(threads=1), torch.device("cuda")):
        assert switches() == (True, False)
    assert switches() == (False, True)


@pytest.mark.parametrize("orthogonalize", [newton_schulz, polar_express])
def test_large_matrices_are_orthogonalized_as_small_ones_are(orthogonalize):
    matrices = torch.randn(2, 300, 128, generator=torch.Generator().manual_seed(0))
    values = torch.linalg.svdvals(orthogonalize(matrices))
    assert values.min() > 0.6 and values.max() < 1.25
    close(orthogonalize(matrices), orthogonalize(matrices.double()), 1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("int8", [False, True])
@torch.no_grad()
def test_a_quick_step_equals_the_models_own(int8, device):
    model = random_model("gpt", tied=False, **WIDE).to(device)
    if int8:
        quantize_int8(model)
    ids, step = torch.randint(1031, (3, 9), device=device), decode_step(model)
    assert step is not model
    state = model.new_state(3, 12)
    stepped = step.make_room(None, 3, 12) if device == "cuda" else model.new_state(3, 12)
    for row in range(3):  # Rows of different lengths.
        state.put(row, model(ids[row : row + 1, : row + 1], model.new_state(1, 12))[1])
        stepped.put(row, state.select([row]))
    for time in range(4, 9):
        new = ids[:, time : time + 1]
        fixed = fixed_step(model, new, torch.tensor(state.lengths, device=device)[:, None], state.entries.clone())
        expected = model(new, state)[0]
        close(step(new, stepped)[0], expected, 1e-3)
        close(fixed, expected, 1e-3)
        assert stepped.lengths == state.lengths


def test_int8_weights_are_close_to_the_saved_ones(finished_run):
    exact, rounded = (load(finished_run, int8=int8).model for int8 in (False, True))
    for ours, theirs in zip(rounded.parameters(), exact.parameters(), strict=True):
        close(ours.detach(), theirs.detach(), 0.5 / 127 + 1e-6)
    assert not torch.equal(rounded.embed_tokens.weight, exact.embed_tokens.weight)


def test_recomputing_gives_the_same_weights(finished_run, corpus, tmp_path):
    train(tiny(tmp_path, corpus, {"train.recompute": True}))
    assert outcome(tmp_path) == outcome(finished_run)


@pytest.mark.slow
def test_a_compiled_run_resumes_exactly_under_the_plain_names(finished_run, corpus, tmp_path):
    changes = {"train.compile": True, "data.packing": "documents"}
    train(tiny(tmp_path / "whole", corpus, changes))
    train(tiny(tmp_path / "broken", corpus, changes | {"stop_at": 3}))
    torch.compiler.reset()
    train(tiny(tmp_path / "broken", corpus, changes | {"workers": 2}))
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")
    assert load(tmp_path / "whole").model.state_dict().keys() == load(finished_run).model.state_dict().keys()


def test_generating_leaves_pytorchs_thread_count_alone(finished_run):
    program = (
        "import sys, torch, tokenloom; torch.set_num_threads(1); "
        "tokenloom.load(sys.argv[1], device='cpu').generate('the', max_tokens=4); print(torch.get_num_threads())"
    )
    environment = os.environ | {"NUMBA_NUM_THREADS": "2"}
    assert subprocess.check_output([sys.executable, "-c", program, finished_run], env=environment).strip() == b"1"
