"""The Trainer and `generate` of transformers. Qwen3 is the architecture of our GPT."""

import os
import tempfile

import numpy as np
import torch
from jobs import ADAMW, PROMPT, SHAPES, StepClock, decoding_speed, serve
from transformers import Qwen3Config, Qwen3ForCausalLM


def build(name):
    shape = SHAPES[name]
    config = Qwen3Config(
        num_hidden_layers=shape["layers"],
        hidden_size=shape["width"],
        num_attention_heads=shape["heads"],
        num_key_value_heads=shape["kv_heads"],
        head_dim=shape["width"] // shape["heads"],
        intermediate_size=shape["mlp_width"],
        vocab_size=shape["vocab_size"],
        max_position_embeddings=shape["context"],
        tie_word_embeddings=True,
        attn_implementation="sdpa",
    )
    torch.manual_seed(0)
    return Qwen3ForCausalLM(config)


def _train(text, shape, batch, out, after_step, resume=False, **changes):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Watcher(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            after_step(state.global_step, control)

    model, context = build(shape), SHAPES[shape]["context"]
    model.config.use_cache = False
    characters = np.fromfile(text, np.uint8)
    ids = (np.cumsum(np.bincount(characters) > 0) - 1)[characters]
    windows = torch.from_numpy(ids).unfold(0, context, context)
    windows = windows[: len(windows) // batch * batch]  # Every step is a full one.
    share = batch // int(os.environ.get("WORLD_SIZE", 1)) // changes.get("gradient_accumulation_steps", 1)
    settings = {
        "per_device_train_batch_size": share,
        "max_steps": 10_000,
        "optim": "adamw_torch_fused",
        "learning_rate": ADAMW["lr"],
        "weight_decay": ADAMW["weight_decay"],
        "adam_beta1": ADAMW["beta1"],
        "adam_beta2": ADAMW["beta2"],
        "max_grad_norm": ADAMW["clip"],
        "use_cpu": True,
        # All that would only cost it time is off.
        "save_strategy": "no",
        "logging_strategy": "no",
        "logging_nan_inf_filter": False,
        "report_to": "none",
        "disable_tqdm": True,
        "ddp_find_unused_parameters": False,
    }
    trainer = Trainer(
        model,
        TrainingArguments(out, **settings | changes),
        data_collator=lambda rows: dict.fromkeys(("input_ids", "labels"), torch.stack(rows)),
        train_dataset=windows,
        callbacks=[Watcher()],
    )
    trainer.train(resume_from_checkpoint=resume)


def training(text, shape, batch, warmup, steps, changes):
    """Tokens a second."""

    def after_step(step, control):
        clock.tick(step, step * batch * SHAPES[shape]["context"])
        control.should_training_stop = step == warmup + steps

    clock = StepClock(warmup, warmup + steps)
    with tempfile.TemporaryDirectory() as out:
        _train(text, shape, batch, out, after_step, **changes)
    return clock.speed()


def launch(text, shape, batch, out, resume):
    """Take one step, say so, and save."""

    def after_step(step, control):
        print(f"step {step}/")
        control.should_save = control.should_training_stop = True

    _train(text, shape, batch, out, after_step, resume)


def decoding(shape, tokens, repeats, threads):
    """Tokens a second with the best of these numbers of threads. It gets ids, and is spared all text."""
    model, prompt = build(shape).eval(), torch.tensor([PROMPT])

    @torch.inference_mode()
    def write(count):
        assert model.generate(prompt, max_new_tokens=count, do_sample=False).shape[1] == len(PROMPT) + count

    def speed(count):
        torch.set_num_threads(count)
        return decoding_speed(write, tokens, repeats)

    return max(map(speed, threads))


if __name__ == "__main__":
    serve(training, launch, decoding)
