"""Constrained decoding of action chunks, in batches. Decoding is lazy: it stops at the last frame that is asked for."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from tokenloom.actions.geometry.paths import CodecState
from tokenloom.actions.grammar import Grammar
from tokenloom.actions.kernels.motion import Floats, Integers
from tokenloom.actions.streams import StreamDecoder
from tokenloom.checkpoint.locate import Located
from tokenloom.checkpoint.tensors import load_weights
from tokenloom.core.errors import require
from tokenloom.inference.policy.acting import current_processor
from tokenloom.inference.policy.prefix import EncodedPrefix, PrefixGrammar, most_prefix_tokens
from tokenloom.models.build import build_policy
from tokenloom.models.family import Shape, get_family, resolve_model
from tokenloom.models.policy import PolicyNetwork
from tokenloom.robot.observation import Observation
from tokenloom.robot.processor import Processor
from tokenloom.robot.safety import Limits

_POSITIONS = 8192


@dataclass(frozen=True)
class ChunkQuery:
    """All that a sampled action chunk depends on."""

    observation: Observation
    start: CodecState  # The decoder's state before the chunk, as a batch of one.
    generator: np.random.Generator
    prefix: EncodedPrefix | None = None  # What the chunk must begin with. All of a batch have one, or none.

    @property
    def given_tokens(self) -> Integers:
        """The chunk's first tokens, which are not sampled."""
        return self.prefix.tokens if self.prefix else np.empty(0, np.int64)


class ActionSampler:
    """A network and its processor. It keeps nothing of an episode, so many policies can share it."""

    def __init__(self, network: PolicyNetwork, processor: Processor, compiled: bool = False) -> None:
        """With `compiled`, a few tokens at a time go through compiled kernels, if the network's family has them."""
        self.network, self.processor = network, processor
        with torch.no_grad():
            self.tables = network.tables()  # The embeddings come from an MLP, so they are computed only once.
        self._cpu_step = None
        if compiled and (transform := network.trunk.cpu_transform()):
            from tokenloom.models.policy_step import CpuPolicyStep  # Importing it starts numba's pool of threads.

            self._cpu_step = CpuPolicyStep(network, self.tables, transform)
        # For each robot, a grammar that allows no larger step than the training data has.
        pairs = zip(processor.coders, processor.statistics, strict=True)
        self.rules = [coder.rules_within(statistics.max_step, coder.horizon) for coder, statistics in pairs]
        self.limits = list(map(Limits, processor.robots, processor.envelopes))

    @classmethod
    def load(cls, found: Located, device: torch.device, processor: Processor | None = None) -> "ActionSampler":
        """Load a stored policy. A description that is too large for its weights is refused before anything is built.

        `processor` is the policy's own, with other settings.
        """
        assert found.folder
        processor = processor or current_processor(found.folder)
        settings = resolve_model(found.folder.settings)
        features, motion, widths, vision = processor.shape
        width = get_family(settings.kind).embedding_width(settings)
        encoders = width * (width + sum(widths) + motion * features.shape[1])  # A lower bound on their parameters.
        encoders += width * len(vision.cameras) * vision.history * vision.keypoints if vision else 0
        fits = processor.vocab_size <= Shape.of(settings).vocab_size and encoders <= found.stored_parameters
        require(fits, f"{found.weights} does not fit the policy that is described beside it.")
        found.check_size(settings)
        # Positions have no weights, so there may be as many as a longer task text or faster motion needs.
        if get_family(settings.kind).has_position_limit:
            settings = replace(settings, max_context=max(settings.positions, _POSITIONS))
        network = build_policy(settings, 0, features, motion, widths, vision)
        load_weights(network, found.weights)
        return cls(network.to(device).eval(), processor, compiled=True)

    @torch.no_grad()
    def see(self, observations: Sequence[Observation]) -> torch.Tensor | None:
        """What the cameras add for each observation. One that several samples share is encoded only once."""
        if self.processor.vision is None:
            return None
        unique = {id(observation): observation for observation in observations}
        rows = {key: row for row, key in enumerate(unique)}
        images = self.processor.encode_images(list(unique.values()))
        seen = self.network.see(
            {name: torch.from_numpy(each).to(self.tables[0].device) for name, each in images.items()}
        )
        return None if seen is None else seen[[rows[id(observation)] for observation in observations]]

    def load_kernels(self) -> None:
        """Run the compiled step once. A policy that samples many chunks at a time may not reach it for a while."""
        if self._cpu_step:
            cursors = np.ones((1, 1, self.processor.columns["cursors"][-1]), np.float32)
            self._cpu_step(np.zeros((1, 1), np.int64), self.network.trunk.new_state(1, 1), None, cursors)

    def logits(
        self, ids: Integers, cache: Any, seen: torch.Tensor | None, features: Mapping[str, np.ndarray]
    ) -> tuple[np.ndarray, Any]:
        """The logits (batch, action tokens) after the last of these ids, and the cache that goes on from them."""
        if self._cpu_step and ids.size <= self._cpu_step.max_tokens:
            return self._cpu_step(ids, cache, seen, **features), cache
        device = self.tables[0].device
        tensors = {name: torch.from_numpy(values).to(device) for name, values in features.items()}
        with torch.no_grad():
            logits, cache = self.network(
                torch.from_numpy(ids).to(device), cache, tables=self.tables, seen=seen, **tensors
            )
        return logits[:, -1].float().cpu().numpy(), cache

    def sample(self, queries: Sequence[ChunkQuery], temperature: float) -> list["LazyChunk"]:
        """A chunk for each query. Those whose prompts have the same shape are decoded together, without padding."""
        groups: dict[tuple[int, ...], list[int]] = {}
        for index, query in enumerate(queries):
            observation = query.observation
            text = self.processor.prompt_ids(observation.robot, observation.task, 0)
            shape = observation.robot, len(text), len(observation.states), len(query.given_tokens)
            groups.setdefault(shape, []).append(index)
        chunks: dict[int, LazyChunk] = {}
        for indices in groups.values():
            batch = _DecodingBatch(self, [queries[index] for index in indices], temperature)
            chunks |= {index: LazyChunk(batch, row) for row, index in enumerate(indices)}
        return [chunks[index] for index in range(len(queries))]


