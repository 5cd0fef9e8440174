"""A text model as a back end of lm-evaluation-harness. It tokenizes and scores as the harness's own `hf` does."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, TypeVar

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from tokenloom.core.progress import progress_bar
from tokenloom.inference.text.generator import Options, TextGenerator
from tokenloom.inference.text.scoring import Continuation
from tokenloom.sources.text.messages import Chat, as_messages
from tokenloom.text.special_tokens import SpecialTokens
from tokenloom.text.tokenizer import JsonTokenizer, opening_ids, unknown_id

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

_SCORED_TOGETHER = 64
_GENERATED_TOGETHER = 16


class HarnessModel(TemplateLM):
    """With `chat`, the harness puts its prompts into the chat template, and a reply stops at the end of its turn."""

    def __init__(self, generator: TextGenerator, chat: bool) -> None:
        super().__init__()
        self._generator, self._chat, self._own = generator, chat, generator.tokenizer
        self._warn = cache(log.warning)  # Each warning is given once.

    @property
    def eot_token_id(self) -> int:
        return self._own.eot_id

    @cached_property
    def prefix_token_id(self) -> int:
        """The token before a text that has no prompt: the BOS token, if there is one."""
        if isinstance(self._own, JsonTokenizer) and (bos := self._own.conventions.bos_token):
            return self.tok_encode(bos, add_special_tokens=False)[0]
        return self.eot_token_id

    @property
    def tokenizer_name(self) -> str:
        return "tokenloom"  # It only names the harness's cache of requests, which is off.

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Without a generation prompt, the last message is the beginning of the reply."""
        messages = chat_history if add_generation_prompt else chat_history[:-1]
        text = self._generator.chat_format.prompt_text(Chat(as_messages(messages)), warn=self._warn)
        return text if add_generation_prompt else text + chat_history[-1]["content"]

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **options: Any) -> list[int]:
        """A task's text may spell special tokens."""
        encode = self._generator.chat_format.encode if isinstance(self._own, JsonTokenizer) else self._own.encode
        ids, opening = list(encode(string)), opening_ids(self._own)
        if unknown_id(self._own) in set(ids) - {self.eot_token_id}:
            self._warn("The tasks have characters outside the tokenizer's vocabulary, which count as unknown.")
        return ids if add_special_tokens is False or self._chat or ids[: len(opening)] == opening else opening + ids

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """Where one token spans the end of a context and the whole continuation, that would go unscored."""
        prompt, ids = super()._encode_pair(context, continuation)
        return prompt or [self.prefix_token_id], ids or self.tok_encode(continuation, add_special_tokens=False)

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], **options: Any
    ) -> list[tuple[float, bool]]:
        continuations = [Continuation(prompt, ids) for _, prompt, ids in requests]
        self._warn_if_truncated([len(each.prompt) + len(each.ids) - 1 for each in continuations])
        return _in_groups(self._score, continuations, _SCORED_TOGETHER, lambda each: (len(each.prompt), each.prompt))

    def loglikelihood_rolling(self, requests: list[Instance], **options: Any) -> list[float]:
        def score(texts: Sequence[str]) -> list[float]:
            return [math.fsum(logprob for logprob, _ in self._score(self._windows(text))) for text in texts]

        return _in_groups(score, [request.args[0] for request in requests], 1, len)

    def generate_until(self, requests: list[Instance], **options: Any) -> list[str]:
        begin = self._generator.replies if self._chat else self._generator.generations
        generations = []
        for number, (context, settings) in enumerate(request.args for request in requests):
            prompt = self.tok_encode(context) or [self.prefix_token_id]
            generations += begin([prompt], **self._options(settings, seed=number))
        self._warn_if_truncated([len(each.prompt) for each in generations])
        texts = _in_groups(self._generator.complete, generations, _GENERATED_TOGETHER, lambda each: len(each.prompt))
        if not isinstance(self._own, JsonTokenizer):
            return texts
        special = SpecialTokens(self._own).pattern
        return [special.sub("", text) for text in texts]

    def _score(self, continuations: Sequence[Continuation]) -> list[tuple[float, bool]]:
        """The log-likelihood of each, and whether greedy decoding would have given it."""
        return [
            (math.fsum(token.logprob for token in tokens), all(token.top[0][0] == token.id for token in tokens))
            for tokens in self._generator.score(continuations, top=1)
        ]

    def _windows(self, text: str) -> list[Continuation]:
        ids = self.tok_encode(text)
        windows = get_rolling_token_windows(ids, self.prefix_token_id, self._generator.window or len(ids) + 1, 1)
        return [Continuation(*make_disjoint_window(window)) for window in windows]

    def _options(self, generation_kwargs: dict[str, Any], seed: int) -> Options:
        given = dict(normalize_gen_kwargs(generation_kwargs))
        temperature = given.pop("temperature", 1.0)
        options = Options(
            max_tokens=given.pop("max_gen_toks"),
            stop=list(filter(None, given.pop("until"))),
            seed=seed,
            temperature=temperature if given.pop("do_sample") else 0.0,
            top_k=given.pop("top_k", None) or None,
            top_p=given.pop("top_p", None) or None,
            min_p=given.pop("min_p", None),
            repetition_penalty=given.pop("repetition_penalty", 1.0),
        )
        if given:
            self._warn(f"These generation_kwargs of a task are not used: {', '.join(given)}.")
        return options

    def _warn_if_truncated(self, lengths: list[int]) -> None:
        if warning := self._generator.truncation(lengths):
            self._warn(warning)


def _in_groups(work: Callable[[list[T]], list[R]], items: list[T], size: int, key: Callable[[T], Any]) -> list[R]:
    """The result for each item. Items with similar keys are worked on together."""
    order = sorted(range(len(items)), key=lambda index: key(items[index]))
    results: dict[int, R] = {}
    with progress_bar("request", len(items), 0) as draw:
        for start in range(0, len(order), size):
            group = order[start : start + size]
            results.update(zip(group, work([items[index] for index in group]), strict=True))
            draw(len(results), "")
    return [results[index] for index in range(len(items))]
