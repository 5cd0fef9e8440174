"""Unpack the released commit, and cache the inputs and the runs that it makes."""

import contextlib
import fcntl
import hashlib
import importlib.metadata
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from cases import CASES
from jobs import Job, run_jobs

COMMIT = "17df1a68d9d62f926e5b422ce5037fbe6b8a90c8"
HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
# A change to any of these files or libraries can change what the release writes, so it starts a new cache.
KEY_FILES = ("cases.py", "command.py", "inputs.py", "jobs.py", "own_parts.py", "results.py", "runs.py", "worker.py")
KEY_LIBRARIES = ("torch", "numpy", "numba", "safetensors", "tokenizers")


@contextlib.contextmanager
def locked(path):
    """Let one process at a time write `path`, so that several checkouts can share a cache."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f"{path.name}.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def unpack(cache_root):
    """Return the folder that holds the release's files, unpacking them on first use."""
    source = cache_root / f"source-{COMMIT[:7]}"
    with locked(source):
        if not source.exists():
            archive = subprocess.run(["git", "-C", ROOT, "archive", COMMIT], stdout=subprocess.PIPE)
            if archive.returncode:
                sys.exit(f"Git cannot read the released commit. In a shallow clone, run: git fetch origin {COMMIT}")
            partial = source.with_suffix(".partial")
            partial.mkdir(exist_ok=True)
            subprocess.run(["tar", "-x", "-C", partial], input=archive.stdout, check=True)
            partial.rename(source)
    return source


def cache_folder(source):
    """Runs store the absolute paths of their inputs, so the key includes the cache's own location."""
    versions = [importlib.metadata.version(name) for name in KEY_LIBRARIES]
    texts = [(HERE / name).read_text(encoding="utf-8") for name in KEY_FILES]
    key = repr([COMMIT, str(source), sys.version, versions, texts])
    return source.parent / f"runs-{hashlib.sha256(key.encode()).hexdigest()[:12]}"


def is_installed(requirement, extra_folder):
    name = re.match(r"[\w.-]+", requirement).group()
    return any(importlib.metadata.distributions(name=name, path=[*sys.path, str(extra_folder)]))


def install_missing_dependencies(source, target):
    """Install into `target` what the release needs and this environment lacks. Only the release will see it."""
    project = tomllib.loads((source / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    missing = [requirement for requirement in project["dependencies"] if not is_installed(requirement, target)]
    if missing:
        print(f"Installing for the release: {', '.join(missing)}", flush=True)
        options = ["--quiet", "--target", target, "--constraint", source / "constraints.txt"]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *missing], check=True)


def prepare(source, present_jobs):
    """Have the release make whatever `present_jobs` need that is not cached yet, and return the cache's folder."""
    cache = cache_folder(source)
    needed = [Job("inputs", "cases")]
    for job in present_jobs:
        if job.name in CASES:
            needed += [Job("reference", job.name), Job("stopped", job.name)]
        else:
            needed.append(Job("inputs", "examples"))

    with locked(cache):
        missing = [job for job in dict.fromkeys(needed) if not (job.folder(cache) / "complete").exists()]
        if not missing:
            return cache
        for job in missing:
            shutil.rmtree(job.folder(cache), ignore_errors=True)
        dependencies = cache / "dependencies"
        install_missing_dependencies(source, dependencies)
        for job, error, seconds in run_jobs(missing, [source / "src", dependencies], source, cache, cache):
            print(f"{'FAIL' if error else 'made':4} {seconds:5.1f} s  {job.action:17} {job.name}", flush=True)
            if error:
                # The checks that need this job's files fail in their turn, and the others still run.
                print(f"{'':14}The release failed: {error}\n{'':14}Its log is in {job.folder(cache)}", flush=True)
            else:
                (job.folder(cache) / "complete").touch()
    return cache
