"""The action codec: robot motion to tokens and back, within a guaranteed bound."""

import functools
import inspect
import itertools
import numbers
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tokenloom.actions import fitting, storage
from tokenloom.actions.coder import Coder
from tokenloom.actions.geometry import BadValue, offsets_of
from tokenloom.actions.grammar import Grammar, LogitsProcessor
from tokenloom.actions.inputs import as_array, as_batch, as_ids, context_after, depth, located
from tokenloom.actions.motion import Floats
from tokenloom.actions.profile_fit import measure_profile
from tokenloom.actions.records import Record, read_records
from tokenloom.actions.report import Report
from tokenloom.actions.space import ActionSpace, as_space, check_space
from tokenloom.actions.streams import StreamDecoder, StreamEncoder
from tokenloom.actions.vocabulary import Vocabulary
from tokenloom.core.errors import InputError, require, require_integer, suggest

Space = ActionSpace | str | None
Given = ArrayLike | None


class ActionCodec:
    """Made by `fit` or `load`, and never changed. These arguments mean the same in every method:

    - `current_state`: the action that the chunk starts from, if the space has an absolute component.
    - `previous_first_order`: the step before the chunk, if it has a second-order one. Zeros mean rest.
      Both are laid out as an action, in stored units: (D,), or (batch, D).
    - `frames`: the length of the chunk. Default: the horizon.
    - `space`, `fps`: needed only where the codec was fitted on several.
    """

    def __init__(self, contents: storage.Contents, report: Report | None = None) -> None:
        self._contents, self._vocabulary = contents, Vocabulary(contents.profiles)
        self._cached_coder = functools.lru_cache(64)(self._new_coder)
        self.report = report
        """What the fit found."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._contents, self.report)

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
        work_dir: fitting.WorkDir = None,
        **shared: Any,
    ) -> "ActionCodec":
        """Fit to an array (T, D) or (B, T, D), a record, an `Episode`, or an iterable of them, which is read once.

        A record has `actions`, and may have `action_space`, `fps`, `current_state`, `previous_first_order`
        and `lengths`. A field that all share may be an argument instead. `horizon` is the usual frames in
        a chunk: by default one second, or 30. `vocab_size` is shared evenly by the profiles, or names
        a budget for each. With `rate`, motion is coded at that many frames a second.
        """
        if horizon is not None:
            require_integer("horizon", horizon)
        if not isinstance(vocab_size, Mapping):
            require_integer("vocab_size", vocab_size)
        require(rate is None or 0 < rate < np.inf, f"rate must be above 0, not {rate}.")
        rate, horizon = rate and float(rate), horizon and int(horizon)
        with fitting.staged(_records(data, space, shared, bootstrap_context, ()), rate, work_dir) as source:
            return cls(*fitting.fit(source, None, horizon, vocab_size, rate))

    def refit(
        self,
        data: Any,
        *,
        space: Space = None,
        vocab_size: Mapping[str, int] | None = None,
        bootstrap_context: bool = False,
        work_dir: fitting.WorkDir = None,
        **shared: Any,
    ) -> "ActionCodec":
        """A new codec, in which the profiles that `data` reaches are fitted to it alone. The rest keep their ids.

        `vocab_size` gives the budget of each new profile, whose ids follow all others.
        """
        records = _records(data, space, shared, bootstrap_context, self._contents.spaces)
        with fitting.staged(records, self.rate, work_dir) as source:
            return type(self)(*fitting.fit(source, self._contents, self.horizon, vocab_size or {}, self.rate))

    def measure(self, data: Any, *, space: Space = None, **shared: Any) -> Report:
        """This codec's figures on any data, which is given as to `fit`."""
        with fitting.staged(_records(data, space, shared, False, self._contents.spaces), self.rate, None) as source:
            for seen, rates in source.rates.items():
                self._coder(seen, next(iter(rates)))  # Refuses a space that does not fit.
            reached = [profile for profile in self._contents.profiles if profile.name in source.spools]
            reports = [measure_profile(p, source.spools[p.name], self.horizon, False) for p in reached]
            return fitting.summarize(source, self._contents, reports)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "ActionCodec":
        """Open a folder that `save` wrote, or a Hugging Face repository with those files."""
        return cls(*storage.read(os.fspath(path)))

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write JSON and safetensors into a folder. Another codec there is replaced only with `overwrite`."""
        folder = Path(path).expanduser()
        require(folder.is_dir() or not folder.exists(), f"{folder} is a file. Give a folder.")
        require(
            overwrite or not (folder / storage.RECORD).exists() or self.load(folder).fingerprint == self.fingerprint,
            f"{folder} holds another codec, whose ids mean other motion. Choose a new folder, or overwrite it.",
        )
        storage.write(folder, self._contents, self.report)

    @property
    def horizon(self) -> int:
        return self._contents.horizon

    @property
    def rate(self) -> float | None:
        return self._contents.rate

    @property
    def vocab_size(self) -> int:
        return self._vocabulary.size

    @property
    def spaces(self) -> tuple[ActionSpace, ...]:
        """Those that it was fitted on."""
        return tuple(fitted.space for fitted in self._contents.spaces)

    @property
    def profiles(self) -> dict[str, range]:
        """The ids of each profile."""
        return dict(self._vocabulary.ranges)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes when the meaning of any id does."""
        return self._contents.fingerprint

    def encode(
        self,
        actions: Any,
        *,
        current_state: Given = None,
        previous_first_order: Given = None,
        space: Space = None,
        fps: float | None = None,
    ) -> Any:
        """A chunk (T, D) to a list of ids; a batch of chunks, of any lengths, to a list of such lists."""
        coder = self._coder(space, fps)
        rows, offsets, batched = as_batch(actions, coder.space.width)
        state = coder.start(len(offsets) - 1, current_state, previous_first_order)
        ids, stops = (array.tolist() for array in coder.encode(rows, offsets, state.points.copy(), state))
        return [ids[start:stop] for start, stop in itertools.pairwise(stops)] if batched else ids

    def decode(
        self,
        ids: Any,
        *,
        current_state: Given = None,
        previous_first_order: Given = None,
        frames: int | Sequence[int] | None = None,
        space: Space = None,
        fps: float | None = None,
    ) -> Any:
        """Ids to a float64 array (T, D); a batch of them to a list of arrays. Malformed ids raise."""
        coder, batched = self._coder(space, fps), depth(ids) == 2
        rows = [as_ids(row) for row in (ids if batched else [ids])]
        lengths: list[Any] = as_array(frames, "frames").tolist() if depth(frames) else [frames] * len(rows)
        require(rows and len(lengths) == len(rows), "frames must be one number, or one for each chunk.")
        offsets, id_offsets = offsets_of([coder.frames(n) for n in lengths]), offsets_of([len(row) for row in rows])
        state = coder.start(len(rows), current_state, previous_first_order)
        actions = coder.decode(np.concatenate(rows), id_offsets, offsets, state)
        return np.split(actions, offsets[1:-1]) if batched else actions

    def boundary(
        self, executed: ArrayLike, *, current_state: Given = None, space: Space = None, fps: float | None = None
    ) -> dict[str, Floats]:
        """The keyword arguments for the chunk that follows `executed`: the first frames of a decoded chunk."""
        coder = self._coder(space, fps)
        rows, offsets, batched = as_batch(executed, coder.space.width)
        rest = np.zeros(coder.space.width) if coder.space.needs_previous else None
        starts, ends = coder.start(len(offsets) - 1, current_state, rest).points, offsets[1:] - 1
        try:
            path = coder.geometry.path(rows, offsets, starts)
        except BadValue as error:
            raise located(error, offsets) from None
        before = np.where((ends > offsets[:-1])[:, None], path[ends - 1], starts)
        context = context_after(coder.space, coder.geometry, before, path[ends])
        return context if batched else {name: values[0] for name, values in context.items()}

    def encoder(
        self,
        *,
        current_state: Given = None,
        previous_first_order: Given = None,
        space: Space = None,
        fps: float | None = None,
    ) -> StreamEncoder:
        """For the chunks of an episode that starts from this context."""
        coder = self._coder(space, fps)
        return StreamEncoder(coder, coder.start(1, current_state, previous_first_order))

    def decoder(
        self,
        *,
        current_state: Given = None,
        previous_first_order: Given = None,
        frames: int | None = None,
        space: Space = None,
        fps: float | None = None,
    ) -> StreamDecoder:
        """For the tokens of an episode that starts from this context, one at a time."""
        coder = self._coder(space, fps)
        return StreamDecoder(coder, coder.start(1, current_state, previous_first_order), frames)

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
        """Masks under which each chunk ends within `max_tokens`, and moves at most `max_step` in a frame.

        `max_step` is in physical units: one number, or one for each column. For a rotation it is an angle.
        """
        require_integer("batch_size", batch_size)
        coder = self._coder(space, fps)
        state, frames = coder.at_origin(batch_size, previous_first_order), coder.frames(frames)
        rules = coder.rules if max_step is None else coder.rules_within(max_step, frames)
        return Grammar(coder, rules, state, frames, max_tokens)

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
        previous = options.pop("previous_first_order", None)

        def grammar(rows: int) -> Grammar:  # `generate` repeats each prompt for its beams or samples.
            each = previous
            if depth(previous) == 2:
                each = np.repeat(as_array(previous, "previous_first_order"), rows // len(previous), 0)
            return self.grammar(rows, previous_first_order=each, **options)

        return LogitsProcessor(grammar, offset, prompt_length, eos_token_id)

    def max_tokens(
        self, frames: int | None = None, *, max_step: Given = None, space: Space = None, fps: float | None = None
    ) -> int:
        """The most ids that `encode` can give for a chunk: for any motion, or for steps within `max_step`."""
        coder = self._coder(space, fps)
        return coder.most_tokens(coder.frames(frames), max_step)

    def token_features(self) -> np.ndarray:
        """(vocab_size, F) float32: what each id means, for embeddings under which like motions are alike.

        For each dimension, counted from the one where it begins: its first four cells, their sum and the
        last, through asinh. Then its length; its part in an escape; and its profile.
        """
        return self._vocabulary.features()

    def _coder(self, space: Space, fps: float | None) -> Coder:
        """The arguments are checked first, as the cache cannot hash a dict or an array."""
        if space is not None:
            check_space(space)
        if fps is not None and not (isinstance(fps, (float, int, numbers.Real)) and 0 < fps < np.inf):
            raise InputError(f"fps must be one number above 0, not {fps!r:.60}.")
        return self._cached_coder(space, fps)

    def _new_coder(self, space: Space, fps: float | None) -> Coder:
        found = _find_space(self.spaces, space)
        known = next((fitted.fps for fitted in self._contents.spaces if fitted.space == found), None)
        return Coder(self._vocabulary, self.horizon, found, known if fps is None else fps, self.rate)


def _find_space(known: Sequence[ActionSpace], space: Space) -> ActionSpace:
    """The one that is meant: by default the only known one, and by name a known one before a preset."""
    named = [each for each in known if space in (None, each.name)]
    if space is not None and not named:
        return as_space(space)
    require(named, "There is no action space. Pass space=, or give each record an action_space.")
    names = ", ".join(each.name for each in named)
    require(len(named) == 1, f"This codec has several spaces ({names}). Pass the one that is meant as space=.")
    return named[0]


def _records(
    data: Any, space: Space, shared: dict[str, Any], bootstrap: bool, known: Sequence[storage.Fitted]
) -> Iterator[Record]:
    if space is not None:
        require("action_space" not in shared, "The space is given twice, as space and as action_space.")
        shared = shared | {"action_space": space}
    rates = {fitted.space: fitted.fps for fitted in known}
    records = read_records(data, shared, bootstrap, functools.lru_cache(64)(functools.partial(_find_space, [*rates])))
    return (record if record.fps or not rates else replace(record, fps=rates.get(record.space)) for record in records)
