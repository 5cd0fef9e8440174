"""Generate the data and the base models. The release does this once, and both sides read the result."""

import gzip
import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from cases import BPE, POLICY, TEXT
from command import run_command
from documented import HUB_MODEL
from jobs import Job
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from tokenloom import TrainConfig, export, train

WORDS = ["the", "a", "cat", "dog", "bird", "sees", "follows", "hides", "under", "near", "old", "red", "house", "tree"]
FRENCH = "Le garçon préfère le café près de la fenêtre, où l'été a déjà commencé. À côté, sa mère lit un conte.\r\n"


def sentences(count, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(1, 9))) + "." for _ in range(count)]


def write(name, content, encoding="utf-8"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode(encoding))


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def train_base(out, settings):
    train(TrainConfig().override(settings | {"out": out, "workers": 1, "device": "cpu"}))


def write_texts():
    write("text.jsonl", json_lines({"text": text} for text in sentences(120)))
    write("verses.csv", "id,verse\n" + "".join(f"{n},{text}\n" for n, text in enumerate(sentences(40, seed=1))))
    write("formats/western.txt", FRENCH * 4, "cp1252")
    write("formats/wide.md", "# Notes\n\n" + FRENCH, "utf-16")
    write("formats/marked.csv", "id;text\r\n1;the café.\r\n2;a red house.\r\n", "utf-8-sig")
    write("formats/array.json", json.dumps([{"text": text} for text in sentences(20, seed=2)]))
    write("formats/wrapped.json", json.dumps({"data": sentences(20, seed=3)}))
    write("formats/packed.jsonl.gz", gzip.compress(json_lines(sentences(20, seed=4)).encode(), mtime=0))
    pq.write_table(pa.table({"text": sentences(20, seed=5)}), "formats/table.parquet")


def write_conversations():
    chats, instructions, pairs = [], [], []
    for number in range(60):
        question, answer, other, last = sentences(4, seed=100 + number)
        turns = [("user", question), ("assistant", answer)]
        if number % 3 == 0:
            turns = [("system", "be brief."), *turns, ("user", other), ("assistant", last)]
        chats.append({"messages": [{"role": role, "content": content} for role, content in turns]})
        instructions.append({"instruction": question, "input": other if number % 2 else "", "output": answer})
        pairs.append({"prompt": question, "chosen": answer, "rejected": f"not {other}"})
    write("chats.jsonl", json_lines(chats))
    write("instructions.json", json.dumps(instructions))
    write("pairs.jsonl", json_lines(pairs))


def reach_episode(rng):
    """A point moves towards a goal. A state is (x, y, goal x, goal y), and an action is the next position."""
    position, goal = rng.uniform(-1, 1, (2, 2))
    states, actions = [], []
    for _ in range(14):
        states.append([*position, *goal])
        position = position + np.clip(0.4 * (goal - position), -0.15, 0.15)
        actions.append(position.tolist())
    return {"state": states, "action": actions}


def arm_episode(rng):
    """An action is a change of pose in six columns and a gripper command, as in LIBERO."""
    frames = np.arange(20)[:, None] + rng.integers(20)
    deltas = np.sin(frames / rng.uniform(3, 8, 6)) / 4
    actions = np.hstack([deltas, np.where(frames % 12 < 5, -1, 1)])
    return {"state": (deltas[:, :3].cumsum(axis=0) / 20).tolist(), "action": actions.tolist()}


def write_demonstrations():
    rng = np.random.default_rng(0)
    write("reach.jsonl", json_lines(reach_episode(rng) for _ in range(10)))
    write("reach-more.jsonl", json_lines(reach_episode(rng) for _ in range(10)))
    write("tasks.jsonl", json_lines(reach_episode(rng) | {"task": task} for task in ["go left", "go right"] * 5))
    write("arm.jsonl", json_lines(arm_episode(rng) for _ in range(6)))


def write_lerobot(folder, state_names, action_width):
    """Write random motion as a LeRobot v2.1 data set."""
    rng, episodes, frames = np.random.default_rng(0), 4, 20
    features = {
        "observation.state": {"dtype": "float32", "shape": [len(state_names)], "names": state_names},
        "action": {"dtype": "float32", "shape": [action_width], "names": None},
    }
    data_path = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
    info = {"codebase_version": "v2.1", "fps": 20, "chunks_size": 1000, "data_path": data_path, "features": features}
    write(f"{folder}/meta/info.json", json.dumps(info | {"total_episodes": episodes}))
    write(f"{folder}/meta/tasks.jsonl", json_lines([{"task_index": 0, "task": "pick it up"}]))
    listed = [{"episode_index": index, "tasks": ["pick it up"], "length": frames} for index in range(episodes)]
    write(f"{folder}/meta/episodes.jsonl", json_lines(listed))
    Path(folder, "data/chunk-000").mkdir(parents=True)
    for index in range(episodes):
        motion = rng.normal(0, 0.05, (frames, action_width - 1)).cumsum(axis=0)
        gripper = np.arange(frames)[:, None] >= frames // 2
        columns = {
            "observation.state": rng.normal(0, 0.05, (frames, len(state_names))).cumsum(axis=0).tolist(),
            "action": np.hstack([motion, gripper]).tolist(),
            "episode_index": [index] * frames,
            "frame_index": list(range(frames)),
            "task_index": [0] * frames,
        }
        pq.write_table(pa.table(columns), Path(folder, data_path.format(episode_chunk=0, episode_index=index)))


