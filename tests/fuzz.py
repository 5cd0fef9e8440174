"""Mutates small files of every kind that we parse or store: python tests/fuzz.py [SECONDS [SEED]]

Checksums are computed again after a mutation, as an attacker would. Any exception but a `TokenloomError` is a
finding. It is printed with its case's number, and case N of a seed is always the same mutation.
"""

import gzip
import itertools
import json
import logging
import os
import random
import resource
import shutil
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow
import pyarrow.ipc
from chat_templates import AGENT, TOOLS
from documents import read_documents
from helpers import sentences, tiny, write_jsonl
from looking import view
from robots import reaching, tiny_policy
from shown import show
from stored import FIXTURES

from tokenloom import TrainConfig, evaluate, export, load, train
from tokenloom.actions import ActionCodec, ActionSpace, read_episodes
from tokenloom.core.errors import TokenloomError
from tokenloom.core.fingerprints import file_fingerprint, fingerprint
from tokenloom.data.blocks import write_index
from tokenloom.data.chat.dataset import ChatDataset
from tokenloom.data.chat.writer import ChatWriter
from tokenloom.data.config import DataConfig
from tokenloom.data.robot.dataset import RobotDataset
from tokenloom.data.robot.writer import EpisodeWriter
from tokenloom.data.store import Store, files_fingerprint
from tokenloom.data.text.dataset import TextDataset
from tokenloom.data.text.writer import TextWriter
from tokenloom.data.writing.journal import Journal
from tokenloom.data.writing.seal import prepare_store
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.robot.episodes import is_robot_data
from tokenloom.sources.text.chats import chat_kind, read_chats
from tokenloom.sources.text.layouts import Columns
from tokenloom.sources.text.questions import read_questions
from tokenloom.sources.text.token_ids import Vocabulary, holds_ids, read_ids
from tokenloom.tasks.trained.summary import summarize
from tokenloom.text.config import TokenizerConfig
from tokenloom.text.files import read_tokenizer
from tokenloom.text.tool_calls import CallFormat, CallParser
from tokenloom.trainer.setup.mirror import download

VALUES = [None, True, -1, 0, 1, 3, 255, 10**5, 2**31, 10**30, 0.5, 1e300, float("nan"), "", "x", "..", "\ud800"]
VALUES += [[], [0], [[-9, 9]], {}, {"a": 1}]
PIECES = [*(bytes([byte]) for byte in b"\0\xff\xe9\"',;\t\r\n[]{}\\=.-"), b"\xef\xbb\xbf", b"9" * 30, b"[" * 2000]
RECORDS = ["codec.json", "codec-report.json", "model.json", "store.json", "manifest.json"]
RECORDS += ["frames.json", "index.json", "journal.json"]


