"""The fastest batch encoding of `tokenizers`, alone: the text is in memory, and no id is read or written."""

import time
from pathlib import Path

from jobs import serve
from tokenizers import Tokenizer

LINES, BATCH = 100, 1000  # In a text, and texts in a call.


def tokenizing(text, tokenizer):
    """Megabytes a second."""
    backend, lines = Tokenizer.from_file(tokenizer), Path(text).read_text().splitlines(keepends=True)
    texts = ["".join(lines[first : first + LINES]) for first in range(0, len(lines), LINES)]
    start = time.perf_counter()
    for first in range(0, len(texts), BATCH):
        backend.encode_batch_fast(texts[first : first + BATCH], add_special_tokens=False)
    return Path(text).stat().st_size / 1e6 / (time.perf_counter() - start)


if __name__ == "__main__":
    serve(tokenizing)