@dataclass(frozen=True)
class LazyChunk:
    """An action chunk whose tokens are sampled only when its frames are needed."""

    _batch: "_DecodingBatch"
    _row: int
    eager = 0

    @property
    def horizon(self) -> int:
        return self._batch.horizon

    def frames(self, count: int) -> list[Floats]:
        """The first `count` actions, as they are decoded."""
        while len(self._batch.frames[self._row]) < count:
            self._batch.step()
        return self._batch.frames[self._row][:count]


class _DecodingBatch:
    """Chunks that are decoded in lockstep, with one KV cache and one grammar."""

    def __init__(self, sampler: ActionSampler, queries: list[ChunkQuery], temperature: float) -> None:
        self._sampler, self._queries, self._temperature = sampler, queries, temperature
        processor = sampler.processor
        trunk = sampler.network.trunk
        robot = queries[0].observation.robot
        coder, budget = processor.coders[robot], processor.statistics[robot].max_tokens
        start = CodecState.joined([query.start for query in queries])
        self._prompt = processor.encode([query.observation for query in queries], start)
        self._cursors = coder.cursors(start)  # The grammar advances them in place.
        needed = self._prompt.ids.shape[1] + budget - 1
        if queries[0].prefix is None:
            self._grammar = Grammar(coder, sampler.rules[robot], self._cursors, coder.horizon, budget)
        else:
            committed = np.array([query.prefix.cells for query in queries if query.prefix])
            self._grammar = PrefixGrammar(coder, sampler.rules[robot], self._cursors, budget, committed)
            needed += most_prefix_tokens(committed)
        require(needed <= (trunk.max_positions or needed), "The task's text is too long for this policy's context.")
        self._cache = trunk.new_state(len(queries), needed)  # A GPT's KV cache, or an LSTM's hidden state.
        self._decoders = [StreamDecoder(coder, query.start, None) for query in queries]
        self.horizon = coder.horizon
        self._seen = sampler.see([query.observation for query in queries])
        self._tokens: Integers | None = None  # Each row's latest token, or None before the prefill.
        self.frames: list[list[Floats]] = [[] for _ in queries]

    def step(self) -> None:
        """Sample one more token for each chunk that is not complete, and decode the frames that it completes."""
        scores, active = self._logits(), np.flatnonzero(~self._grammar.done)
        if self._temperature:
            # The Gumbel-max trick. Each row has its own generator, so its noise does not depend on the batch.
            for row in active:
                scores[row] += self._temperature * self._queries[row].generator.gumbel(size=scores.shape[1])
        self._tokens = np.where(self._grammar.mask(), scores, -np.inf).argmax(axis=1)
        self._advance(self._tokens, active)

    def _advance(self, tokens: Integers, active: Iterable[int]) -> None:
        self._grammar.advance(tokens)
        for row in active:
            self.frames[row] += list(self._decoders[row].push(tokens[row]))

    def _logits(self) -> np.ndarray:
        """Run the network on the prompt (prefill), or later on the last token. Returns (batch, action tokens)."""
        if self._tokens is None:
            ids, features = self._begin()
        else:
            ids = self._tokens[:, None]
            features = self._prompt.step_features(self._cursors[:, None])
        scores, self._cache = self._sampler.logits(ids, self._cache, self._seen, features)
        require(np.isfinite(scores).all(), "The policy's logits are not numbers. Use an earlier checkpoint.")
        return scores

    def _begin(self) -> tuple[Integers, dict[str, np.ndarray]]:
        """Decode the given tokens. Returns the prefill: the ids and features of the prompt and of those tokens."""
        given = np.array([query.given_tokens for query in self._queries])
        cursors = [self._cursors.copy()]
        for tokens in given.T:
            self._advance(tokens, range(len(tokens)))
            cursors.append(self._cursors.copy())
        return np.concatenate([self._prompt.ids, given], axis=1), self._prompt.features(np.stack(cursors, axis=1))
