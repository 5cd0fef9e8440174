"""Preparing a large corpus, and launching on a large store: python benchmarks/prepare.py {prepare,launch} [OPTIONS]

The corpus is one JSON Lines file of passages, drawn at random from a text.
"""

import argparse
import contextlib
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from jobs import answer, command
from measure import public_data, timeline

PEER_BYTES = 100e6
MODEL = ["--model.size", "1m", "--model.context", 256, "--train.steps", 1000, "--workers", 1, "--stop-at", 1]


def write_corpus(path, text, size, passage):
    rng = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        for _ in range(round(size / passage * len(text) / len(text.encode()))):
            start = rng.randrange(len(text) - passage)
            file.write(json.dumps({"text": text[start : start + passage]}, ensure_ascii=False) + "\n")
    return path


def prepare(*arguments):
    """The seconds of the whole command, and the peak of the summed resident memory of all its processes in MB."""
    words = [sys.executable, "-m", "tokenloom", "data", "prepare", *map(str, arguments)]
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
        time.sleep(0.1)
    if process.returncode:
        sys.exit(f"Failed: {words}")
    return time.perf_counter() - start, peak / 1e6


def preparing(text, scratch, options):
    corpus = write_corpus(scratch / "corpus.jsonl", text, options.megabytes * 1e6, options.passage)
    sample = write_corpus(scratch / "sample.jsonl", text, PEER_BYTES, options.passage)
    tokenizer = ["--tokenizer.path", options.tokenizer] if options.tokenizer else ["--tokenizer.split", options.split]
    ratios = []
    for _ in range(options.rounds):
        seconds, memory = prepare("--data.path", corpus, "--out", scratch / "store", *tokenizer)
        job = command("peers.batch_encoding", "documents", path=sample, tokenizer=scratch / "store/tokenizer.json")
        ours, theirs = options.megabytes / seconds, answer(line for _, line in timeline(*job))
        ratios.append(ours / theirs)
        print(
            f"{seconds:.1f} s, {memory:.0f} MB of memory, {ours:.1f} MB/s; tokenizers alone {theirs:.1f} MB/s",
            flush=True,
        )
        shutil.rmtree(scratch / "store")
    print(f"Times as fast: {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


def launching(text, scratch, options):
    """Both stores repeat the same tokens. Before each launch, the store is dropped from the page cache."""
    seed, corpus = scratch / "seed", write_corpus(scratch / "corpus.jsonl", text, 8e6, options.passage)
    prepare("--data.path", corpus, "--out", seed)
    tokens, stores = np.fromfile(seed / "0.train.tokens", "<u2"), {2: scratch / "small", 2000: scratch / "large"}
    for megabytes, store in stores.items():
        np.resize(tokens, megabytes * 500_000).tofile(scratch / "tokens.bin")
        prepare("--data.path", scratch / "tokens.bin", "--tokenizer.path", seed, "--out", store)

    def launch(store):
        for path in filter(Path.is_file, store.rglob("*")):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        shutil.rmtree(scratch / "run", ignore_errors=True)
        lines = timeline(
            "-m",
            "tokenloom",
            "train",
            "--data.path",
            store,
            "--out",
            scratch / "run",
            *MODEL,
            "--data.packing",
            options.packing,
        )
        return next(seconds for seconds, line in lines if re.search("step 1/", line))

    small, large = zip(*(map(launch, stores.values()) for _ in range(options.rounds)), strict=True)
    extra = median(np.subtract(large, small))
    print(f"To the first step: {median(small):.2f} s on 2 MB, {median(large):.2f} s on 2 GB; {extra:+.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["prepare", "launch"])
    parser.add_argument("--text", type=Path, help="the text to draw passages from (default: Tiny Shakespeare)")
    parser.add_argument("--passage", type=int, default=4000, help="the characters in a passage (default: 4000)")
    parser.add_argument("--megabytes", type=int, default=1000, help="the text to prepare (default: 1000)")
    parser.add_argument("--split", default="qwen", help="the pre-tokenizer of a fitted BPE (default: qwen)")
    parser.add_argument("--tokenizer", help="a tokenizer to prepare with (default: a BPE is fitted)")
    parser.add_argument("--packing", default="windows", help="the data.packing to launch with (default: windows)")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    text = (options.text or public_data("text/shakespeare.txt")).read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as scratch:
        (preparing if options.what == "prepare" else launching)(text, Path(scratch), options)
