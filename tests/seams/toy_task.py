"""A toy task: learning to add. The test copies this module into tokenloom/tasks/.

Each line of a .sums file holds two digits. An example is the two and their sum, and only the sum is scored.
"""

from pathlib import Path

import numpy as np

from tokenloom.core.fingerprints import file_fingerprint
from tokenloom.data.examples import Datasets, Example
from tokenloom.data.splits import held_out_records
from tokenloom.data.store import SPLITS, StoreWriter, split_file, token_dtype
from tokenloom.tasks.base import Evaluation, ExampleLengths, Task, perplexity

VOCAB_SIZE = 19
HELD_OUT = 0.2


class SumsWriter(StoreWriter):
    kind = "sums"

    def __init__(self, path):
        self.path = Path(path)

    def is_current(self, store):
        return store.record["input"] == file_fingerprint(self.path)

    def write(self, folder):
        pairs = np.loadtxt(self.path, int)
        rows = np.column_stack([pairs, pairs.sum(axis=1)]).astype(token_dtype(VOCAB_SIZE))
        held, counts = held_out_records(len(rows), HELD_OUT), {}
        for split, own in zip(SPLITS, (rows[~held], rows[held]), strict=True):
            own.tofile(split_file(folder, 0, split, "tokens"))
            counts[split] = {"tokens": own.size, "documents": len(own)}
        record = {"kind": self.kind, "vocab_size": VOCAB_SIZE, "validation": HELD_OUT, "sources": [counts]}
        return record | {"input": file_fingerprint(self.path)}


class Sums(Task):
    asset = "adder"
    scores = ("accuracy",)

    @classmethod
    def recognizes(cls, config):
        return config.data.sources[0].path.endswith(".sums")

    def store_writer(self, origin):
        return SumsWriter(self.config.data.path or "")

    def example_lengths(self):
        return ExampleLengths(context=2, mean=2)

    def datasets(self, context_length):
        splits = (self.store.tokens(0, split).reshape(-1, 3) for split in SPLITS)
        return Datasets(*([Example(row, [False, False, True]) for row in rows] for rows in splits))

    def describe(self, datasets):
        yield f"Data:    {len(datasets.train)} sums"

    def validation_extras(self, replica, datasets):
        add = adder(replica.model)
        return {"accuracy": float(np.mean([add(*each.ids[:2]) == each.ids[2] for each in datasets.validation]))}

    def save_assets(self, folder):
        (folder / "operation.txt").write_text("+")
        return {"adder": {"largest": 9}}

    @classmethod
    def load(cls, found, device, **options):
        from tokenloom.inference.load import load_network

        return adder(load_network(found, device).model)

    def evaluate(self, found, device, split):
        from tokenloom.inference.load import load_network
        from tokenloom.tasks.objectives import summed_loss

        self.open_for_evaluation(found.folder)
        examples = getattr(self.datasets(2), split)
        loss = summed_loss(load_network(found, device).model, examples, 2, device) / len(examples)
        return Evaluation(loss, perplexity(loss), None, len(examples), 0)


def adder(network):
    import torch

    return lambda first, second: int(network(torch.tensor([[int(first), int(second)]]))[0][0, -1].argmax())
