"""The action tokenizer: action chunks to tokens and back, within a guaranteed error bound."""

import functools
import inspect
import itertools
import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tokenloom.actions.coder import CodecSpec, Coder
from tokenloom.actions.fit.api import WorkDir, fit_codec, measure_codec
from tokenloom.actions.fit.episodes import checked_episodes
from tokenloom.actions.fit.limits import estimate_step_limits
from tokenloom.actions.geometry.paths import offsets_of
from tokenloom.actions.grammar import Grammar, LogitsProcessor
from tokenloom.actions.inputs import as_array, as_batch, as_ids, depth, require_bool
from tokenloom.actions.kernels.motion import Floats
from tokenloom.actions.report import Report, StepLimits
from tokenloom.actions.space import ActionSpace, Space, check_space
from tokenloom.actions.storage import RECORD, read_codec, write_codec
from tokenloom.actions.streams import StreamDecoder, StreamEncoder
from tokenloom.core.errors import InputError, require, require_integer, suggest

Given = ArrayLike | None  # An optional argument: an array, a tensor or a list.


class ActionCodec:
    """An action tokenizer: it encodes action chunks as token ids, and decodes them within each column's tolerance.

    It is made by `fit` or `load`, and is immutable. These arguments mean the same in every method:

    - `current_state`: the action that the chunk starts from, if the space has an absolute component.
    - `previous_first_order`: the step before the chunk, if it has a second-order one. Zeros mean rest.
      Both are laid out as an action, in stored units: (D,), or (batch, D).
    - `frames`: the length of the action chunk. Default: the horizon.
    - `smooth`: smooth the decoded path, which otherwise is a staircase. The bound is then two tolerances.
    - `space`, `fps`: needed only where the codec was fitted on several.
    """

    def __init__(self, spec: CodecSpec, report: Report | None = None) -> None:
        self._spec, self._vocabulary = spec, spec.vocabulary
        self._cached_coder = functools.lru_cache(64)(functools.partial(Coder, spec))
        self.report = report
        """The statistics of the fit, if they are known."""
        limits = [*map(estimate_step_limits, spec.profiles), *(report.step_limits if report else ())]
        self._step_limits = {each.profile: each.steps for each in limits}  # The fit's own replace the estimates.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (replace(self._spec), self.report)  # A copy of the spec has no cached tables.

    @classmethod
    def fit(
        cls,
        data: Any,
        *,
        space: Space = None,
        horizon: int | None = None,
        vocab_size: int | Mapping[str, int] = 4096,
        rate: float | None = None,
        bootstrap_context: bool = False,
        work_dir: WorkDir = None,
        **shared: Any,
    ) -> "ActionCodec":
        """Fit to an array (T, D) or (B, T, D), a record, an `Episode`, or an iterable of them, which is read once.

        A record has `actions`, and may have `action_space`, `fps`, `current_state`, `previous_first_order`
        and `lengths`. A field that all share may be an argument instead. `horizon` is the usual frames in
        a chunk: by default one second, or 30. `vocab_size` is shared evenly by the profiles, or names
        a budget for each. With `rate`, motion is resampled to that many frames a second.
        `bootstrap_context` takes a boundary that is not given from each episode's first frames.
        """
        if horizon is not None:
            require_integer("horizon", horizon)
        if not isinstance(vocab_size, Mapping):
            require_integer("vocab_size", vocab_size)
        require(rate is None or 0 < rate < np.inf, f"rate must be above 0, not {rate}.")
        rate = None if rate is None else float(rate)  # NumPy's numbers cannot be stored as JSON.
        horizon = None if horizon is None else int(horizon)
        episodes = checked_episodes(data, space, shared, bootstrap_context)
        return cls(*fit_codec(episodes, horizon, vocab_size, rate, work_dir))

    def refit(
        self,
        data: Any,
        *,
        space: Space = None,
        vocab_size: Mapping[str, int] | None = None,
        bootstrap_context: bool = False,
        work_dir: WorkDir = None,
        **shared: Any,
    ) -> "ActionCodec":
        """A new codec, in which the profiles that `data` reaches are fitted to it alone. The rest keep their ids.

        `vocab_size` gives the budget of each new profile, whose ids follow all others.
        """
        episodes = checked_episodes(data, space, shared, bootstrap_context, self._spec.spaces)
        spec, report = fit_codec(episodes, self.horizon, vocab_size or {}, self.rate, work_dir, self._spec)
        kept = tuple(StepLimits(name, self._step_limits[name]) for name in report.kept)
        return type(self)(spec, replace(report, step_limits=report.step_limits + kept))

    def measure(self, data: Any, *, space: Space = None, **shared: Any) -> Report:
        """This codec's token counts and reconstruction errors on any data, which is given as to `fit`."""
        return measure_codec(checked_episodes(data, space, shared, False, self._spec.spaces), self._spec)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "ActionCodec":
        """Open a folder that `save` wrote, or a Hugging Face repository with those files."""
        return cls(*read_codec(os.fspath(path)))

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write JSON and safetensors into a folder. Another codec there is replaced only with `overwrite`."""
        require_bool("overwrite", overwrite)
        folder = Path(path).expanduser()
        require(folder.is_dir() or not folder.exists(), f"{folder} is a file. Give a folder.")
        require(
            overwrite or not (folder / RECORD).exists() or self.load(folder).fingerprint == self.fingerprint,
            f"{folder} holds another codec, whose ids mean other motion. Choose a new folder, or overwrite it.",
        )
        write_codec(folder, self._spec, self.report)

    @property
    def horizon(self) -> int:
        """The action horizon: the usual number of frames in a chunk."""
        return self._spec.horizon

    @property
    def rate(self) -> float | None:
        """The frame rate that motion is resampled to, or None if it is encoded at its own."""
        return self._spec.rate

    @property
    def vocab_size(self) -> int:
        return self._vocabulary.size

    @property
    def spaces(self) -> tuple[ActionSpace, ...]:
        """The action spaces that the codec was fitted on."""
        return tuple(fitted.space for fitted in self._spec.spaces)

    @property
    def profiles(self) -> dict[str, range]:
        """The token ids of each profile."""
        return dict(self._vocabulary.ranges)

    @property
    def fingerprint(self) -> str:
        """A hash that changes whenever the meaning of any token id does."""
        return self._spec.fingerprint

    def encode(
        self,
        actions: Any,
        *,
        current_state: Given = None,
        previous_first_order: Given = None,
        space: Space = None,
        fps: float | None = None,
    ) -> Any:
        """Tokenize an action chunk (T, D) to a list of ids, or a batch of chunks of any lengths to such lists."""
        coder = self._coder(space, fps)
        rows, offsets, batched = as_batch(actions, coder.space.width)
        state = coder.initial_state(len(offsets) - 1, current_state, previous_first_order)
        ids, stops = (array.tolist() for array in coder.encode(rows, offsets, state.points.copy(), state))
        return [ids[start:stop] for start, stop in itertools.pairwise(stops)] if batched else ids

    def decode(
        self,
        ids: Any,
        *,
        current_state: Given = None,
        previous_first_order: Given = None,
        frames: int | Sequence[int] | None = None,
        smooth: bool = False,
        space: Space = None,
        fps: float | None = None,
    ) -> Any:
        """Detokenize ids to a float64 array (T, D), or a batch of them to a list of arrays. Malformed ids raise."""
        require_bool("smooth", smooth)
        coder, batched = self._coder(space, fps), depth(ids) == 2
        rows = [as_ids(row) for row in (ids if batched else [ids])]
        lengths: list[Any] = as_array(frames, "frames").tolist() if depth(frames) else [frames] * len(rows)
        require(rows and len(lengths) == len(rows), "frames must be one number, or one for each chunk.")
        offsets = offsets_of([coder.frames(n) for n in lengths])
        id_offsets = offsets_of([len(row) for row in rows])
        state = coder.initial_state(len(rows), current_state, previous_first_order)
        actions = coder.decode(np.concatenate(rows), id_offsets, offsets, state, smooth)
        return np.split(actions, offsets[1:-1]) if batched else actions

    def boundary(
        self, executed: ArrayLike, *, current_state: Given = None, space: Space = None, fps: float | None = None
    ) -> dict[str, Floats]:
        """The keyword arguments for the next chunk, once the first frames of a decoded chunk have been `executed`."""
        coder = self._coder(space, fps)
        rows, offsets, batched = as_batch(executed, coder.space.width)
        rest = np.zeros(coder.space.width) if coder.space.needs_previous else None
        start = coder.initial_state(len(offsets) - 1, current_state, rest)
        boundary = coder.geometry.boundary_after(rows, offsets, start.points)
        return boundary if batched else {name: values[0] for name, values in boundary.items()}

    def encoder(
        self,
        *,
        current_state: Given = None,
        previous_first_order: Given = None,
        space: Space = None,
        fps: float | None = None,
    ) -> StreamEncoder:
        """A streaming encoder, for the successive chunks of an episode that starts from this state."""
        coder = self._coder(space, fps)
        return StreamEncoder(coder, coder.initial_state(1, current_state, previous_first_order))

    def decoder(
        self,
        *,
        current_state: Given = None,
        previous_first_order: Given = None,
        frames: int | None = None,
        smooth: bool = False,
        space: Space = None,
        fps: float | None = None,
    ) -> StreamDecoder:
        """A streaming decoder, which takes one token at a time, for an episode that starts from this state."""
        require_bool("smooth", smooth)
        coder = self._coder(space, fps)
        return StreamDecoder(coder, coder.initial_state(1, current_state, previous_first_order), frames, smooth)

    def grammar(
        self,
        batch_size: int = 1,
        *,
        frames: int | None = None,
        max_tokens: int | None = None,
        max_step: Given = None,
        previous_first_order: Given = None,
        space: Space = None,
        fps: float | None = None,
    ) -> Grammar:
        """Logit masks for constrained decoding: each chunk ends within `max_tokens`, with no step above `max_step`.

        `max_step` is in physical units per frame: one number, or one for each column. For a rotation it is an angle.
        The default is about twice the largest usual step of the fitted data. `math.inf` allows any step.
        """
        require_integer("batch_size", batch_size)
        coder = self._coder(space, fps)
        anywhere = coder.geometry.zero_action if coder.space.needs_state else None  # The masks do not depend on it.
        state = coder.initial_state(batch_size, anywhere, previous_first_order)
        frames = coder.frames(frames)
        if max_step is None:
            rules = coder.rules_within_limits(self._step_limits)
        else:
            rules = coder.rules_within(max_step, frames)
        return Grammar(coder, rules, coder.cursors(state), frames, max_tokens)

    def logits_processor(
        self, *, offset: int, prompt_length: int, eos_token_id: int, **options: Any
    ) -> LogitsProcessor:
        """The grammar for transformers' `generate`, in a model whose id `offset` is the codec's id 0.

        `prompt_length` is the width of the padded prompts. `options` are those of `grammar`.
        """
        for name, value in (("offset", offset), ("prompt_length", prompt_length), ("eos_token_id", eos_token_id)):
            require_integer(name, value, 0)
        require(not 0 <= eos_token_id - offset < self.vocab_size, "eos_token_id lies among the codec's ids.")
        known = [name for name in inspect.signature(self.grammar).parameters if name != "batch_size"]
        for name in options:
            require(name in known, f"There is no option {name!r}. {suggest(name, known)}")
        grammar = functools.partial(_grammar_for_generate, self, **options)  # Unlike a closure, this can be pickled.
        return LogitsProcessor(grammar, offset, prompt_length, eos_token_id)

    def max_tokens(
        self, frames: int | None = None, *, max_step: Given = None, space: Space = None, fps: float | None = None
    ) -> int:
        """The most ids that `encode` can give for a chunk: for any motion, or for steps within `max_step`."""
        coder = self._coder(space, fps)
        return coder.max_tokens(coder.frames(frames), max_step)

    def token_features(self) -> np.ndarray:
        """(vocab_size, F) float32: the motion of each id, from which to compute embeddings that similar motions share.

        For each dimension, counted from the one where the token begins, they are its first four cells, their sum and
        the last cell, through asinh. Then come the token's length, its part in an escape, and its profile.
        """
        return self._vocabulary.features()

    def _coder(self, space: Space, fps: float | None) -> Coder:
        """The coder for a space and a rate. They are checked first, as the cache cannot hash a dict or an array."""
        check_space(space)
        if fps is not None and not (isinstance(fps, (float, int, numbers.Real)) and 0 < fps < np.inf):
            raise InputError(f"fps must be one number above 0, not {fps!r:.60}.")
        return self._cached_coder(space, fps)


def _grammar_for_generate(codec: ActionCodec, rows: int, previous_first_order: Any = None, **options: Any) -> Grammar:
    """The grammar for the rows of `generate`, which repeats each prompt for its beams or samples."""
    if depth(previous_first_order) == 2:
        previous = as_array(previous_first_order, "previous_first_order")
        previous_first_order = np.repeat(previous, rows // len(previous), 0)
    return codec.grammar(rows, previous_first_order=previous_first_order, **options)
