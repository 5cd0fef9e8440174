"""Time and memory of writing a token store, by the size of the text: python benchmarks/prepare.py [KIND [MB ...]]

The text is one file of Tiny Shakespeare's lines in random order.
"""

import random
import sys
import tempfile
from pathlib import Path

from measure import public_data, python

PREPARE = """
import sys
from pathlib import Path
from tokenloom.data.config import DataConfig
from tokenloom.data.writing.seal import prepare_store
from tokenloom.data.text.writer import TextWriter
from tokenloom.text.config import TokenizerConfig
prepare_store(Path(sys.argv[1]), TextWriter(DataConfig(sys.argv[2]), TokenizerConfig(sys.argv[3])))
"""

kind, *sizes = sys.argv[1:] or ["bpe"]
lines, rng = public_data("text/shakespeare.txt").read_text().splitlines(keepends=True), random.Random(0)
for megabytes in map(int, sizes or (100, 1000)):
    with tempfile.TemporaryDirectory() as scratch:
        text = Path(scratch, "text.txt")
        with text.open("w") as file:
            while file.tell() < megabytes * 1e6:
                file.writelines(rng.choices(lines, k=10_000))
        done = python("-c", PREPARE, Path(scratch, "store"), text, kind)
        print(f"{kind}, {megabytes} MB: {done.seconds:.1f} s, {done.peak_mb:.0f} MB of memory", flush=True)
