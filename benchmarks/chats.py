"""The time to write a token store of 50,000 chats: python benchmarks/chats.py [OTHER_CHECKOUT]

The chats are made of Tiny Shakespeare's lines. The time runs from the launch of `tokenloom train` until its store is
sealed. With another checkout the two take turns, and the ratio is the median over the rounds.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from measure import ROOT, environment, public_data

CHATS, ROUNDS = 50_000, 3
TOKENIZERS = {
    "SmolLM2's tokenizer and template": ["--tokenizer.path", "HuggingFaceTB/SmolLM2-135M-Instruct"],  # From the cache.
    "a fitted BPE and the default template": [],
}


def write_chats(path, most_exchanges):
    lines, rng = public_data("text/shakespeare.txt").read_text().split("\n"), random.Random(0)
    with path.open("w") as file:
        for _ in range(CHATS):
            roles = ["user", "assistant"] * rng.randint(1, most_exchanges)
            messages = [{"role": role, "content": " ".join(rng.choices(lines, k=8)).strip()} for role in roles]
            file.write(json.dumps({"messages": messages}) + "\n")


def seconds(checkout, data, flags):
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "tokenloom", "train", "--data.path", data, "--out", out, "--workers", "1"]
        variables, start = environment({"PYTHONPATH": str(Path(checkout, "src"))}), time.perf_counter()
        with subprocess.Popen([*command, *flags], env=variables, stderr=subprocess.PIPE, text=True) as process:
            while not Path(out, "data/store.json").exists():
                if process.poll() is not None:
                    sys.exit(process.stderr.read())
                time.sleep(0.02)
            process.kill()
            return time.perf_counter() - start


for most_exchanges in (1, 3):
    with tempfile.TemporaryDirectory() as scratch:
        write_chats(data := Path(scratch, "chats.jsonl"), most_exchanges)
        for name, flags in TOKENIZERS.items():
            rounds = [[seconds(checkout, data, flags) for checkout in (ROOT, *sys.argv[1:])] for _ in range(ROUNDS)]
            line = f"Up to {most_exchanges} exchange(s), {name}: {median(each[0] for each in rounds):.1f} s"
            if sys.argv[1:]:
                line += f", {median(ours / other for ours, other in rounds):.2f} times the other's"
            print(line, flush=True)
