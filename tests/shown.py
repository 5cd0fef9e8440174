"""Writing data as users do, and reading back the ids and the loss mask that a run would store for it."""

import json
import re
from dataclasses import dataclass

from tokenloom import TrainConfig
from tokenloom.trainer.show_data import show_files

END = "<|endoftext|>"


@dataclass
class Shown:
    summary: dict

    @property
    def ids(self):
        return [example["ids"] for example in self.summary["examples"]]

    @property
    def texts(self):
        """Each stored sequence as text, with what is scored in [[brackets]]."""
        marked = (
            "".join(f"[[{piece['text']}]]" if piece["scored"] else piece["text"] for piece in example["pieces"])
            for example in self.summary["examples"]
        )
        return [text.rstrip("\n") for text in marked]

    @property
    def scored(self):
        """The scored spans of all sequences, without a closing end-of-text token."""
        spans = (piece["text"] for each in self.summary["examples"] for piece in each["pieces"] if piece["scored"])
        return [span.removesuffix(END) for span in spans]

    @property
    def warnings(self):
        return [f"{note['count']} {note['text']}" for note in self.summary["notes"] if note["warning"]]

    def count(self, pattern):
        """The total of the notes that match."""
        return sum(note["count"] for note in self.summary["notes"] if re.search(pattern, note["text"]))


def show(path, changes=None, split="train"):
    """Unless the settings say otherwise, each byte is a token, and nothing is held out."""
    changes = {"data.path": path, "data.validation": 0.0} | (changes or {})
    if not changes.keys() & {"init", "tokenizer.path", "tokenizer.kind"}:
        changes["tokenizer.kind"] = "byte"
    summary = show_files(TrainConfig().override(changes), split, 10_000)
    summary["notes"] = [note for note in summary["notes"] if "too little text" not in note["text"]]
    return Shown(summary)


def save(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, *parameters):
    properties = {parameter: {"type": "string"} for parameter in parameters}
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}


def exchange(*turns):
    """What the default template makes of alternating turns, all of whose answers are scored."""
    pairs = zip(turns[::2], turns[1::2], strict=True)
    return "\n\n".join(f"User:\n{asked}\n\nAssistant:\n[[{answer}{END}]]" for asked, answer in pairs)
