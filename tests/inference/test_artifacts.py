"""Both kinds of checkpoint, of both models, in both forms, compared by their logits."""

import pytest
import torch
from helpers import tiny

from tokenloom import InputError, load, load_artifact, save_weights, train


@pytest.fixture(scope="module", params=["gpt", "lstm"])
def trained(request, tmp_path_factory, corpus):
    run = tmp_path_factory.mktemp("artifacts") / "run"
    context = train(tiny(run, corpus, {"model.kind": request.param}))
    save_weights(context.model, run / "alone.safetensors")
    return run, context


@pytest.mark.parametrize("form", ["training", "inference"])
@pytest.mark.parametrize("kind", ["full", "weights and config.toml", "weights and objects", "weights by a rule"])
def test_every_combination(trained, kind, form):
    run, context = trained
    path, options = {
        "full": (run, {}),
        "weights and config.toml": (run / "alone.safetensors", {"settings": run / "config.toml"}),
        "weights and objects": (
            run / "alone.safetensors",
            {"settings": context.config.model, "tokenizer": context.tokenizer},
        ),
        "weights by a rule": (run, {"rule": "alone.safetensors"}),
    }[kind]
    artifact = load_artifact(path, form, **options)
    ids = torch.tensor([artifact.tokenizer.encode(text) for text in ("the cat sees a d", "a red bird hides")])
    assert ids[0].tolist() == context.tokenizer.encode("the cat sees a d") and ids.shape == (2, 16)
    model, whole = artifact.model, context.model.eval()(ids)[0].detach()
    assert all(p.requires_grad == (form == "training") for p in model.parameters())
    assert all(module.training == (form == "training") for module in model.modules())

    if form == "training":
        torch.testing.assert_close(model.state_dict(), context.model.state_dict(), atol=0, rtol=0)
        torch.testing.assert_close(model.eval()(ids)[0], whole)
    elif artifact.settings.kind == "gpt":
        for length in range(1, 17):
            torch.testing.assert_close(model(ids[:, :length]), whole[:, :length])
        with pytest.raises(InputError, match="17 tokens do not fit"):
            model(ids[:, [0] * 17])
    else:
        hidden = cell = torch.zeros(2, 2, 16)
        for time in range(16):
            logits, hidden, cell = model(ids[:, time], hidden, cell)
            torch.testing.assert_close(logits, whole[:, time])
        torch.testing.assert_close(model(ids), (logits, hidden, cell))


def test_weights_alone_say_what_they_lack(trained):
    run, context = trained
    with pytest.raises(InputError, match="settings="):
        load(run / "alone.safetensors")
    with pytest.raises(InputError, match="tokenizer="):
        load(run / "alone.safetensors", settings=context.config.model)
