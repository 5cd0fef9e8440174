import base64
import hashlib
import json
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from helpers import ROOT, contents, metrics, saved_steps, tiny
from plotly.graph_objects import Figure
from plotly.offline import get_plotlyjs

from tokenloom import load, train, write_report
from tokenloom.report.charts import downsample


class Page(HTMLParser):
    """A report, as a browser would parse it. `figures` has its Plotly figures by x axis and by title."""

    def __init__(self, runs, folder):
        super().__init__()
        self.source = write_report(runs, folder / "page.html").read_text("utf-8")
        self.tags, self.texts, self.charts, self.scripts = [], [], [], []
        self.feed(self.source)
        by_axis = json.loads(self.scripts[0], parse_constant=pytest.fail)  # Browsers refuse NaN and Infinity.
        self.figures = {axis: dict(zip(self.charts, figures, strict=True)) for axis, figures in by_axis.items()}
        headings, first_run = self.source.split("</table>")[0].split("</tr>")[:2]
        self.summary = dict(
            zip(*(re.findall("<t[hd]>(.*?)</t[hd]>", row) for row in (headings, first_run)), strict=True)
        )

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        last_tags = [tag for tag, _ in self.tags[-2:]]
        if self.cdata_elem == "script":
            self.scripts.append(text)
            return
        if last_tags == ["figcaption", "b"] and len(self.charts) < sum(tag == "figure" for tag, _ in self.tags):
            self.charts.append(text)
        self.texts.append(text.strip())

    def curves(self, title, axis="Step"):
        return [trace for trace in self.figures[axis][title]["data"] if "yaxis" not in trace]

    def events(self, kind, title="Training loss", axis="Step"):
        traces = self.figures[axis][title]["data"]
        return [x for trace in traces if trace.get("hovertemplate", "").startswith(kind) for x in trace["x"]]


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def rewrite(run, lines, name="metrics.jsonl"):
    (run / name).write_text("".join(json.dumps(line) + "\n" for line in lines))


def test_a_text_run(run, tmp_path):
    before, page, last = contents(run), Page(run, tmp_path), metrics(run)[-1]
    losses, others = ["Training loss", "Validation loss"], ["Learning rate", "Gradient norm", "Throughput"]
    assert page.charts == [*losses, "Validation bits per byte", *others]
    (training,), (baseline, validation) = map(page.curves, losses)
    assert training["y"] == baseline["y"] == pytest.approx([line["loss"] for line in metrics(run)], rel=1e-5)
    assert (validation["x"], validation["y"][-1]) == ([4, 8], pytest.approx(last["val_loss"], rel=1e-5))
    phases = "warmup to step 2, stable to step 6, decay to step 8"
    assert {"8 of 8", phases, last["samples"][0]["text"].strip()} <= set(page.texts)
    shapes = page.figures["Step"]["Learning rate"]["layout"]["shapes"]
    assert [(shape["x0"], shape["x1"]) for shape in shapes] == [(0, 2), (6, 8)]
    assert page.events("checkpoint") == saved_steps(run)
    assert not page.events("resume") and "Settings that differ" not in page.texts
    assert contents(run) == before


def test_runs_are_overlaid_with_their_differences_and_resumes(run, tmp_path, corpus):
    other = tmp_path / "other/run"
    for stop in (3, None):
        train(tiny(other, corpus, {"train.seed": 7, "stop_at": stop}))
    page = Page([run, other], tmp_path)
    differing = page.source.split("Settings that differ")[1].split("</section>")[0]
    assert re.findall(r"<tr><td>(.*?)</td>", differing) == ["train.seed"]
    assert page.events("resume") == page.events("resume", "Throughput") == [3]
    curves = page.curves("Training loss")
    assert [curve["name"] for curve in curves] == [f"{tmp_path.name}/run", "other/run"]
    assert curves[0]["marker"]["color"] != curves[1]["marker"]["color"]


def test_figures_are_valid_plotly_with_labelled_axes(run, tmp_path):
    for axis, figures in Page(run, tmp_path).figures.items():
        for figure in map(Figure, figures.values()):
            assert figure.layout.xaxis.title.text == axis and figure.layout.yaxis.title.text


