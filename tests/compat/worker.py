"""The subprocess that runs one side's jobs. It reports each as a line of JSON, and logs to the job's folder."""

import faulthandler
import importlib
import json
import os
import sys
import traceback
from pathlib import Path

from jobs import Folders, Job

JOB_SECONDS = 600
# Each action is a function of a name and the `Folders`. It is imported late, so that an import error fails one job.
ACTIONS = {
    "inputs": ("inputs", "write_inputs"),
    "reference": ("runs", "train_unbroken"),
    "stopped": ("runs", "train_halfway"),
    "resume": ("runs", "resume"),
    "resume-by-command": ("runs", "resume_by_command"),
    "fresh": ("runs", "train_as_released"),
    "python": ("run_examples", "run_python_page"),
    "command": ("run_examples", "run_command_line"),
}


def check_imports(src):
    """An editable install of another checkout must not stand in for the side that is being tested."""
    importlib.import_module("tokenloom")
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "tokenloom" and getattr(module, "__file__", None):
            assert Path(module.__file__).is_relative_to(src), f"{name} came from {module.__file__}, not from {src}."


def redirect_output(path):
    """Redirect the file descriptors, so that the output of child processes goes to the log too."""
    with path.open("w") as log:
        for stream in (sys.__stdout__, sys.__stderr__):
            stream.flush()
            os.dup2(log.fileno(), stream.fileno())


def run_job(job, src, folders):
    """Return None, or a line that says why the job failed."""
    folders.out.mkdir(parents=True)
    redirect_output(folders.out / "log.txt")
    faulthandler.dump_traceback_later(JOB_SECONDS, exit=True)
    try:
        check_imports(src)
        module, function = ACTIONS[job.action]
        getattr(importlib.import_module(module), function)(job.name, folders)
        check_imports(src)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
    return None


def main():
    src, source, cache, out_root = map(Path, sys.argv[1:5])
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as reports:
        for action, name in json.loads(sys.argv[5]):
            job = Job(action, name)
            error = run_job(job, src, Folders(source, cache, job.folder(out_root)))
            print(json.dumps({"error": error}), file=reports, flush=True)


if __name__ == "__main__":
    main()
