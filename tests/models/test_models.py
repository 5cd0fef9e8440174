import pytest
import torch
from helpers import random_model

from tokenloom import InputError, ModelConfig
from tokenloom.core.registry import MODEL_FAMILIES
from tokenloom.models.build import build_model
from tokenloom.models.family import count_parameters, get_family, resolve_model

IDS = torch.randint(50, (3, 12), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("tied", [True, False])
def test_the_gpt_is_qwen3(tied):
    from transformers import Qwen3Config, Qwen3ForCausalLM

    ours = random_model("gpt", tied=tied, head_width=12, mlp_width=40, rope_base=500.0)
    shape = {"hidden_size": 32, "intermediate_size": 40, "head_dim": 12, "num_hidden_layers": 2, "vocab_size": 50}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "rope_theta": 500.0}
    theirs = Qwen3ForCausalLM(Qwen3Config(**shape, **heads, tie_word_embeddings=tied)).eval()
    weights = {name if "lm_head" in name else f"model.{name}": value for name, value in ours.state_dict().items()}
    theirs.load_state_dict({"lm_head.weight": ours.embed_tokens.weight} | weights)
    torch.testing.assert_close(ours(IDS)[0], theirs(IDS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["gpt", "lstm"])
@pytest.mark.parametrize("prompt", [1, 7])
@torch.no_grad()
def test_cached_logits_equal_full_logits(kind, prompt):
    model = random_model(kind)
    state, pieces = model.new_state(3, 12), []
    for ids in IDS.split([prompt, 2, *[1] * (10 - prompt)], dim=1):
        logits, state = model(ids, state)
        pieces.append(logits)
    torch.testing.assert_close(torch.cat(pieces, 1), model(IDS)[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["gpt", "lstm"])
@pytest.mark.parametrize("tied", [True, False])
def test_parameters_are_counted_without_building(kind, tied):
    model = random_model(kind, tied=tied, layers=3, embedding_width=10, head_width=6)
    assert count_parameters(model.config) == sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize("kind", [kind for kind in MODEL_FAMILIES if get_family(kind).sizes])
def test_named_sizes_are_near_their_names(kind):
    for size, vocab_size in zip(get_family(kind).sizes, [1024, 4096, 8192, 16384, 32768, 32768, 32768], strict=True):
        named = float(size.replace("m", "e6").replace("b", "e9"))
        assert count_parameters(resolve_model(ModelConfig(kind, size, vocab_size=vocab_size))) == pytest.approx(
            named, 0.2
        )


def test_weights_depend_on_the_seed_alone_and_leave_the_random_state():
    config, before = ModelConfig(layers=1, width=8, vocab_size=9), torch.get_rng_state()
    first, again, other = (build_model(config, seed).embed_tokens.weight for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"width": 30, "heads": 4}, "must be a multiple of model.heads"),
        ({"width": 12, "heads": 4}, "even width"),
        ({"heads": 4, "kv_heads": 3}, "must divide"),
        ({"layers": 0}, "model.layers must be an integer of at least 1"),
        ({"dropout": 1.0}, "model.dropout"),
        ({"width": 2**20}, "the limit is"),
    ],
)
def test_impossible_sizes_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        resolve_model(ModelConfig(**settings))
