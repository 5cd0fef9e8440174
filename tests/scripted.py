"""A text model that says what it is told to."""

import torch

from tokenloom import TextModel
from tokenloom.text.fit import byte_tokenizer


class Scripted(torch.nn.Module):
    """After a text that ends in a key of `script`, the likeliest tokens spell its value, and then end the text."""

    def __init__(self, script, tokenizer, end):
        super().__init__()
        self.unused, self.vocab_size, self.read = torch.nn.Parameter(torch.zeros(1)), tokenizer.vocab_size, []

        def encode(text):
            return "".join(map(chr, tokenizer.encode(text)))

        self.script = {encode(cue): encode(text) + chr(end) for cue, text in script.items()}

    def forward(self, ids, state=None):
        logits = torch.zeros(*ids.shape, self.vocab_size)
        self.read += ids.tolist()
        for row, tokens in enumerate(ids.tolist()):
            text = "".join(map(chr, tokens))
            for cue, reply in self.script.items():
                if cue in text and (start := text.rindex(cue) + len(cue)):
                    for offset, token in enumerate(reply[: len(text) - start + 1]):
                        logits[row, start - 1 + offset, ord(token)] = 30
        return logits, None


def scripted(script, tokenizer=None, end=None):
    tokenizer = tokenizer or byte_tokenizer()
    return TextModel(Scripted(script, tokenizer, end or tokenizer.eot_id), tokenizer, None)
