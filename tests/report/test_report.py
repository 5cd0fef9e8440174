import json
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from helpers import contents, metrics, saved_steps, tiny

from tokenloom import train, write_report
from tokenloom.report.svg import downsample


class Page(HTMLParser):
    def __init__(self, runs, folder):
        super().__init__()
        self.source, self.tags, self.texts = write_report(runs, folder / "page.html").read_text("utf-8"), [], []
        self.feed(self.source)
        self.charts = [attributes["aria-label"] for tag, attributes in self.tags if tag == "svg"]

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def rewrite(run, lines):
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def test_a_text_run(run, tmp_path):
    before, page, last = contents(run), Page(run, tmp_path), metrics(run)[-1]
    assert page.charts == ["Loss", "Bits per byte", "Learning rate", "Gradient norm", "Throughput"]
    assert f"run, val_loss: {last['val_loss']:.5g} at step 8" in page.texts
    assert {"8 of 8", "warmup", "stable", "decay", last["samples"][0]["text"]} <= set(page.texts)
    assert [int(step) for step in re.findall(r"checkpoint at step (\d+)", page.source)] == saved_steps(run)
    assert "resume at" not in page.source and "Settings that differ" not in page.texts
    assert contents(run) == before


def test_runs_are_overlaid_with_their_differences_and_resumes(run, tmp_path, corpus):
    other = tmp_path / "other/run"
    for stop in (3, None):
        train(tiny(other, corpus, {"train.seed": 7, "stop_at": stop}))
    page = Page([run, other], tmp_path)
    differing = page.source.split("Settings that differ")[1].split("</section>")[0]
    assert re.findall(r"<tr><td>(.*?)</td>", differing) == ["train.seed"]
    assert {"resume at step 3", "other/run, loss", f"{tmp_path.name}/run, loss"} <= set(page.texts)


def test_policies_preferences_and_own_sums_have_charts(run, tmp_path):
    keys = "val_error/arm", "val_still/arm", "rollout_score", "reward_margin", "val_reward_accuracy", "entropy"
    rewrite(run, [{"step": n, "rollout_success": None} | dict.fromkeys(keys, n / 9) for n in (1, 2)])
    page = Page(run, tmp_path)
    assert page.charts == ["Error: arm", "Rollout score", "Reward margin", "Reward accuracy", "entropy"]
    assert "run, val_still/arm" in page.texts


def test_users_text_stays_text(run, tmp_path):
    markup = '"></pre><script>alert(1)</script><img src=x>'
    rewrite(run, [{"step": 1, markup: 1.0, "samples": [{"prompt": markup, "text": f"{markup}\x1b\ud800"}]}])
    with (run / "config.toml").open("a") as file:
        file.write(f"\n[more]\nnote = '{markup}'\n")
    page = Page(run.rename(tmp_path / "<i>&amp;"), tmp_path)
    assert {markup, markup + "\N{REPLACEMENT CHARACTER}" * 2, "<i>&amp;"} <= set(page.texts)
    assert page.charts == [markup]
    assert not [tag for tag, more in page.tags if tag in ("script", "img", "i") or {"src", "href"} & more.keys()]
    assert any(more.get("content", "").startswith("default-src 'none'") for _, more in page.tags)


@pytest.mark.parametrize("whole", [0, 1, 5])
def test_a_run_in_progress(run, tmp_path, whole):
    lines = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    (run / "metrics.jsonl").write_text("".join(lines[:whole]) + lines[whole][:20])
    page = Page(run, tmp_path)
    assert f"{whole} of 8" in page.texts and ("Loss" in page.charts) == bool(whole)


def test_a_run_that_is_still_reading_its_data(run, tmp_path):
    for name in ("config.toml", "metrics.jsonl", "launches.jsonl"):
        (run / name).unlink()
    assert "preparing" in Page(run, tmp_path).texts


def test_a_diverged_run(run, tmp_path):
    losses = [2.0, 1e30, float("nan"), None]
    rewrite(
        run, [{"step": n, "loss": x, "lr": 0.0} | ({} if x else {"skipped": True}) for n, x in enumerate(losses, 1)]
    )
    page = Page(run, tmp_path)
    assert "skipped at step 4" in page.texts
    assert not re.search("nan|inf", "".join(more.get("points", "") for _, more in page.tags))


def test_a_long_run_makes_a_small_page_that_keeps_its_spike(run, tmp_path):
    rewrite(run, ({"step": n, "loss": 9.0 if n == 31_337 else 2.0} for n in range(1, 50_001)))
    page = Page(run, tmp_path)
    band = next(more["points"] for tag, more in page.tags if tag == "polygon")
    heights = [float(point.split(",")[1]) for point in band.split()]
    assert len(page.source) < 50_000 and heights.count(min(heights)) == 1 and max(heights) - min(heights) > 200


def test_downsampling_a_million_steps():
    points = np.column_stack([np.arange(1e6), np.ones(10**6)])
    points[[7, -1], 1] = -3, 50
    rows = downsample(points, 360)
    assert (len(rows), rows[0, 2], rows[-1, 3], rows[100, 1]) == (360, -3, 50, 1)


def test_the_command_needs_no_pytorch(run, tmp_path):
    code = "import sys; from tokenloom.cli.main import run; sys.exit(run(sys.argv[1:]) or 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, "report", run], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "report.html\n", "")
    assert "<svg" in (tmp_path / "report.html").read_text("utf-8")


def test_mistakes_are_named(run, tmp_path, command):
    for arguments, message in [
        ([tmp_path / "absent"], "not a tokenloom run"),
        ([run, "--out", run / "metrics.jsonl"], "must name an .html file"),
        ([], "at least one run"),
    ]:
        status, _, error = command("report", *arguments)
        assert status == 2 and message in error
