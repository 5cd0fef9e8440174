"""Files of a model or a codec: in a local folder, or from the Hugging Face hub through its cache."""

from pathlib import Path

from tokenloom.core.errors import InputError, require
from tokenloom.storage.integrity import confine


def find_file(name: str, file: str) -> Path | None:
    """The file in the folder `name`, or else a local copy from the repository of that name. None if it has none."""
    if (folder := Path(name).expanduser()).is_dir():
        confine(folder, [folder / file])
        return folder / file if (folder / file).is_file() else None
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache  # Slow to import.

    try:
        return Path(hf_hub_download(name, file))
    except (errors.HfHubHTTPError, errors.EntryNotFoundError) as error:
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        # Without a network, a model that is in the cache has only the files that are there.
        cached = status is None and file != "config.json" and try_to_load_from_cache(name, "config.json")
        if isinstance(cause, errors.GatedRepoError):
            why = "it is gated. Accept its terms on its page, and log in with `hf auth login`"
        elif isinstance(cause, errors.RepositoryNotFoundError) or status in (401, 403):
            why = "there is no such repository, or it is private. Check the name, or log in with `hf auth login`"
        elif status == 404 or cached:
            return None
        elif status:
            why = f"the hub answered {status}. Try again later"
        else:
            why = "the hub cannot be reached. Check the network"
    except ValueError:
        raise InputError(f"{name} does not exist here, and is not a Hugging Face name either.") from None
    except OSError as error:
        why = str(error).splitlines()[0].rstrip(".")
    raise InputError(f"{name} does not exist here, and cannot be fetched from Hugging Face: {why}.")


def fetch_file(name: str, file: str) -> Path:
    """As `find_file`, for a file that must be there."""
    if path := find_file(name, file):
        return path
    require(not Path(name).expanduser().is_dir(), f"{name} has no {file}.")
    raise InputError(f"{name} does not exist here, and has no {file} on Hugging Face.")
