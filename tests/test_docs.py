"""The manual's Python examples run, and its links and its generated page are current."""

import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
from helpers import ROOT, tiny
from robots import reaching, tiny_policy

import tokenloom
import tokenloom.actions

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch, corpus, finished_run):
    shutil.copytree(corpus.parent, tmp_path / "books")
    shutil.copytree(finished_run, tmp_path / "runs/books")
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(examples(page)), str(page), "exec"), {"__name__": "example"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target


def test_the_settings_page_is_current():
    assert (ROOT / "docs/settings.md").read_text(encoding="utf-8") == runpy.run_path(ROOT / "docs/settings.py")[
        "page"
    ]()


PUBLIC = {name: package for package in (tokenloom, tokenloom.actions) for name in package.__all__}


@pytest.mark.parametrize("name", PUBLIC)
def test_each_public_name_has_a_docstring_and_a_page(name):
    assert getattr(PUBLIC[name], name).__doc__
    assert any(re.search(rf"\b{name}\b", page.read_text(encoding="utf-8")) for page in PAGES)


def files_named_under(heading):
    section = (ROOT / "docs/architecture.md").read_text(encoding="utf-8").split(f"## {heading}")[1].split("\n## ")[0]
    rows = "".join(line for line in section.splitlines() if line.startswith("|"))
    return set(re.findall(r"`([\w/]+\.py)`", rows))


def files_crossed_by(function):
    """The source files in which `function` calls a named function. Merely importing a file does not count."""
    crossed, package = set(), Path(tokenloom.__file__).parent
    sys.setprofile(lambda frame, *_: crossed.add(frame.f_code.co_filename) if frame.f_code.co_name[0] != "<" else None)
    try:
        function()
    finally:
        sys.setprofile(None)
    return {Path(name).relative_to(package).as_posix() for name in crossed if Path(name).is_relative_to(package)}


def test_a_batch_crosses_the_files_that_the_architecture_names(tmp_path, corpus):
    named = files_named_under("From a batch to its gradient")
    config = tiny(tmp_path / "run", corpus, {"train.steps": 3, "workers": 2})
    assert named and not named - files_crossed_by(lambda: tokenloom.train(config))


def test_an_observation_crosses_the_files_that_the_architecture_names(tmp_path):
    named = files_named_under("From an observation to its action")
    tokenloom.train(tiny_policy(tmp_path / "run", reaching(tmp_path / "reach.jsonl", 4), {"train.steps": 3}))
    policy = tokenloom.load(tmp_path / "run")
    assert named and not named - files_crossed_by(lambda: policy.act({"state": [0.1, 0.2, 0.5, -0.5]}))