def test_the_tokens_axis(run, tmp_path):
    page, tokens = Page(run, tmp_path), {line["step"]: line["tokens"] for line in metrics(run)}
    assert page.curves("Training loss", "Tokens")[0]["x"] == list(tokens.values())
    assert page.curves("Validation loss", "Tokens")[-1]["x"] == [tokens[4], tokens[8]]
    assert page.events("checkpoint", axis="Tokens") == [tokens[step] for step in saved_steps(run)]
    assert page.figures["Tokens"]["Training loss"]["layout"]["xaxis"]["range"] == [0, tokens[8]]


def test_the_parameter_count_survives_the_deletion_of_a_checkpoint(run, tmp_path):
    count = sum(parameter.numel() for parameter in load(run).model.parameters())
    shutil.rmtree(min(run.glob("checkpoints/step-*")) / "model")
    assert Page(run, tmp_path).summary["Parameters"] == f"{count:,}"
    shutil.rmtree(run / "checkpoints")
    assert "Parameters" not in Page(run, tmp_path).summary


@pytest.mark.parametrize(
    "launches, shown",
    [
        ([{"step": 0, "seconds": 3600.0}, {"step": 6, "seconds": 61.0}], "1:01:01"),
        ([{"step": 0}], "≥ 0:01:20"),
        ([{"step": 0}, {"step": 6, "seconds": 100.0}], "≥ 0:02:40"),
        ([{"step": 0}, {"step": 7}, {"step": 2, "seconds": 100.0}], "≥ 0:02:00"),  # Redone steps count only once.
    ],
)
def test_wall_time_is_a_lower_bound_unless_every_launch_recorded_it(run, tmp_path, launches, shown):
    rewrite(run, [{"step": n, "tokens": 50 * n, "tokens_per_second": 5} for n in range(1, 9)])
    rewrite(run, launches, "launches.jsonl")
    assert Page(run, tmp_path).summary["Wall time"] == shown


@pytest.mark.parametrize("name", ["gpt", "lstm", "lora", "policy"])
def test_runs_of_the_first_release_show_their_size_and_time(tmp_path, name):
    summary = Page(ROOT / "tests/fixtures/version-1" / name, tmp_path).summary
    assert int(summary["Parameters"].replace(",", "")) > 0 and summary["Wall time"].startswith("≥ ")


def test_policies_preferences_and_own_sums_have_charts(run, tmp_path):
    keys = "val_error/arm", "val_still/arm", "rollout_score", "reward_margin", "val_reward_accuracy", "entropy"
    rewrite(run, [{"step": n, "rollout_success": None} | dict.fromkeys(keys, n / 9) for n in (1, 2)])
    page = Page(run, tmp_path)
    titles = ["Validation action error: arm", "Rollout score", "Training reward margin", "Validation reward accuracy"]
    assert page.charts == [*titles, "entropy"]
    assert [curve.get("line", {}).get("dash") for curve in page.curves(titles[0])] == ["dash", None]


def test_users_text_stays_text(run, tmp_path):
    markup = '"></pre><script>alert(1)</script><img src=x>%{x}'
    rewrite(run, [{"step": 1, markup: 1.0, "samples": [{"prompt": markup, "text": f"{markup}\x1b\ud800"}]}])
    with (run / "config.toml").open("a") as file:
        file.write(f"\n[more]\nnote = '{markup}'\n")
    page = Page(run.rename(tmp_path / "<i>&amp;"), tmp_path)
    assert {markup, markup + "\N{REPLACEMENT CHARACTER}" * 2, "<i>&amp;"} <= set(page.texts)
    assert page.charts == [markup]
    assert not [tag for tag, more in page.tags if tag in ("img", "i") or {"src", "href"} & more.keys()]
    assert len(page.scripts) == 2
    # Plotly reads its own labels as HTML, and fills in templates.
    label = page.figures["Step"][markup]["layout"]["yaxis"]["title"]["text"]
    assert label == '"&gt;&lt;/pre&gt;&lt;script&gt;alert(1)&lt;/script&gt;&lt;img src=x&gt;&#37;{x}'
    assert page.curves(markup)[0]["name"] == "&lt;i&gt;&amp;amp;"


