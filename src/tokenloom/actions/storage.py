"""A codec on disk: codec.json, and the learned tokens in codec.safetensors. Neither file holds code."""

import itertools
import logging
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import safetensors.numpy

from tokenloom.actions.coder import CodecSpec, FittedSpace
from tokenloom.actions.kernels.motion import MAX_STEP
from tokenloom.actions.report import Report
from tokenloom.actions.vocabulary import Profile, as_arrays
from tokenloom.core.errors import DamagedError, InputError, require
from tokenloom.core.fingerprints import file_fingerprint
from tokenloom.core.settings import to_dict
from tokenloom.storage import hub
from tokenloom.storage.atomic import atomic_write
from tokenloom.storage.integrity import verify_checksums
from tokenloom.storage.records import parse_record, read_record, write_record

log = logging.getLogger(__name__)

VERSION = 1
RECORD, _TOKENS, _REPORT = "codec.json", "codec.safetensors", "codec-report.json"


class _CodecRecord(msgspec.Struct, forbid_unknown_fields=True):
    """The schema of codec.json. Its profiles lack their learned tokens."""

    horizon: int
    spaces: tuple[FittedSpace, ...]
    profiles: tuple[Profile, ...]
    fingerprint: str
    files: dict[str, str]
    rate: float | None = None


def write_codec(folder: Path, spec: CodecSpec, report: Report | None = None) -> None:
    """Other files in the folder stay. codec.json is written last, so that a codec appears whole or not at all."""
    record, arrays = to_dict(spec), dict[str, np.ndarray]()
    for number, profile in enumerate(spec.profiles):
        del record["profiles"][number]["learned"]
        offsets, values = as_arrays(profile.learned)
        arrays |= {f"{number}.offsets": offsets.astype(np.int32), f"{number}.values": values.astype(np.int32)}
    with atomic_write(folder / _TOKENS) as partial:
        partial.write_bytes(safetensors.numpy.save(arrays))
    (folder / _REPORT).unlink(missing_ok=True)
    if report:
        write_record(folder / _REPORT, "codec-report", VERSION, to_dict(report))
    record |= {"fingerprint": spec.fingerprint, "files": {_TOKENS: file_fingerprint(folder / _TOKENS)}}
    write_record(folder / RECORD, "codec", VERSION, record)


def read_codec(name: str | Path) -> tuple[CodecSpec, Report | None]:
    """Read a codec from a folder, or else from the Hugging Face repository of that name."""
    folder = Path(name).expanduser()
    if not folder.exists():
        folder = hub.fetch_file(str(name), RECORD).parent
        hub.fetch_file(str(name), _TOKENS)
        try:
            hub.find_file(str(name), _REPORT)
        except InputError as error:  # Offline, the cache may hold just the two files that a codec needs.
            log.warning("Without %s, the default max_step is estimated from the vocabulary. %s", _REPORT, error)
    require((folder / RECORD).is_file(), f"{folder} holds no codec: it has no {RECORD}.")
    record = parse_record(read_record(folder / RECORD, "codec", VERSION), _CodecRecord, folder / RECORD)
    verify_checksums(folder, {_TOKENS: record.files.get(_TOKENS, "")})
    try:
        arrays = safetensors.numpy.load((folder / _TOKENS).read_bytes())
    except (safetensors.SafetensorError, KeyError, ValueError) as error:  # Or a dtype or shape that numpy lacks.
        raise DamagedError(f"{folder / _TOKENS} is damaged: {error}") from None
    try:
        profiles = tuple(_with_tokens(profile, number, arrays) for number, profile in enumerate(record.profiles))
        spec = CodecSpec(record.horizon, record.spaces, profiles, record.rate)
        require(spec.fingerprint == record.fingerprint, "it does not match its fingerprint")
    except InputError as error:
        raise DamagedError(f"The codec in {folder} is damaged: {error}") from None
    return spec, _read_report(folder / _REPORT, spec) if (folder / _REPORT).is_file() else None


def _read_report(path: Path, spec: CodecSpec) -> Report:
    report = parse_record(read_record(path, "codec-report", VERSION), Report, path)
    dims = {profile.name: profile.dims for profile in spec.vocabulary.profiles}
    for limits in report.step_limits:
        if len(limits.steps) != dims.get(limits.profile) or not all(0 <= step <= MAX_STEP for step in limits.steps):
            raise DamagedError(f"{path} is damaged: its step limits do not fit the profile {limits.profile!r}.")
    return report


def _with_tokens(profile: Profile, number: int, arrays: dict[str, np.ndarray]) -> Profile:
    names = f"{number}.offsets", f"{number}.values"
    for name in names:
        valid = name in arrays and arrays[name].ndim == 1 and arrays[name].dtype.kind in "iu"
        require(valid, f"it needs {name}, a row of integers")
    offsets, values = (arrays[name].tolist() for name in names)
    require(offsets == sorted(offsets) and offsets[:1] == [0], "its tokens overlap")
    return replace(profile, learned=tuple(tuple(values[start:stop]) for start, stop in itertools.pairwise(offsets)))
