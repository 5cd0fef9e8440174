"""A folder in object storage or on another disk, reached through fsspec. No error from here shows a credential."""

import contextlib
import os
import re
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from tokenloom.core.errors import InputError, MissingExtra, TokenloomError, import_extra, require
from tokenloom.storage.atomic import atomic_write

_URL = re.compile(r"[^/\\:]{2,}:")  # A scheme has two letters or more, unlike a drive.
# Before the @ of these stands an account's container or a login, which is no secret.
_HARMLESS_AT = re.compile(r"file:///.*|(abfss?|sftp|ssh)://[\w.-]+@")
_SECRET_VARIABLE = re.compile("(^|_)(KEY|SECRET|TOKEN|PASSWORD|CREDENTIAL|CONNECTION_STRING)(_|$)")


class RemoteError(TokenloomError):
    """A request failed. It may succeed later."""


class Vanished(RemoteError):
    """A file or a bucket is not there."""


def check_url(url: str) -> None:
    """Refuse a URL that may hold credentials, since settings are stored and shown. No message repeats it."""
    if not _URL.match(url):
        return
    require(
        "?" not in url and "@" not in _HARMLESS_AT.sub("", url, count=1),
        "The mirror's URL has a user part or a query, which may hold credentials, and would be stored with the run. "
        "Leave them out, and give credentials to the driver: for S3, as AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY "
        "and AWS_ENDPOINT_URL in the environment.",
    )
    require(
        re.match(r"(?!https?:|file://[^/])[a-z][a-z0-9+.-]+://.", url) and "::" not in url,
        "The mirror must be a folder, or a URL such as s3://BUCKET/NAME or file:///PATH. The address of an "
        "S3-compatible server goes in AWS_ENDPOINT_URL.",
    )


class Remote:
    """Files are named by their path inside the folder, with forward slashes."""

    def __init__(self, url: str) -> None:
        check_url(url)
        self.path: Path | None = None
        """Where the folder is, if it is on this machine's file system."""
        if url.startswith("file://"):
            self.path = Path(unquote(url.removeprefix("file://")))
        elif not _URL.match(url):
            self.path = Path(url).expanduser().absolute()
        else:
            _import_driver(url.partition(":")[0])
        self.url = url if _URL.match(url) else str(self.path)
        """It names the same place from any working folder."""
        self.is_relative = not _URL.match(url) and not Path(url).expanduser().is_absolute()
        """Whether it was given as a relative path, as a bucket is whose scheme was forgotten."""

    @cached_property
    def _connection(self) -> tuple[Any, str]:
        import fsspec

        system, root = fsspec.url_to_fs(str(self.path or self.url), skip_instance_cache=True)
        return system, root.rstrip("/")

    def sizes(self, seconds: float | None = None) -> dict[str, int]:
        """The size of every file. A driver retries for minutes when a server hangs, so `seconds` bounds the wait."""
        result: Future[dict[str, int]] = Future()

        def work() -> None:
            try:
                result.set_result(self._list())
            except RemoteError as error:
                result.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        try:
            return result.result(seconds)
        except TimeoutError:
            raise RemoteError(f"no answer in {seconds:g} s") from None

    def upload(self, source: Path, name: str) -> None:
        with self._request() as (system, root):
            if self.path:  # An object appears whole and durable by itself, but a file does not.
                with atomic_write(self.path / name) as partial:
                    system.put_file(str(source), str(partial))
            else:
                if not system.async_impl:  # The asynchronous drivers are object stores, which have no folders.
                    system.makedirs(f"{root}/{name}".rpartition("/")[0], exist_ok=True)
                system.put_file(str(source), f"{root}/{name}")

    def download(self, name: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with self._request() as (system, root):
            system.get_file(f"{root}/{name}", str(target))

    def delete(self, name: str) -> None:
        """Delete a file, and the folders that this leaves empty."""
        with contextlib.suppress(Vanished), self._request() as (system, root):
            system.rm_file(f"{root}/{name}")
            if not system.async_impl:
                with contextlib.suppress(OSError):
                    while name := name.rpartition("/")[0]:
                        system.rmdir(f"{root}/{name}")

    def _list(self) -> dict[str, int]:
        with self._request() as (system, root):
            system.invalidate_cache()
            found = system.find(root, detail=True).values() if system.async_impl else _walk(system, root)
            sizes = {info["name"].removeprefix(f"{root}/"): info["size"] for info in found if info["type"] == "file"}
            if self.path:
                _refuse_dead_links(self.path)
        return {name: size for name, size in sizes.items() if name and not name.endswith("/")}  # Those mark folders.

    @contextlib.contextmanager
    def _request(self) -> Iterator[tuple[Any, str]]:
        try:
            yield self._connection
        except Exception as error:  # Each driver has errors of its own.
            kind = Vanished if isinstance(error, FileNotFoundError) else RemoteError
            raise kind(_without_credentials(f"{type(error).__name__}: {error}").rstrip(". ")) from None


def _walk(system: Any, folder: str) -> Iterator[dict[str, Any]]:
    """fsspec's own walk takes a folder that it cannot read for an empty one."""
    with contextlib.suppress(FileNotFoundError):
        for info in system.ls(folder, detail=True):
            if info["type"] == "directory" and not info["name"].endswith("/lost+found"):
                yield from _walk(system, info["name"])
            else:
                yield info


def _refuse_dead_links(folder: Path) -> None:
    """A disk that is not mounted must not pass for an empty folder."""
    for path in (folder, *folder.parents):
        if path.is_symlink() and not path.exists():
            raise OSError(f"{path} links to a place that is not there")


def _import_driver(protocol: str) -> None:
    import fsspec

    if protocol in ("s3", "s3a"):
        import_extra("s3fs", "s3", "A mirror in S3")
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        raise MissingExtra(f"A mirror at {protocol}:// needs a driver. {error}.") from None
    except ValueError:
        raise InputError(f"fsspec has no driver for {protocol}://. Give a URL such as s3://BUCKET/NAME.") from None


def _without_credentials(text: str) -> str:
    """A driver's error may quote its endpoint, a signed URL or a key."""
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(secret := value.strip()) >= 8:
            text = text.replace(secret, "***")
    return re.sub(r"\?[^\s\"']+", "?***", re.sub(r"://\S*@", "://***@", text))
