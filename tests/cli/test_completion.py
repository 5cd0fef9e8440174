"""Completion, tried by pressing Tab in a real interactive shell."""

import contextlib
import os
import pty
import select
import shlex
import shutil
import subprocess
import sys

import pytest
from surface import command_flags

SHELLS = {"bash": ["bash", "--norc", "--noprofile"], "zsh": ["zsh", "-f"]}


@pytest.fixture(scope="module")
def scripts():
    program = [sys.executable, "-m", "tokenloom", "--completion"]
    return {shell: subprocess.check_output([*program, shell], text=True) for shell in SHELLS}


def complete_in_bash(script, line):
    words = ["tokenloom", *line.split(" ")]
    call = f'COMP_WORDS=({shlex.join(words)}); COMP_CWORD={len(words) - 1}; _tokenloom; echo "${{COMPREPLY[@]}}"'
    done = subprocess.run(["bash"], input=script + call, capture_output=True, text=True)
    assert done.stderr == ""
    return done.stdout.split()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("tr", ["train"]),
        ("--v", ["--version"]),
        ("train a.toml --train.mic", ["--train.micro-batch-size"]),
        ("codec f", ["fit"]),
        ("codec fit data --over", ["--overwrite"]),
        ("generate --prompt a f", []),  # The shell then offers files.
        ("generate ", []),
    ],
)
def test_bash_completes_commands_and_flags(line, expected, scripts):
    assert complete_in_bash(scripts["bash"], line) == expected


def test_every_recorded_flag_is_completed(scripts):
    for command, flags in command_flags().items():
        assert sorted(complete_in_bash(scripts["bash"], f"{command} --")) == sorted(flags)


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_commands_flags_and_files(shell, scripts, tmp_path):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    (tmp_path / "runs/books").mkdir(parents=True)
    (tmp_path / "my run.toml").touch()
    (tmp_path / "script").write_text(scripts[shell])
    expected = {
        "tr\t": "train",
        "codec rep\t": "codec report",
        "generate ru\tb\t--top-k": "generate runs/books/--top-k",
        "train my\t--train.compile --train.mic\t": "train my run.toml --train.compile --train.micro-batch-size",
        "train --data.path ru\tb\tx": "train --data.path runs/books/x",
        "train --nothing\t": "train --nothing",
    }
    setup = ["autoload -U compinit && compinit -u -D"] if shell == "zsh" else []
    setup += ['eval "$(cat script)"', 'tokenloom() { echo "$*" >> typed; }']
    lines = [*setup, *(f"tokenloom {keys}" for keys in expected), "exit"]

    keyboard, terminal = pty.openpty()
    environment = os.environ | {"HOME": str(tmp_path), "TERM": "xterm", "INPUTRC": os.devnull}
    streams = {"stdin": terminal, "stdout": terminal, "stderr": terminal}
    with subprocess.Popen(SHELLS[shell], cwd=tmp_path, env=environment, start_new_session=True, **streams) as process:
        os.write(keyboard, "".join(f"{line}\n" for line in lines).encode())
        os.close(terminal)
        # Drain the screen, or the shell would block. Linux reports the end of a terminal as an error.
        with contextlib.suppress(OSError):
            while select.select([keyboard], [], [], 60)[0] and os.read(keyboard, 4096):
                pass
        process.kill()
    os.close(keyboard)
    assert (tmp_path / "typed").read_text().splitlines() == list(expected.values())
