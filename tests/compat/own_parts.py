"""What a user passes to `train` from Python. Each function returns keyword arguments for it."""

import torch
import torch.nn.functional as F
from inputs import sentences

from tokenloom import Example


class Bigram(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = torch.nn.Embedding(257, 8)
        self.dropout = torch.nn.Dropout(0.1)
        self.head = torch.nn.Linear(8, 257)

    def forward(self, ids, state=None):
        return self.head(self.dropout(self.embedding(ids))), None


def smoothed_loss(model, batch):
    logits, _ = model(batch.inputs)
    loss = F.cross_entropy(logits.flatten(0, 1), batch.targets.flatten(), reduction="sum", label_smoothing=0.1)
    return loss, (batch.targets != -100).sum()


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.03)


def documents():
    return {"documents": sentences(80, seed=5)}


def examples():
    sequences = [list(range(start % 10, start % 10 + 4 + start % 7)) for start in range(30)]
    training = [Example(ids, scored=[position >= 2 for position in range(len(ids))]) for ids in sequences[:24]]
    return {"examples": training, "validation_examples": sequences[24:]}


def own_model():
    return {"model": Bigram(), "objective": smoothed_loss, "optimizer": adam}