def write_pusht(path):
    """Write random motion in the layout and the units of Diffusion Policy's PushT data."""
    import zarr  # Only the documented examples need this extra.

    walks = np.random.default_rng(0).normal(0, 4, (4, 25, 5)).cumsum(axis=1)
    states = (256 + walks) * [1, 1, 1, 1, 0.01]
    group = zarr.open_group(path, mode="w")
    group["data/state"] = states[:, :-1].reshape(-1, 5)
    group["data/action"] = states[:, 1:, :2].reshape(-1, 2)
    group["meta/episode_ends"] = np.arange(1, 5) * 24


def write_since_corrected():
    """Write the inputs that the release read otherwise than a new run does."""
    shutil.copytree("base-hf", "base-bos")
    tokenizer = Tokenizer.from_file("base-bos/tokenizer.json")
    tokenizer.post_processor = TemplateProcessing("! $A", special_tokens=[("!", tokenizer.token_to_id("!"))])
    tokenizer.save("base-bos/tokenizer.json")
    write("base-bos/tokenizer_config.json", json.dumps({"eos_token": "<|endoftext|>"}))
    for seed, name in enumerate(("train", "val", "test")):
        write(f"splits/{name}.jsonl", json_lines(sentences(40, seed)))
        records = ({"prompt": text, "output": "a.", "history": [["a", "b"]]} for text in sentences(20, seed))
        write(f"chat-splits/{name}.jsonl", json_lines(records))
    table = pa.table({"text": sentences(5)})
    with pa.ipc.new_stream("splits/more.arrow", table.schema) as file:
        file.write_table(table)
    rng = np.random.default_rng(1)
    for name in "abcd":
        write(f"episodes/{name}.jsonl", json_lines(reach_episode(rng) for _ in range(2)))


def write_case_inputs():
    write_texts()
    write_conversations()
    write_demonstrations()
    base = TEXT | BPE | {"model.context": 160}
    train_base("base-run", base)
    shutil.copytree("base-run/checkpoints/step-00000008/model", "base-gpt")
    export("base-run", "base-hf")
    write_since_corrected()
    train_base("base-policy", POLICY)


def write_example_inputs(cases):
    """Write a small stand-in for each file, run and model that the documented examples name."""
    write("books/corpus.jsonl", (cases / "text.jsonl").read_bytes())
    write("shakespeare.txt", "\n".join(sentences(200)))
    write("other.txt", "\n".join(sentences(20, seed=1)))
    write("run.toml", '[data]\npath = "books"\n')
    for name in ("chats.jsonl", "instructions.json"):
        shutil.copy(cases / name, name)
    write("DATA/arm.jsonl", (cases / "arm.jsonl").read_bytes())
    # A local folder takes precedence over a Hugging Face repository of the same name.
    shutil.copytree(cases / "base-hf", HUB_MODEL)
    names = [f"{thing}_{axis}" for thing in ("hand", "puck", "goal") for axis in "xyz"]
    write_lerobot("my-lerobot-set", names, action_width=4)
    write_pusht("pusht.zarr")

    books = TEXT | BPE | {"data.path": "books"}
    # One example branches from step 400.
    cheap = {"model.layers": 1, "train.batch_size": 2, "validation.every": 200}
    train_base("runs/books", books | cheap | {"train.steps": 600, "stop_at": 400})
    train_base("runs/gpt", books)
    train_base("runs/lstm", books | {"model.kind": "lstm", "model.heads": None})
    train_base("runs/tuned", {"init": HUB_MODEL, "lora.rank": 8, "data.path": "chats.jsonl", "train.steps": 2})
    train_base("runs/arm", POLICY | {"data.path": "my-lerobot-set"})
    train_base("runs/pusht", POLICY | {"data.path": "pusht.zarr", "robot": {"tolerance": [3.0], "anchor": [0, 1]}})
    run_command("codec", "fit", "DATA", "--out", "codec", "--vocab-size", 256)


def write_inputs(name, folders):
    os.chdir(folders.out)
    if name == "cases":
        write_case_inputs()
    else:
        write_example_inputs(Job("inputs", "cases").folder(folders.cache))
