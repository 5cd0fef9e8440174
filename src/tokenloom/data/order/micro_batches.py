"""What a run learns from, and in what order: its examples, and the micro-batches of each step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import require
from tokenloom.core.seeds import derive_seed, permute
from tokenloom.core.settings import to_dict
from tokenloom.data.chat.writer import ChatExamples
from tokenloom.data.examples import Examples, StoredExamples
from tokenloom.data.order.plan import Indices, Mixture, Plan
from tokenloom.data.store import Store
from tokenloom.robot.config import may_change
from tokenloom.tasks.overrides import Overrides

if TYPE_CHECKING:
    from tokenloom.robot.processor import Processor


@dataclass(frozen=True)
class Task:
    """The examples of a run whose context and batch sizes are settled."""

    config: TrainConfig
    examples: Examples
    validation_examples: Examples

    @classmethod
    def of(cls, config: TrainConfig, store: Store | None, parts: Overrides) -> "Task":
        if store is None:
            assert parts.examples is not None
            return cls(config, parts.examples, () if parts.validation_examples is None else parts.validation_examples)
        if store.kind == "robot":
            from tokenloom.data.robot.dataset import RobotExamples  # Only policies wait for the codec's compiler.

            return cls(config, RobotExamples(store, "train", config.policy.noise), RobotExamples(store, "validation"))
        context, packing = config.model.context or 1, config.data.packing
        if store.kind != "text":
            chats = ChatExamples(store, "train", context)
            require(
                len(chats),
                f"No conversation has an assistant's turn to score within {context:,} tokens (model.context).",
            )
            return cls(config, chats, ChatExamples(store, "validation", context))
        train, validation = (StoredExamples(store, split, context, packing) for split in ("train", "validation"))
        return cls(config, train, validation)

    @cached_property
    def processor(self) -> "Processor | None":
        """A policy's, with the settings of this launch that it leaves free."""
        if self.config.data.kind != "robot":
            return None
        examples: Any = self.examples
        numbers = [source["robot"] for source in examples.store.record["sources"]]
        return _with_free_settings(examples.processor, self.config, numbers)

    @cached_property
    def plan(self) -> Plan | Mixture:
        lengths, mix = self._lengths, self.config.data.mix
        if not mix:
            return self._plan(len(self.examples) if lengths is None else lengths, self.config.train.seed)
        counts = self.examples.counts  # type: ignore[attr-defined]
        sources: Sequence[Indices | int] = counts if lengths is None else np.split(lengths, np.cumsum(counts)[:-1])
        plans = [self._plan(each, derive_seed(self.config.train.seed, "mix", i)) for i, each in enumerate(sources)]
        return Mixture(plans, [source.weight for source in mix], self._batch_size if lengths is None else None)

    @property
    def steps_per_pass(self) -> int:
        """The steps that it takes to see as many examples as there are."""
        return len(self.plan) if isinstance(self.plan, Plan) else sum(map(len, self.plan.plans))

    @property
    def steps_per_epoch(self) -> int | None:
        """None for a mixture, in which each source has epochs of its own."""
        return self.config.train.steps_per_epoch or (None if self.config.data.mix else self.steps_per_pass)

    @property
    def first_step(self) -> int:
        """The epoch and batch to start at, as the one number that a position is."""
        loop, epoch = self.config.train, self.steps_per_epoch
        require(
            not epoch or loop.start_batch < epoch,
            f"train.start_batch must be below {epoch}, the batches in an epoch.",
        )
        step = loop.start_epoch * (epoch or 0) + loop.start_batch
        require(step < (loop.steps or 0), f"The run would start at step {step}, and its budget is {loop.steps}.")
        return step

    @cached_property
    def tokens_per_step(self) -> float:
        """On average, without padding."""
        if self._lengths is None:
            return min(self._batch_size, len(self.examples)) * self._context
        if isinstance(self.plan, Plan):
            return float(self._lengths.mean()) * (self.plan.examples - self.plan.dropped) / len(self.plan)
        return float(np.mean([self._lengths[self.plan.batch(step)].sum() for step in range(256)]))

    @property
    def most_micro_batches(self) -> int:
        return -(-self._batch_size // self._micro_batch_size)

    def micro_batches(self, step: int) -> list[Indices]:
        """The batch of a step, cut by the settings alone."""
        batch = self.plan.batch(step)
        if self.config.train.batch_tokens:  # Short examples are many, but no more work than few long ones.
            return np.array_split(batch, min(len(batch), self.most_micro_batches))
        return in_chunks(batch, self._micro_batch_size)

    def validation_micro_batches(self) -> list[Indices]:
        """A fixed subset, spread over the whole split. It does not depend on the seed."""
        total, lengths = len(self.validation_examples), getattr(self.validation_examples, "lengths", None)
        typical = self._context if lengths is None or not total else max(1.0, float(np.mean(lengths)))
        count = min(total, max(1, int((self.config.validation.tokens or 0) / typical)))
        chosen = np.sort(permute(np.arange(count), total, seed=0))
        if lengths is not None:
            chosen = chosen[np.argsort(np.asarray(lengths)[chosen], kind="stable")]
        return in_chunks(chosen, self._micro_batch_size)

    def _plan(self, lengths: Indices | int, seed: int) -> Plan:
        loop = self.config.train
        if isinstance(lengths, int):
            return Plan(lengths, self._batch_size, remainder=loop.remainder, seed=seed)
        size, tokens = loop.batch_size, loop.batch_tokens
        return Plan(lengths, size, max_tokens=tokens, buckets=loop.buckets, remainder=loop.remainder, seed=seed)

    @cached_property
    def _lengths(self) -> Indices | None:
        lengths = getattr(self.examples, "lengths", None)
        require(lengths is None or len(lengths) == len(self.examples), "`lengths` must have one entry an example.")
        return None if lengths is None else np.asarray(lengths)

    @property
    def _context(self) -> int:
        return self.config.model.context or 1

    @property
    def _batch_size(self) -> int:
        """In examples of full length."""
        return self.config.train.batch_size or max(1, (self.config.train.batch_tokens or 0) // self._context)

    @property
    def _micro_batch_size(self) -> int:
        return self.config.train.micro_batch_size or self._batch_size


def _with_free_settings(processor: "Processor", config: TrainConfig, numbers: list[int]) -> "Processor":
    """With the run's own way of acting, and each robot's limits. `numbers` gives the robot of each source."""
    given = {name: value for name, value in to_dict(config.policy).items() if may_change(type(config.policy), name)}
    robots = list(processor.robots)
    for source, number in zip(config.data.sources, numbers, strict=True):
        own = source.robot or config.robot
        limits = {name: getattr(own, name) for name in ("low", "high") if getattr(own, name)}
        robots[number] = replace(robots[number], settings=replace(robots[number].settings, **limits))
    return replace(processor, settings=replace(processor.settings, **given), robots=tuple(robots))


def in_chunks(indices: Indices, size: int) -> list[Indices]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]
