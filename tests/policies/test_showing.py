"""Seeing robot data and a policy's errors: `data show`, `eval` and the report."""

import base64
import hashlib
import json
import math
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from helpers import ROOT
from robots import demonstration, tiny_policy, write_episodes

from tokenloom import evaluate, train, write_report

MARKUP = "<img src=x>'[bold]\x1b[2J"


class Page(HTMLParser):
    """`joints` has the traces of each joint's plot, by title and by name."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.joints = [], [], {}
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if figure := dict(attributes).get("data-figure"):
            self.joints[self.texts[-1]] = {trace["name"]: trace for trace in json.loads(figure)["data"]}

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture
def faulty(tmp_path):
    """Deltas and a gripper. Episode 2 has a spike, 3 begins idle, and 4 failed."""
    rng, lines = np.random.default_rng(0), []
    for number in range(24):
        path = np.sin(np.linspace(0, 5, 41) + rng.uniform(0, 7))
        if number == 3:
            path = np.concatenate([np.full(30, path[0]), path])
        actions = np.column_stack([np.diff(path), np.where(np.arange(len(path) - 1, 0, -1) < 15, 1, -1)])
        actions[20, 0] += 50 * (number == 2)
        record = {"state": path[:-1, None].tolist(), "action": actions.tolist(), "success": number != 4}
        lines.append(json.dumps(record | {"task": MARKUP}))
    (tmp_path / "arm.jsonl").write_text("\n".join(lines))
    return tmp_path / "arm.jsonl"


def show(command, *arguments):
    status, output, error = command("data", "show", *arguments, "--json")
    assert status == 0, error
    return json.loads(output)


def test_files_a_run_and_a_store_list_all_episodes(command, episodes, policy_run):
    for source in (["--data.path", episodes], [policy_run], [policy_run / "data"]):
        shown = show(command, *source, "--split", "validation", "--count", 1)
        assert [each["split"] for each in shown["episodes"]].count("train") == 11
        assert [(each["frames"], each["tasks"]) for each in shown["episodes"]] == [(14, [])] * 12
        assert (shown["actions"], shown["states"][3], shown["cameras"]) == (["action 0", "action 1"], "state 3", [])
        assert (shown["findings"], shown["suggested_space"]) == ([], None)


def test_the_frame_rate_is_shown(command, episodes):
    flags = "--data.path", episodes, "--robot.fps", 12.5
    assert show(command, *flags)["fps"] == 12.5
    assert "frames at 12.5 fps" in command("data", "show", *flags)[1]


def test_a_run_of_the_first_release_is_shown(command):
    shown = show(command, ROOT / "tests/fixtures/version-1/policy")
    assert len(shown["episodes"]) == sum(row["examples"] for row in shown["counts"]) and shown["actions"]


def test_faults_are_listed_and_the_printed_space_trains_without_a_warning(command, faulty, tmp_path, caplog):
    flags = "--data.path", faulty, "--data.only-successes", "true"
    shown = show(command, *flags)
    by_name = sorted(shown["episodes"], key=lambda each: (len(each["name"]), each["name"]))
    assert (by_name[2]["spikes"], by_name[3]["frames"]) == ([20], 70) and by_name[3]["idle"] > 20
    assert ["failed" in each["reason"] for each in shown["left_out"]] == [True]
    assert shown["columns"][0]["max"] > 49 and len(shown["findings"]) == 2

    text = command("data", "show", *flags)[1]
    assert "and 3 more" in text and "\x1b" not in text and "[bold]" in text
    (tmp_path / "space.toml").write_text(text[text.index("# Check this space") :])
    settings = {"robot.tolerance": [], "train.steps": 2}
    train(tiny_policy(tmp_path / "plain", faulty, settings))
    assert "look like deltas" in caplog.text and 'mode = "delta"' in caplog.text
    caplog.clear()
    train(tiny_policy(tmp_path / "run", faulty, settings | {"robot.space": str(tmp_path / "space.toml")}))
    assert "look like" not in caplog.text
    assert [each.get("read_as") for each in show(command, tmp_path / "run")["columns"]] == ["delta", "level", None]


def test_the_page_plots_each_joint_and_text_stays_text(command, faulty, tmp_path):
    show(command, "--data.path", faulty, "--data.validation", 0, "--html", tmp_path / "data.html")
    page = Page(tmp_path / "data.html")
    assert list(page.joints) == ["action 0", "action 1", "state 0"]
    by_role = {name.rpartition(": ")[2]: trace for name, trace in page.joints["action 0"].items()}
    assert by_role.keys() == {"commanded", "idle", "spike"}
    assert by_role["spike"]["x"][0] == 20 and by_role["spike"]["y"][0] > 49
    assert page.texts.count(MARKUP.replace("\x1b", "\N{REPLACEMENT CHARACTER}")) == 24
    assert "img" not in [tag for tag, _ in page.tags]
    digest = base64.b64encode(hashlib.sha256(max(page.texts, key=len).encode()).digest()).decode()
    policy = next(more["content"] for _, more in page.tags if "http-equiv" in more)
    assert "default-src 'none'" in policy and f"script-src 'sha256-{digest}'" in policy


def test_eval_gives_the_error_of_each_joint(command, policy_run):
    result = evaluate(policy_run)
    assert [joint.name for joint in result.joint_errors] == ["action 0", "action 1"]
    for kind in ("error", "still"):
        squares = [getattr(joint, kind) ** 2 for joint in result.joint_errors]
        assert math.sqrt(np.mean(squares)) == pytest.approx(result.errors[f"{kind}/vector"])
    text = command("eval", policy_run)[1]
    line = next(line for line in text.splitlines() if line.startswith("action 1"))
    assert "holding still" in text and line.split()[-1] == f"{result.joint_errors[1].still:.4g}"


def test_an_angle_is_compared_the_short_way_round(tmp_path):
    angles = [(start + 0.02 * np.arange(15)[:, None]) % math.tau - math.pi for start in np.linspace(-0.2, -0.1, 6)]
    data = write_episodes(tmp_path / "turn.jsonl", [(each[:-1], each[1:]) for each in angles])
    (tmp_path / "space.toml").write_text('[[components]]\nname = "a"\ncolumns = [0]\nkind = "angle"\ntolerance = 0.01')
    settings = {"robot.tolerance": [], "robot.space": str(tmp_path / "space.toml"), "train.steps": 2}
    train(tiny_policy(tmp_path / "run", data, settings))
    result = evaluate(tmp_path / "run")
    assert result.joint_errors[0].still == pytest.approx(result.errors["still/a"])


def test_other_files_are_scored_whole_and_by_their_own_keys(command, episodes, tmp_path):
    selection = {"data.episodes": ["1-9"], "data.exclude_episodes": [8], "data.validation_episodes": [9]}
    train(tiny_policy(tmp_path / "run", episodes, selection | {"train.steps": 2}))
    rng = np.random.default_rng(1)
    usual = write_episodes(tmp_path / "usual.jsonl", [demonstration(rng) for _ in range(2)])
    (tmp_path / "other.jsonl").write_text(usual.read_text().replace('"action"', '"aim"').replace('"state"', '"seen"'))
    flags = "--data.path", tmp_path / "other.jsonl", "--data.actions", "aim", "--data.states", "seen", "--json"
    assert json.loads(command("eval", tmp_path / "run", *flags)[1])["loss"] == evaluate(tmp_path / "run", usual).loss
    assert "--data.path" in command("eval", tmp_path / "run", "--data.actions", "aim")[2]


def test_the_report_plots_predictions_over_a_held_out_episode(command, policy_run, episodes, tmp_path):
    page = Page(write_report(policy_run, tmp_path / "report.html"))
    held_out = [each["split"] for each in show(command, policy_run)["episodes"]].index("validation")
    actions = np.array(json.loads(episodes.read_text().splitlines()[held_out])["action"])
    assert list(page.joints) == ["action 0", "action 1"]
    demonstrated, predicted = (page.joints["action 1"][role] for role in ("demonstrated", "predicted"))
    assert demonstrated["y"][:-1] == pytest.approx(actions[:, 1], abs=1e-4)
    assert predicted["x"] == [*range(6), None, *range(6, 12), None, 12, 13, None]
    assert predicted["y"][:6] != demonstrated["y"][:6]


@pytest.mark.parametrize(("lost", "reason"), [("checkpoints", "checkpoint"), ("data", "token store")])
def test_the_report_says_why_it_has_no_predictions(policy_run, tmp_path, lost, reason):
    run = shutil.copytree(policy_run, tmp_path / "run")
    shutil.rmtree(run / lost)
    page = Page(write_report(run, tmp_path / "report.html"))
    assert not page.joints and any("There is no plot" in text and reason in text for text in page.texts[:-3])
