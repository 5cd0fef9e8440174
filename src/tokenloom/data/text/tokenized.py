"""Cutting text that is already tokenized into documents, which are then split and shuffled as any others are."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path

import numpy as np

from tokenloom.core.errors import InputError
from tokenloom.data.config import SourceConfig
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.text.token_ids import Ids, Vocabulary, read_ids
from tokenloom.text.config import TokenizerConfig
from tokenloom.text.tokenizer import JsonTokenizer, Tokenizer, opening_ids

_CHECKED_IDS = 4096
_MIN_AGREEMENT = 0.95


def read_id_documents(
    path: Path, source: SourceConfig, tokenizer: Tokenizer | TokenizerConfig, add_bos: bool, notes: Notes
) -> Iterator[Iterator[bytes]]:
    """Each document as pieces of uint32, without the tokens around it. The store puts those back."""
    if isinstance(tokenizer, TokenizerConfig):
        raise InputError(
            f"{path} holds token ids. Name the tokenizer that wrote them as --tokenizer.path, or its model as --init. "
            "nanoGPT and llm.c use openai-community/gpt2. For nanoGPT's characters, train on the text with "
            "--tokenizer.kind char."
        )
    separators = [tokenizer.eot_id, *(opening_ids(tokenizer) if add_bos else ())]
    vocabulary = Vocabulary(tokenizer.vocab_size, separators, _padding_ids(tokenizer))
    stretches = read_ids(path, source.column, source.encoding, vocabulary, notes)
    for _, pieces in groupby(_numbered(_spot_checked(stretches, tokenizer, notes), separators, notes), itemgetter(0)):
        yield map(itemgetter(1), pieces)


def _numbered(
    stretches: Iterable[tuple[Ids, bool]], separators: list[int], notes: Notes
) -> Iterator[tuple[int, bytes]]:
    """The ids between the separators, each stretch of them with the number of its document."""
    document = 0
    for ids, ends_document in stretches:
        start, repeats = 0, (ids[1:] == separators[0]) & (ids[:-1] == separators[0])
        notes.remark("end-of-text token(s) only repeat another, as padding does, and are left out.", int(repeats.sum()))
        is_separator = np.isin(ids, separators)
        if ends_document and is_separator.all():
            notes.remark("record(s) have no token ids of text, and are skipped.")
        for stop in np.flatnonzero(is_separator).tolist():
            yield document, ids[start:stop].tobytes()
            document, start = document + 1, stop + 1
        yield document, ids[start:].tobytes()
        document += ends_document


def _spot_checked(
    stretches: Iterator[tuple[Ids, bool]], tokenizer: Tokenizer, notes: Notes
) -> Iterator[tuple[Ids, bool]]:
    """Warn if the first ids are not what the tokenizer makes of their own text. Another tokenizer's ids seldom are."""
    first, sample = [], list[int]()
    for ids, ends_document in stretches:
        first.append((ids, ends_document))
        sample += [*ids[: _CHECKED_IDS - len(sample)].tolist(), tokenizer.eot_id]
        if len(sample) >= _CHECKED_IDS:
            break
    markers = {tokenizer.eot_id, *opening_ids(tokenizer)}
    texts = [list(ids) for is_marker, ids in groupby(sample, markers.__contains__) if not is_marker]
    given = Counter(chain.from_iterable(texts))
    again = Counter(chain.from_iterable(tokenizer.encode(tokenizer.decode(ids)) for ids in texts))
    if (given & again).total() < _MIN_AGREEMENT * given.total():
        notes.warn(
            "file(s) have ids that this tokenizer would not write, so another may have written them. Check "
            "--tokenizer.path, and read their text with `tokenloom data show`."
        )
    return chain(first, stretches)


def _padding_ids(tokenizer: Tokenizer) -> list[int]:
    added = tokenizer.backend.get_added_tokens_decoder() if isinstance(tokenizer, JsonTokenizer) else {}
    return [index for index, token in added.items() if token.special and token.content.strip("<[|]>").lower() == "pad"]
