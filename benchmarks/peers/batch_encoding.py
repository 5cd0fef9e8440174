"""The fastest batch encoding of `tokenizers`, alone: the text is in memory, and no id is read or written."""

import json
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


def documents(path, tokenizer):
    """Megabytes a second on the documents of a JSON Lines file, in calls of about 4 MB."""
    with Path(path).open(encoding="utf-8") as lines:
        backend, texts = Tokenizer.from_file(tokenizer), [json.loads(line)["text"] for line in lines]
    batch, size = 4_000_000 // len(texts[0]), sum(len(text.encode()) for text in texts)
    start = time.perf_counter()
    for first in range(0, len(texts), batch):
        backend.encode_batch_fast(texts[first : first + batch], add_special_tokens=False)
    return size / 1e6 / (time.perf_counter() - start)


if __name__ == "__main__":
    serve(tokenizing, documents)
