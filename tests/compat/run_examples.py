"""Run the release's documented examples, each in its own copy of the stand-in files and runs."""

import os
import shutil
import socket
import subprocess
import sys
import time
from http.client import HTTPConnection

import documented
from command import run_command
from jobs import Job

SERVER_START_SECONDS = 180


def enter_workspace(folders):
    workspace = folders.out / "workspace"
    shutil.copytree(Job("inputs", "examples").folder(folders.cache), workspace)
    shutil.copytree(folders.source / "examples", workspace / "examples")
    os.chdir(workspace)


def run_python_page(name, folders):
    enter_workspace(folders)
    shutil.rmtree("codec")  # One page saves a codec of its own there.
    exec(compile(documented.python_pages(folders.source)[name], name, "exec"), {"__name__": "example"})


def run_command_line(name, folders):
    enter_workspace(folders)
    arguments = documented.command_lines(folders.source)[name]
    if documented.starts_afresh(arguments):
        shutil.rmtree(arguments[arguments.index("--out") + 1], ignore_errors=True)
    if arguments[0] == "serve":
        run_server(arguments)
    else:
        run_command(*arguments, *documented.extra_flags(arguments), stdin="Who are you?\n")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_healthy(port):
    connection = HTTPConnection("127.0.0.1", port, timeout=10)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


def run_server(arguments):
    """Start the server on a free loopback port, wait until it answers, and stop it."""
    port, deadline = free_port(), time.monotonic() + SERVER_START_SECONDS
    with subprocess.Popen([sys.executable, "-m", "tokenloom", *arguments, "--port", str(port)]) as server:
        try:
            while not is_healthy(port):
                assert server.poll() is None, f"The server exited with status {server.returncode}."
                assert time.monotonic() < deadline, "The server did not answer in time."
                time.sleep(0.2)
        finally:
            server.kill()
