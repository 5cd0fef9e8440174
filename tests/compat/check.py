"""Check this checkout against the released commit: python tests/compat/check.py [NAME ...]

There are three checks:

  resume    A run that the release stopped halfway is finished to the bytes of the release's unbroken run.
  fresh     A run that this checkout trains from scratch has those bytes too, given the release's defaults.
  examples  The Python blocks, command lines and settings files that the release documents still run.
"""

import argparse
import fnmatch
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import documented
import release
from cases import CASES
from compare import first_difference
from jobs import Job, run_jobs

CHECKS = ("resume", "fresh", "examples")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="Select cases and examples by name or by glob.")
    parser.add_argument("--check", action="append", choices=CHECKS, help="Run only this check. It may be repeated.")
    parser.add_argument("--list", action="store_true", help="List the selected checks instead of running them.")
    parser.add_argument(
        "--cache",
        type=Path,
        default=os.environ.get("TOKENLOOM_COMPAT_CACHE") or release.ROOT / "build/compat",
        help="Keep the release and its runs in this folder, which checkouts may share. "
        "Default: $TOKENLOOM_COMPAT_CACHE, or build/compat.",
    )
    return parser.parse_args()


def all_jobs(source):
    """Yield each job for the present code, with the check that it belongs to."""
    for name, case in CASES.items():
        yield "resume", Job("resume", name)
        if case.also_by_command:
            yield "resume", Job("resume-by-command", name)
        if not case.is_corrected:
            yield "fresh", Job("fresh", name)
    for name in documented.python_pages(source):
        yield "examples", Job("python", name)
    for name in documented.command_lines(source):
        yield "examples", Job("command", name)


def select_jobs(source, checks, patterns):
    jobs = [job for check, job in all_jobs(source) if check in checks]
    for pattern in patterns:
        if not any(fnmatch.fnmatchcase(job.name, pattern) for job in jobs):
            sys.exit(f"Nothing is named {pattern!r}. --list shows the names.")
    return [job for job in jobs if any(fnmatch.fnmatchcase(job.name, pattern) for pattern in patterns or ["*"])]


def describe(job, source):
    line = f"{job.action:17} {job.name}"
    if job.action == "command":
        line += f"  {documented.describe(documented.command_lines(source)[job.name])}"
    return line


def check_present(jobs, source, cache, scratch):
    """Run the jobs on this checkout, print a line for each, and return how many failed."""
    failures = 0
    for job, error, seconds in run_jobs(jobs, [release.ROOT / "src"], source, cache, scratch):
        if not error and job.name in CASES:
            ignored = [] if job.action == "fresh" or CASES[job.name].reuses_store else ["store.json"]
            ignored += CASES[job.name].corrected_metrics
            error = first_difference(Job("reference", job.name).folder(cache), job.folder(scratch), ignored)
        print(f"{'FAIL' if error else 'ok':4} {seconds:5.1f} s  {describe(job, source)}", flush=True)
        if error:
            failures += 1
            print(f"{'':14}{error}\n{'':14}Its files and its log are in {job.folder(scratch)}", flush=True)
        else:
            shutil.rmtree(job.folder(scratch))
    return failures


def main():
    arguments = parse_arguments()
    started = time.monotonic()
    source = release.unpack(arguments.cache.expanduser().resolve())
    jobs = select_jobs(source, arguments.check or CHECKS, arguments.names)
    if arguments.list:
        print("\n".join(describe(job, source) for job in jobs))
        return 0

    cache = release.prepare(source, jobs)
    scratch = Path(tempfile.mkdtemp(prefix="tokenloom-compat-")).resolve()
    print(f"Checking {release.ROOT} against {release.COMMIT[:7]}, whose runs are in {cache}", flush=True)
    failures = check_present(jobs, source, cache, scratch)
    print(f"{len(jobs) - failures} passed and {failures} failed in {time.monotonic() - started:.0f} s.")
    if not failures:
        shutil.rmtree(scratch)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
