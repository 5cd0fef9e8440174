"""A Modelfile with which Ollama writes the prompts that our `chat` does.

Ollama runs Go templates, and no Jinja. Nearly every chat template writes a fixed text between two messages, which
depends only on their roles. Those separators are found by rendering probe chats, and go into a Go template.
"""

import datetime
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

from tokenloom.core.errors import InputError, require
from tokenloom.inference.export.gguf_chat import chat_template, stop_ids
from tokenloom.text.template import PROBE, Template, unmarked
from tokenloom.text.tokenizer import JsonTokenizer

log = logging.getLogger(__name__)

Separators = dict[tuple[str, str], str]
"""The text between the messages of two roles. A prompt begins at the role "start", and ends at the role "reply"."""

_TURN = ("user", "assistant")
# Ollama gets no template unless it can write the first of these chats.
_CHATS = {
    "a single message": ("user",),
    "a chat of several turns": (*_TURN, *_TURN, "user"),
    "a system message": ("system", "user"),
    "a system message and several turns": ("system", *_TURN, *_TURN, "user"),
}
# Ollama makes these when it cuts off the start of a long chat, and on `/set system`. Strict templates refuse them.
_RARE_CHATS = (
    ("assistant", "user"),
    ("system", "assistant", "user"),
    (*_TURN, "system", "user"),
    ("user", "system", "user"),
)


def make_modelfile(gguf_name: str, tokenizer: JsonTokenizer, is_base: bool = False) -> str:
    """A base model has not learned to chat, so its prompt is passed on as it is."""
    lines = [f'FROM "./{gguf_name}"']
    if is_base:
        lines.append('TEMPLATE """{{ .Prompt }}"""')
    elif separators := _find_separators(tokenizer):
        bos = tokenizer.decode(tokenizer.opening)  # Ollama adds this token itself.
        for roles, text in separators.items():
            separators[roles] = text.removeprefix(bos) if roles[0] == "start" else text
        lines.append(f'TEMPLATE """{_go_template(separators)}"""')
    lines += [f'PARAMETER stop "{tokenizer.decode([stop])}"' for stop in stop_ids(tokenizer)]
    lines.append("PARAMETER repeat_penalty 1")  # Ollama's default would change even a greedy reply.
    return "\n".join(lines) + "\n"


def _find_separators(tokenizer: JsonTokenizer) -> Separators:
    """The separators of the tokenizer's chat template. What they do not capture of it is named in a warning."""
    template = chat_template(tokenizer)
    separators: Separators = {}
    for what, roles in _CHATS.items():
        try:
            _learn(separators, template, roles)
        except InputError as error:
            if not separators:
                log.warning(f"The Modelfile has no TEMPLATE, so write one for Ollama. Given {what}, {error}.")
                return {}
            log.warning(f"Ollama will not write our prompt for {what}: {error}.")
    for roles in _RARE_CHATS:
        with suppress(InputError):
            _learn(separators, template, roles)

    def keeps(text: str, other: Template = template) -> bool:
        with suppress(InputError):
            return _render(other, ["user"], [text]) == separators["start", "user"] + text + separators["user", "reply"]
        return False

    if not keeps('A "b"\n\n<c> & 你好.'):
        log.warning("The chat template rewrites the text of a message, which Ollama's template cannot.")
    elif not keeps(" a\n"):
        log.warning("The chat template trims the whitespace around a message, which Ollama's template cannot.")
    if keeps(PROBE) and not keeps(PROBE, chat_template(tokenizer, datetime.date(2001, 2, 3))):
        log.warning("The chat template writes the date. In Ollama it stays that of today.")
    return separators


def _learn(separators: Separators, template: Template, roles: Sequence[str]) -> None:
    """Add the separators of one chat, and check that those known so far then give the template's own prompt."""
    contents = [f"{PROBE}{number}x" for number in range(len(roles))]
    prompt = _render(template, roles, contents)
    pieces = re.split(f"({PROBE}[0-9]x)", prompt)
    require(pieces[1::2] == contents, "the chat template leaves out, repeats, moves or rewrites a message")
    found = list(zip(pairwise(["start", *roles, "reply"]), pieces[::2], strict=True))
    for pair, text in found:
        separators.setdefault(pair, text)
    is_fixed = all(separators[pair] == text for pair, text in found)
    require(is_fixed, "what the chat template writes between two messages depends on more than their roles")


def _render(template: Template, roles: Sequence[str], contents: Sequence[str]) -> str:
    messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]
    return unmarked(template.render(messages, None, add_generation_prompt=True))


def _go_template(separators: Separators) -> str:
    """A message that the chat template has no place for is left out. A last one of the assistant is continued."""
    lines = ['{{- $last := "start" }}', "{{- range .Messages }}", '{{- $roles := print $last " " .Role }}']
    keyword = "if"
    for (last, role), text in separators.items():
        if role != "reply":
            lines.append(f'{{{{- {keyword} eq $roles "{last} {role}" }}}}')
            lines.append(f"  {{{{- {_go_string(text)} }}}}{{{{ .Content }}}}{{{{ $last = .Role }}}}")
            keyword = "else if"
    lines += ["{{- end }}", "{{- end }}", '{{- if ne $last "assistant" }}']
    lines += [f"  {{{{- {_go_string(separators['user', 'reply'])} }}}}", "{{- end }}"]
    return "\n".join(lines)


def _go_string(text: str) -> str:
    """A Go literal. It has no quotes and no unprintable characters inside, as a Modelfile would not keep those."""

    def escape(character: str) -> str:
        if character.isprintable() and character not in '"\\':
            return character
        code = ord(character)
        return "\\n" if character == "\n" else f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"

    return f'"{"".join(map(escape, text))}"'
