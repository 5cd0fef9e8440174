"""Install tokenloom as a user does, in new environments outside the checkout, and run real jobs there.

  wheel    the built wheel, with no extras: the text job and the robot job
  git      the same from a local git URL, which installs the last commit
  EXTRA    one extra from that URL, and the feature that it adds
  lowest   the lowest versions that pyproject.toml allows: the build, both jobs, and then every extra

Nothing but PyTorch is pinned, except in `lowest`. Run that one on the oldest Python that tokenloom supports, since old
releases have no wheels for a new one.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
JOBS = Path(__file__).with_name("jobs.py")
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
OPTIONAL = PYPROJECT["project"]["optional-dependencies"]
EXTRAS = [name for name in OPTIONAL if name != "dev"]  # `make install` and `make test` cover that one.
CASES = ["wheel", "git", *EXTRAS, "lowest"]
MAIN_JOBS = ["text", "policy"]


class Environment:
    """A virtual environment in `folder`, which is also where its commands run."""

    def __init__(self, folder, torch, with_pip=False):
        self.folder, self.torch = folder, torch
        venv.create(folder / "env", symlinks=True, with_pip=with_pip)
        self.python = folder / "env/bin/python"
        self.packages = next(folder.glob("env/lib/python*/site-packages"))

    def run(self, *arguments):
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        variables["PATH"] = os.pathsep.join([str(self.python.parent), variables["PATH"]])
        subprocess.run([self.python, *arguments], cwd=self.folder, env=variables, check=True)

    def install(self, *requirements):
        self.run("-m", "pip", "install", "--quiet", "--no-compile", f"torch=={self.torch}", *requirements)

    def build_wheel(self, *options):
        self.run("-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", "dist", *options, ROOT)
        return next(self.folder.glob("dist/*.whl"))


def tested_torch():
    constraints = (ROOT / "constraints.txt").read_text(encoding="utf-8")
    return re.search(r"^torch==(\S+)", constraints, re.MULTILINE)[1]


def lowest_pins(requirements):
    """Turn each `name>=1.2,<2` into `name==1.2`. A lower bound must therefore be a release that exists."""
    pins = []
    for requirement in requirements:
        match = re.fullmatch(r"([^<>=]+)>=([^,]+),[^;]*<[^;]+(;.*)?", requirement)
        if not match:
            sys.exit(f"Write {requirement!r} in pyproject.toml as NAME>=LOWEST,<CAP.")
        name, version, marker = match.groups(default="")
        if name != "torch":  # --torch chooses it, as each version is a download of gigabytes.
            pins.append(f"{name}=={version}{marker}")
    return pins


def git_url():
    def git(*arguments):
        return subprocess.check_output(["git", "-C", ROOT, *arguments], text=True).strip()

    if git("status", "--porcelain", "--", "src", "pyproject.toml"):
        print("The git URL installs the last commit, without your uncommitted changes.", flush=True)
    # Older versions of pip refuse `name[extra] @ URL` when the URL has no host.
    url = ROOT.as_uri().replace("file://", "file://localhost", 1)
    return f"git+{url}@{git('rev-parse', 'HEAD')}"


def check_lowest(environment):
    environment.install(*lowest_pins(PYPROJECT["build-system"]["requires"]))
    wheel = environment.build_wheel("--no-build-isolation")
    environment.install(wheel, *lowest_pins(PYPROJECT["project"]["dependencies"]))
    environment.run(JOBS, *MAIN_JOBS)

    # An extra may need a newer version of a core dependency, so those pins are not repeated.
    requirements = [requirement for extra in EXTRAS for requirement in OPTIONAL[extra]]
    environment.install(f"{wheel}[{','.join(EXTRAS)}]", *lowest_pins(requirements))
    environment.run(JOBS, *EXTRAS)


def check(case, environment):
    if case == "wheel":
        environment.install(environment.build_wheel())
        environment.run(JOBS, *MAIN_JOBS)
    elif case == "git":
        environment.install(git_url())
        environment.run(JOBS, *MAIN_JOBS)
    elif case == "lowest":
        check_lowest(environment)
    else:
        environment.install(f"tokenloom[{case}] @ {git_url()}")
        environment.run(JOBS, case)


def check_all(cases, scratch, torch):
    """Return the cases that failed. PyTorch is installed once, and each case starts from hard links to its files."""
    base = Environment(scratch / "pytorch", torch, with_pip=True)
    base.install()
    base.run("-W", "ignore", "-c", "import torch")  # This writes its bytecode, for every case to share.

    failed = []
    for case in cases:
        print(f"== {case}", flush=True)
        start = time.monotonic()
        environment = Environment(scratch / case, torch)
        shutil.copytree(base.packages, environment.packages, copy_function=os.link, dirs_exist_ok=True)
        try:
            check(case, environment)
        except subprocess.CalledProcessError:  # The command has printed its own error.
            failed.append(case)
        result = "FAILED" if case in failed else "passed"
        print(f"== {case} {result} in {time.monotonic() - start:.0f} s", flush=True)
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--torch", default=tested_torch(), help="the version of PyTorch (default: %(default)s)")
    parser.add_argument("--keep", action="store_true", help="keep the environments and the runs, to look into them")
    options = parser.parse_args()
    for case in options.cases:
        if case not in CASES:
            parser.error(f"there is no case {case!r}; choose from {', '.join(CASES)}")
    for requirements in (
        PYPROJECT["build-system"]["requires"],
        PYPROJECT["project"]["dependencies"],
        *OPTIONAL.values(),
    ):
        lowest_pins(requirements)  # It refuses a requirement that lacks a bound, so CI does too.
    if data := os.environ.get("TOKENLOOM_DATA"):
        os.environ["TOKENLOOM_DATA"] = str(Path(data).resolve())  # The jobs run in another folder.

    scratch = Path(tempfile.mkdtemp(prefix="tokenloom-install-"))
    try:
        failed = check_all(dict.fromkeys(options.cases or CASES), scratch, options.torch)
    finally:
        if options.keep:
            print(f"The environments are in {scratch}.")
        else:
            shutil.rmtree(scratch)
    if failed:
        sys.exit(f"These cases failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
