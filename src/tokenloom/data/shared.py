"""Stores that a run reads where they lie: one that `tokenloom data prepare` wrote, or a mixture of several."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from tokenloom.core.errors import InputError, require, suggest
from tokenloom.core.settings import from_dict
from tokenloom.core.toml import parse_toml
from tokenloom.data.blocks import advising_repair
from tokenloom.data.config import DataConfig, SourceConfig
from tokenloom.data.store import Store, StoreWriter
from tokenloom.sources.io.walk import absolute_path, name_paths
from tokenloom.storage.run_folder import STORE_RECORD, RunFolder, is_run, is_store


@dataclass(frozen=True)
class _MixedStore(Store):
    """Sources of several stores as if they were one. It has the fingerprint that one store of them would have."""

    places: tuple[tuple[Store, int], ...] = field(default=(), kw_only=True)

    def place(self, source: int) -> tuple[Store, int]:
        return self.places[source]

    def verify(self, writer: type[StoreWriter], thorough: bool = False) -> None:
        for store in stores_of(self):
            store.verify(writer, thorough)


def stores_of(store: Store) -> list[Store]:
    """The stores on the disk that hold the sources of `store`."""
    return list(dict.fromkeys(store.place(source)[0] for source in range(len(store.sources))))


def open_shared(data: DataConfig) -> Store | None:
    """The store that the settings name, with its sources in their order. None if they name files."""
    opened = {folder: open_store(folder) for source in data.sources if (folder := store_folder(source))}
    if not opened:
        return None
    first, places = next(iter(opened.values())), []
    for source in data.sources:
        if (folder := store_folder(source)) is None:
            raise InputError(
                f"data.mix has both a token store and {name_paths(source.paths)}, which is none. If that holds files, "
                "make it a store too: tokenloom data prepare --data.path FILES --out NEW_STORE --tokenizer.path "
                f"{first.folder}"
            )
        store = opened[folder]
        _require_alike(first, store)
        places.append((store, _source_number(store, source) if data.mix else 0))
    return first if not data.mix or places == [(first, n) for n in range(len(first.sources))] else _mixed(places)


def store_of_run(run: RunFolder, settings: Mapping[str, Any]) -> Store | None:
    """The store that a run's `settings` name, or else its own. None if that is not there."""
    own = (run.store / STORE_RECORD).is_file()
    return open_shared(data_section(settings)) or (Store.open(run.store) if own else None)


def data_section(settings: Mapping[str, Any]) -> DataConfig:
    return from_dict(DataConfig, settings.get("data", {}), "data.")


def store_folder(source: SourceConfig) -> Path | None:
    folders = [absolute_path(path) for path in source.paths]
    stores = list(filter(is_store, folders))
    if stores and len(folders) > 1:
        raise InputError(f"{stores[0]} is a token store. To train on it with other data, make it a source of data.mix.")
    return stores[0] if stores else None


def stored_settings(store: Store) -> dict[str, Any]:
    """The settings that a store was written with. Those of a run's own store are the run's."""
    run = RunFolder(store.folder.parent)
    if store.settings is None and is_run(run.path) and run.config.is_file():
        return parse_toml(run.config)
    if store.settings is None:
        raise InputError(f"{store.folder} was taken out of its run. `tokenloom data prepare` writes a store to share.")
    return store.settings


def stored_data(store: Store) -> DataConfig:
    data = data_section(stored_settings(store))
    require(
        len(store.sources) in (1, len(data.sources)),
        f"The settings of the run that {store.folder} lies in do not list its {len(store.sources)} sources. Resume "
        "that run to restore them, or write a store to share with `tokenloom data prepare`.",
    )
    return data


def open_store(folder: Path) -> Store:
    require(
        (folder / STORE_RECORD).exists(),
        f"The token store {folder} is not finished: it has no {STORE_RECORD}. Wait for its copy or its "
        "`tokenloom data prepare`, or give that command again.",
    )
    with advising_repair():
        return Store.open(folder)


def _source_number(store: Store, source: SourceConfig) -> int:
    if len(store.sources) == 1:
        return 0
    names = stored_data(store).source_names
    require(
        source.name in names,
        f"{store.folder} holds several sources, so give each entry of data.mix the `name` of one. "
        f"{suggest(source.name or '', names)}",
    )
    return names.index(str(source.name))


def _require_alike(first: Store, other: Store) -> None:
    both = f"The token stores {first.folder} and {other.folder}"
    require(first.kind == other.kind, f"{both} hold {first.kind} and {other.kind} data. Prepare them as one data.mix.")
    tokenizers = [(each.tokenizer and each.tokenizer.fingerprint, each.opening) for each in (first, other)]
    require(
        tokenizers[0] == tokenizers[1],
        f"{both} have different tokenizers. Prepare the second with --tokenizer.path {first.folder}.",
    )


def _mixed(places: Sequence[tuple[Store, int]]) -> _MixedStore:
    first = places[0][0]
    require(
        first.tokenizer,
        f"A run takes all the sources of {first.folder}, in their order, and no others: its encoding of the data was "
        "fitted to them together. Prepare a store of the sources that you want.",
    )
    files = {
        f"{source}.{name.partition('.')[2]}": checksum
        for source, (store, number) in enumerate(places)
        for name, checksum in store.files.items()
        if name.startswith(f"{number}.")
    }
    own: dict[str, Any] = {
        "files": files,
        "sources": [store.sources[number] for store, number in places],
        "notes": [store.notes[number] if store.notes else [] for store, number in places],
    }
    return _MixedStore(**{each.name: getattr(first, each.name) for each in fields(Store)} | own, places=tuple(places))
