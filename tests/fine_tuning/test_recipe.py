"""The recipe in the manual runs as it is written, and gives the answers that it shows."""

import io
import re
import shlex
import subprocess
import sys

import pytest
from helpers import ROOT

from tokenloom import load


@pytest.mark.slow
def test_pretraining_sft_and_dpo_with_their_defaults_end_in_a_chat(tmp_path, monkeypatch, command):
    page = (ROOT / "docs/recipe.md").read_text()
    make_data, *stages, chat = map(shlex.split, re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1].splitlines())
    after_sft, after_dpo = re.findall(r"\| `(.*)` \|", page)
    monkeypatch.chdir(tmp_path)
    subprocess.run([sys.executable, ROOT / make_data[1], *make_data[2:]], check=True)
    for _, *words in stages:
        assert command(*words, "--workers", 1, "--device", "cpu")[0] == 0

    _, question, _, _, *words = chat
    assert load("runs/sft").chat([{"role": "user", "content": question}], temperature=0) == after_sft
    monkeypatch.setattr("sys.stdin", io.StringIO(question))
    assert command(*words)[1] == after_dpo + "\n"