def test_the_page_holds_plotly_and_allows_no_request_and_no_other_script(run, tmp_path):
    page = Page(run, tmp_path)
    digest = base64.b64encode(hashlib.sha256(page.scripts[1].encode()).digest()).decode()
    policy = next(more["content"] for _, more in page.tags if more.get("http-equiv") == "Content-Security-Policy")
    assert page.scripts[1].startswith(get_plotlyjs())
    assert dict(directive.split() for directive in policy.split(";")) == {
        **dict.fromkeys(["default-src", "base-uri", "form-action"], "'none'"),
        "style-src": "'unsafe-inline'",
        "script-src": f"'sha256-{digest}'",
    }


@pytest.mark.parametrize("whole", [0, 1, 5])
def test_a_run_in_progress(run, tmp_path, whole):
    lines = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    (run / "metrics.jsonl").write_text("".join(lines[:whole]) + lines[whole][:20])
    page = Page(run, tmp_path)
    assert f"{whole} of 8" in page.texts and ("Training loss" in page.charts) == bool(whole)


def test_a_run_that_is_still_reading_its_data(run, tmp_path):
    for name in ("config.toml", "metrics.jsonl", "launches.jsonl"):
        (run / name).unlink()
    shutil.rmtree(run / "checkpoints")
    assert "preparing" in Page(run, tmp_path).texts


def test_a_diverged_run(run, tmp_path):
    losses = [2.0, 1e30, float("nan"), None]
    rewrite(
        run, [{"step": n, "loss": x, "lr": 0.0} | ({} if x else {"skipped": True}) for n, x in enumerate(losses, 1)]
    )
    page = Page(run, tmp_path)
    assert page.events("skipped") == [4]
    assert page.curves("Training loss")[0]["y"] == [2.0, 1e30]
    assert page.figures["Step"]["Training loss"]["layout"]["yaxis"]["type"] == "log"


def test_a_long_run_makes_a_small_page_that_keeps_its_spike(run, tmp_path):
    rewrite(run, ({"step": n, "loss": 9.0 if n == 31_337 else 2.0} for n in range(1, 50_001)))
    page = Page(run, tmp_path)
    logged = page.curves("Training loss")[0]
    assert [(x, y) for x, y in zip(logged["x"], logged["y"], strict=True) if y != 2] == [(31_337, 9)]
    assert len(page.source) - len(get_plotlyjs()) < 50_000


def test_samples_and_markers_are_bounded_too(run, tmp_path):
    samples = [{"prompt": "p", "text": "t"}]
    rewrite(run, ({"step": n, "loss": 2.0, "skipped": True, "samples": samples} for n in range(1, 5001)))
    page = Page(run, tmp_path)
    steps = re.findall(r"<td>(\d+)</td><td><pre>", page.source)
    assert (len(steps), steps[0], steps[-1]) == (12, "1", "5000") and len(page.events("skipped")) <= 1001


def test_downsampling_a_million_steps():
    points = np.column_stack([np.arange(1e6), np.ones(10**6)])
    points[[7, -2], 1] = -3, 50
    rows = downsample(points, 360)
    assert len(rows) <= 362 and (rows[0, 0], rows[-1, 0]) == (0, 999_999)
    assert rows[rows[:, 1] != 1].tolist() == [[7, -3], [999_998, 50]]


def test_the_command_needs_no_pytorch(run, tmp_path):
    code = "import sys; from tokenloom.cli.main import run; sys.exit(run(sys.argv[1:]) or 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, "report", run], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "report.html\n", "")
    assert "Plotly.newPlot" in (tmp_path / "report.html").read_text("utf-8")


def test_mistakes_are_named(run, tmp_path, command):
    for arguments, message in [
        ([tmp_path / "absent"], "not a tokenloom run"),
        ([run, "--out", run / "metrics.jsonl"], "must name an .html file"),
        ([], "at least one run"),
    ]:
        status, _, error = command("report", *arguments)
        assert status == 2 and message in error
