"""PushT with other action tokenizers, and with each embedding ablated, at an equal number of steps and examples.

python benchmarks/pusht_tokens.py [STEPS [VARIANT ...]]
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import baselines
import numpy as np
import torch
from measure import ROOT, public_data

from tokenloom import Example, TrainConfig, load, rollout, train
from tokenloom.data.robot.dataset import RobotDataset
from tokenloom.data.store import Store
from tokenloom.models.build import build_policy
from tokenloom.robot.observation import Observation

HORIZON, EXECUTE, TOLERANCE, IDS = 16, 8, 3.0, 1024
OURS = {
    "codec": {},
    "no-motion-embeddings": {"policy.motion_embeddings": False},
    "no-cursor": {"policy.cursor": False},
}


class Binning:
    """A token for each number: the target's offset from the agent, in bins as wide as the codec's grid."""

    def __init__(self, chunks):
        assert np.abs(chunks).max() < IDS * TOLERANCE

    def encode(self, chunks):
        return list(np.rint(chunks / (2 * TOLERANCE)).astype(int).reshape(len(chunks), -1) + IDS // 2)

    def numbers(self, ids):
        return np.array(ids) - IDS // 2

    def decode(self, numbers):
        return numbers.reshape(HORIZON, 2) * 2 * TOLERANCE


class DctBpe:
    """DCT + BPE of the same offsets. A step of two tolerances gives the codec's RMS error."""

    def __init__(self, chunks):
        self.bpe = baselines.fit_bpe(baselines.coefficients(chunks, 2 * TOLERANCE), IDS)

    def encode(self, chunks):
        texts = baselines.to_text(baselines.coefficients(chunks, 2 * TOLERANCE))
        return [np.array(each.ids) for each in self.bpe.encode_batch(texts)]

    def numbers(self, ids):
        return baselines.from_text("".join(self.bpe.id_to_token(token) or "" for token in ids))

    def decode(self, numbers):
        return baselines.from_coefficients(numbers.reshape(1, HORIZON, 2), 2 * TOLERANCE)[0]


class Baseline:
    """The same network and observations with another action tokenizer. It is both a data set and a policy.

    Every position sees the observation. These tokens give no running position, so the cursor holds nothing else.
    Sampling goes on until there are enough numbers, and any beyond are dropped, so no decode fails.
    """

    def __init__(self, examples, method, settings):
        self.examples, self.processor = examples, examples.processor
        samples = map(examples.sample, range(len(examples)))
        frames = np.arange(HORIZON)
        chunks = np.array([s.actions.take(frames, 0, mode="clip") - s.observation.states[-1, :2] for s in samples])
        self.method = method(chunks)
        self.tokens = self.method.encode(chunks)
        self.lengths = [len(tokens) + 1 for tokens in self.tokens]
        self.settings = replace(settings, context=2 * HORIZON + 2)
        width = self.processor.columns["observations"][-1]
        self.network = build_policy(self.settings, 0, np.zeros((IDS, 1), np.float32), False, (width, width), None)

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        ours = self.examples[index]
        history = int(np.argmax(ours.scored))
        ids, seen = np.append(ours.ids[:history], self.tokens[index]), ours.features["observations"][:history]
        return Example(ids, np.arange(len(ids)) >= history, self.features(seen, len(ids) - 1))

    def features(self, seen, length):
        """(history, F) observations as the features of a sequence of this length."""
        observations, cursors = np.zeros((2, length, seen.shape[1]), np.float32)
        observations[: len(seen)], cursors[len(seen) - 1 :] = seen, seen[-1]
        return {"observations": observations, "cursors": cursors}

    def reset(self, seed):
        self.history, self.queue, self.rng = [], [], np.random.default_rng(seed)

    @torch.no_grad()
    def act(self, states):
        self.history = [*self.history[-1:], states]
        if not self.queue:
            observations = [Observation(0, history, None) for history in np.stack(self.history, axis=1)]
            coder = self.processor.coders[0]
            start = coder.initial_state(len(states), states[:, :2], None)
            seen = self.processor.encode(observations, start).features(coder.cursors(start)[:, None])["observations"]
            rows = [self.features(each, len(each)) for each in seen]
            features = {name: torch.from_numpy(np.stack([row[name] for row in rows])) for name in rows[0]}
            ids, written = torch.full(seen.shape[:2], IDS), [[] for _ in states]
            cache = self.network.trunk.new_state(len(states), self.settings.context)
            while min(len(self.method.numbers(row)) for row in written) < 2 * HORIZON:
                logits = self.network.eval()(ids, cache, **features)[0][:, -1].numpy()
                ids = torch.from_numpy((logits + 0.2 * self.rng.gumbel(size=logits.shape)).argmax(axis=1))[:, None]
                written = [[*row, int(token)] for row, token in zip(written, ids, strict=True)]
                features = {"cursors": features["cursors"][:, -1:]}
            chunks = np.array([self.method.decode(self.method.numbers(row)[: 2 * HORIZON]) for row in written])
            self.queue = list((chunks + states[:, None, :2]).swapaxes(0, 1)[:EXECUTE])
        return self.queue.pop(0)


def run(variant, steps, out):
    changes = {"data.path": public_data("robot/pusht.zarr"), "train.steps": steps, "validation.every": 0, "workers": 1}
    # All variants are sampled plainly, as the baselines have no consensus decoding and no smoothing.
    changes["policy"] = {"history": 2, "temperature": 0.2, "samples": 1, "keep_moving": False, "smooth": False}
    config = TrainConfig.from_toml(ROOT / "examples/pusht.toml").override(changes | {"out": out / "codec"})
    if variant in OURS:
        tokens = train(config.override(OURS[variant])).metrics["tokens"]
        policy = load(config.out)
    else:
        config = train(config.override({"stop_at": 1})).config
        examples = RobotDataset(Store.open(out / "codec/data"), "train", config.policy.noise)
        policy = Baseline(examples, {"binning": Binning, "dct-bpe": DctBpe}[variant], config.model)
        own = TrainConfig(str(out / variant), model=policy.settings, train=config.train, optimizer=config.optimizer)
        own = replace(own, schedule=config.schedule)
        tokens = train(own, examples=policy, model=policy.network).metrics["tokens"]
    result = rollout(policy, "gym_pusht/PushT-v0", episodes=100, seed=20_000)
    per_chunk = tokens / steps / config.train.batch_size
    print(f"| {variant} | {per_chunk:.1f} | {result.score:.3f} ± {result.score_error:.3f} |", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[2:] or [*OURS, "binning", "dct-bpe"]:
        with tempfile.TemporaryDirectory() as scratch:
            run(name, int(sys.argv[1]) if sys.argv[1:] else 800, Path(scratch))
