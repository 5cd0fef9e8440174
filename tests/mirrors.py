"""Places to mirror a run to, which a test can cut off: an S3 server on loopback, and a disk that can be unmounted."""

import contextlib
import logging
import os
import socket
import threading
import urllib.request
from unittest import mock

from processes import alive, wait_until

from tokenloom.checkpoint.mirror.format import Mirror

KEY, SECRET = "dummy-access-key", "dummy-secret-key"


def mirrored_steps(url):
    """The steps of the whole checkpoints in the latest index."""
    mirror = Mirror(str(url))
    contents = mirror.read()
    return [copy.step for copy in mirror.usable(contents, contents.latest.checkpoints)] if contents.latest else []


def leftovers(url):
    """The files that belong neither to a checkpoint of the latest index, nor to one of the last two updates."""
    contents = Mirror(str(url)).read()
    named = {name for copy in contents.latest.copies for name in copy.files}
    updates = tuple(index.folder for index in contents.indexes[:2])
    return [name for name in contents.sizes if name not in named and not name.startswith(updates)]


class Bucket:
    """moto's S3 server. While it is down, it resets every connection."""

    url = "s3://bucket"

    def __init__(self):
        from moto.server import create_backend_app

        self._app, self._is_down, self._uploads_until_cut = create_backend_app("s3"), False, 0

    def __call__(self, environ, start_response):
        is_upload = environ["REQUEST_METHOD"] == "PUT" and "/checkpoints/" in environ["PATH_INFO"]
        if is_upload and self._uploads_until_cut:
            self._uploads_until_cut -= 1
            if not self._uploads_until_cut:
                assert environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]) // 2)
                self._is_down = True
        if self._is_down:
            with contextlib.suppress(OSError):
                environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
            raise ConnectionResetError
        if KEY not in environ.get("HTTP_AUTHORIZATION", KEY):  # moto takes any key. AWS quotes the wrong one.
            start_response("403 Forbidden", [("Content-Type", "application/xml")])
            key = environ["HTTP_AUTHORIZATION"].partition("Credential=")[2].partition("/")[0]
            return [f"<Error><Code>InvalidAccessKeyId</Code><Message>No key {key}.</Message></Error>".encode()]
        return self._app(environ, start_response)

    def cut(self):
        self._is_down = True

    def cut_in_upload(self, process, rng):
        """Go down halfway through the body of a checkpoint's file. False if the trainer has ended first."""
        self._uploads_until_cut = rng.randint(1, 6)
        wait_until(lambda: self._is_down or not alive(process))
        self._uploads_until_cut = 0
        return self._is_down

    def mend(self):
        self._is_down = False


@contextlib.contextmanager
def s3_bucket():
    """Start the server, and give the environment its address and dummy credentials, in place of any real ones."""
    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.s3.models import s3_backends
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)  # It would quote the rest of each body that is cut.
    server = make_server("127.0.0.1", 0, bucket := Bucket(), threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.port}"
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "FSSPEC_"))} | {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",  # Otherwise botocore's retries would hide a short outage from ours.
        "no_proxy": "127.0.0.1",
    }
    try:
        with mock.patch.dict(os.environ, variables, clear=True):
            urllib.request.build_opener().open(urllib.request.Request(f"{endpoint}/bucket", method="PUT")).close()
            yield bucket
    finally:
        server.shutdown()
        server.server_close()
        s3_backends[DEFAULT_ACCOUNT_ID]["aws"].reset()


class Disk:
    """A folder behind a link, which leads nowhere while the disk is down."""

    def __init__(self, folder):
        self._mounted, self._away, self.path = folder / "mounted", folder / "away", folder / "disk"
        self._mounted.mkdir()
        self.path.symlink_to(self._mounted)
        self.url = self.path.as_uri()

    def cut(self):
        self._mounted.rename(self._away)

    def cut_in_upload(self, process, rng):
        """Go down while a checkpoint's file is being written. False if the trainer has ended first."""
        earlier = self._partial_files()
        while alive(process):
            wait_until(lambda: self._partial_files() - earlier or not alive(process))
            process.suspend()  # So the upload cannot end between the look and the cut.
            wait_until(lambda: process.status() == "stopped" or not alive(process))
            if is_hit := bool(self._partial_files() - earlier):
                self.cut()
            process.resume()
            if is_hit:
                return True
        return False

    def mend(self):
        if self._away.exists():
            self._away.rename(self._mounted)

    def _partial_files(self):
        found = {os.path.join(folder, name) for folder, _, names in os.walk(self._mounted) for name in names}  # noqa: PTH118
        return {path for path in found if "/checkpoints/" in path and path.endswith(".partial")}
