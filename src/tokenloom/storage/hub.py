"""Files of a model, a codec or a data set: in a local folder, or from the Hugging Face Hub through its cache.

A name on the Hub is OWNER/NAME, or OWNER/NAME@REVISION for a branch, a tag or a commit.
"""

import logging
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from urllib.parse import quote

from tokenloom.core.errors import DamagedError, InputError, require
from tokenloom.storage.integrity import confine
from tokenloom.storage.records import parse_record, read_record, write_record

log = logging.getLogger(__name__)

LAST_FILE = "tokenizer_config.json"
"""A model's files are fetched with this one last. So a cache that has it was not cut short by a dropped link."""

_COMMIT = re.compile("[0-9a-f]{40}")
_LISTING_VERSION = 1
_PARALLEL_DOWNLOADS = 8


@dataclass(frozen=True)
class DataSetListing:
    """The files of a data set at one commit, each with its size in bytes."""

    repository: str
    commit: str
    sizes: dict[str, int]


def pin(name: str, file: str) -> str:
    """NAME@COMMIT for a repository, by way of one file that it must have, so that all its files are of one commit."""
    commit = fetch_file(name, file).parent.name
    is_cached = not Path(name).expanduser().is_dir() and _COMMIT.fullmatch(commit)
    return f"{split_revision(name)[0]}@{commit}" if is_cached else name


def split_revision(name: str) -> tuple[str, str | None]:
    repository, _, revision = name.partition("@")
    return repository, revision or None


def find_file(name: str, file: str) -> Path | None:
    """The file in the folder `name`, or else a local copy from the repository of that name. None if it has none."""
    if (folder := Path(name).expanduser()).is_dir():
        confine(folder, [folder / file])
        return folder / file if (folder / file).is_file() else None
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache  # Slow to import.

    repository, revision = split_revision(name)
    try:
        cached = try_to_load_from_cache(repository, file, revision=revision)
        if cached and revision and _COMMIT.fullmatch(revision):  # A commit never changes, nor does what it lacks.
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(repository, file, revision=revision))
    except errors.HFValidationError:
        raise InputError(f"{name} does not exist here, and is not a Hugging Face name either.") from None
    except Exception as error:  # A cut download raises whatever the Hub's HTTP library or its transfer backend does.
        status = _status(error)
        if refusal := _refusal(error, revision):
            why = refusal
        elif status == 404:
            return None
        elif isinstance(error, errors.LocalEntryNotFoundError) or status:
            # With no answer from the Hub, a model that was cached whole has only the files that are there.
            if file != "config.json" and try_to_load_from_cache(repository, LAST_FILE, revision=revision):
                return None
            why = f"the Hub answered {status}" if status else "the Hub cannot be reached"
            why += f", and {file} is not in the cache. Try again later"
        else:
            why = f"the download of {file} failed ({next(iter(str(error).splitlines()), '')[:200]}). Try again"
    raise InputError(f"{name} does not exist here, and cannot be fetched from Hugging Face: {why}.")


def fetch_file(name: str, file: str) -> Path:
    """As `find_file`, for a file that must be there."""
    if path := find_file(name, file):
        return path
    require(not Path(name).expanduser().is_dir(), f"{name} has no {file}.")
    raise InputError(f"{name} does not exist here, and has no {file} on Hugging Face.")


def list_data_set(repository: str, revision: str) -> DataSetListing:
    """The listing is cached. That of a commit then needs no Hub, and that of a branch is used when the Hub fails."""
    cached = _cached_listing(repository, revision)
    if cached and _COMMIT.fullmatch(revision):
        return cached
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    api = HfApi()
    try:
        commit = str(api.dataset_info(repository, revision=revision, expand=["sha"], timeout=30).sha)
        if not (listing := _cached_listing(repository, commit)):
            entries = api.list_repo_tree(repository, recursive=True, revision=commit, repo_type="dataset")
            sizes = {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}
            listing = DataSetListing(repository, commit, sizes)
    except Exception as error:  # The Hub's HTTP library changes with its version.
        if not cached or _refusal(error, revision):
            raise _data_set_error(repository, revision, "it", error) from None
        log.warning("The Hub does not answer, so %s is read from the cache, at commit %s.", repository, cached.commit)
        return cached
    if listing != cached:
        for name in {revision, commit}:
            _listing_file(repository, name).parent.mkdir(parents=True, exist_ok=True)
            write_record(_listing_file(repository, name), "listing", _LISTING_VERSION, asdict(listing))
    return listing


def fetch_data_files(listing: DataSetListing, files: Sequence[str]) -> list[Path]:
    """Local copies of some files of a data set. Those that are in the cache need no Hub."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repository, commit = listing.repository, listing.commit

    def cached(file: str) -> str | None:
        path = try_to_load_from_cache(repository, file, revision=commit, repo_type="dataset")
        return path if isinstance(path, str) else None

    def download(file: str) -> str:
        try:
            return hf_hub_download(repository, file, revision=commit, repo_type="dataset")
        except Exception as error:
            raise _data_set_error(repository, commit, file, error) from None

    paths = {file: cached(file) for file in files}
    if missing := [file for file in files if not paths[file]]:
        if (size := sum(listing.sizes[file] for file in missing)) >= 1e6:
            log.info("Downloading %d file(s) of %s: %s MB.", len(missing), repository, f"{size / 1e6:,.0f}")
        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            paths.update(zip(missing, pool.map(download, missing), strict=True))
    return [Path(str(paths[file])) for file in files]


def _listing_file(repository: str, revision: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE, "tokenloom", "datasets", repository, f"{quote(revision, safe='')}.json")


def _cached_listing(repository: str, revision: str) -> DataSetListing | None:
    if (file := _listing_file(repository, revision)).is_file():
        with suppress(DamagedError):  # The Hub is asked again.
            return parse_record(read_record(file, "listing", _LISTING_VERSION), DataSetListing, file)
    return None


def _data_set_error(repository: str, revision: str, what: str, error: Exception) -> InputError:
    """The text of the error is left out, since it may quote a header or a signed URL."""
    if not (why := _refusal(error, revision)):
        if status := _status(error):
            problem = f"the Hub answered {status}"
        elif isinstance(error, OSError) and error.strerror:
            problem = error.strerror
        else:
            problem = f"the Hub cannot be reached, or the transfer failed ({type(_cause(error)).__name__})"
        why = f"{problem}, and {what} is not in the cache. Check the path and the connection, and try again"
    return InputError(f"{repository} does not exist here, and cannot be fetched from Hugging Face: {why}.")


def _refusal(error: Exception, revision: str | None) -> str | None:
    """Why the Hub refused a request, if trying again would not help."""
    from huggingface_hub import errors

    cause = _cause(error)
    if isinstance(cause, errors.GatedRepoError):
        return "it is gated. Accept its terms on its page, and log in with `hf auth login`"
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"it has no revision {revision}"
    if isinstance(cause, errors.RepositoryNotFoundError) or _status(error) in (401, 403):
        return "there is no such repository, or it is private. Check the name, or log in with `hf auth login`"
    return None


def _cause(error: Exception) -> BaseException | None:
    from huggingface_hub import errors

    return error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error


def _status(error: Exception) -> int | None:
    return getattr(getattr(_cause(error), "response", None), "status_code", None)
