"""How the samples of a network become each environment's next chunk: by consensus, by prompting, after a prefix."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tokenloom.actions.geometry.paths import Geometry
from tokenloom.actions.kernels.motion import Floats
from tokenloom.inference.policy.action_sampler import ActionSampler, ChunkQuery
from tokenloom.inference.policy.blending import BlendedChunk, only_waits
from tokenloom.inference.policy.consensus import Chunk, ConsensusChunk, furthest
from tokenloom.inference.policy.prefix import encode_prefix

_PROMPTING_SAMPLES = 8


@dataclass(frozen=True)
class Planner:
    """The settings are a `Policy`'s, at the moment at which it plans."""

    sampler: ActionSampler
    robot: int
    temperature: float
    samples: int
    execute: int

    def plan(self, queries: Sequence[ChunkQuery], prompted: Sequence[bool], prefixes: Floats) -> list[Chunk]:
        """A chunk for each query, which begins with its row of `prefixes` (environments, K, D).

        One that is `prompted` is the sample that goes furthest.
        """
        processor = self.sampler.processor
        compared = min(processor.codec.horizon, prefixes.shape[1] + self.execute)  # Samples are judged by these.
        chunks = self._sample(queries, prompted, compared)
        if not prefixes.shape[1]:
            return chunks
        forced = {}
        for row, (query, prefix) in enumerate(zip(queries, prefixes, strict=True)):
            robot, start, free = processor.robots[self.robot], query.start.points, chunks[row]
            blended = BlendedChunk(robot, start, prefix, free, replaced=len(prefix))
            if blended.agrees(processor.statistics[self.robot].max_step, processor.envelopes[self.robot]):
                chunks[row] = blended
            elif only_waits(robot, start, prefix, free):
                chunks[row] = BlendedChunk(robot, start, prefix, free, replaced=0)
            else:
                # How many random numbers the free chunk has taken depends on the other rows of its batch.
                (generator,) = query.generator.spawn(1)
                encoded = encode_prefix(processor.coders[self.robot], query.start, prefix)
                forced[row] = replace(query, generator=generator, prefix=encoded)
        again = self._sample(list(forced.values()), [prompted[row] for row in forced], compared)
        for row, chunk in zip(forced, again, strict=True):
            chunks[row] = chunk
        return chunks

    @property
    def _geometry(self) -> Geometry:
        return self.sampler.processor.robots[self.robot].geometry

    def _sample(self, queries: Sequence[ChunkQuery], prompted: Sequence[bool], compared: int) -> list[Chunk]:
        pairs = list(zip(queries, prompted, strict=True))
        usual = iter(self._sample_usual([query for query, prompts in pairs if not prompts], compared))
        return [self._sample_furthest(query, compared) if prompts else next(usual) for query, prompts in pairs]

    def _sample_furthest(self, query: ChunkQuery, compared: int) -> Chunk:
        chunks = self.sampler.sample(_copies([query], _PROMPTING_SAMPLES), max(1.0, self.temperature))
        return furthest(self._geometry, chunks, query.start.points, compared)

    def _sample_usual(self, queries: list[ChunkQuery], compared: int) -> Sequence[Chunk]:
        count = self.samples if self.temperature else 1  # Greedy samples would all be the same.
        if count == 1:
            return self.sampler.sample(queries, self.temperature)
        chunks = self.sampler.sample(_copies(queries, count), self.temperature)
        return [ConsensusChunk(self._geometry, chunks[n : n + count], compared) for n in range(0, len(chunks), count)]


def _copies(queries: list[ChunkQuery], count: int) -> list[ChunkQuery]:
    """Each query `count` times, with random numbers of its own."""
    return [replace(query, generator=each) for query in queries for each in query.generator.spawn(count)]
