"""Tokens for a second of motion: the codec, and our own per-step binning and DCT + BPE at equal errors.

python benchmarks/codec_tokens.py
"""

from dataclasses import dataclass
from functools import partial

import baselines
import numpy as np
from measure import public_data
from scipy.spatial.transform import Rotation

from tokenloom.actions import ActionCodec, ActionSpace, read_episodes

VOCAB_SIZE = 4096


@dataclass(frozen=True)
class Data:
    """Episodes in physical units. With `deltas`, three columns of position and a rotation vector."""

    name: str
    episodes: list
    horizon: int
    space: ActionSpace
    units: np.ndarray
    deltas: bool

    def chunks(self, held_out, stride):
        """Chunks, and the action before each."""
        episodes = [e for number, e in enumerate(self.episodes) if (number % 5 == 0) == held_out]
        places = [(e, start) for e in episodes for start in range(0, len(e) - self.horizon + 1, stride)]
        return np.array([e[s : s + self.horizon] for e, s in places]), np.array([e[max(0, s - 1)] for e, s in places])

    def to_paths(self, chunks, anchors):
        return (chunks.cumsum(axis=1) if self.deltas else chunks - anchors[:, None]) / self.units

    def from_paths(self, paths, anchors):
        return np.diff(paths * self.units, axis=1, prepend=0) if self.deltas else paths * self.units + anchors[:, None]

    def errors(self, true, decoded):
        """In tolerances, for (chunks, frames, columns). It shares no code with the codec."""
        if not self.deltas:
            return np.abs(true - decoded) / 0.01
        ours = theirs = Rotation.identity(len(true))
        angles = []
        for frame in range(true.shape[1]):
            theirs, ours = (
                Rotation.from_rotvec(true[:, frame, 3:]) * theirs,
                Rotation.from_rotvec(decoded[:, frame, 3:]) * ours,
            )
            angles.append((theirs * ours.inv()).magnitude())
        return np.dstack([np.abs((true - decoded)[..., :3].cumsum(axis=1)) / 0.005, np.transpose(angles) / 0.02])


def rms(errors):
    return np.sqrt(np.square(errors).mean())


def row(data, method, tokens, errors, whole_episode):
    """`whole_episode` maps an episode, cut into chunks, and their anchors to the decoded chunks."""
    drift = 0
    for episode in data.episodes[::5]:
        chunks = episode[: len(episode) // data.horizon * data.horizon].reshape(-1, data.horizon, episode.shape[1])
        decoded = np.array(whole_episode(chunks, np.vstack([chunks[0, 0], chunks[:-1, -1]])))
        drift = max(drift, data.errors(*(x.reshape(1, -1, episode.shape[1]) for x in (chunks, decoded))).max())
    print(
        f"| {data.name} | {method} | {tokens:.1f} | {errors.max():.2f} | {rms(errors):.2f} | {drift:.2f} |", flush=True
    )


def ours(data, order):
    def boundary(anchors):
        rest = {"previous_first_order": np.zeros(len(data.units))} if order == 2 else {}
        return rest if data.deltas else rest | {"current_state": anchors}

    def stream(chunks, anchors):
        encoder, decoder, decoded = codec.encoder(**boundary(anchors[0])), codec.decoder(**boundary(anchors[0])), []
        for chunk in chunks:
            decoded.append(np.vstack([decoder.push(token) for token in encoder.encode(chunk)]))
            decoder.next_chunk()
        return decoded

    records = ({"actions": e} | boundary(e[0]) for number, e in enumerate(data.episodes) if number % 5)
    codec = ActionCodec.fit(records, space=data.space.with_order(order), horizon=data.horizon, vocab_size=VOCAB_SIZE)
    chunks, anchors = data.chunks(True, data.horizon // 2)
    ids = codec.encode(chunks, **boundary(anchors))
    errors = data.errors(chunks, np.array(codec.decode(ids, **boundary(anchors))))
    row(data, f"tokenloom, order {order}", np.mean([len(each) for each in ids]), errors, stream)
    return errors


def binned(data, step, chunks, anchors):
    return np.rint(chunks / (step * data.units)) * step * data.units


def transformed(data, step, chunks, anchors):
    rounded = baselines.coefficients(data.to_paths(chunks, anchors), step)
    return data.from_paths(baselines.from_coefficients(rounded, step), anchors)


def dct_tokens(data, step):
    train, test = (data.chunks(*each) for each in ((False, 3), (True, data.horizon // 2)))
    bpe = baselines.fit_bpe(baselines.coefficients(data.to_paths(*train), step), VOCAB_SIZE)
    texts = baselines.to_text(baselines.coefficients(data.to_paths(*test), step))
    return np.mean([len(each) for each in bpe.encode_batch(texts)])


def compare(data):
    target, _ = ours(data, 1), ours(data, 2)
    chunks, anchors = data.chunks(True, data.horizon // 2)
    for name, method in (("Per-step binning", binned), ("DCT + BPE", transformed)):
        for label, measure in (("worst", np.max), ("RMS", rms)):
            low, high = 0.01, 20.0  # The coarsest step whose error is no more than ours.
            for _ in range(14):
                step = (low * high) ** 0.5
                close = measure(data.errors(chunks, method(data, step, chunks, anchors))) <= measure(target)
                low, high = (step, high) if close else (low, step)
            tokens = chunks[0].size if method is binned else dct_tokens(data, low)
            errors = data.errors(chunks, method(data, low, chunks, anchors))
            row(data, f"{name}, equal {label} error", tokens, errors, partial(method, data, low))


def actions(name):
    return [episode.actions for episode in read_episodes(public_data(f"robot/{name}"), states=None)]


if __name__ == "__main__":
    print("| Data | Method | Tokens a chunk | Worst error | RMS error | Worst over an episode |")
    joints = [episode[:, 7:14] for episode in actions("g1-lerobot-v21")]
    compare(Data("G1", joints, 30, ActionSpace.vector(7, tolerance=0.01), np.full(7, 0.01), False))
    hands = [episode[:, :6] * np.repeat([0.05, 0.5], 3) for episode in actions("libero-hdf5")]
    compare(Data("LIBERO", hands, 20, ActionSpace.preset("eef_delta"), np.repeat([0.005, 0.02 / 3**0.5], 3), True))
