"""What a GGUF file says about prompts and replies: the BOS token, the stop tokens and the Jinja chat template."""

import datetime
import json
import logging
from typing import Any

from tokenloom.core.errors import InputError
from tokenloom.text.chat import ChatFormat
from tokenloom.text.template import DEFAULT_TEMPLATE, QUESTION, Template, unmarked
from tokenloom.text.tokenizer import JsonTokenizer

log = logging.getLogger(__name__)


def add_chat_settings(writer: Any, tokenizer: JsonTokenizer) -> None:
    own, spell = tokenizer.conventions, tokenizer.backend.id_to_token
    # Without a BOS id, llama.cpp makes one up. Ours is the token from which an empty prompt begins.
    bos_id = tokenizer.opening[0] if tokenizer.opening else tokenizer.eot_id
    writer.add_bos_token_id(bos_id)
    writer.add_add_bos_token(_adds_bos(tokenizer))
    writer.add_add_eos_token(False)

    stops = stop_ids(tokenizer)
    writer.add_array("tokenizer.ggml.eos_token_ids", stops)  # Ollama reads this list, and llama.cpp the three keys.
    adders = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add, stop in zip(adders, stops, strict=False):
        add(stop)
    if further := ", ".join(str(spell(stop)) for stop in stops[3:]):
        log.warning(f"A GGUF names three stop tokens, so llama.cpp may not stop at {further}. The Modelfile has all.")

    templates = {"default": own.template or DEFAULT_TEMPLATE, "tool_use": own.tool_template}
    named = []
    for name, source in templates.items():
        if source and "bos_token" in source and own.bos_token != spell(bos_id):
            # llama.cpp would give this variable the text of the file's BOS id.
            source = f"{{% set bos_token = {json.dumps(own.bos_token or '', ensure_ascii=False)} %}}\n{source}"
        named.append({"name": name, "template": source})
    writer.add_chat_template(named)


def _adds_bos(tokenizer: JsonTokenizer) -> bool:
    """One flag holds for plain text and for chats. Where the two differ, a model with its own template is for chats."""
    if not tokenizer.opening:
        return False
    bos = tokenizer.decode(tokenizer.opening)
    try:
        if unmarked(chat_template(tokenizer).render([QUESTION], None, add_generation_prompt=True)).startswith(bos):
            return True
    except InputError:  # A template that refuses the simplest chat is reported with the Modelfile.
        return True
    is_for_chats = bool(tokenizer.conventions.template)
    outcome = f"neither, so begin a plain prompt with {bos} yourself" if is_for_chats else "both"
    log.warning(f"This model has {bos} before plain text, but not before a chat. llama.cpp will add it to {outcome}.")
    return not is_for_chats


def stop_ids(tokenizer: JsonTokenizer) -> list[int]:
    """The tokens that end a reply: the EOS token, the template's end of a turn, and then any others."""
    stops = dict.fromkeys([tokenizer.eot_id, ChatFormat(tokenizer).end_of_turn, *sorted(tokenizer.stop_ids)])
    return [stop for stop in stops if stop is not None and 0 <= stop < tokenizer.vocab_size]


def chat_template(tokenizer: JsonTokenizer, date: datetime.date | None = None) -> Template:
    """The template with which `chat` writes a prompt, by default today."""
    own = tokenizer.conventions
    eos = str(tokenizer.backend.id_to_token(tokenizer.eot_id))
    return Template(own.template or DEFAULT_TEMPLATE, eos, own.bos_token or "", date or datetime.date.today())
