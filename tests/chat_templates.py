"""Check chat templates against transformers: python tests/chat_templates.py FOLDER_OF_JINJA_FILES

In a chat with tools and reasoning, each scored span must follow exactly the ids that transformers gives as the prompt
of that turn. The tests run the same check on templates of their own. TRL's repository has many real ones.
"""

import datetime
import json
import re
import sys
import tempfile
from pathlib import Path

import transformers
from helpers import sentences

from tokenloom import InputError
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.text.messages import Chat, as_messages
from tokenloom.text.chat import ChatFormat
from tokenloom.text.files import open_tokenizer
from tokenloom.text.fit import fit_bpe

WEATHER = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "The weather", "parameters": WEATHER}}]


def calling(city, reasoning):
    call = {"type": "function", "id": "abcdefghi", "function": {"name": "forecast", "arguments": {"city": city}}}
    return {"role": "assistant", "content": "", "reasoning_content": reasoning, "tool_calls": [call]}


AGENT = [
    {"role": "system", "content": "You plan walks."},
    {"role": "user", "content": "Is Oslo dry?"},
    calling("Oslo", "I should look that up."),
    {"role": "tool", "content": '{"rain": 3}', "tool_call_id": "abcdefghi"},
    calling("Bergen", "Wet, so I will try elsewhere."),
    {"role": "tool", "content": '{"rain": 40}', "tool_call_id": "abcdefghi"},
    {"role": "assistant", "content": "No, and Bergen is wetter.", "reasoning_content": "Both have rain."},
    {"role": "user", "content": "Then what?"},
    {"role": "assistant", "content": "Take a coat."},
    {"role": "user", "content": "Which one?"},
    {"role": "assistant", "content": "The red one.", "reasoning_content": "Red shows in fog."},
]


def save_tokenizer(folder, template):
    """A small BPE in which the template's markers are special tokens. It merges line breaks, as real ones do."""
    backend = fit_bpe([*sentences(50), *["a\n\n\nb\n\n", template] * 3], 400).backend
    markers = re.findall(r"<[|｜][^\s<>'\"]+[|｜]>|<(?:start|end)_of_turn>", template)
    backend.add_special_tokens(["<s>", *sorted(set(markers))])
    backend.add_tokens(["<think>", "</think>"])
    backend.encode_special_tokens = False
    options = {"bos_token": "<s>", "eos_token": "<|endoftext|>", "chat_template": template}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options).save_pretrained(folder)
    return folder


def their_prompt(tokenizer, messages, tools):
    """Some templates take the arguments of a call only as a JSON string."""
    options = {"tools": tools, "add_generation_prompt": True}
    try:
        return tokenizer.apply_chat_template(messages, **options)["input_ids"]
    except TypeError:
        messages = json.loads(json.dumps(messages))
        for call in (call for message in messages for call in message.get("tool_calls", ())):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        return tokenizer.apply_chat_template(messages, **options)["input_ids"]


def checked_replies(name, messages=AGENT, tools=TOOLS):
    """The scored text of each turn by its position, the number of sequences, and the notes."""
    ours, theirs = open_tokenizer(str(name)), transformers.AutoTokenizer.from_pretrained(name)
    turns = [position for position, message in enumerate(messages) if message["role"] == "assistant"]
    sequences = ChatFormat(ours, datetime.date.today()).sequences(Chat(as_messages(messages), tools), notes := Notes())
    prompts = {tuple(their_prompt(theirs, messages[:turn], tools)): turn for turn in turns}
    replies = {}
    for sequence in sequences:
        for span in re.finditer(b"\1+", sequence.scored):
            before = tuple(sequence.ids[: span.start()])
            assert before in prompts, f"This is no prompt at inference:\n{ours.decode(before)}"
            assert prompts[before] not in replies, "A turn is scored twice."
            replies[prompts[before]] = ours.decode(sequence.ids[span.start() : span.end()])
    return replies, len(sequences), [str(note) for note in notes.summary()]


if __name__ == "__main__":
    failures = 0
    for path in sorted(Path(sys.argv[1]).glob("*.jinja")):
        with tempfile.TemporaryDirectory() as scratch:
            try:
                replies, count, notes = checked_replies(save_tokenizer(scratch, path.read_text()))
                print(f"ok      {path.stem}: {len(replies)} turns in {count} sequence(s)", *notes, sep="\n          ")
            except InputError as error:
                print(f"refused {path.stem}: {error}")
            except AssertionError as error:
                failures += 1
                print(f"FAIL    {path.stem}: {str(error)[-300:]!r}")
    sys.exit(failures)
