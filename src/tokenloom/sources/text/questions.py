"""Read a user's own test: multiple-choice questions, and questions whose answer must be written exactly."""

import ast
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from string import ascii_lowercase
from typing import Any, NamedTuple

from tokenloom.core.errors import InputError, require
from tokenloom.sources.io.fields import Fields, is_null, parse_embedded
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.io.readers import COLUMNAR_SUFFIXES, RECORD_READERS, format_suffix, record_location
from tokenloom.sources.text.messages import to_text

_MAX_QUESTIONS = 100_000

_PASSAGE = ("context", "passage", "ctx", "instruction")
_QUESTION = ("question", "prompt", "query", "goal", "problem", "input", "题目", "问题")
_CHOICES = ("choices", "options", "endings")
_CHOICE_PREFIXES = ("", "choice", "option", "answer", "ending", "sol", "选项")  # A letter or a number follows.
_ANSWER = ("answer", "answers", "answerkey", "correctanswer", "correct", "gold", "target", "label", "output", "答案")
_PYTHON_STRING = r"'(?:[^'\\]|\\.)*+'" + r'|"(?:[^"\\]|\\.)*+"'
_PYTHON_LIST = re.compile(rf"(?=.*')\[(?:(?:{_PYTHON_STRING}),?\s*)+\]")


@dataclass(frozen=True)
class Question:
    location: str
    prompt: str
    choices: tuple[str, ...]
    """There are none if the answer is to be written."""
    answers: tuple[str, ...]
    """Each of these is right."""


class _Record(NamedTuple):
    location: str
    prompt: str
    choices: dict[str, Any]
    """Each choice by its label, in lower case."""
    answer: Any


def read_questions(path: Path, encoding: str | None, notes: Notes) -> list[Question]:
    suffix = format_suffix(path)
    require(path.is_file(), f"There is no file {path}. Check --questions.path.")
    require(suffix in RECORD_READERS, f"{path} holds no questions: it must end in {', '.join(RECORD_READERS)}.")
    names = () if suffix in COLUMNAR_SUFFIXES else {*_PASSAGE, *_QUESTION, *_CHOICES, *_ANSWER}
    records: list[_Record] = []
    for number, value in RECORD_READERS[suffix](path, encoding, names, notes):
        require(len(records) < _MAX_QUESTIONS, f"{path} has more than the limit of {_MAX_QUESTIONS:,} questions.")
        try:
            records.append(_to_record(record_location(path, number), value, notes))
        except InputError as error:
            raise InputError(f"{record_location(path, number)}: {error}") from None
    require(records, f"{path} holds no questions.")
    right_choice = _choose_reading([record for record in records if record.choices], notes)
    questions = []
    for record in records:
        choices = _without_letters([to_text(choice).rstrip(" ") for choice in record.choices.values()], notes)
        answers = (choices[right_choice(record)],) if choices else record.answer
        questions.append(Question(record.location, record.prompt, choices, answers))
    if all(not each.choices and re.fullmatch("[A-J]", each.answers[0]) for each in questions):
        notes.warn(
            "question(s) have a letter as their answer and no choices, so the model must write that letter.",
            len(questions),
        )
    return questions


def _without_letters(choices: list[str], notes: Notes) -> tuple[str, ...]:
    """The model does not see the list, so it could not know that Paris is "B. Paris"."""
    lettered = [
        re.fullmatch(rf"(?is)[(（]?{n}[.)）:、．]\s*(.+)", text)
        for n, text in zip(ascii_lowercase, choices, strict=False)
    ]
    if not choices or len(texts := [found[1] for found in lettered if found]) < len(choices):
        return tuple(choices)
    notes.remark("question(s) have choices that begin with their letters, which are not scored.")
    return tuple(texts)


def _to_record(location: str, value: Any, notes: Notes) -> _Record:
    require(isinstance(value, dict), "expected an object with a question and an answer.")
    fields = Fields(value)
    if isinstance(nested := fields.peek("question"), dict) and "stem" in nested:  # This is ARC's original layout.
        fields.update({"question" if key == "stem" else key: each for key, each in fields.take("question").items()})
    prompt = "\n".join(filter(None, (to_text(fields.take(*names)) for names in (_PASSAGE, _QUESTION))))
    names = ", ".join(_QUESTION)
    require(prompt.strip(), f"there is no question. Name its field, or in a header row its column, one of: {names}.")
    choices, answer = _take_choices(fields, notes), fields.take(*_ANSWER)
    require(not _is_blank(answer), f"there is no answer. Name its field one of: {', '.join(_ANSWER)}.")
    fields.report_unused(notes)
    if not choices:
        return _Record(location, prompt, {}, _written_answers(answer))
    require(len(choices) > 1, "it has only one choice. Give a list of choices, or a column for each: A, B, C.")
    require(not any(map(_is_blank, choices.values())), "one of its choices is empty.")
    for choice in choices.values():
        to_text(choice)  # This refuses a choice that is no text, while its place is known.
    return _Record(location, prompt, choices, answer)


