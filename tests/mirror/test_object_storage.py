"""Mirrors at URLs: drivers, credentials, and an S3 server on loopback."""

import shutil
import socket
import sys
import time
import traceback

import pytest
from chaos import VARIANTS
from helpers import contents, flags, outcome, saved_steps, tiny
from mirror_chaos import SETTINGS, mirror_chaos, run_to_end, started, whole_outcome
from mirrors import KEY, SECRET, leftovers, mirrored_steps, s3_bucket
from processes import running, wait_until

from tokenloom import InputError, train
from tokenloom.storage.remote import Remote, RemoteError

URL = "s3://bucket/runs/one"


@pytest.fixture
def bucket():
    with s3_bucket() as server:
        yield server


def test_a_run_goes_on_from_s3_and_stores_no_credential(bucket, tmp_path, corpus, finished_run, caplog):
    train(tiny(tmp_path / "first", corpus, {"checkpoint.mirror": URL, "stop_at": 3}))
    train(tiny(tmp_path / "second", corpus, {"checkpoint.mirror": URL}))
    assert "Resuming from step 3" in caplog.text and outcome(tmp_path / "second") == outcome(finished_run)
    assert mirrored_steps(URL) == saved_steps(tmp_path / "second") and not leftovers(URL)
    everything = b"".join([*contents(tmp_path).values(), caplog.text.encode()])
    assert KEY.encode() not in everything and SECRET.encode() not in everything


def test_any_driver_of_fsspec_will_do(finished_run, tmp_path, command):
    run, url = shutil.copytree(finished_run, tmp_path / "run"), f"memory://{tmp_path.name}"
    assert command("train", "--out", run, "--workers", 1, "--checkpoint.mirror", url)[0] == 0
    assert command("download", url, tmp_path / "copy")[0] == 0
    assert outcome(tmp_path / "copy") == outcome(run) and not leftovers(url)


@pytest.mark.parametrize("fault", ["wrong key", "no key", "no bucket"])
def test_a_bucket_that_cannot_be_read_is_not_taken_for_empty(fault, bucket, tmp_path, corpus, command, monkeypatch):
    url = "s3://absent/run" if fault == "no bucket" else URL
    if fault == "wrong key":
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "hunter2hunter2")
    if fault == "no key":
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    status, _, error = command(*flags(tmp_path / "run", corpus, {"checkpoint.mirror": url}))
    assert status == 1 and "nothing was started" in error and "hunter2" not in error
    assert not (tmp_path / "run").exists()


def test_an_error_that_quotes_a_url_hides_its_secrets(monkeypatch):
    def fail(*_, **__):
        raise ValueError('Could not connect to "https://me:hun/ter2@host/run?sig=hunter2".')

    monkeypatch.setattr("fsspec.implementations.memory.MemoryFileSystem.ls", fail)
    with pytest.raises(RemoteError) as caught:
        Remote("memory://run").sizes()
    assert str(caught.value) == 'ValueError: Could not connect to "https://***@host/run?***"'
    assert "ter2" not in "".join(traceback.format_exception(caught.value))


def test_a_server_that_hangs_is_given_up_on(bucket, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        remote = Remote(URL)
        remote._connection[0].connect()
        with pytest.raises(RemoteError, match=r"no answer in 0\.1 s"):
            remote.sizes(0.1)


@pytest.mark.parametrize(
    "url",
    [
        "s3://me:hunter2@bucket/run",
        "s3://me:hun/hunter2@bucket/run",
        "s3://hunter2@bucket/run",
        "s3://bucket/run?X-Amz-Signature=hunter2",
        "s3:/me:hunter2@bucket/run",
        "simplecache::s3://me:hunter2@bucket/run",
        "me:hunter2@host:/mirror",
        "file:///mirror?token=hunter2",
    ],
)
def test_a_url_with_credentials_is_refused_unseen(url, bucket, tmp_path, corpus, command):
    (settings := tmp_path / "settings.toml").write_text(f'[checkpoint]\nmirror = "{url}"')
    for arguments in (
        flags(tmp_path / "run", corpus, {"checkpoint.mirror": url}),
        ["train", "--out", tmp_path / "run", "--checkpoint.mirror", url],
        ["train", settings],
        ["download", url, tmp_path / "run"],
    ):
        status, shown, error = command(*arguments)
        assert status == 2 and "AWS_ACCESS_KEY_ID" in error and "hunter2" not in shown + error
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("url", "message"),
    [
        (URL, r'needs s3fs. Run: pip install "tokenloom\[s3\]"'),
        ("gs://bucket/run", "install gcsfs"),
        ("s4://bucket/run", "no driver for s4://"),
        ("s3:/bucket/run", "s3://BUCKET/NAME"),
        ("http://127.0.0.1/bucket", "AWS_ENDPOINT_URL"),
    ],
)
def test_a_missing_driver_is_named(url, message, monkeypatch):
    for driver in ("s3fs", "gcsfs"):
        monkeypatch.setitem(sys.modules, driver, None)
    with pytest.raises(InputError, match=message):
        Remote(url)  # It connects only when it is used.


@pytest.mark.slow
def test_under_torchrun_rank_0_alone_uses_the_mirror(bucket, tmp_path, corpus, finished_run):
    for name, changes in (("first", {"stop_at": 3}), ("second", {})):
        command = flags(tmp_path / name, corpus, {"checkpoint.mirror": URL, "workers": None} | changes)
        launcher = "--nproc-per-node", 2, "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"
        launcher += "--local-addr", "127.0.0.1", "-m", "tokenloom"
        with running(tmp_path / "log", *launcher, *command, module="torch.distributed.run") as process:
            assert process.wait(300) == 0, (tmp_path / "log").read_text()
        assert (tmp_path / "log").read_text().count("The mirror holds step") == 1
    assert "Resuming from step 3" in (tmp_path / "log").read_text()
    assert outcome(tmp_path / "second") == outcome(finished_run)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["s3", "file"])
def test_two_live_machines_share_a_mirror(kind, bucket, tmp_path, corpus):
    url = URL if kind == "s3" else (tmp_path / "mirror").as_uri()
    settings = {"train.steps": 100, "validation.every": 10, "checkpoint.every": 2, "checkpoint.keep": 2}
    old, new = (flags(tmp_path / name, corpus, settings | {"checkpoint.mirror": url}) for name in ("old", "new"))
    with started(tmp_path / "old.log", old, 0.15) as (_, first):
        wait_until(lambda: time.sleep(0.1) or mirrored_steps(url))
        run_to_end(tmp_path / "new.log", new)
        first.join(300)
    assert first.exitcode == 0 and "Restored step" in (tmp_path / "new.log").read_text()
    assert "NOT complete" not in (tmp_path / "old.log").read_text() + (tmp_path / "new.log").read_text()
    run_to_end(tmp_path / "log", ["download", url, tmp_path / "copy"])
    assert whole_outcome(tmp_path / "copy") == whole_outcome(tmp_path / "old") == whole_outcome(tmp_path / "new")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["s3", "file"])
def test_chaos(kind, tmp_path):
    hits, evidence = mirror_chaos(tmp_path, kind, 8, 1, VARIANTS, SETTINGS | {"train.steps": 80})
    assert sum(hits.values()) == 8
    assert evidence["cuts inside a checkpoint's file"] and evidence["empty folders resumed from the mirror"]
