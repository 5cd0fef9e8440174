"""`tokenloom data show`: what a run trains on, from its token store or from files, as JSON values.

Only "plots" and "strips", which the HTML page draws, are no JSON values.
"""

import tempfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.checkpoint.recovery import run_settings
from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import InputError, require
from tokenloom.core.registry import TASKS
from tokenloom.core.settings import from_dict
from tokenloom.data.examples import Example
from tokenloom.data.shared import open_store, store_of_run, stored_data
from tokenloom.data.store import SPLITS, Split
from tokenloom.sources.io.notes import Note
from tokenloom.sources.io.walk import name_paths
from tokenloom.storage.run_folder import RunFolder, is_run, is_store
from tokenloom.tasks.base import Overrides, Task
from tokenloom.tasks.select import get_task
from tokenloom.text.files import read_tokenizer
from tokenloom.text.tokenizer import Tokenizer
from tokenloom.trainer.setup.defaults import choose_defaults
from tokenloom.trainer.setup.prepare import find_start

_HISTOGRAM_BINS = 8


def show_stored(path: Path, split: Split, count: int) -> dict[str, Any]:
    """Describe the store of a run, or a store by itself. The files that it was written from are not read."""
    run = RunFolder(path)
    if is_run(path):
        settings = run_settings(run)
        config = from_dict(TrainConfig, settings)
        store = store_of_run(run, settings)
    else:
        config = TrainConfig()
        store = open_store(path) if is_store(path) else None
    if store is None:
        gone = f" Its data was {name_paths(config.data.sources[0].paths)}." if config.data.sources else ""
        raise InputError(
            f"{path} holds no token store.{gone} Give a run that was trained on files, or a store, or give the files "
            "as --data.path."
        )
    require(store.kind in TASKS, f"{store.folder} holds {store.kind!r} data, which this tokenloom does not know.")
    if not is_run(path) and store.settings:
        config = TrainConfig(data=stored_data(store))  # For the names of its sources.
    task = get_task(store.kind)(config, Overrides(), store.folder)
    task.verify_store()
    return _describe(task, split, count, [])


def show_files(config: TrainConfig, split: Split, count: int) -> dict[str, Any]:
    """Write the store that a new run with these settings would have, in a temporary folder, and describe it."""
    with tempfile.TemporaryDirectory(prefix="tokenloom-show-") as scratch:
        start = find_start(config, RunFolder(Path(scratch)), Overrides())
        task = replace(start.task, dry=True)
        task.write_store(start.origin)
        task, problems = task.with_store_choices(), []
        try:
            task = replace(task, config=choose_defaults(task, start.initial_context))
        except InputError as error:  # The data is worth seeing all the more.
            problems.append(Note(1, f"problem would stop a run: {error}", True))
        return _describe(task, split, count, problems)


def _describe(task: Task, split: Split, count: int, problems: Sequence[Note]) -> dict[str, Any]:
    store, preview = task.store, task.preview(split)
    names = task.config.data.source_names
    if len(names) != len(store.sources):
        names = [f"source {number}" for number in range(len(store.sources))]
    tokenizer = read_tokenizer(store.folder, store.tokenizer)
    notes = [(name, note) for name, own in zip(names, store.notes or [], strict=False) for note in own]
    return {
        "kind": store.kind,
        "context": task.config.model.context,
        "counts": [
            {"split": each, "source": name, "examples": counts.documents, "tokens": counts.tokens}
            for each in SPLITS
            for name, counts in zip(names, (getattr(source, each) for source in store.sources), strict=True)
        ],
        "split": split,
        "lengths": _distribution(preview.lengths),
        "notes": [
            {"source": name, **asdict(note)}
            for name, note in [*notes, *((None, n) for n in [*preview.notes, *problems])]
        ],
        "examples": [
            {"source": names[source], "ids": np.asarray(example.ids).tolist(), "pieces": _pieces(example, tokenizer)}
            for source, example in islice(preview.examples, count)
        ],
        **preview.details,
        "plots": preview.plots,
        "strips": list(preview.strips),
    }


def _distribution(lengths: NDArray[np.int64]) -> dict[str, Any] | None:
    """Percentiles, and a histogram whose bins widen geometrically, since lengths have a long tail."""
    if not len(lengths):
        return None
    shares = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}
    edges = np.unique(np.geomspace(max(1, lengths.min()), lengths.max() + 1, _HISTOGRAM_BINS + 1).round().astype(int))
    counts = np.histogram(lengths.clip(1), edges)[0].tolist()
    bins = [{"from": int(edges[n]), "to": int(edges[n + 1]) - 1, "count": each} for n, each in enumerate(counts)]
    return {name: round(np.percentile(lengths, share)) for name, share in shares.items()} | {"histogram": bins}


def _pieces(example: Example, tokenizer: Tokenizer | None) -> list[dict[str, Any]]:
    """The text of each stretch of ids that lies wholly inside or outside the loss mask."""
    ids = np.asarray(example.ids).tolist()
    pieces = []
    start = 0
    before = ""
    for scored, stretch in groupby(np.asarray(example.scored).tolist()):
        stop = start + len(list(stretch))
        # Decoding from the beginning keeps a leading space, which some tokenizers drop from the start of a text.
        text = tokenizer.decode(ids[:stop]) if tokenizer else "".join(f"{token} " for token in ids[:stop])
        pieces.append({"text": text[len(before) :], "scored": scored})
        start, before = stop, text
    return pieces
