"""From chats and preference pairs to a token store.

Each split is a series of sequences, two for a preference pair. It has their tokens, their loss mask (a byte for each
token), and their boundaries.
"""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tokenloom.core.errors import InputError, require
from tokenloom.data.corpus import CorpusWriter, has_sound_boundaries
from tokenloom.data.splits import Mask, held_out_records, validation_share
from tokenloom.data.store import SPLITS, Split, Store, split_file, token_dtype
from tokenloom.sources.text.chats import Chat, read_chats
from tokenloom.text.chat import ChatFormat
from tokenloom.text.template import PLAIN_TEMPLATE, Template
from tokenloom.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_MAX_VALIDATION_RECORDS = 2000


def sequences_per_record(kind: str) -> int:
    return 2 if kind == "preference" else 1


class ChatWriter(CorpusWriter):
    def write_splits(self, folder: Path) -> tuple[Tokenizer, dict[str, Any]]:
        log.info("Reading the conversations.")
        sizes = [np.array([_characters(chats[0]) for _, chats in self._read(n)]) for n in range(len(self.files))]
        require(sizes and all(map(len, sizes)), "There are no conversations to read.")
        share = validation_share(self.data.validation, sum(map(len, sizes)), _MAX_VALIDATION_RECORDS)
        held_out = [held_out_records(len(each), share) for each in sizes]
        training_size = sum(int(each[~held].sum()) for each, held in zip(sizes, held_out, strict=True))
        tokenizer = self.tokenizer_for(self._training_text(held_out), training_size)
        chat_format, dtype = ChatFormat(tokenizer), token_dtype(tokenizer.vocab_size)
        counts = [self._write_source(folder, n, held, chat_format, dtype) for n, held in enumerate(held_out)]
        return tokenizer, {"validation": share, "sources": counts}

    @staticmethod
    def is_sound(store: Store, source: int, split: Split) -> bool:
        counts = store.counts(source, split)
        whole = counts.tokens == len(store.tokens(source, split)) == store.file_size(source, split, "scored")
        return whole and has_sound_boundaries(store, source, split, counts.documents * sequences_per_record(store.kind))

    def _read(self, source: int) -> Iterator[tuple[str, list[Chat]]]:
        return read_chats(self.files[source], self.data.sources[source].encoding, sequences_per_record(self.kind) == 2)

    def _training_text(self, held_out: list[Mask]) -> Iterator[str]:
        template = Template(PLAIN_TEMPLATE, "")
        for source, held in enumerate(held_out):
            for (_, chats), is_held in zip(self._read(source), held, strict=True):
                if not is_held:
                    yield from (template.render(chat.messages, chat.tools) for chat in chats)

    def _write_source(
        self, folder: Path, source: int, held: Mask, chat_format: ChatFormat, dtype: str
    ) -> dict[Split, dict[str, int]]:
        counts = {split: {"tokens": 0, "documents": 0} for split in SPLITS}
        with contextlib.ExitStack() as stack:
            outputs = {}
            for split in SPLITS:
                paths = [split_file(folder, source, split, suffix) for suffix in ("tokens", "scored", "boundaries")]
                outputs[split] = [stack.enter_context(path.open("wb")) for path in paths]
                outputs[split][-1].write(bytes(8))  # The first boundary is 0.
            for (place, chats), is_held in zip(self._read(source), held.tolist(), strict=True):
                count = counts[SPLITS[is_held]]
                tokens, masks, boundaries = outputs[SPLITS[is_held]]
                for chat in chats:
                    try:
                        ids, loss_mask = chat_format.example(chat)
                    except InputError as error:
                        raise InputError(f"{place}: {error}") from None
                    count["tokens"] += len(ids)
                    tokens.write(np.array(ids, dtype).tobytes())
                    masks.write(loss_mask.tobytes())
                    boundaries.write(count["tokens"].to_bytes(8, "little"))
                count["documents"] += 1
        return counts


def _characters(chat: Chat) -> int:
    return sum(len(message["content"]) for message in chat.messages)
