"""Train a tiny transformers model on action tokens, as one would a VLA, and decode its chunks under the grammar.

python examples/vla_tokens.py [--steps 600]

The data is synthetic. The prompt has a token for each joint's start and goal, in place of images and an instruction.
The action chunk is a smooth reach from the one to the other.
"""

import argparse

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM

from tokenloom.actions import ChunkTokenizer

HORIZON, JOINTS, PADDED_DIM = 10, 2, 8
PLACES = np.linspace(-0.9, 0.9, 5)  # Where a joint may start or end, in normalized units.
PAD, EOS, FIRST_WORD = 0, 1, 2
MODEL_VOCAB_SIZE, RESERVED = 320, 8  # The model's last ids stand for its special tokens, which actions must skip.
IGNORED = -100  # The label that transformers leaves out of the loss.
MAX_TOKENS = 32


def demonstrations(count, rng):
    """Prompts (count, 2 * JOINTS), and their chunks (count, HORIZON, PADDED_DIM), padded with zeros."""
    places = rng.integers(len(PLACES), size=(count, 2, JOINTS))
    start, goal = PLACES[places[:, :1]], PLACES[places[:, 1:]]
    progress = (1 - np.cos(np.linspace(0, np.pi, HORIZON)))[:, None] / 2
    chunks = start + (goal - start) * progress + rng.normal(0, 0.002, (count, HORIZON, JOINTS))
    prompts = FIRST_WORD + places.reshape(count, -1) + len(PLACES) * np.arange(2 * JOINTS)
    return torch.tensor(prompts), np.pad(chunks, ((0, 0), (0, 0), (0, PADDED_DIM - JOINTS)))


def train(model, tokenizer, prompts, chunks, steps):
    """Next-token prediction, with the loss on the action tokens and the EOS after them."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    for _ in range(steps):
        batch = torch.randint(len(prompts), (32,))
        answers = [torch.tensor([*ids, EOS]) for ids in tokenizer(chunks[batch.numpy()])]
        inputs = torch.cat([prompts[batch], pad_sequence(answers, batch_first=True, padding_value=PAD)], dim=1)
        labels = inputs.masked_fill(inputs == PAD, IGNORED)
        labels[:, : prompts.shape[1]] = IGNORED
        model(input_ids=inputs, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def predict(model, tokenizer, prompts):
    """Greedy decoding under the grammar, which gives a whole chunk whatever the model has learned."""
    width = prompts.shape[1]
    processor = tokenizer.logits_processor(prompt_length=width, eos_token_id=EOS, max_tokens=MAX_TOKENS)
    output = model.generate(prompts, logits_processor=[processor], max_new_tokens=MAX_TOKENS + 1, do_sample=False)
    return tokenizer.decode(output[:, width:])


def main(steps):
    """Print and return the mean absolute errors on new demonstrations."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    prompts, chunks = demonstrations(2000, rng)
    test_prompts, test_chunks = demonstrations(100, rng)

    tokenizer = ChunkTokenizer.fit(chunks, tolerance=0.02, vocab_size=256)
    tokenizer = tokenizer.with_offset(MODEL_VOCAB_SIZE - 1 - RESERVED, descending=True)
    config = LlamaConfig(
        vocab_size=MODEL_VOCAB_SIZE,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        pad_token_id=PAD,
        bos_token_id=None,
        eos_token_id=EOS,
    )
    model = LlamaForCausalLM(config)
    train(model, tokenizer, prompts, chunks, steps)

    test_ids = tokenizer(test_chunks)
    predictions = {
        "the mean chunk": chunks.mean(axis=0),
        "the model": predict(model.eval(), tokenizer, test_prompts),
        "the tokenizer alone": tokenizer.decode(test_ids),
    }
    errors = {name: np.abs(each - test_chunks)[..., :JOINTS].mean() for name, each in predictions.items()}
    print(f"Tokens a chunk: {np.mean([len(ids) for ids in test_ids]):.1f}")
    for name, error in errors.items():
        print(f"Mean absolute error of {name}: {error:.3f}")
    return errors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=600, help="the number of training steps")
    main(parser.parse_args().steps)
