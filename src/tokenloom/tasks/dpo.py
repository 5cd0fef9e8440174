"""Direct preference optimization (DPO) on pairs of a chosen and a rejected answer."""

from dataclasses import replace

from tokenloom.checkpoint.format import TASK_STATE, Checkpoint
from tokenloom.checkpoint.locate import Origin
from tokenloom.checkpoint.trainer_state import trainer_state
from tokenloom.config.stored import stored_config
from tokenloom.data.chat.dataset import ChatDataset
from tokenloom.data.examples import Datasets
from tokenloom.tasks.base import Defaults, Replica, Training
from tokenloom.tasks.sft import SFT

_REFERENCE = "reference"


class DPO(SFT):
    kind = "preference"
    records = "preference pairs"
    own_settings = (*SFT.own_settings, "train.dpo_beta")
    defaults = Defaults(lr_divisor=5)
    sequences_per_example = 2
    metric_formats = {
        **SFT.metric_formats,
        "val_reward_margin": "reward margin {:.3f}",
        "val_reward_accuracy": "accuracy {:.1%}",
    }

    def start(
        self, replica: Replica, datasets: Datasets[ChatDataset], checkpoint: Checkpoint | None, dry: bool
    ) -> Training:
        """The reference model is never held in memory. Its log-probabilities are computed once, and checkpointed."""
        import torch

        from tokenloom.checkpoint.tensors import read_tensors
        from tokenloom.tasks.dpo_loss import DPOLoss, reference_log_probabilities

        splits = datasets.train, datasets.validation
        reference: dict[str, torch.Tensor]
        if dry:
            reference = {pairs.split: torch.zeros(len(pairs), 2) for pairs in splits}
        elif checkpoint and self._has_same_pairs(checkpoint):
            stored = read_tensors(checkpoint.path / TASK_STATE.format(_REFERENCE))
            reference = {split: values.clone() for split, values in stored.items()}
        else:
            reference = reference_log_probabilities(replica, splits)
        scored = Datasets(*(replace(pairs, reference=reference[pairs.split].numpy()) for pairs in splits))
        return Training(scored, DPOLoss(self.config.train.dpo_beta), {_REFERENCE: reference})

    def open_for_evaluation(self, origin: Origin | None) -> None:
        """New files are read as chats, since only their chosen answers are scored."""
        SFT(self.config, self.overrides, self.folder, self.tokenizer).open_for_evaluation(origin)

    def _has_same_pairs(self, checkpoint: Checkpoint) -> bool:
        """A branch may have changed the data, or the context that it is truncated to."""
        state = trainer_state(checkpoint)
        context_length = stored_config(checkpoint).model.context
        return state is not None and state.data == self.data_identity() and context_length == self.config.model.context
