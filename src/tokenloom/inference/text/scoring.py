"""The log-probabilities of given tokens, in batches."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tokenloom.core.errors import require
from tokenloom.inference.text.sampling import NOT_NUMBERS
from tokenloom.models.family import MAX_LOGITS
from tokenloom.models.network import is_stock

_BATCH_TOKENS = 2048
_MAX_PADDING = 0.25  # A batch takes no row that is this much shorter than its longest.


@dataclass(frozen=True)
class TokenScore:
    """A token with its log-probability under the model, before any temperature, penalty or truncation."""

    id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest tokens at this position, each with its log-probability, if they were asked for."""


class Continuation(NamedTuple):
    """The tokens to score, after a prompt of at least one token."""

    prompt: list[int]
    ids: list[int]


class _Piece(NamedTuple):
    """The part of a continuation that one forward pass scores. Its last token follows the inputs of that pass."""

    continuation: int
    offset: int
    ids: list[int]


@torch.no_grad()
def score_tokens(
    model: nn.Module, continuations: Sequence[Continuation], window: int | None, vocab_size: int, top: int = 0
) -> list[list[TokenScore]]:
    """Score each token of each continuation. The model reads at most `window` tokens at a time.

    Continuations that differ only in their last token, as the letters of a multiple-choice question do, share a pass.
    """
    pieces: dict[tuple[int, ...], list[_Piece]] = defaultdict(list)
    for number, (prompt, ids) in enumerate(continuations):
        for start, stop in _cut(len(prompt), len(ids), window):
            inputs = tuple(prompt + ids[:stop])[:-1]
            pieces[inputs[-window:] if window else inputs].append(_Piece(number, start, ids[start:stop]))

    scores: list[list[Any]] = [[None] * len(each.ids) for each in continuations]
    for batch in _batches(sorted(pieces, key=len, reverse=True)):
        ends = [
            (row * len(batch[0]) + len(inputs), piece) for row, inputs in enumerate(batch) for piece in pieces[inputs]
        ]
        places = [place for end, piece in ends for place in range(end - len(piece.ids), end)]
        targets = [token for _, piece in ends for token in piece.ids]
        scored = _score_batch(model, batch, places, targets, vocab_size, top)
        for _, piece in ends:
            scores[piece.continuation][piece.offset : piece.offset + len(piece.ids)] = islice(scored, len(piece.ids))
    return scores


def read_scores(logprobs: Tensor, ids: Sequence[int], vocab_size: int, top: int) -> list[TokenScore]:
    """The score of one token in each row of log-probabilities. A model may have rows beyond `vocab_size`."""
    own = logprobs.gather(1, torch.tensor(ids, device=logprobs.device)[:, None])[:, 0]
    require(not own.isnan().any(), NOT_NUMBERS)
    values, indices = logprobs[:, :vocab_size].topk(min(top, vocab_size))
    tops = (tuple(zip(*row, strict=True)) for row in zip(indices.tolist(), values.tolist(), strict=True))
    return [TokenScore(*each) for each in zip(ids, own.tolist(), tops, strict=True)]


def _cut(prompt_length: int, length: int, window: int | None) -> list[tuple[int, int]]:
    """Cut a continuation that is longer than the window, so that each piece follows half a window of tokens or more."""
    if window is None or length <= window:
        return [(0, length)] if length else []
    stride = max(1, window // 2)
    stops = [*range(max(stride, window + 1 - prompt_length), length, stride), length]
    return list(zip([0, *stops], stops, strict=False))


def _batches(longest_first: list[tuple[int, ...]]) -> Iterator[list[tuple[int, ...]]]:
    batch: list[tuple[int, ...]] = []
    for inputs in longest_first:
        width = len(batch[0]) if batch else 0
        if (len(batch) + 1) * width > _BATCH_TOKENS or len(inputs) < (1 - _MAX_PADDING) * width:
            yield batch
            batch = []
        batch.append(inputs)
    if batch:
        yield batch


def _score_batch(
    model: nn.Module, batch: list[tuple[int, ...]], places: list[int], targets: list[int], vocab_size: int, top: int
) -> Iterator[TokenScore]:
    """`places` are the positions in the flattened batch that predict `targets`. Only those go through the head."""
    device = next(model.parameters()).device
    # The padding is on the right, where a causal model does not see it.
    ids = torch.tensor([inputs + (0,) * (len(batch[0]) - len(inputs)) for inputs in batch], device=device)
    hidden = (model.trunk(ids) if is_stock(model) else model(ids))[0].flatten(0, 1)
    size = max(1, MAX_LOGITS["cpu"] // vocab_size)
    for start in range(0, len(places), size):
        rows = hidden[places[start : start + size]]
        logits = model.logits(rows) if is_stock(model) else rows
        yield from read_scores(logits.float().log_softmax(-1), targets[start : start + size], vocab_size, top)