def _take_choices(fields: Fields, notes: Notes) -> dict[str, Any]:
    choices = _parse_cell(fields.take(*_CHOICES))
    if isinstance(choices, list) and all(
        isinstance(each, dict) and {"label", "text"} <= each.keys() for each in choices
    ):
        choices = {each["label"]: each["text"] for each in choices}
    if isinstance(choices, dict) and isinstance(texts := choices.get("text"), list):  # This is ARC's layout on the Hub.
        labels = choices.get("label") or list(ascii_lowercase[: len(texts)])
        require(isinstance(labels, list) and len(labels) == len(texts), "it needs one label for each choice.")
        choices = dict(zip(map(str, labels), texts, strict=True))
    if isinstance(choices, dict):
        return {str(label).lower(): text for label, text in choices.items() if not is_null(text)}
    if isinstance(choices, list):
        return {ascii_lowercase[n] if n < 26 else f"choice {n}": text for n, text in enumerate(choices)}
    require(_is_blank(choices), 'its choices must be a list, as in ["red", "blue"], or a column for each: A, B, C.')
    return _take_choice_columns(fields, notes)


def _take_choice_columns(fields: Fields, notes: Notes) -> dict[str, Any]:
    """The choices that have a column each, such as A, B and C, or option1 and option2."""
    for prefix, labels in product(_CHOICE_PREFIXES, (ascii_lowercase, "0123456789", "123456789")):
        present = [label for label in labels if prefix + label in fields]
        if present[:2] != list(labels[:2]):
            continue
        for label, expected in zip(present, labels, strict=False):
            if label != expected:
                notes.warn(
                    f"question(s) have the column {prefix + label!r}, which is read as a choice although the choices "
                    "before it have a gap. Rename it if it is none."
                )
        columns = {label: fields.take(prefix + label) for label in present}
        return {label: text for label, text in columns.items() if not _is_blank(text)}
    return {}


def _written_answers(answer: Any) -> tuple[str, ...]:
    require(not isinstance(answer, bool), 'its answer is no text. Give choices, such as ["no", "yes"], and name one.')
    parsed = _parse_cell(answer)
    if isinstance(parsed, dict) and isinstance(parsed.get("text"), list):  # This is SQuAD's layout.
        parsed = parsed["text"]
    # Text that spells JSON, but no list of texts, is itself the answer.
    is_list = isinstance(parsed, list) and (parsed is answer or all(isinstance(each, str) for each in parsed))
    answers = tuple(to_text(each).strip() for each in (parsed if is_list else [answer]))
    require(answers and all(answers), "one of its answers is empty.")
    return answers


def _parse_cell(value: Any) -> Any:
    """A table's cell may hold a list as JSON, or as pandas writes one: as Python does, or as NumPy, without commas."""
    if isinstance(value, str) and _PYTHON_LIST.fullmatch(value):
        with suppress(SyntaxError, ValueError):
            return list(map(ast.literal_eval, re.findall(_PYTHON_STRING, value)))
    return parse_embedded(value)


def _is_blank(value: Any) -> bool:
    return is_null(value) or (isinstance(value, str) and not value.strip())


def _by_label(record: _Record) -> int | None:
    label = str(record.answer).strip().strip("().").lower()
    return list(record.choices).index(label) if label in record.choices else None


def _by_text(record: _Record) -> int | None:
    if type(record.answer) is int and all(isinstance(choice, str) for choice in record.choices.values()):
        return None  # Beside choices that are texts, a number is an index.
    texts = [str(choice).strip() for choice in record.choices.values()]
    answer = str(record.answer).strip()
    return texts.index(answer) if answer in texts else None


def _by_index(record: _Record, first: int) -> int | None:
    number = re.fullmatch(r"(\d{1,9})(\.0)?", str(record.answer).strip())
    return index if number and 0 <= (index := int(number[1]) - first) < len(record.choices) else None


_READINGS: dict[str, Callable[[_Record], int | None]] = {
    "the text of the right choice": _by_text,
    "its letter or label": _by_label,
    "its index, counted from 0": lambda record: _by_index(record, 0),
    "its number, counted from 1": lambda record: _by_index(record, 1),
}


def _choose_reading(records: Sequence[_Record], notes: Notes) -> Callable[[_Record], Any]:
    """How the answers name the right choices. All the answers of a file must do so in one way."""
    found = {name: list(map(reading, records)) for name, reading in _READINGS.items()}
    best = min(found, key=lambda name: found[name].count(None))
    if None in found[best]:
        record = records[found[best].index(None)]
        raise InputError(
            f"{record.location}: the answer {record.answer!r:.60} names none of its choices. Give every answer of "
            f"the file in one way: as {', or '.join(_READINGS)}."
        )
    if other := next((name for name, each in found.items() if None not in each and each != found[best]), None):
        advice = "If that is wrong, give the answers as letters: A, B, C."
        notes.warn(f"answer(s) are each read as {best}, but could also be {other}. {advice}", len(records))
    return _READINGS[best]
