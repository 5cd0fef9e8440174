from itertools import islice

import numpy as np
import pytest
import torch
from robots import demonstration, tiny_policy, write_episodes

from tokenloom import InputError, load, train
from tokenloom.actions import ActionSpace, Component
from tokenloom.actions.geometry.paths import Geometry
from tokenloom.data.batches import collate
from tokenloom.data.robot.dataset import RobotDataset
from tokenloom.data.store import Store
from tokenloom.inference.policy.action_sampler import ActionSampler, ChunkQuery, LazyChunk
from tokenloom.inference.policy.consensus import ConsensusChunk

STATES = demonstration(np.random.default_rng(5))[0]


@pytest.fixture
def policy(policy_run):
    policy = load(policy_run)
    policy.temperature = 1.0
    policy.reset(seed=[0])
    return policy


@pytest.fixture
def queries(monkeypatch):
    """Every query that an action sampler is given."""
    seen, sample = [], ActionSampler.sample
    monkeypatch.setattr(ActionSampler, "sample", lambda self, new, heat: seen.extend(new) or sample(self, new, heat))
    return seen


@pytest.mark.parametrize(
    "changes",
    [{}, {"model.kind": "lstm"}, {"policy.cursor": False, "policy.motion_embeddings": False, "robot.order": 2}],
    ids=str,
)
def test_acting_gives_the_network_what_training_did(changes, episodes, tmp_path):
    train(tiny_policy(tmp_path, episodes, changes))
    sampler, examples = load(tmp_path)._sampler, RobotDataset(Store.open(tmp_path / "data"), "train")
    for index in (0, 1, 7):
        sample, batch, logits, given = examples.sample(index), collate(examples, [index]), [], []
        expected = sampler.network(batch.inputs, **batch.features)[0][0, -len(sample.tokens) :]

        def force(ids, cache, seen, features, logits=logits, given=given, tokens=sample.tokens):
            scores, cache = ActionSampler.logits(sampler, ids, cache, seen, features)
            given.append({name: torch.from_numpy(values) for name, values in (features | {"ids": ids}).items()})
            logits.append(torch.tensor(scores[0]))
            scores[0, tokens[len(logits) - 1]] = 1e9
            return scores, cache

        sampler.logits = force
        sampler.sample([ChunkQuery(sample.observation, sample.start, None)], 0)[0].frames(6)
        torch.testing.assert_close(torch.stack(logits), expected, atol=1e-4, rtol=0)
        assert torch.equal(torch.cat([call["ids"] for call in given], dim=1), batch.inputs)
        for name, trained in batch.features.items():  # A feature that a decoding step leaves out counts as zeros.
            acted = [call.get(name, torch.zeros_like(trained[:, :1])) for call in given]
            assert torch.equal(torch.cat(acted, dim=1), trained)


def test_act_plan_and_stream_agree(policy_run):
    # These states do not follow the commands, and only `act` would see that at every frame.
    policy = load(policy_run, temperature=1.0, limits={"safety": False})
    policy.reset(seed=[0])
    acted = [policy.act(state) for state in STATES[:9]]
    for take in (lambda s: policy.plan(s)[:3], lambda s: list(islice(policy.stream(s), 3))):
        policy.reset(seed=[0])
        frames = []
        for frame, state in enumerate(STATES[:9]):
            frames.extend(take(state)) if frame % 3 == 0 else policy.observe(state)
        assert np.array_equal(frames, acted)


def test_each_plan_sees_the_latest_frames_and_draws_anew(policy, queries):
    for state in STATES[:7]:
        policy.act(state)
    assert [q.observation.states.tolist() for q in queries] == [
        STATES[a:b].tolist() for a, b in ((0, 1), (2, 4), (5, 7))
    ]
    policy.reset(seed=0)
    assert len({policy.plan(STATES[0], executed=0).tobytes() for _ in range(4)}) == 4


def test_the_temperature_divides_the_logits(policy):
    def chunks(temperature, factor):
        policy.temperature = temperature
        policy.reset(seed=0)

        def scaled(*arguments):
            logits, cache = ActionSampler.logits(policy._sampler, *arguments)
            return factor * logits, cache

        policy._sampler.logits = scaled
        return policy.plan(STATES)

    assert np.array_equal(chunks(0.25, 1), chunks(1, 4)) and not np.array_equal(chunks(0.25, 1), chunks(1, 1))


def test_it_decodes_no_further_than_it_is_asked(policy):
    calls, logits = [], policy._sampler.logits
    policy._sampler.logits = lambda *arguments: calls.append(1) or logits(*arguments)
    policy.reset(seed=0)
    stream = policy.stream(STATES)
    next(stream)
    first = len(calls)
    assert len(list(stream)) == 5 and 0 < first < len(calls)


def test_the_first_action_waits_for_only_one_more_frame(policy, monkeypatch):
    asked, frames = [], LazyChunk.frames
    monkeypatch.setattr(LazyChunk, "frames", lambda chunk, count: asked.append(count) or frames(chunk, count))
    list(policy.stream(STATES[0]))
    assert policy.smooth and asked == [2, 4, 6, 6, 6, 6]


def test_a_consensus_is_smoothed_with_the_frames_that_it_has_decoded_anyway(policy, monkeypatch):
    asked, frames = [], ConsensusChunk.frames
    monkeypatch.setattr(ConsensusChunk, "frames", lambda chunk, count: asked.append(count) or frames(chunk, count))
    policy.samples, policy.execute = 4, 4
    list(policy.stream(STATES[0]))
    assert asked == [4, 4, 6, 6, 6, 6]


