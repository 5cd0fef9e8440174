"""The tasks and the model families. A new one is a module of its own, and one line here.

The keys are the values of `data.kind` and `model.kind`, and are stored in runs. Each class is given by name, and
imported on first use, so that reading the settings stays quick.
"""

from typing import TYPE_CHECKING, Literal

# Subclasses of `tasks.base.Task`. They are asked in this order whether they recognize the data.
TASKS = {
    "robot": "tokenloom.tasks.imitation:Imitation",
    "preference": "tokenloom.tasks.dpo:DPO",
    "chat": "tokenloom.tasks.sft:SFT",
    "text": "tokenloom.tasks.pretrain:Pretraining",
}
DEFAULT_TASK = "text"

# Subclasses of `models.family.ModelFamily`. They are asked in this order whether they load a Hugging Face model.
MODEL_FAMILIES = {
    "gpt": "tokenloom.models.gpt.family:GPTFamily",
    "lstm": "tokenloom.models.lstm.family:LSTMFamily",
    "transformers": "tokenloom.models.transformers.family:TransformersFamily",
}
DEFAULT_MODEL_FAMILY = "gpt"

if TYPE_CHECKING:  # A type checker cannot follow a Literal that is built at run time.
    TaskKind = str
    ModelKind = str
else:
    TaskKind = Literal[tuple(TASKS)]
    ModelKind = Literal[tuple(MODEL_FAMILIES)]
