"""A codec on disk: codec.json, and the learned tokens in codec.safetensors. Neither holds code."""

import itertools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy

from tokenloom.actions.coder import MAX_FRAMES
from tokenloom.actions.profile import Profile, as_arrays
from tokenloom.actions.report import Report
from tokenloom.actions.space import ActionSpace
from tokenloom.core.errors import DamagedError, require
from tokenloom.core.fingerprints import file_fingerprint, fingerprint
from tokenloom.core.settings import from_dict, to_dict
from tokenloom.storage import hub
from tokenloom.storage.atomic import atomic_write
from tokenloom.storage.integrity import verify_checksums
from tokenloom.storage.records import read_record, write_record

VERSION = 1
RECORD, TOKENS, REPORT = "codec.json", "codec.safetensors", "codec-report.json"
_ARRAYS = ("offsets", "values")


@dataclass(frozen=True)
class Fitted:
    """A space that the codec was fitted on, with its frame rate if it had just one."""

    space: ActionSpace
    fps: float | None = None


@dataclass(frozen=True)
class Contents:
    """All that decides what the ids mean."""

    horizon: int
    spaces: tuple[Fitted, ...]
    profiles: tuple[Profile, ...]
    rate: float | None = None

    def __post_init__(self) -> None:
        require(0 < self.horizon <= MAX_FRAMES and self.spaces, "The horizon must be above 0.")
        require(self.rate is None or 0 < self.rate < np.inf, f"rate must be above 0, not {self.rate}.")

    @property
    def fingerprint(self) -> str:
        return fingerprint(to_dict(self))


def write(folder: Path, contents: Contents, report: Report | None) -> None:
    """Other files in the folder stay. The record comes last, and with it the codec appears."""
    record = to_dict(contents)
    arrays: dict[str, np.ndarray] = {}
    for number, profile in enumerate(contents.profiles):
        del record["profiles"][number]["learned"]
        arrays |= {
            f"{number}.{name}": a.astype(np.int32) for name, a in zip(_ARRAYS, as_arrays(profile.learned), strict=True)
        }
    with atomic_write(folder / TOKENS) as partial:
        partial.write_bytes(safetensors.numpy.save(arrays))
    (folder / REPORT).unlink(missing_ok=True)
    if report:
        write_record(folder / REPORT, "codec-report", VERSION, to_dict(report))
    record |= {"fingerprint": contents.fingerprint, "files": {TOKENS: file_fingerprint(folder / TOKENS)}}
    write_record(folder / RECORD, "codec", VERSION, record)


def read(name: str) -> tuple[Contents, Report | None]:
    """From a folder, or else from the Hugging Face repository of that name."""
    folder = Path(name).expanduser()
    if not folder.exists():
        folder = hub.fetch_file(name, RECORD).parent
        hub.fetch_file(name, TOKENS)
    require((folder / RECORD).is_file(), f"{folder} holds no codec: it has no {RECORD}.")
    record = read_record(folder / RECORD, "codec", VERSION)
    try:
        verify_checksums(folder, {TOKENS: record.pop("files")[TOKENS]})
        expected, arrays = record.pop("fingerprint"), safetensors.numpy.load((folder / TOKENS).read_bytes())
        for number, profile in enumerate(record["profiles"]):
            offsets, values = (arrays[f"{number}.{array}"].tolist() for array in _ARRAYS)
            require(offsets == sorted(offsets) and offsets[0] == 0, "its tokens overlap")
            profile["learned"] = [values[start:stop] for start, stop in itertools.pairwise(offsets)]
        contents = from_dict(Contents, record)
        require(contents.fingerprint == expected, "it does not match its fingerprint")
    except DamagedError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, safetensors.SafetensorError) as error:
        raise DamagedError(f"The codec in {folder} is damaged: {error}") from None
    if not (folder / REPORT).is_file():
        return contents, None
    return contents, from_dict(Report, read_record(folder / REPORT, "codec-report", VERSION))
