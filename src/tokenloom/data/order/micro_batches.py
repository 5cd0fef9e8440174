"""Gradient accumulation: cutting the global batch of each step into micro-batches.

The cut follows from the settings alone, never from the number of workers, so each micro-batch holds the same
examples whoever computes it.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tokenloom.core.arithmetic import ceil_div
from tokenloom.core.errors import require
from tokenloom.core.seeds import derive_seed, permute
from tokenloom.data.examples import Datasets, lengths_of
from tokenloom.data.order.buckets import Buckets
from tokenloom.data.order.plan import Indices, Mixture, Phase, Plan, Remainder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Batching:
    """The resolved settings that decide which examples each micro-batch holds."""

    context: int
    batch_size: int
    """The examples in a step. With `batch_tokens`, it is how many of full length would fit."""
    batch_tokens: int
    """The most tokens in a step, or 0 if batches are counted in examples."""
    micro_batch_size: int
    buckets: Buckets
    remainder: Remainder
    seed: int
    phases: tuple[Phase, ...]
    """The weights of a mixture over the run. It is empty if there is no mixture."""

    @property
    def max_micro_batches(self) -> int:
        return ceil_div(self.batch_size, self.micro_batch_size)


@dataclass(frozen=True)
class MicroBatcher:
    batching: Batching
    datasets: Datasets

    @cached_property
    def plan(self) -> Plan | Mixture:
        batching, lengths = self.batching, self._lengths
        if not batching.phases:
            return self._plan(len(self.datasets.train) if lengths is None else lengths, batching.seed)
        counts = self.datasets.train.counts
        for number, count in enumerate(counts, 1):
            require(count, f"Source {number} of data.mix has nothing to score within model.context. Raise that.")
        sources: Sequence[Indices | int] = counts if lengths is None else np.split(lengths, np.cumsum(counts)[:-1])
        plans = [self._plan(each, derive_seed(batching.seed, "mix", i)) for i, each in enumerate(sources)]
        return Mixture(plans, batching.phases, batching.batch_size if lengths is None else None)

    @property
    def steps_per_pass(self) -> int:
        """The steps that it takes to see as many examples as there are."""
        return len(self.plan) if isinstance(self.plan, Plan) else sum(map(len, self.plan.plans))

    def describe_unused(self, steps: int, source_names: Sequence[str]) -> Iterator[str]:
        """The lines on the examples that a run of `steps` leaves out. Weights without effect are logged as warnings."""
        if isinstance(self.plan, Plan):
            if self.plan.dropped:
                yield f"         {self.plan.dropped:,} examples are dropped from each epoch"
            return
        if late := [f"{start:,}" for start, _ in self.batching.phases if start >= steps]:
            log.warning(
                f"The weight change(s) of data.mix after step {' and '.join(late)} have no effect, as the run ends "
                f"with step {steps:,}."
            )
        reached = [weights for start, weights in self.batching.phases if start < steps]
        for source, (name, plan) in enumerate(zip(source_names, self.plan.plans, strict=True)):
            if not any(weights[source] for weights in reached):
                log.warning(f"The source {name} of data.mix is not trained on, as its weight is 0 in every step.")
            elif plan.dropped and self._lengths is not None:  # Windows are drawn one by one, so none is left over.
                yield f"         {plan.dropped:,} examples of {name} are dropped from each of its epochs"

    @cached_property
    def tokens_per_step(self) -> float:
        """The mean number of tokens in a step, without padding."""
        if self._lengths is None:
            return min(self.batching.batch_size, len(self.datasets.train)) * self.batching.context
        if isinstance(self.plan, Plan):
            return float(self._lengths.mean()) * (self.plan.examples - self.plan.dropped) / len(self.plan)
        # Only the first phase counts, so that a resume may alter the later ones without changing the budget.
        first_phase = Mixture(self.plan.plans, self.batching.phases[:1], None)
        return float(np.mean([self._lengths[first_phase.batch(step)].sum() for step in range(256)]))

    def for_step(self, step: int) -> list[Indices]:
        batch = self.plan.batch(step)
        if self.batching.batch_tokens:  # Many short examples are no more work than a few long ones.
            return np.array_split(batch, min(len(batch), self.batching.max_micro_batches))
        return in_chunks(batch, self.batching.micro_batch_size)

    def for_validation(self, tokens: int, source: int | None = None) -> list[Indices]:
        """A fixed subset of about this many tokens, spread over the split or one source. No seed changes it."""
        examples = self.datasets.validation
        first, total = 0, len(examples)
        if source is not None:
            first, total = sum(examples.counts[:source]), examples.counts[source]
        lengths = lengths_of(examples)
        typical = self.batching.context if lengths is None or not total else np.mean(lengths[first : first + total])
        count = min(total, max(1, int(tokens / max(1.0, float(typical)))))
        chosen = first + np.sort(permute(np.arange(count), total, seed=0))
        if lengths is not None:
            chosen = chosen[np.argsort(lengths[chosen], kind="stable")]
        return in_chunks(chosen, self.batching.micro_batch_size)

    def _plan(self, lengths: Indices | int, seed: int) -> Plan:
        batching = self.batching
        if isinstance(lengths, int):
            return Plan(lengths, batching.batch_size, remainder=batching.remainder, seed=seed)
        size, tokens = (None, batching.batch_tokens) if batching.batch_tokens else (batching.batch_size, None)
        return Plan(lengths, size, max_tokens=tokens, buckets=batching.buckets, remainder=batching.remainder, seed=seed)

    @cached_property
    def _lengths(self) -> Indices | None:
        return lengths_of(self.datasets.train)


def in_chunks(indices: Indices, size: int) -> list[Indices]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]
