import shlex
import subprocess

import pytest


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("tr", ["train"]),
        ("train a.toml --train.mic", ["--train.micro-batch-size"]),
        ("codec f", ["fit"]),
        ("codec fit data --over", ["--overwrite"]),
        ("generate --prompt a f", []),  # The shell then offers files.
    ],
)
def test_bash_completes_verbs_and_flags(line, expected, command):
    words = ["tokenloom", *line.split()]
    call = f'COMP_WORDS=({shlex.join(words)}); COMP_CWORD={len(words) - 1}; _tokenloom; echo "${{COMPREPLY[@]}}"'
    done = subprocess.run(["bash"], input=command("--completion", "bash")[1] + call, capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (expected, "")
