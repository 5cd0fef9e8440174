"""A small run of each task and model family, on made-up data that is quick to learn.

Each function writes what its run needs into a folder, and gives the run's settings. The precision is never set.
"""

import json
import random

import numpy as np
import torch

from tokenloom import TrainConfig, train

WORDS = ["the", "a", "cat", "dog", "bird", "sees", "follows", "hides", "under", "near", "old", "red", "house", "tree"]
# A GPU gets heads of the usual width, and windows of several of its attention kernel's tiles. Only then does that
# kernel's backward pass have sums whose order can vary.
SIZES = {
    "cuda": {"width": 128, "context": 512, "frame": 96, "steps": 80},
    "cpu": {"width": 32, "context": 32, "frame": 24, "steps": 40},
}


def configure(case, device, folder):
    """The settings of a case, whose run folder is `folder / "run"`."""
    size = SIZES[device]
    common = {"out": folder / "run", "device": device, "workers": 1, "validation.every": 0, "samples.tokens": 8}
    common |= {"train.steps": size["steps"], "train.batch_size": 8, "train.micro_batch_size": 4}
    common |= {"schedule.warmup_steps": 2, "validation.tokens": 8 * size["context"]}
    config = TrainConfig().override(common)
    return config.override(CASES[case](config, size, folder))


def gpt(config, size, folder):
    return _network(size) | _text(size, folder) | {"tokenizer.kind": "char"}


def compiled(config, size, folder):
    """Documents have many lengths, so the compiled blocks meet many shapes."""
    return gpt(config, size, folder) | {"train.compile": True, "data.packing": "documents"}


def lstm(config, size, folder):
    network = {"model.kind": "lstm", "model.layers": 2, "model.width": 2 * size["width"], "model.dropout": 0.1}
    return network | _text(size, folder) | {"tokenizer.kind": "char"}


def sft(config, size, folder):
    chats = [{"instruction": sentence, "output": "the red cat hides."} for sentence in _sentences(200)]
    return _network(size) | {"data.path": _write(folder / "chats.jsonl", chats), "tokenizer.kind": "char"}


def dpo(config, size, folder):
    pairs = [{"instruction": each, "chosen": "the red cat hides.", "rejected": each} for each in _sentences(200)]
    base = _base(config, sft(config, size, folder), folder, steps=2)
    return base | {"data.path": _write(folder / "pairs.jsonl", pairs), "model.dropout": 0.0}


def lora(config, size, folder):
    """Adapters cannot teach a random output layer, so the base has learned the words, in the opposite order."""
    base = _base(config, gpt(config, size, folder), folder, steps=20)
    return base | _text(size, folder, WORDS[::-1]) | {"lora.rank": 8, "train.base_dtype": "bfloat16"}


def imitation(config, size, folder):
    states, actions = _demonstrations()
    np.savez(folder / "reach.npz", state=states, action=actions)
    policy = {"robot.tolerance": [0.02], "policy": {"horizon": 6, "execute": 3, "vocab_size": 64}}
    return _network(size) | policy | {"data.path": folder / "reach.npz"}


def cameras(config, size, folder):
    """The goal is no longer in the state. A camera shows it, as a red dot."""
    states, actions = _demonstrations()
    pixels = np.linspace(-1.3, 1.3, size["frame"])
    x, y = (states[..., column, None, None] for column in (2, 3))
    dots = np.hypot(pixels - x, pixels[:, None] - y) < 0.25
    frames = np.where(dots[..., None], np.uint8([240, 30, 30]), np.uint8([40, 60, 120]))
    np.savez(folder / "views.npz", state=states[..., :2], action=actions, top_image=frames)
    return imitation(config, size, folder) | {"data.path": folder / "views.npz", "data.cameras": "all"}


def transformers(config, size, folder):
    return _random_base("mistral", size, folder, sliding_window=size["context"] // 2) | _text(size, folder)


def experts(config, size, folder):
    return _random_base("mixtral", size, folder, num_local_experts=4) | _text(size, folder)


CASES = {
    each.__name__: each for each in (gpt, compiled, lstm, sft, dpo, lora, imitation, cameras, transformers, experts)
}


def _network(size):
    """A GPT with grouped-query attention, and with dropout, whose random numbers a resume must repeat."""
    return {
        "model.layers": 2,
        "model.width": size["width"],
        "model.heads": 2,
        "model.kv_heads": 1,
        "model.dropout": 0.1,
    }


def _sentences(count):
    rng = random.Random(0)
    return [" ".join(rng.choices(WORDS, k=rng.randint(2, 9))) + "." for _ in range(count)]


def _text(size, folder, order=WORDS):
    """Each document is a stretch of the words in their order, so the context tells what comes next."""
    rng, words = random.Random(0), order * size["context"]
    starts = (rng.randrange(len(WORDS)) for _ in range(400))
    texts = [" ".join(words[start : start + rng.randint(8, size["context"] // 2)]) for start in starts]
    path = _write(folder / "text.jsonl", [{"text": text} for text in texts])
    return {"data.path": path, "model.context": size["context"]}


def _write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def _demonstrations(episodes=24, frames=10):
    """A point moves to a corner. States are (x, y, goal x, goal y), and an action is the place to be next."""
    rng = np.random.default_rng(0)
    starts, goals = rng.normal(0, 0.01, (episodes, 1, 2)), rng.choice([-1.0, 1.0], (episodes, 1, 2))
    paths = goals + (starts - goals) * 0.8 ** np.arange(frames + 1)[:, None]
    return np.concatenate([paths[:, :-1], goals.repeat(frames, 1)], axis=2), paths[:, 1:]


def _base(config, settings, folder, steps):
    train(config.override(settings | {"out": folder / "base", "train.steps": steps}))
    return {"init": folder / "base"}


def _random_base(architecture, size, folder, **settings):
    """A model with random weights and a tokenizer of bytes, as transformers saves them."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    settings |= {"num_hidden_layers": 2, "hidden_size": size["width"], "intermediate_size": 2 * size["width"]}
    settings |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": size["context"]}
    settings |= {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **settings)).save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    return {"init": folder / "base"}
