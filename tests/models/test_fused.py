"""The fused CPU kernels compute what the plain network does, and keep the promises on resuming and workers."""

import copy
import math
import random

import numba
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import metrics, outcome, random_model, tiny

from tokenloom import InputError, TrainConfig, train
from tokenloom.core import scalars
from tokenloom.distributed.fixed_point import add_as_integers
from tokenloom.models import fused, layers, onednn
from tokenloom.models.fused import functions, kernels
from tokenloom.models.losses import IGNORE_INDEX, token_losses

FUSED = {"train.kernels": "fused", "model.dropout": 0.0}
SHAPES = {
    "qwen3": {},
    "qwen2": {"qk_norm": False, "qkv_bias": True, "tied": False, "kv_heads": 4, "head_width": 6},
    "several blocks of queries": {"context": 300, "kv_heads": 1},
    "yarn": {"rope_scaling": {"kind": "yarn", "factor": 2, "original_context": 8, "attention_factor": 1.2}},
}


def loss_and_gradients(model, bfloat16=False):
    """Each token has its own weight in the loss, as under DPO, and some are masked."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(50, (3, model.config.context), generator=generator)
    targets, weights = ids.roll(1).masked_fill(ids % 7 == 0, IGNORE_INDEX), torch.randn(ids.shape, generator=generator)
    with torch.autocast("cpu", enabled=bfloat16):
        if model.embed_tokens.weight.dtype == torch.float64:
            losses = F.cross_entropy(model(ids)[0].mT, targets, reduction="none")
        else:
            losses = token_losses(model, ids, targets, {})
    return losses.detach(), *torch.autograd.grad((losses * weights).sum(), list(model.parameters()))


def largest_error(ours, exact):
    return max(float((a - b).norm() / b.norm()) for a, b in zip(ours, exact, strict=True))


@pytest.mark.parametrize("keeps_probabilities", [True, False])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_loss_and_its_gradient_are_those_of_float64(shape, keeps_probabilities, monkeypatch):
    monkeypatch.setattr(functions, "_MAX_KEPT_TIME", 512 * keeps_probabilities)
    settings = TrainConfig().override({"model": SHAPES[shape]}).model
    model = random_model("gpt", **{name: getattr(settings, name) for name in SHAPES[shape]}).train()
    exact = loss_and_gradients(copy.deepcopy(model).double())
    under_autocast = largest_error(loss_and_gradients(model, bfloat16=True), exact)
    model.fused = True
    assert largest_error(loss_and_gradients(model), exact) < 3e-5
    assert 1e-3 < largest_error(loss_and_gradients(model, bfloat16=True), exact) < 2 * under_autocast


def test_exp_and_the_rounding_to_bfloat16():
    @numba.njit
    def apply(values, exponentials, rounded):
        for index in range(len(values)):
            exponentials[index] = scalars.exp(values[index])
            scalars.write(rounded, index, values[index])
        return scalars.largest(values[:100])

    values = torch.cat([torch.linspace(-69, 69, 100_000), torch.tensor([1 + 2**-8, 1 + 3 * 2**-8])])
    exponentials, rounded = torch.empty_like(values), torch.empty(len(values), dtype=torch.int16)
    assert apply(values.numpy(), exponentials.numpy(), rounded.numpy()) == values[99]
    torch.testing.assert_close(exponentials.double(), values.double().exp(), rtol=3e-7, atol=0)
    assert torch.equal(rounded.view(torch.bfloat16), values.bfloat16())


@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.parametrize(
    "name", ["layers.0.self_attn.k_proj.weight", "layers.1.mlp.gate_proj.weight", "lm_head.weight"]
)
def test_a_weight_that_is_not_a_number_shows_in_the_gradient(name, bfloat16):
    model = random_model("gpt", tied=False).train()
    model.fused, model.get_parameter(name).data[3, 3] = True, math.nan
    assert not all(each.isfinite().all() for each in loss_and_gradients(model, bfloat16)[1:])


ROW, ROWS, PAIRS, TABLE, QKV, HEAD = (16,), (1, 16), (1, 32), (1, 8), (1, 1, 1, 16), (1, 1, 1, 1, 16)
SMALL = np.float32(0.3)
KERNEL_ARGUMENTS = {  # A tuple is the shape of a random array.
    "rms_norm": [ROWS, ROW, SMALL, ROWS],
    "rms_norm_backward": [ROWS, ROW, SMALL, ROWS, ROWS, ROWS, ROW],
    "rotate_heads": [QKV, 0, ROW, SMALL, TABLE, TABLE, HEAD],
    "rotate_heads_backward": [QKV, 0, ROW, SMALL, TABLE, TABLE, HEAD, QKV, ROW],
    "causal_softmax": [(1, 1, 16), 1, SMALL],
    "softmax_backward": [(1, 1, 16), (1, 1, 16), SMALL],
    "swiglu": [PAIRS, ROWS],
    "swiglu_backward": [PAIRS, ROWS, PAIRS],
}


def bits_amid(clutter, name, arguments):
    """Shuffle the heap, call a kernel on copies of its arguments, and give their bytes."""
    clutter += [torch.empty(random.randint(1, 40)) for _ in range(3)]
    if len(clutter) > 50:
        clutter[:] = random.sample(clutter, random.randint(0, 40))
    copies = [each.clone().numpy() if torch.is_tensor(each) else each for each in arguments]
    getattr(kernels, name)(*copies)
    return b"".join(each.tobytes() for each in copies if isinstance(each, np.ndarray))


@pytest.mark.parametrize("name", KERNEL_ARGUMENTS)
def test_the_bits_of_a_kernel_do_not_depend_on_where_its_arrays_lie(name):
    """Arrays that happen to be neighbours on the heap send a compiled loop down its scalar path."""
    clutter = []
    for _ in range(4):
        arguments = [torch.randn(each) if isinstance(each, tuple) else each for each in KERNEL_ARGUMENTS[name]]
        assert len({bits_amid(clutter, name, arguments) for _ in range(1500)}) == 1


def test_one_pass_adds_a_gradient_as_pytorch_does_and_finds_its_peak():
    gradient, total = torch.randn(1001) * torch.logspace(-12, 6, 1001), np.full(1001, 5)
    for overwrite, times in ((True, 1), (False, 2)):
        assert add_as_integers(gradient.numpy(), np.float32(2**30), total, overwrite) == gradient.abs().max()
        assert total.tolist() == (times * (gradient * 2.0**30).long()).tolist()
    gradient[7] = math.nan
    assert math.isnan(add_as_integers(gradient.numpy(), np.float32(2**30), total, True))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_fused_run_has_the_same_bytes_however_it_is_run_and_learns_as_a_plain_one(tmp_path, corpus, precision):
    changes = FUSED | {"train.precision": precision, "data.packing": "documents"}
    context = train(tiny(tmp_path / "whole", corpus, changes))
    train(tiny(tmp_path / "broken", corpus, changes | {"stop_at": 3, "train.recompute": True}))
    train(tiny(tmp_path / "broken", corpus, changes | {"workers": 2 if precision == "bfloat16" else 1}))
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")
    train(tiny(tmp_path / "plain", corpus, changes | {"train.kernels": "plain"}))
    ours, plain = ([line["loss"] for line in metrics(tmp_path / name)] for name in ("whole", "plain"))
    assert ours != plain and ours == pytest.approx(plain, abs=1e-3 if precision == "float32" else 0.02)
    assert context.model.double()(torch.tensor([[1]]))[0].dtype == torch.float64  # The caller gets a plain network.


def test_a_resume_under_other_kernels_says_so(tmp_path, corpus, monkeypatch, caplog):
    train(tiny(tmp_path, corpus, FUSED | {"stop_at": 2}))
    train(tiny(tmp_path, corpus, FUSED | {"stop_at": 4}))
    assert "bits may now differ" not in caplog.text
    monkeypatch.setattr(fused, "VERSION", 99)
    train(tiny(tmp_path, corpus, FUSED))
    assert "fused kernels 99" in caplog.text and "bits may now differ" in caplog.text


@pytest.mark.parametrize("changes", [{"model.dropout": 0.1}, {"model.kind": "lstm"}, {"train.compile": True}])
def test_what_the_fused_kernels_lack_is_refused(tmp_path, corpus, changes):
    with pytest.raises(InputError, match=r"Use --train\.kernels plain"):
        train(tiny(tmp_path, corpus, FUSED | changes))


@pytest.mark.skipif(not onednn.works(), reason="this build of PyTorch has no oneDNN")
@pytest.mark.parametrize("changed", [None, lambda x, weight: x @ weight.T, lambda x, weight, *_: x @ weight.T + 1])
def test_onednn_is_used_where_it_is_preferred_and_as_long_as_its_operator_is_the_same(changed, monkeypatch, request):
    calls, operator = [], changed or torch.ops.mkldnn._linear_pointwise
    monkeypatch.setattr(
        torch.ops.mkldnn, "_linear_pointwise", lambda *args: calls.append(len(args[0])) or operator(*args)
    )
    onednn.works.cache_clear()
    request.addfinalizer(onednn.works.cache_clear)
    x, weight = torch.randn(2, 128, 128)
    for preferred in (False, True):
        with onednn.preferring(preferred):
            torch.testing.assert_close(layers.linear(x, weight), x @ weight.T, atol=1e-4, rtol=0)
        assert (128 in calls) == (preferred and changed is None)
