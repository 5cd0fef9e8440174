"""The training runs that are compared. Their paths are relative to the folder that inputs.py fills."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Case:
    settings: dict
    """Overrides of the default `TrainConfig`."""
    use: str = "text"
    """How the trained model is used afterwards: a key of `results.USES`."""
    parts: str | None = None
    """The function in own_parts.py that gives keyword arguments for `train`."""
    first_launch: dict | None = None
    """What the release changes in the launch that the present code continues. Default: it stops halfway."""
    also_by_command: bool = False
    """Also resume with `tokenloom train --out RUN`, which has only the stored settings to go by."""
    reuses_store: bool = True
    """False where the release itself writes the store again on a resume, with other bookkeeping in store.json."""
    is_corrected: bool = False
    """True where the release misread the data. Its runs go on as they were, but no new run repeats them."""
    corrected_metrics: tuple = ()
    """The metrics that the release got wrong."""
    episodes: list = field(default_factory=lambda: [({}, [0.1, 0.2, 0.5, -0.5])])
    """For a policy, the arguments of `reset` and the first state of each episode to act in."""


LOOP = {
    "train.steps": 8,
    "train.batch_size": 6,
    "train.micro_batch_size": 2,
    "schedule.warmup_steps": 2,
    "validation.every": 3,
    "validation.tokens": 100,
    "samples.tokens": 4,
}
NETWORK = {"model.layers": 2, "model.width": 16, "model.heads": 2}
LSTM_NETWORK = {"model.kind": "lstm", "model.heads": None}
TEXT = LOOP | NETWORK | {"data.path": "text.jsonl", "model.context": 16, "tokenizer.kind": "char"}
BPE = {"tokenizer.kind": "bpe", "tokenizer.vocab_size": 290}
SFT = LOOP | {"data.path": "chats.jsonl", "init": "base-gpt"}
DPO = LOOP | {"data.path": "pairs.jsonl", "init": "base-gpt"}
BOS = LOOP | {"init": "base-bos"}
CHUNKS = {"policy.horizon": 6, "policy.execute": 3, "policy.vocab_size": 64}
POLICY = LOOP | NETWORK | CHUNKS | {"data.path": "reach.jsonl", "robot.tolerance": [0.01]}
TEXT_MIX = {"data.path": None, "data.mix": [{"path": "text.jsonl", "weight": 3}, {"path": "verses.csv"}]}
ROBOT_MIX = {
    "data.path": None,
    "robot.tolerance": [],
    "policy.vocab_size": None,
    "data.mix": [
        {"path": "reach.jsonl", "robot": {"name": "point", "tolerance": [0.01]}},
        {"path": "arm.jsonl", "weight": 2, "robot": {"name": "arm", "space": "libero", "order": 2}},
    ],
}
# A fully automatic run takes minutes, so these end early. Their config.toml still holds every choice.
END_EARLY = {"stop_at": 2}

CASES = {
    "gpt": Case(TEXT | BPE, also_by_command=True),
    "lstm": Case(TEXT | LSTM_NETWORK | {"model.dropout": 0.1}, also_by_command=True),
    "sft": Case(SFT, "chat", also_by_command=True),
    "lora-dpo": Case(DPO | {"lora.rank": 2}, "chat", also_by_command=True),
    "policy": Case(POLICY, "policy", also_by_command=True),
    # Settings that are chosen automatically.
    "auto-text": Case({"data.path": "text.jsonl"} | END_EARLY),
    "auto-lstm": Case({"data.path": "text.jsonl", "model.kind": "lstm"} | END_EARLY),
    "auto-text-to-end": Case(
        {"data.path": "text.jsonl", "model.layers": 1, "model.width": 8, "model.heads": 1, "train.batch_size": 4}
    ),
    "auto-text-init": Case({"data.path": "text.jsonl", "init": "base-gpt", "model.context": 16}),
    "auto-sft": Case({"data.path": "chats.jsonl"} | END_EARLY, "chat"),
    "auto-sft-init": Case({"data.path": "chats.jsonl", "init": "base-gpt"}, "chat"),
    "auto-dpo": Case({"data.path": "pairs.jsonl", "init": "base-gpt"}, "chat"),
    "auto-policy": Case({"data.path": "reach.jsonl"} | END_EARLY, "policy"),
    # Tokenizers, files and batches.
    "text-bytes": Case(TEXT | {"tokenizer.kind": "byte", "samples.prompts": ["the cat", "a dog"]}),
    "text-given-tokenizer": Case(TEXT | {"tokenizer.kind": None, "tokenizer.path": "base-hf"}),
    "text-formats": Case(TEXT | {"data.path": "formats"}),
    "text-documents": Case(TEXT | {"data.packing": "documents", "model.context": 32}),
    "text-mixture": Case(TEXT | TEXT_MIX, also_by_command=True),
    "text-mixture-documents": Case(TEXT | TEXT_MIX | {"data.packing": "documents"}),
    "text-batch-tokens": Case(TEXT | {"data.packing": "documents", "train.batch_size": None, "train.batch_tokens": 80}),
    "text-epochs": Case(TEXT | {"train.steps": None, "train.epochs": 2, "train.steps_per_epoch": 4, "train.seed": 3}),
    # Networks, optimizers and the training loop.
    "gpt-adamw": Case(TEXT | {"optimizer.kind": "adamw", "schedule.kind": "cosine_with_warmup"}),
    "gpt-untied": Case(TEXT | {"model.tied": False, "model.kv_heads": 1}),
    "gpt-qwen2-shape": Case(TEXT | {"model.qk_norm": False, "model.qkv_bias": True}),
    "gpt-dropout": Case(TEXT | {"model.dropout": 0.1}),
    "gpt-recompute": Case(TEXT | {"train.recompute": True, "model.dropout": 0.1}),
    "gpt-inexact": Case(TEXT | {"train.exact": False}),
    "gpt-bfloat16": Case(TEXT | {"train.precision": "bfloat16"}),
    "gpt-early-stopping": Case(TEXT | {"validation.every": 2, "validation.patience": 2, "validation.min_delta": 9.0}),
    "gpt-two-workers": Case(TEXT | {"workers": 2, "model.dropout": 0.1}),
    "gpt-branch": Case(
        {"data.path": "text.jsonl", "resume_from": "base-run", "train.steps": 20, "optimizer.lr": 0.002},
        first_launch={"stop_at": 14},
    ),
    "gpt-longer-budget": Case(TEXT | {"train.steps": 12}, first_launch={"train.steps": 8}),
    "lstm-adamw-untied": Case(TEXT | LSTM_NETWORK | {"optimizer.kind": "adamw", "model.tied": False}),
    # Fine-tuning.
    "sft-from-scratch": Case(LOOP | NETWORK | BPE | {"data.path": "instructions.json"}, "chat"),
    "sft-hugging-face": Case(SFT | {"init": "base-hf"}, "chat"),
    "sft-lora": Case(SFT | {"init": "base-hf", "lora.rank": 2, "lora.alpha": 3, "lora.dropout": 0.1}, "chat"),
    "dpo": Case(DPO | {"train.dpo_beta": 0.3}, "chat"),
    # Policies.
    "policy-tasks": Case(
        POLICY | {"data.path": "tasks.jsonl"},
        "policy",
        episodes=[({"task": task}, [0.1, 0.2, 0.5, -0.5]) for task in ("go left", "go right")],
    ),
    "policy-two-robots": Case(
        POLICY | ROBOT_MIX,
        "policy",
        also_by_command=True,
        episodes=[({"robot": "point"}, [0.1, 0.2, 0.5, -0.5]), ({"robot": "arm"}, [0.1, 0.0, -0.1])],
    ),
    "policy-lstm": Case(POLICY | LSTM_NETWORK, "policy"),
    "policy-features": Case(
        POLICY | {"robot": {"anchor": [0, 1], "angles": [3], "offsets": [[2, 0]], "low": [-0.5], "high": [0.5]}},
        "policy",
    ),
    "policy-no-cursor": Case(POLICY | {"policy.cursor": False, "policy.history": 3, "model.dropout": 0.1}, "policy"),
    "policy-plain-embeddings": Case(POLICY | {"policy.motion_embeddings": False, "robot.order": 2}, "policy"),
    "policy-init": Case(LOOP | {"data.path": "reach-more.jsonl", "init": "base-policy"}, "policy"),
    # Data that a new run reads otherwise.
    "text-bos": Case(BOS | {"data.path": "text.jsonl", "model.context": 16}, also_by_command=True),
    "text-split-files": Case(TEXT | {"data.path": "splits"}, also_by_command=True, is_corrected=True),
    "sft-bos": Case(BOS | {"data.path": "chats.jsonl"}, "chat", also_by_command=True),
    "sft-split-files": Case(SFT | {"data.path": "chat-splits"}, "chat", also_by_command=True, is_corrected=True),
    "policy-files": Case(POLICY | {"data.path": "episodes"}, "policy", also_by_command=True),
    "python-documents-bos": Case(BOS | {"model.context": 16}, parts="documents", reuses_store=False),
    # Parts that are given from Python.
    "python-documents": Case(TEXT | {"data.path": None}, parts="documents", reuses_store=False),
    "python-examples": Case(LOOP | NETWORK | {"model.vocab_size": 20, "model.context": 16}, "ids", parts="examples"),
    "python-own-model": Case(
        LOOP | {"data.path": "text.jsonl", "tokenizer.kind": "byte"},
        "own",
        parts="own_model",
        corrected_metrics=("val_perplexity", "val_bits_per_byte"),
    ),
}
