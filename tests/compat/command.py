"""Run `python -m tokenloom` inside this process, which saves importing PyTorch for each command."""

import contextlib
import io
import runpy
import sys
from unittest import mock


def run_command(*arguments, stdin=""):
    """Return the command's standard output, or raise if it fails."""
    output, errors, status = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", ["tokenloom", *map(str, arguments)]),
        mock.patch.object(sys, "stdin", io.StringIO(stdin)),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(errors),
    ):
        try:
            runpy.run_module("tokenloom", run_name="__main__")
        except SystemExit as stop:
            status = stop.code
    print(output.getvalue(), errors.getvalue(), sep="\n")
    if status:
        raise RuntimeError(f"`tokenloom {arguments[0]}` exited with status {status}: {errors.getvalue()[-300:]}")
    return output.getvalue()
