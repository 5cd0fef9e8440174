"""Scoring a model on multiple-choice and exact-match questions."""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from tokenloom.core.errors import InputError
from tokenloom.inference.text.generator import TextGenerator
from tokenloom.inference.text.scoring import Continuation
from tokenloom.sources.text.questions import Question
from tokenloom.text.tokenizer import encode_continuation, encode_prompt

GROUP_SIZE = 16
"""Questions are scored in groups of this many, so the batches, and their rounding, are the same whoever scores them."""

_SPARE_TOKENS = 8


@dataclass(frozen=True)
class EncodedQuestion:
    question: Question
    choices: list[Continuation]
    prompt: list[int]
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
    generations = [begin([each.prompt], max_tokens=each.max_tokens, temperature=0)[0] for each in written]
    for each, text in zip(written, generator.complete(generations), strict=True):
        correct += any(_first_lines(text, answer.count("\n") + 1) == answer for answer in each.question.answers)
    return correct


def _encode(generator: TextGenerator, question: Question, chat: bool) -> EncodedQuestion:
    tokenizer = generator.tokenizer
    if chat:
        prompt = generator.chat_prompt([{"role": "user", "content": question.prompt}])
        choices = [Continuation(prompt, encode_continuation(tokenizer, "", text)[1]) for text in question.choices]
    else:
        # Tokens begin with a space and seldom end in one, so the space after a question belongs to its answer.
        stem = question.prompt.rstrip(" ")
        texts = [_separator(question.prompt, choice) + choice.lstrip(" ") for choice in question.choices]
        prompt = encode_prompt(tokenizer, stem)
        choices = [Continuation(*encode_continuation(tokenizer, stem, text)) for text in texts]
    longest = max(len(tokenizer.encode(answer)) for answer in question.answers)
    return EncodedQuestion(question, choices, prompt, 2 * longest + _SPARE_TOKENS)


def _separator(prompt: str, choice: str) -> str:
    """A space, unless the question ends a line, or is in a script like Chinese and the file has put none."""
    needs_none = prompt[-1] in "\n\t" or unicodedata.east_asian_width(prompt[-1]) in ("W", "F")
    is_korean = unicodedata.name(prompt[-1], "").startswith("HANGUL")
    return "" if needs_none and not is_korean and not choice.startswith(" ") else " "


def _first_lines(text: str, count: int) -> str:
    return "\n".join(text.strip().split("\n")[:count]).strip()
