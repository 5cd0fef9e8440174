"""Our side of speed.py, pretraining.py and gpu.py. Each function is run in a process of its own."""

import tempfile
import time
from pathlib import Path

from jobs import ADAMW, PROMPT, SHAPES, StepClock, decoding_speed, serve

# A run that is far from its end, so that no validation falls among the measured steps.
ENDLESS = {"train.steps": 10_000, "validation.every": 0}


def settings(text, shape, batch):
    """A run that does the Trainer's work."""
    return (
        ENDLESS
        | {"data.path": text, "tokenizer.kind": "char", "optimizer.kind": "adamw"}
        | {"train.batch_size": batch, "train.exact": True}
        | {f"model.{key}": value for key, value in SHAPES[shape].items()}
        | {f"optimizer.{key}": value for key, value in ADAMW.items()}
    )


def training(text, shape, batch, warmup, steps, changes):
    return timed_training(settings(text, shape, batch) | changes, warmup, steps)[0]


def training_with(changes, warmup, steps):
    return timed_training(ENDLESS | changes, warmup, steps)[0]


def timed_training(changes, warmup, steps):
    """Scored tokens a second, so padding does not count, and the settings with every automatic choice."""
    from tokenloom import TrainConfig, train

    def tick(context):
        assert context.loss is not None, "A skipped step is less work."
        clock.tick(context.step, context.metrics["tokens"])

    clock = StepClock(warmup, warmup + steps)
    with tempfile.TemporaryDirectory() as out:
        config = TrainConfig().override(changes | {"out": out, "stop_at": warmup + steps})
        context = train(config, callbacks=[tick])
    return clock.speed(), context.config


def decoding(shape, tokens, repeats, int8=False):
    from tokenizers import Tokenizer, models, pre_tokenizers

    from tokenloom.inference.text.model import TextModel
    from tokenloom.models.build import build_model
    from tokenloom.models.config import ModelConfig
    from tokenloom.text.tokenizer import JsonTokenizer

    config = ModelConfig(**SHAPES[shape])
    model = build_model(config).eval()
    if int8:
        from tokenloom.models.int8 import quantize_int8

        quantize_int8(model)
    numbers = Tokenizer(models.WordLevel({str(index): index for index in range(config.vocab_size)}, unk_token="0"))
    numbers.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    writer = TextModel(model, JsonTokenizer(numbers, eot_id=0), config.context)

    def write(count):
        text = writer.generate(" ".join(map(str, PROMPT)), max_tokens=count, temperature=0)
        assert len(text.split()) == count, "The text ended early."

    return decoding_speed(write, tokens, repeats)


def decoding_pretrained(name, tokens, int8):
    from tokenloom import load

    model = load(name, device="cpu", int8=int8)
    no_end = dict.fromkeys(model.tokenizer.stop_ids, -100)
    return decoding_speed(
        lambda count: model.generate("The", max_tokens=count, temperature=0, logit_bias=no_end), tokens, 2
    )


def tokenizing(text, tokenizer):
    """Megabytes a second, from the file to a sealed store."""
    from tokenizers import Tokenizer

    from tokenloom.data.config import DataConfig
    from tokenloom.data.text.writer import TextWriter
    from tokenloom.data.writing.seal import prepare_store
    from tokenloom.text.tokenizer import END_OF_TEXT, JsonTokenizer

    backend = Tokenizer.from_file(tokenizer)
    fitted = JsonTokenizer(backend, backend.token_to_id(END_OF_TEXT))
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        prepare_store(Path(out, "store"), TextWriter(DataConfig(text), fitted))
        return Path(text).stat().st_size / 1e6 / (time.perf_counter() - start)


if __name__ == "__main__":
    serve(training, training_with, decoding, decoding_pretrained, tokenizing)
