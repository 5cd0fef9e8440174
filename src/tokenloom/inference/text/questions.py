"""Scoring a model on multiple-choice and exact-match questions."""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from tokenloom.core.errors import InputError
from tokenloom.inference.text.detokenize import bytes_of_token
from tokenloom.inference.text.generator import TextGenerator
from tokenloom.inference.text.sampling import Sampler
from tokenloom.inference.text.scoring import Continuation
from tokenloom.sources.text.questions import Question
from tokenloom.text.replies import common_prefix_length
from tokenloom.text.tokenizer import Tokenizer, encode_continuation, encode_prompt

GROUP_SIZE = 16
"""Questions are scored in groups of this many, so the batches, and their rounding, are the same whoever scores them."""

_SPARE_TOKENS = 8


@dataclass(frozen=True)
class EncodedQuestion:
    question: Question
    choices: list[Continuation]
    prompt: list[int]
    rest: bytes
    """The end of the question that `prompt` lacks, because it shares a token with the answer."""
    max_tokens: int
    """The most tokens of a written answer. It leaves room to spell the right one in other tokens, and to end it."""

    @property
    def length(self) -> int:
        return max((len(each.prompt) + len(each.ids) - 1 for each in self.choices), default=len(self.prompt))


def encode_questions(generator: TextGenerator, questions: Sequence[Question], chat: bool) -> list[EncodedQuestion]:
    """With `chat`, each question is a user's turn, and its answer begins the reply."""
    encoded = []
    for question in questions:
        try:
            encoded.append(_encode(generator, question, chat))
        except InputError as error:
            raise InputError(f"{question.location}: {error}") from None
    return encoded


def count_correct(generator: TextGenerator, questions: Sequence[EncodedQuestion], chat: bool) -> int:
    """The likeliest choice counts, by its summed log-probability. A written answer is decoded greedily."""
    correct = 0
    scores = iter(generator.score([choice for each in questions for choice in each.choices]))
    for each in questions:
        if sums := [math.fsum(token.logprob for token in next(scores)) for _ in each.choices]:
            correct += each.question.choices[sums.index(max(sums))] in each.question.answers
    written = [each for each in questions if not each.choices]
    begin = generator.replies if chat else generator.generations
    generations = [
        begin([each.prompt], max_tokens=each.max_tokens, sampler=_greedy_after(each.rest, generator.tokenizer))[0]
        for each in written
    ]
    for each, text in zip(written, generator.complete(generations), strict=True):
        text = text[len(each.rest.decode(errors="ignore")) :]
        correct += any(_first_lines(text, answer.count("\n") + 1) == answer for answer in each.question.answers)
    return correct


def _encode(generator: TextGenerator, question: Question, chat: bool) -> EncodedQuestion:
    tokenizer, texts = generator.tokenizer, question.choices or question.answers
    if chat:
        asked = generator.chat_prompt([{"role": "user", "content": question.prompt}])
        wholes = [asked + encode_continuation(tokenizer, "", text)[1] for text in texts]
    else:
        # Tokens begin with a space and seldom end in one, so the space after a question belongs to its answer.
        stem = question.prompt.rstrip(" ")
        asked = encode_prompt(tokenizer, stem)
        wholes = [encode_prompt(tokenizer, stem + _separator(question.prompt, t) + t.lstrip(" ")) for t in texts]
    # Token healing: where a token spans the end of the question, as in Chinese, the prompt ends before that token.
    shared = common_prefix_length(asked, *wholes)
    prompt = asked[:shared] or [tokenizer.eot_id]
    rest = b"".join(bytes_of_token(tokenizer, t) for t in asked[shared:])
    choices = [Continuation(prompt, ids[shared:]) for ids in wholes] if question.choices else []
    return EncodedQuestion(question, choices, prompt, rest, 2 * (max(map(len, wholes)) - shared) + _SPARE_TOKENS)


def _greedy_after(beginning: bytes, tokenizer: Tokenizer) -> Sampler:
    """A sampler that takes the likeliest token among those which go on to spell `beginning`, and then among all."""

    def sample(logits: Tensor, _: object) -> int:
        nonlocal beginning
        if not beginning:
            return int(logits.argmax())
        for token in logits.argsort(descending=True).tolist():
            spelled = bytes_of_token(tokenizer, token)
            if spelled and spelled[: len(beginning)] == beginning[: len(spelled)]:
                beginning = beginning[len(spelled) :]
                return token
        return int(logits.argmax())

    return sample


def _separator(prompt: str, choice: str) -> str:
    """A space, unless the question ends a line, or is in a script like Chinese and the file has put none."""
    needs_none = prompt[-1] in "\n\t" or unicodedata.east_asian_width(prompt[-1]) in ("W", "F")
    is_korean = unicodedata.name(prompt[-1], "").startswith("HANGUL")
    return "" if needs_none and not is_korean and not choice.startswith(" ") else " "


def _first_lines(text: str, count: int) -> str:
    return "\n".join(text.strip().split("\n")[:count]).strip()
