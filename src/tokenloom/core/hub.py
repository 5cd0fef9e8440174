"""Files from the Hugging Face hub, through its cache."""

from pathlib import Path

from tokenloom.core.errors import InputError


def download(name: str, file: str) -> Path | None:
    """The local copy of a file in the repository `name`, or None if the repository has no such file."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache  # Slow to import.

    try:
        return Path(hf_hub_download(name, file))
    except errors.GatedRepoError:
        why = "it is gated. Accept its terms on its page, and log in with `hf auth login`"
    except errors.RepositoryNotFoundError:
        why = "there is no such repository, or it is private. Check the name, or log in with `hf auth login`"
    except errors.LocalEntryNotFoundError as error:
        if try_to_load_from_cache(name, file) is not None:  # The cache remembers that the file is absent.
            return None
        cause = error.__cause__
        why = (
            _refusal(cause)
            if isinstance(cause, errors.HfHubHTTPError)
            else "the hub cannot be reached. Check the network"
        )
    except errors.EntryNotFoundError:
        return None
    except errors.HfHubHTTPError as error:
        why = _refusal(error)
    except ValueError:
        raise InputError(f"{name} does not exist here, and is not a Hugging Face name either.") from None
    raise InputError(f"{name} does not exist here, and cannot be fetched from Hugging Face: {why}.")


def fetch(name: str, file: str) -> Path:
    """As `download`, for a file that must be there."""
    if (path := download(name, file)) is None:
        raise InputError(f"{name} does not exist here, and no Hugging Face repository of that name has a {file}.")
    return path


def _refusal(error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", "an error")
    return f"the hub answered {status}. Check the name and your access"
