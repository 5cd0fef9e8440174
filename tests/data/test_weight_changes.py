"""A mixture whose weights change at given steps."""

from fractions import Fraction

import numpy as np
import pytest
from helpers import outcome, sentences, tiny, write_jsonl
from processes import family, kill, running, steps_logged, wait_until
from shown import save

from tokenloom import InputError, TrainConfig, train
from tokenloom.core.toml import to_toml
from tokenloom.data.order.plan import Mixture, Plan

COUNTS = (7, 100, 30)
PHASES = [(0, [0.6, 0.4, 0]), (11, [0, 0.3, 0.7]), (12, [1, 0, 0]), (29, [1, 1, 1])]


def plans():
    return [Plan(count, 1, seed=count) for count in COUNTS]


def by_source(batches):
    indices, edges = np.concatenate(batches), np.cumsum([0, *COUNTS])
    return [indices[(edges[n] <= indices) & (indices < edges[n + 1])] - edges[n] for n in range(len(COUNTS))]


@pytest.mark.parametrize("batch_size", [5, None])
def test_each_source_goes_on_where_it_was_at_its_new_share(batch_size):
    mixture, size = Mixture(plans(), PHASES, batch_size), batch_size or 1
    batches = [mixture.batch(step) for step in range(200)]
    assert {len(batch) for batch in batches} == {size}
    for plan, drawn in zip(plans(), by_source(batches), strict=True):
        alone = plan.stream(0, len(drawn)) if batch_size else [plan.batch(step)[0] for step in range(len(drawn))]
        assert drawn.tolist() == list(alone)
    for (start, weights), stop in zip(PHASES, [11, 12, 29, 200], strict=True):
        for weight, drawn in zip(weights, by_source(batches[start:stop]), strict=True):
            assert abs(len(drawn) - (stop - start) * size * weight / sum(weights)) < (1 if weight else 1e-9)


def test_one_phase_has_the_order_of_a_plain_mixture():
    mixture = Mixture(plans(), [(0, [0.6, 0.1, 0.3])], 5)
    for steps in range(1, 30):
        first = int(5 * steps * Fraction(3, 5) + Fraction(1, 2))
        second = int((5 * steps - first) * Fraction(1, 4) + Fraction(1, 2))
        drawn = by_source([mixture.batch(step) for step in range(steps)])
        assert list(map(len, drawn)) == [first, second, 5 * steps - first - second]


@pytest.fixture
def mixed(tmp_path):
    """The settings of a run in which a source of long texts starts with no weight."""
    short = write_jsonl(tmp_path / "short.jsonl", [text[:4] for text in sentences(100)])
    long = write_jsonl(tmp_path / "long.jsonl", [text * 9 for text in sentences(20, seed=1)])

    def settings(out, changes, more=None):
        later = [{"step": step, "weight": weight} for step, weight in changes.items()]
        mix = [{"path": short}, {"path": long, "weight": 0, "weight_changes": later}]
        return tiny(tmp_path / out, None, {"data.mix": mix} | (more or {}))

    return settings


@pytest.mark.parametrize("more", [{}, {"data.packing": "documents", "train.steps": None, "train.tokens": 200}])
def test_changes_yet_to_come_may_be_added_or_altered(mixed, tmp_path, more):
    train(mixed("planned", {2: 1, 4: 9}, more))
    train(mixed("run", {}, more | {"stop_at": 2}))
    train(mixed("run", {2: 1, 5: 2}, more | {"stop_at": 4}))
    for past in ({2: 2}, {3: 1}, {2: 1, 3: 9}, {}):
        with pytest.raises(InputError, match=r"data\.mix: .*weight 0\.0, then 1\.0 after step 2'\] -> "):
            train(mixed("run", past, more))
    train(mixed("run", {2: 1, 4: 9}, more))
    assert outcome(tmp_path / "run") == outcome(tmp_path / "planned")
    train(mixed("later", {2: 1, 5: 9}, more))
    planned, later = (
        [line["loss"] for line in outcome(tmp_path / out)[2] if "loss" in line] for out in ("run", "later")
    )
    assert planned[:4] == later[:4] and planned[4:] != later[4:]


def test_what_a_mixture_never_reaches_is_named(mixed, caplog):
    train(mixed("late", {2: 1, 8: 0}, {"stop_at": 1}))
    assert "after step 8 have no effect" in caplog.text and "not trained on" not in caplog.text
    dropping = {"data.packing": "documents", "train.remainder": "drop", "train.batch_size": 4}
    train(mixed("never", {}, dropping | {"stop_at": 1}))
    assert "source long of data.mix is not trained on" in caplog.text
    assert "examples of short are dropped" in caplog.text


def test_a_source_that_the_context_empties_is_named(tmp_path):
    prompts = {"short": "a", "long": "a" * 99}
    paths = [save(tmp_path / f"{name}.jsonl", [{"prompt": text, "output": "b"}] * 9) for name, text in prompts.items()]
    with pytest.raises(InputError, match=r"Source 2 of data\.mix .* model\.context"):
        train(tiny(tmp_path / "run", None, {"data.mix": [{"path": path} for path in paths], "model.context": 40}))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"weight": 0}, "Every weight of data.mix is 0 at the start"),
        ({"weight_changes": [{"step": "1k", "weight": 0}]}, "is 0 after step 1000"),
        ({"weight_changes": [{"step": 5, "weight": -1}]}, "is negative"),
        ({"weight_changes": [{"step": 5, "weight": 1}, {"step": 5, "weight": 2}]}, "must increase"),
        ({"weight_changes": [{"step": 0, "weight": 1}]}, "from 1"),
        ({"column": "a", "answer_column": "b"}, "is for plain text"),
        ({"weight_changes": [{"step": 5}]}, "weight_changes.weight is missing"),
    ],
)
def test_mistakes(source, message):
    with pytest.raises(InputError, match=message):
        TrainConfig().override({"data.mix": [{"path": "a"} | source]})


@pytest.mark.slow
def test_a_killed_run_of_two_workers_ends_as_one_worker_does(mixed, tmp_path):
    changes, more = {20: 3, 60: 0, 200: 1}, {"train.steps": 400, "validation.every": 50, "checkpoint.every": 7}
    train(mixed("whole", changes, more))
    (tmp_path / "run.toml").write_text(to_toml(mixed("run", changes, more | {"workers": 2})))
    with running(tmp_path / "log", "train", tmp_path / "run.toml") as process:
        wait_until(lambda: steps_logged(tmp_path / "run") > 65)
        kill(family(process))
    assert steps_logged(tmp_path / "run") < 400
    train(mixed("run", changes, more))
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")
