"""What a mirror holds, and reading it.

launch-000003-9f2c41d7/                 a launch writes only in a folder of its own
    checkpoints/step-00000040/          a checkpoint, whose manifest is uploaded last
    update-000000012/                   config.toml, metrics.jsonl, launches.jsonl, and last of all index.json

The index of the last update of the last launch says which checkpoints make up the run. It may name those of earlier
launches. No name is ever used for other content, so neither a rewind nor a second machine can tear a checkpoint.
"""

import contextlib
import re
import tempfile
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Self

from msgspec import Meta

from tokenloom.checkpoint.format import MANIFEST, Checkpoint
from tokenloom.core.errors import DamagedError, InputError, require
from tokenloom.core.fingerprints import fingerprint
from tokenloom.storage.records import parse_record, read_record, write_record
from tokenloom.storage.remote import Remote, Vanished
from tokenloom.storage.run_folder import LAUNCH, RunFolder

VERSION = 1
INDEX = "index.json"
LINEAGE = "mirror.json"

_INDEX_NAME = re.compile(rf"{LAUNCH.pattern}update-\d{{9}}/index\.json")
_CLUTTER = {".DS_Store", "Thumbs.db", "desktop.ini"}
# No part begins with a dot or has a backslash or a colon, so the name stays inside its folder on any system.
_Name = Annotated[str, Meta(pattern=r"\A\w[\w .-]{0,200}(/\w[\w .-]{0,200})*\Z")]
_Folder = Annotated[str, Meta(pattern=rf"\A{LAUNCH.pattern}checkpoints/step-\d{{8,20}}\Z")]


@dataclass(frozen=True)
class Lineage:
    """Tells whether two copies are the same run, and which has the later history. The run folder has it as mirror.json.

    Steps alone cannot tell: after a rewind, the later history is at the earlier step.
    """

    run: str
    forks: tuple[tuple[int, int], ...] = ()
    """Each rewind or change of the budget, as the step that the run went on from and its new train.steps."""

    @classmethod
    def new(cls) -> Self:
        return cls(uuid.uuid4().hex)

    @classmethod
    def read(cls, folder: RunFolder) -> Self | None:
        path = folder.path / LINEAGE
        with contextlib.suppress(DamagedError):  # Without it, a run is recognized by its checkpoints.
            return parse_record(read_record(path, "lineage", VERSION), cls, path)
        return None

    def write(self, folder: RunFolder) -> None:
        write_record(folder.path / LINEAGE, "lineage", VERSION, asdict(self))

    def follows(self, other: "Lineage") -> bool:
        """Whether this is the history of `other`, or a later one."""
        return self.run == other.run and self.forks[: len(other.forks)] == other.forks

    def fork_since(self, earlier: "Lineage") -> int | None:
        """The last step that this history shares with an earlier one. None if they are the same."""
        return min((step for step, _ in self.forks[len(earlier.forks) :]), default=None)


@dataclass(frozen=True)
class Copy:
    """A checkpoint in the mirror."""

    folder: _Folder
    step: int
    fingerprint: str
    sizes: dict[_Name, int]

    def holds(self, checkpoint: Checkpoint) -> bool:
        return (self.step, self.fingerprint) == (checkpoint.step, fingerprint(checkpoint.files))

    @property
    def files(self) -> dict[str, int]:
        """The size of each file, by its name in the mirror."""
        return {f"{self.folder}/{name}": size for name, size in self.sizes.items()}


@dataclass(frozen=True)
class Index:
    name: str
    """The name of this index in the mirror. It is not stored."""
    lineage: Lineage
    logs: dict[str, str]
    """The SHA-256 of each file beside the index."""
    checkpoints: list[Copy]
    superseded: list[Copy]
    """The last checkpoint of each history that a rewind has replaced. These are never deleted."""
    branch_point: list[Copy]
    """The start of a branch that began in its decay, which a longer budget goes back to. Otherwise it is empty."""

    @property
    def copies(self) -> list[Copy]:
        return self.checkpoints + self.superseded + self.branch_point

    @property
    def folder(self) -> str:
        return self.name.removesuffix(INDEX)

    def is_ahead_of(self, lineage: Lineage, step: int) -> bool:
        """Whether this has a later history than a copy of the run at `step`, or a later step of the same history."""
        if self.lineage == lineage:
            return any(copy.step > step for copy in self.checkpoints)
        return self.lineage.follows(lineage)