def mutate_value(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice(VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = mutate_value(value[key], rng)
    return value


def mutate(raw, rng):
    if rng.random() < 0.8:
        with suppress(ValueError):
            return json.dumps(mutate_value(json.loads(raw), rng)).encode()
    for _ in range(rng.randint(1, 3)):
        start, piece = rng.randrange(min(len(raw), rng.choice([300, len(raw)])) + 1), rng.choice(PIECES)
        raw = raw[:start] + piece + raw[start + rng.choice([0, len(piece), len(piece), 9, len(raw)]) :]
    return raw


def reseal(folder):
    """Make every checksum under `folder` match again, from the inside out."""
    for name in RECORDS:
        for path in folder.rglob(name):
            with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
                record = json.loads(path.read_bytes())
                record.pop("checksum", None)
                for file in record["files"] if isinstance(record.get("files"), dict) else ():
                    with suppress(OSError):
                        record["files"][file] = file_fingerprint(path.parent / file)
                path.write_text(json.dumps(record | {"checksum": fingerprint(record)}))
                for file in set(record.get("indexed", ())) & {each.name for each in path.parent.glob("*.*")}:
                    write_index(path.parent, file, files_fingerprint(record["files"]))


def use_data(folder):
    path = next(folder.iterdir())
    is_robot_data(path)
    for read in (
        lambda: [list(document.pieces) for document in read_documents([path])],
        lambda: list(read_chats(path, None, Columns(), chat_kind([path], None) == "preference", Notes())),
        lambda: list(read_episodes(path)),
    ):
        with suppress(TokenloomError):
            read()


def use_chats(folder):
    show(next(folder.iterdir()))


def use_questions(folder):
    read_questions(next(folder.iterdir()), None, Notes())


def use_token_ids(folder):
    path = next(folder.iterdir())
    holds_ids(path, None, None)
    list(read_ids(path, None, None, Vocabulary(300, [0], [0]), Notes()))


def use_reply(folder):
    """A model may write anything. Whatever is not a call must come back as content."""
    reply = next(folder.iterdir()).read_text(errors="replace")
    parser = CallParser(CallFormat("<tool_call>", "</tool_call>", "arguments", "", "", ("", "")), ["f"])
    content = "".join(parser.push(reply[start : start + 5]) for start in range(0, len(reply), 5))
    rest, calls = parser.finish()
    assert calls or content + rest == reply


def use_mirror(folder):
    with tempfile.TemporaryDirectory() as out:
        download(str(folder), Path(out))


def use_camera_run(folder):
    summarize(str(folder))
    policy = load(folder, device="cpu")
    policy.reset(command=np.zeros(2), seed=0)
    policy.plan({"state": np.zeros(2), "images": dict.fromkeys(policy.cameras, view((0, 0)))})
    evaluate(folder)


def use_model(folder):
    summarize(str(folder))
    model = load(folder, device="cpu")
    if hasattr(model, "act"):
        model.reset(command=np.zeros(2), seed=0)
        model.plan(np.zeros(4))
    else:
        model.generate("the", max_tokens=2, seed=0)
        model.chat([{"role": "user", "content": "a"}], max_tokens=1, seed=0)


def use_codec(folder):
    codec, state = ActionCodec.load(folder), np.zeros(2)
    codec.decode(codec.encode(np.full((6, 2), 0.3), current_state=state), current_state=state)


def use_store(folder):
    store = Store.open(folder)
    store.verify({"robot": EpisodeWriter, "text": TextWriter}.get(store.kind, ChatWriter))
    read_tokenizer(folder, store.tokenizer)
    if store.kind == "robot":
        examples = RobotDataset(store, "train", 0.01)
    elif store.kind == "text":
        examples = TextDataset(store, "train", 16, "documents")
    else:
        examples = ChatDataset(store, "train", 64)
    return [examples[index] for index in range(len(examples.lengths))[:20]]


def use_journal(new_writer, folder):
    with tempfile.TemporaryDirectory() as out:
        shutil.copytree(folder, Path(out, "data.unfinished"))
        prepare_store(Path(out, "data"), new_writer())


def unfinished_stores(root, texts, chats):
    """Stores whose writers were cut off after each of their first saves."""
    chars = TokenizerConfig("char")
    writers = {
        "text": partial(TextWriter, DataConfig(str(texts)), chars),
        "chat": partial(ChatWriter, "chat", DataConfig(str(chats)), chars),
    }
    save = Journal.save

    def save_and_stop(journal):
        save(journal)
        raise KeyboardInterrupt

    for kind, saves in (("text", 3), ("chat", 2)):
        for number in range(saves):
            with mock.patch.multiple(Journal, is_due=True, save=save_and_stop), suppress(KeyboardInterrupt):
                prepare_store(root / f"cut-{kind}", writers[kind]())
            copy = shutil.copytree(root / f"cut-{kind}.unfinished", root / f"journal-{kind}-{number}")
            yield copy, partial(use_journal, writers[kind])


def targets(root):
    """Folders of sound files, each with the function that uses it."""
    turns = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "a dog"}]
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
    parts = [{"type": "reasoning", "value": "hm"}, {"type": "tool_call", "value": '{"name": "f"}'}]
    agent = [*AGENT[:4], {"from": "function_call", "value": {"name": "f", "arguments": {"x": None}}}]
    agent += [{"role": "assistant", "content": parts, "weight": 1}]
    samples = {
        "chat.jsonl": json.dumps({"messages": [*turns, call], "functions": [{"name": "f"}], "system": "s"}),
        "pairs.json": json.dumps({"data": [{"prompt": turns[:1], "chosen": "a", "rejected": turns[1:]}]}),
        "agent.jsonl": json.dumps({"messages": agent, "tools": TOOLS, "label": True, "system": "s"}),
        "history.jsonl": json.dumps({"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]]}),
        "openai.jsonl": json.dumps({"input": {"messages": turns[:1]}, "preferred_output": turns, "rejected": "a"}),
        "chat.csv": 'Title\ninstruction;input;output\n"a;b";é;c\nd;;e\n',
        "text.jsonl.gz": '{"text": "é"}\n{"text": ["a", "b"]}\n',
        "arm.csv": "episode,time,action_0,action_1,state\n0,0.0,1,2,3\n0,0.1,2,3,4\n1,0.0,1,2,3\n",
        "arm.json": json.dumps({"episodes": [{"action": [[1, 2], [3, 4]], "state": [[1], [2]], "fps": 10}]}),
        "run.toml": '[data]\npath = "a.txt"\nvalidation = 0.1\n[model]\nkind = "gpt"\nlayers = 2\n',
        "space.toml": ActionSpace.preset("libero").to_toml(),
        "choices.jsonl": json.dumps(
            {"question": "a", "choices": {"text": ["b", "c"], "label": ["A", "B"]}, "answer": "B"}
        ),
        "answers.json": json.dumps([{"context": "a", "question": "b", "answers": {"text": ["c"]}}]),
        "choices.csv": "question,A,B,answer\na,b,c,1\nd,e,f,2\n",
        "ids.jsonl": json.dumps({"input_ids": [1, 2, 0], "attention_mask": [1, 1, 0], "labels": [1, 2, -100]}),
        "ids.bin": "a\0b\0\0\0c\0",
        "reply.txt": 'Well. <tool_call>\n{"name": "f", "arguments": {"x": [1]}}\n</tool_call> <tool_',
    }
    uses = dict.fromkeys(("choices.jsonl", "answers.json", "choices.csv"), use_questions)
    uses |= dict.fromkeys(("ids.jsonl", "ids.bin"), use_token_ids)
    uses |= dict.fromkeys(("agent.jsonl", "history.jsonl", "openai.jsonl"), use_chats) | {
        "reply.txt": use_reply,
        "run.toml": lambda folder: TrainConfig.from_toml(folder / "run.toml"),
        "space.toml": lambda folder: ActionSpace.from_toml(folder / "space.toml"),
    }
    for name, text in samples.items():
        (root / name).mkdir()
        (root / name / name).write_bytes(gzip.compress(text.encode(), mtime=0) if "gz" in name else text.encode())
        yield root / name, uses.get(name, use_data)
    table = pyarrow.table({"text": ["a", "b"], "messages": [turns, turns]})
    (root / "arrow").mkdir()
    with pyarrow.ipc.new_stream(str(root / "arrow/a.arrow"), table.schema) as file:
        file.write_table(table)
    yield root / "arrow", use_data
    texts = write_jsonl(root / "texts.jsonl", [*sentences(40), "User: Assistant:\n"])
    chats, short = write_jsonl(root / "chats.jsonl", [turns] * 9, "messages"), {"train.steps": 3}
    yield from unfinished_stores(root, texts, chats)
    train(tiny(root / "text", texts, short))
    train(tiny(root / "chat", chats, short | {"model.context": 64, "model.kind": "lstm", "tokenizer.kind": "byte"}))
    train(tiny(root / "lora", texts, short | {"init": root / "text", "lora.rank": 2, "tokenizer.kind": None}))
    train(tiny_policy(root / "policy", reaching(root / "reach.jsonl", 4), short))
    export(root / "text", root / "hub")
    ActionCodec.load(root / "policy/data").save(root / "codec")
    yield from [(root / "hub", use_model), (root / "codec", use_codec)]
    additions = shutil.copytree(FIXTURES / "additions-1", root / "additions")
    yield from [
        (additions / "mirror", use_mirror),
        (additions / "store", use_store),
        (additions / "mistral", use_model),
    ]
    yield additions / "camera", use_camera_run
    for run in ("text", "chat", "lora", "policy"):
        checkpoint = max((root / run).glob("checkpoints/step-*"))
        yield from [(checkpoint, use_model), (checkpoint / "model", use_model), (root / run / "data", use_store)]


def main(seconds=60.0, seed=0):
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    findings = set()
    with tempfile.TemporaryDirectory() as scratch:
        sound, copy = list(targets(Path(scratch))), Path(scratch, "copy")
        for folder, use in sound:
            use(folder)
        resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))  # A claim on more memory is a finding.
        end = time.monotonic() + seconds
        for case in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count()):
            rng = random.Random(f"{seed} {case}")
            folder, use = rng.choice(sound)
            shutil.copytree(folder, copy)
            path = rng.choice(sorted(path for path in copy.rglob("*") if path.is_file()))
            path.write_bytes(mutate(path.read_bytes(), rng))
            reseal(copy)
            try:
                use(copy)
            except TokenloomError:
                pass
            except Exception as error:
                if (place := traceback.extract_tb(error.__traceback__)[-1][:2]) not in findings:
                    findings.add(place)
                    print(f"Case {case}: {path.relative_to(copy)} in {folder.relative_to(scratch)}", flush=True)
                    traceback.print_exception(error, limit=-3, chain=False)
            shutil.rmtree(copy)
    print(f"{case + 1:,} cases, {len(findings)} finding(s).")
    return bool(findings)


if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"  # A mutated path may look like a name on the hub.
    sys.exit(main(*(kind(word) for kind, word in zip((float, int), sys.argv[1:], strict=False))))
