"""Tokens for a second of the G1's right arm: what `ChunkTokenizer` pays for having no current_state.

python benchmarks/chunk_tokens.py
"""

import baselines
import numpy as np
from codec_tokens import actions, rms

from tokenloom.actions import ActionCodec, ActionSpace, ChunkTokenizer

HORIZON, VOCAB_SIZE = 30, 1024
DCT_STEP = 0.1  # FAST's default: coefficients are multiplied by 10 and rounded.


def chunks_of(episodes, stride):
    """Chunks, and the action before each."""
    places = [(episode, start) for episode in episodes for start in range(0, len(episode) - HORIZON + 1, stride)]
    chunks = [episode[start : start + HORIZON] for episode, start in places]
    return np.array(chunks), np.array([episode[max(0, start - 1)] for episode, start in places])


def row(method, ids, errors):
    tokens = np.mean([len(each) for each in ids])
    print(f"| {method} | {tokens:.1f} | {np.abs(errors).max():.3f} | {rms(errors):.4f} |", flush=True)


def main():
    episodes = [episode[:, 7:14] for episode in actions("g1-lerobot-v21")]
    fitted = [episode for number, episode in enumerate(episodes) if number % 5]
    low, high = np.quantile(np.concatenate(fitted), [0.01, 0.99], axis=0)
    fitted, held_out = ([2 * (each - low) / (high - low) - 1 for each in part] for part in (fitted, episodes[::5]))
    train, train_states = chunks_of(fitted, 3)
    test, states = chunks_of(held_out, HORIZON // 2)
    print(f"{len(train)} chunks are fitted, and {len(test)} held out.")
    print("| Method | Tokens a chunk | Worst error | RMS error |")
    for tolerance in (0.01, 0.05):
        tokenizer = ChunkTokenizer.fit(train, tolerance=tolerance, vocab_size=VOCAB_SIZE)
        ids = tokenizer(test)
        row(f"ChunkTokenizer, tolerance {tolerance}", ids, tokenizer.decode(ids) - test)
        space = ActionSpace.vector(7, tolerance=tolerance)
        codec = ActionCodec.fit(train, current_state=train_states, space=space, horizon=HORIZON, vocab_size=VOCAB_SIZE)
        ids = codec.encode(test, current_state=states)
        row(f"ActionCodec, tolerance {tolerance}", ids, codec.decode(ids, current_state=states) - test)
    bpe = baselines.fit_bpe(baselines.coefficients(train, DCT_STEP), VOCAB_SIZE)
    rounded = baselines.coefficients(test, DCT_STEP)
    ids = bpe.encode_batch(baselines.to_text(rounded))
    row("DCT + BPE, scale 10", ids, baselines.from_coefficients(rounded, DCT_STEP) - test)


if __name__ == "__main__":
    main()
