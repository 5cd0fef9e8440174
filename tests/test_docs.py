"""The manual's Python examples run, and its links and its generated page are current."""

import re
import runpy
import shutil

import pytest
from helpers import ROOT

import tokenloom
import tokenloom.actions

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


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
