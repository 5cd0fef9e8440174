"""`train` with a user's own objects."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import metrics, outcome, saved_steps, sentences, tiny

from tokenloom import Example, InputError, load, train

IDS_ONLY = {"model.vocab_size": 12, "tokenizer.kind": None}


class Bigram(torch.nn.Module):
    def __init__(self, size=12):
        super().__init__()
        self.table = torch.nn.Parameter(torch.zeros(size, size))

    def forward(self, ids, state=None, shift=None):
        return self.table[ids] + (0 if shift is None else shift[:, None]), None


class Letters:
    vocab_size, eot_id = 27, 0

    def encode(self, text):
        return [ord(letter) - 96 for letter in text]

    def decode(self, ids):
        return "".join(chr(96 + index) for index in ids)


class Augmented:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return [index % 12, random.randrange(12), int(np.random.randint(12)), int(torch.randint(12, ()))]


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=1.0)


def test_own_model_tokenizer_and_documents(tmp_path):
    config = tiny(tmp_path / "run", changes={"train.steps": 40, "optimizer.lr": 0.3, "tokenizer.kind": None})
    train(config, model=Bigram(27), tokenizer=Letters(), documents=iter(["abcdefgh"] * 40))
    with pytest.raises(InputError, match="model="):
        load(tmp_path / "run")
    assert load(tmp_path / "run", model=Bigram(27), tokenizer=Letters()).generate("c", temperature=0) == "defgh"


@pytest.mark.parametrize("micro_batch_size", [1, 2])
@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("clip", [0.0, 0.01, 100.0])
def test_a_step_is_the_clipped_gradient_of_the_mean_over_scored_tokens(tmp_path, micro_batch_size, exact, clip):
    long = np.arange(21) % 12
    examples = [
        Example([1, 2, 3], features={"shift": np.ones(12, "f4")}),
        Example(long, long > 3, {"shift": np.arange(12, dtype="f4")}),
    ]
    changes = {"train.steps": 1, "train.batch_size": 2, "train.micro_batch_size": micro_batch_size}
    changes |= {"train.exact": exact, "optimizer.clip": clip, "schedule.warmup_steps": 1}
    context = train(
        tiny(tmp_path / "run", changes=IDS_ONLY | changes), examples=examples, model=Bigram(), optimizer=sgd
    )

    table, scored = torch.zeros(12, 12, requires_grad=True), long[1:] > 3
    logits = torch.cat([table[[1, 2]], table[long[:-1][scored]] + torch.arange(12)])
    loss = F.cross_entropy(logits, torch.tensor([2, 3, *long[1:][scored]]))
    loss.backward()
    assert (context.loss, context.metrics["grad_norm"]) == pytest.approx((loss.item(), table.grad.norm().item()))
    torch.testing.assert_close(context.model.table, -table.grad * (min(1, clip / table.grad.norm()) if clip else 1))


def test_own_objective_is_trained_and_validated(tmp_path):
    def towards_three(model, batch):
        return ((model.table - 3) ** 2).mean() * len(batch.inputs), len(batch.inputs)

    config = tiny(
        tmp_path / "run", changes=IDS_ONLY | {"train.steps": 60, "optimizer.lr": 0.2, "optimizer.weight_decay": 0}
    )
    context = train(
        config, examples=[[1, 2]] * 9, validation_examples=[[1, 2]], model=Bigram(), objective=towards_three
    )
    assert metrics(tmp_path / "run")[0]["loss"] == 9 and context.metrics["val_loss"] < 0.05


def test_the_best_checkpoint_is_kept_when_no_rule_names_it(tmp_path):
    def worsening(model, batch):
        return model.table.sum() * (-1 if model.training else 1), 1

    rules = dict.fromkeys(("resume", "test", "deploy"), "latest")
    changes = {"train.steps": 4, "validation.every": 1, "schedule.kind": "cosine", "checkpoint": {"keep": 1} | rules}
    own = {"examples": [[1, 2]] * 6, "validation_examples": [[1, 2]], "objective": worsening, "optimizer": sgd}
    train(tiny(tmp_path / "run", changes=IDS_ONLY | changes), model=Bigram(), **own)
    assert saved_steps(tmp_path / "run") == [1, 4]


def test_own_optimizer_keeps_its_groups_rates_and_resumes_exactly(tmp_path, corpus):
    def optimizer(model):
        first, *rest = model.parameters()
        return torch.optim.RMSprop([{"params": [first], "lr": 0.02}, {"params": rest}], lr=0.002, momentum=0.5)

    rates = []
    train(
        tiny(tmp_path / "whole", corpus),
        optimizer=optimizer,
        callbacks=[lambda c: rates.append([g["lr"] for g in c.optimizer.param_groups])],
    )
    assert rates[:2] == [[0.01, 0.001], [0.02, 0.002]]
    for stop_at in (1, 7, None):
        train(tiny(tmp_path / "parts", corpus, {"stop_at": stop_at}), optimizer=optimizer)
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")


def test_callbacks_see_the_context_and_may_stop_the_run(tmp_path):
    seen = []

    def watch(context):
        seen.append((context.step, context.epoch, context.loss, context.rank, context.world_size))
        if context.step == 3:
            context.request_stop()

    context = train(
        tiny(tmp_path / "run", changes={"train.steps_per_epoch": 2}), documents=sentences(40), callbacks=[watch]
    )
    assert seen == [(line["step"], line["step"] // 2, line["loss"], 0, 1) for line in metrics(tmp_path / "run")]
    assert outcome(tmp_path / "run")[0] == 3 and not context.finished


def test_loader_settings_never_change_the_result_even_with_random_examples(tmp_path):
    before = random.getstate(), torch.get_rng_state(), torch.get_num_threads()
    for name, loader in {"plain": {}, "busy": {"workers": 2, "prefetch": 3, "pin_memory": False}}.items():
        train(tiny(tmp_path / name, changes=IDS_ONLY | {"loader": loader, "threads": 2}), examples=Augmented())
    assert outcome(tmp_path / "plain") == outcome(tmp_path / "busy")
    assert (random.getstate(), torch.get_num_threads()) == before[::2] and torch.equal(torch.get_rng_state(), before[1])


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ([[1, 12]], "Example 0 has an id outside"),
        ([[0.5, 1.0]], "integer ids"),
        ([], "no examples"),
        ([Example([1, 2], [True])], "scored"),
    ],
)
def test_bad_examples_are_named(tmp_path, examples, message):
    with pytest.raises(InputError, match=message):
        train(tiny(tmp_path / "run", changes=IDS_ONLY), examples=examples)


def test_each_seed_step_and_micro_batch_has_its_own_randomness(tmp_path):
    draws = []

    def objective(model, batch):
        draws.extend([random.random(), np.random.random(), torch.rand((), dtype=torch.float64).item()])
        return model.table.sum(), 1

    for seed in (0, 1):
        config = tiny(tmp_path / str(seed), changes=IDS_ONLY | {"train.steps": 3, "train.seed": seed})
        train(config, examples=[[1, 2]] * 18, model=Bigram(), objective=objective, optimizer=sgd)
    assert [len(set(draws[generator::3])) for generator in range(3)] == [2 * 3 * 3] * 3


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        ({"documents": "one text"}, "Put a single text in a list"),
        ({"documents": ["a", {"text": "b"}]}, "Document 1 must be a string"),
        ({"documents": ["a\ud800"]}, "Document 0 is not valid Unicode"),
        ({"examples": [{"input_ids": [1, 2]}] * 6}, "Example 0 must hold rows of numbers"),
        ({"examples": [Example([1, 2]), Example([1, 2], features={"shift": [1.0]})]}, "Give all the same ones"),
        ({"examples": [Example([1, 2], features={"shift": 1.0})] * 6}, "Put a single number in a list"),
    ],
)
def test_data_of_the_wrong_form_is_named(tmp_path, data, problem):
    with pytest.raises(InputError, match=problem):
        train(tiny(tmp_path, changes=IDS_ONLY if "examples" in data else {}), **data)