@dataclass(frozen=True)
class Contents:
    """What a mirror held at one moment."""

    sizes: dict[str, int]
    indexes: list[Index]
    """The intact ones, the latest first."""
    damaged: list[str]
    """The names of the others."""

    @property
    def latest(self) -> Index | None:
        return self.indexes[0] if self.indexes else None

    def is_whole(self, copy: Copy) -> bool:
        return copy.files.items() <= self.sizes.items()


class Mirror:
    """One launch's view of a mirror."""

    def __init__(self, url: str) -> None:
        self.remote = Remote(url)
        self.url = self.remote.url
        self.damaged: set[str] = set()
        """The folders of the copies that a download found damaged."""
        self._indexes: dict[str, Index | None] = {}

    def read(self, seconds: float | None = None) -> Contents:
        """Refuses a place that holds something else, and a mirror that has lost track of its checkpoints."""
        sizes = self._list(seconds)
        indexes = [index for index in self._indexes.values() if index]
        damaged = [name for name, index in self._indexes.items() if not index]
        others = sorted(name for name in sizes if not LAUNCH.match(name) and name not in _CLUTTER)
        require(
            indexes or not others,
            f"{self.url} is not a tokenloom mirror, and holds other files ({', '.join(others[:3])}). "
            "It was not changed. Check the URL. A new mirror needs a new or empty place.",
        )
        # A launch commits an index before its first checkpoint, so a manifest without one is no leftover.
        is_lost = not indexes or (damaged and not indexes[0].checkpoints)
        if is_lost and (manifests := [name for name in sizes if name.endswith(f"/{MANIFEST}")]):
            raise DamagedError(
                f"The index of the mirror {self.url} is damaged or missing. It was not changed. Give another "
                f"--checkpoint.mirror. To go on from a checkpoint there, copy {max(manifests).rpartition('/')[0]} to "
                "this machine, and give it as --resume-from."
            )
        return Contents(sizes, indexes, damaged)

    def commit(self, index: Index, scratch: Path) -> None:
        content = {key: value for key, value in asdict(index).items() if key != "name"}
        write_record(scratch / INDEX, "mirror", VERSION, content)
        self.remote.upload(scratch / INDEX, index.name)
        self._indexes[index.name] = index

    def usable(self, contents: Contents, copies: list[Copy]) -> list[Copy]:
        return [copy for copy in copies if contents.is_whole(copy) and copy.folder not in self.damaged]

    def check_same_run(self, index: Index, lineage: Lineage | None) -> None:
        advice = (
            "It was not changed. To go on with this run, give another --checkpoint.mirror. To go on with the "
            "mirrored one, or to download it, give an empty folder."
        )
        if lineage is None or lineage.run != index.lineage.run:
            raise InputError(f"The mirror {self.url} holds another run. {advice}")
        require(
            lineage.follows(index.lineage) or index.lineage.follows(lineage),
            f"The mirror {self.url} holds this run as another machine rewound or extended it, in another way. {advice}",
        )

    def _list(self, seconds: float | None) -> dict[str, int]:
        """A listing is not atomic, and may show a new index without its checkpoints. So that one is made again."""
        while True:
            sizes, known = self.remote.sizes(seconds), self._indexes
            names = sorted(filter(_INDEX_NAME.fullmatch, sizes), reverse=True)
            with contextlib.suppress(Vanished):  # Another machine has just deleted an older index.
                self._indexes = {name: known[name] if name in known else self._read_index(name) for name in names}
                if self._indexes.keys() <= known.keys():
                    return sizes

    def _read_index(self, name: str) -> Index | None:
        """None if it is damaged."""
        with tempfile.TemporaryDirectory(prefix="tokenloom-mirror-") as scratch:
            path = Path(scratch, INDEX)
            self.remote.download(name, path)
            try:
                return parse_record(read_record(path, "mirror", VERSION) | {"name": name}, Index, path)
            except DamagedError:
                return None
            except InputError as error:
                raise InputError(str(error).replace(str(path), f"{self.url}/{name}")) from None


def log_files(folder: RunFolder) -> list[Path]:
    """What a mirror holds of a run beside its checkpoints."""
    return [folder.config, folder.metrics, folder.launches]
