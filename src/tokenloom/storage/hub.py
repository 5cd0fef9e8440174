"""Files of a model or a codec: in a local folder, or from the Hugging Face Hub through its cache.

A name on the Hub is OWNER/NAME, or OWNER/NAME@REVISION for a branch, a tag or a commit.
"""

import re
from pathlib import Path

from tokenloom.core.errors import InputError, require
from tokenloom.storage.integrity import confine

LAST_FILE = "tokenizer_config.json"
"""A model's files are fetched with this one last. So a cache that has it was not cut short by a dropped link."""

_COMMIT = re.compile("[0-9a-f]{40}")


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
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(cause, errors.GatedRepoError):
            why = "it is gated. Accept its terms on its page, and log in with `hf auth login`"
        elif isinstance(cause, errors.RevisionNotFoundError):
            why = f"it has no revision {revision}"
        elif isinstance(cause, errors.RepositoryNotFoundError) or status in (401, 403):
            why = "there is no such repository, or it is private. Check the name, or log in with `hf auth login`"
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
