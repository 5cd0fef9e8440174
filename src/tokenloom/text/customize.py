"""Applying a run's settings to its tokenizer: added special tokens, the chat template, and the template's arguments.

All of it goes into the tokenizer's own files, so the model carries it wherever it is loaded or exported.
"""

import re
from dataclasses import replace
from pathlib import Path

import tokenizers

from tokenloom.core.charset import read_small_text
from tokenloom.core.errors import require
from tokenloom.text.config import TokenizerConfig
from tokenloom.text.template import DEFAULT_TEMPLATE, Template
from tokenloom.text.tokenizer import JsonTokenizer

# Jinja drops the line break after a comment or a block, so each of these lines adds nothing but what it says.
_BOS_LINE = "{{ bos_token }}{# The tokenizer begins every text with this. #}\n"
_ARGUMENT_LINE = "{{% if {name} is not defined %}}{{% set {name} = {value!r} %}}{{% endif %}}\n"


def customize(tokenizer: JsonTokenizer, settings: TokenizerConfig, add_bos: bool) -> JsonTokenizer:
    """Applying the same settings a second time, as a resume does, changes nothing."""
    backend, conventions = tokenizer.backend, tokenizer.conventions
    if settings.special_tokens:
        backend = tokenizers.Tokenizer.from_str(backend.to_str())
        known = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
        backend.add_special_tokens([token for token in settings.special_tokens if token not in known])

    chosen = read_template(settings)
    template, tool_template = (chosen, None) if chosen else (conventions.template, conventions.tool_template)
    bos_token = conventions.bos_token
    if add_bos and tokenizer.opening and (chosen or not template):  # A model's own template knows best.
        bos_token = tokenizer.decode(tokenizer.opening)
        template = template or DEFAULT_TEMPLATE
        if "bos_token" not in template and bos_token not in template:
            template = _BOS_LINE + template
    for name in settings.arguments:
        used = re.search(rf"\b{name}\b", f"{template} {tool_template}")
        require(used, f"tokenizer.template_arguments sets {name}, which the chat template never reads.")
    lines = "".join(_ARGUMENT_LINE.format(name=name, value=value) for name, value in settings.arguments.items())
    template, tool_template = (
        lines + source if source and not source.startswith(lines) else source for source in (template, tool_template)
    )
    conventions = replace(
        conventions,
        template=template,
        tool_template=tool_template,
        bos_token=bos_token,
        parse_special_tokens=settings.parse_special_tokens,
    )
    if backend is tokenizer.backend and conventions == tokenizer.conventions:
        return tokenizer
    return type(tokenizer)(tokenizers.Tokenizer.from_str(backend.to_str()), tokenizer.eot_id, conventions)


def read_template(settings: TokenizerConfig) -> str | None:
    """The source of the chat template that the settings choose, if they choose one."""
    if settings.chat_template in (None, "default"):
        return DEFAULT_TEMPLATE if settings.chat_template else None
    source = read_small_text(path := Path(str(settings.chat_template)).expanduser(), "chat template")
    writes_messages = "messages" in source and path.suffix != ".json"
    require(writes_messages, f"{path} is not a chat template: a Jinja file that loops over `messages`.")
    Template(source, "")  # This refuses a syntax error before any data is read.
    return source
