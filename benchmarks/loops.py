"""How often the samples of a briefly pretrained model fall into a loop.

python benchmarks/loops.py TEXT [SETTING ...]      as in: python benchmarks/loops.py docs.txt --train.tokens 2000000
"""

import re
import sys
import tempfile

from measure import tokenloom

from tokenloom import load

PROMPTS = ["The", "This is", "If the", "In this", "A"]
SEEDS = 8
TOKENS = 100
LOOP = re.compile(r"([^\W_].{0,12})\1{9}", re.DOTALL)  # Up to 13 characters, ten times in a row. Rulers do not count.
TRUNCATING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
SAMPLERS = {
    "default": {},
    "truncating": TRUNCATING,
    "truncating, with a penalty": TRUNCATING | {"repetition_penalty": 1.3},
}


def count_loops(model, settings):
    samples = [
        model.generate(prompt, max_tokens=TOKENS, seed=seed, **settings) for prompt in PROMPTS for seed in range(SEEDS)
    ]
    return sum(1 for sample in samples if LOOP.search(sample))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as run:
        tokenloom("train", "--data.path", *sys.argv[1:], "--out", run)
        print(f"{tokenloom('eval', run, '--json').json()['bits_per_byte']:.2f} bits per byte")
        model = load(run)
        for name, settings in SAMPLERS.items():
            print(f"{name}: {count_loops(model, settings)} of {len(PROMPTS) * SEEDS} samples loop", flush=True)