def test_the_boundary_is_that_of_the_executed_prefix(episodes, tmp_path, queries):
    train(tiny_policy(tmp_path, episodes, {"robot.order": 2, "policy.temperature": 2.0}))
    policy = load(tmp_path, smooth=False, limits={"safety": False})
    policy.reset(seed=1)
    chunk = policy.plan(STATES[0])
    assert queries[-1].start.points.tolist() == [STATES[0, :2].tolist()] and not queries[-1].start.steps.any()
    policy.plan(STATES[1], executed=4)
    assert queries[-1].start.points[0] == pytest.approx(chunk[3])
    assert queries[-1].start.steps.any() and queries[-1].start.steps[0] * 0.02 == pytest.approx(
        chunk[3] - chunk[2], rel=0.01
    )
    assert len(queries[-1].observation.states) == 1  # The frames between were not shown.


def test_without_matching_states_it_needs_a_command(tmp_path, queries):
    rng = np.random.default_rng(0)
    episodes = [(states[:, 2:], actions) for states, actions in (demonstration(rng) for _ in range(5))]
    train(tiny_policy(tmp_path / "run", write_episodes(tmp_path / "a.jsonl", episodes)))
    policy = load(tmp_path / "run")
    with pytest.raises(InputError, match=r"reset\(command="):
        policy.act([0, 0])
    policy.reset(command=[0.5, -0.5])
    policy.act([0, 0])
    assert queries[-1].start.points.tolist() == [[0.5, -0.5]]


def test_a_batch_acts_as_its_rows_do_alone_and_can_reset_one(policy):
    alone = []
    for seed in (3, 4):
        policy.reset(seed=[seed])
        alone.append([policy.act(state * seed / 4) for state in STATES[:5]])
    policy.reset(seed=[3, 9])
    policy.act([STATES[0] * 0.75, STATES[5]])
    policy.reset(seed=[4], rows=[1])
    together = np.array([policy.act([STATES[t + 1] * 0.75, STATES[t]]) for t in range(4)])
    assert np.allclose(together[:, 0], alone[0][1:]) and np.allclose(together[:, 1], alone[1][:4])
    with pytest.raises(InputError, match="2 rows"):
        policy.act(STATES[0])


def test_even_wild_samples_keep_to_the_steps_of_the_data_and_the_limits(episodes, tmp_path):
    train(tiny_policy(tmp_path, episodes, {"robot.low": [-0.3, -9], "robot.high": [0.2], "policy.temperature": 50.0}))
    policy = load(tmp_path)
    policy.reset(seed=0)
    chunks = policy.plan(np.zeros((1000, 4)))
    assert 0.1 < np.abs(np.diff(chunks, axis=1, prepend=0)).max() <= 0.15 + 0.02 + 1e-9
    assert (chunks[..., 0].min(), chunks.max()) == (-0.3, 0.2) and chunks[..., 1].min() < -0.3


@pytest.mark.parametrize(
    "observation",
    [
        None,
        {},
        {"image": [1]},
        [0, 0, 0],
        [0, 0, np.nan, 0],
        [[0, 0, np.inf, 0]],
        "text",
        1.0,
        {"observation": [[0, 0]], "desired_goal": [0, 0]},
        np.zeros((0, 4)),
        np.zeros((1, 1, 4)),
    ],
    ids=str,
)
def test_a_bad_observation_raises_and_changes_nothing(observation, policy):
    expected = [policy.act(state) for state in STATES[:4]]
    policy.reset(seed=[0])
    for state, action in zip(STATES, expected, strict=False):
        with pytest.raises(InputError, match="observation"):
            policy.act(observation)
        assert np.array_equal(policy.act(torch.tensor(state)), action)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: {"observation/state": state, 3: None},
        lambda state: {"state": state, "observation": state[:1], "desired_goal": state[:1]},
        lambda state: {"desired_goal": state[..., 2:], "observation": state[..., :2]},
        lambda state: {"obs/ee_states": state[..., :3], "obs/gripper_states": state[..., 3:], 3: None},
    ],
)
@pytest.mark.parametrize("state", [STATES[0], STATES[:2]], ids=["one", "batch"])
def test_the_state_is_found_under_the_keys_of_clients_environments_and_recordings(policy, wrap, state):
    policy.reset(seed=0)
    expected = policy.plan(state)
    policy.reset(seed=0)
    assert np.array_equal(policy.plan(wrap(state)), expected)


class Given:
    """A sampled chunk with these frames."""

    def __init__(self, *frames):
        self.horizon, self.frames = len(frames), lambda count: list(np.array(frames, float)[:count])


def test_consensus_averages_one_way_around_an_obstacle():
    parts = Component("turn", (0,), "angle", tolerance=0.01), Component("grip", (1,), "level", levels=(0, 1))
    geometry = Geometry(ActionSpace(parts), None, None)
    ways = [(3.1, 1), (-3.1, 1), (3.0, 0), (0.0, 0), (0.1, 0)]  # The first three agree, across the wrap.
    chunk = ConsensusChunk(geometry, [Given(way, (way[0] + 0.5, 1)) for way in ways], 1)
    mean = (3.1 + 2 * np.pi - 3.1 + 3.0) / 3
    assert np.array(chunk.frames(2))[:, 0] == pytest.approx([mean, mean + 0.5 - 2 * np.pi])
    assert set(np.array(chunk.frames(2))[:, 1]) <= {0, 1}


def test_consensus_lessens_the_noise_of_sampling_and_is_seeded(policy):
    def chunks(samples):
        policy.samples = samples
        policy.reset(seed=0)
        return policy.plan(np.tile(STATES[0], (40, 1)))

    assert (chunks(8)[:, 2].std(axis=0) < 0.7 * chunks(1)[:, 2].std(axis=0)).all()
    assert np.array_equal(chunks(8), chunks(8))
