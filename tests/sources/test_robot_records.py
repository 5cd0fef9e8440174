"""Episodes in CSV and JSON, as people, Windows and spreadsheets save them."""

import gzip
import json

import numpy as np
import pytest

from tokenloom.core.errors import InputError
from tokenloom.sources.robot.episodes import is_robot_data, read_episodes

ACTIONS = [[-0.5, 1.25], [0.75, 2]]
CSV = "time,task,action_x,action_y\n0,café,-0.5,1.25\n0.05,café,0.75,2\n"
EUROPEAN = CSV.replace(",", ";").replace(".", ",")
FRAMES = [{"time": i / 20, "task": "café", "action": action} for i, action in enumerate(ACTIONS)]
JSON = json.dumps({"fps": 20, "task": "café", "actions": ACTIONS}, indent=1, ensure_ascii=False)

SAME = {
    "plain.csv": CSV,
    "excel.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "windows.csv": CSV.encode("cp1252"),
    "unicode.tsv": CSV.replace(",", "\t").encode("utf-16"),
    "european.csv": EUROPEAN,
    "declared.csv": "sep=;\n" + EUROPEAN,
    "padded.csv": "Run 7,,,,\n\n" + CSV.replace("\n", ",\n") + ",,,,\n",
    "spaced.csv": CSV.replace(",", ", ").replace("action_", "Action "),
    "units.csv": CSV.replace("\n", "\ns,,rad,rad\n", 1),
    "typeset.csv": CSV.replace("-", "−").replace("0.75", "０．７５"),
    "pandas.csv": ',time,task,action\n0,0,café,"[-0.5, 1.25]"\n1,0.05,café,[0.75 2.  ]\n',
    "A.CSV.GZ": gzip.compress(CSV.encode()),
    "notepad.json": JSON.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell.json": JSON.encode("utf-16"),
    "frames.json": json.dumps(FRAMES),
    "frames.jsonl": "\r\n\r\n".join(map(json.dumps, FRAMES)),
    "wrapped.json": json.dumps({"robot": "arm", "frames": FRAMES}),
    "nested.json": json.dumps([frame | {"action": dict(zip("xy", frame["action"], strict=True))} for frame in FRAMES]),
}
BROKEN = {
    "blank.csv": ("episode,action_x,action_y\n7,1,2\n7,3,\n", "episode 7, frame 1, column 'action_y'.*an empty value"),
    "nan.csv": (CSV.replace("0.75", "NaN"), "frame 1, column 'action_x'.*found nan"),
    "formula.csv": (CSV.replace("-0.5", "#DIV/0!"), "frame 0, column 'action_x'.*#DIV/0!"),
    "thousands.csv": ('action_x,action_y\n"1,234",2\n', "found '1,234'"),
    "total.csv": (CSV + "Total,,0.25,3.25\n", "frame 2, column 'time'"),
    "short.csv": (CSV + "0.1,café,1\n", "line 4: expected 4 fields"),
    "joined.csv": (CSV + CSV, "frame 2: 'time' runs backwards"),
    "shuffled.csv": ("episode,action\n0,1\n1,1\n0,1\n", "episode 0 lie apart"),
    "merged-cells.csv": ("episode,action\n0,1\n,1\n", "Fill in the episode column"),
    "header.csv": ("action_x,action_y\n", "holds no frames"),
    "empty.json": ("", "holds no frames"),
    "null.json": ('{"action": [[1, 2], [3, null]]}', "frame 1, column 1 of 'action'.*an empty value"),
    "ragged.json": ('{"action": [[1, 2], [3]]}', "frame 1, 'action': expected 2 value"),
    "missing.jsonl": ('{"action": [1, 2]}\n{"done": true}', "frame 1, 'action'"),
    "cut.json": (JSON[:-5], "invalid JSON"),
}
KINDS = {
    "log.csv": ("time,pan,tilt\n0,1,2\n0.1,1,2\n", True),
    "one-column.csv": ("action\n1\n2\n", True),
    "verbs.csv": ("action,text\nrun,He ran.\n", False),
    "counts.csv": ("action_count,text\n3,He ran.\n", False),
    "years.csv": ("score,title\n3,1984\n4,2001: A Space Odyssey\n", False),
    "steps.jsonl": ('{"action": "3 steps left", "text": "Go."}', False),
    "ids.jsonl": ('{"input_ids": [1, 2], "labels": [2, 3]}', False),
    "broken.json": ("{oops", False),
    "a.txt": ("action\n1\n", False),
}


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.mark.parametrize("name", SAME)
def test_forms_of_one_episode(name, save):
    path = save(name, SAME[name])
    (episode,) = read_episodes(path)
    assert (episode.actions.tolist(), episode.states, episode.fps, episode.task) == (ACTIONS, None, 20, "café")
    assert is_robot_data(path)


@pytest.mark.parametrize("name", BROKEN)
def test_broken_files_are_named_with_the_cause(name, save):
    content, message = BROKEN[name]
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        list(read_episodes(save(name, content)))


@pytest.mark.parametrize("header", ["", "0,1\n", "pan,tilt\n"])
def test_a_table_without_usual_names_is_assumed_to_be_actions(header, save, caplog):
    (episode,) = read_episodes(save("a.csv", header + "-0.5,1.25\n0.75,2\n"))
    assert episode.actions.tolist() == ACTIONS
    assert "assuming" in caplog.text


def test_clocks_counters_and_named_states_are_not_assumed_to_be_actions(save):
    path = save("a.csv", "frame,time_ms,goal_10,goal_2,actual,reward\n0,5,1,2,3,0\n")
    (episode,) = read_episodes(path, states=["actual"])
    assert (episode.action_names, episode.state_names) == (("goal_10", "goal_2"), ("actual",))
    assert next(read_episodes(path, actions=["goal_*"])).actions.tolist() == [[2, 1]]


def test_columns_follow_the_order_of_the_first_file(save):
    save("1.csv", "action_x,action_y\n1,2\n")
    folder = save("2.csv", "Action Y,Action X\n2,1\n").parent
    assert [episode.actions.tolist() for episode in read_episodes(folder)] == [[[1, 2]]] * 2


def test_unrelated_tables_are_skipped_with_a_warning(save, caplog):
    save("calibration.csv", "offset,gain\n1,2\n")
    (episode,) = read_episodes(save("run.csv", CSV).parent)
    assert episode.actions.tolist() == ACTIONS
    assert "without actions" in caplog.text and "calibration.csv" in caplog.text


def test_an_action_in_words_is_not_dropped_silently(save, caplog):
    (episode,) = read_episodes(save("a.csv", "action_x,action_grip\n1,open\n2,closed\n"))
    assert episode.action_names == ("action_x",)
    assert "'action_grip', which is left out of the actions" in caplog.text


@pytest.mark.parametrize("times", [(0, 0.1, 0.5, 0.6), (0, 50, 100, 150), (0,)], ids=["uneven", "not-seconds", "one"])
def test_an_unclear_rate_is_not_guessed(times, save):
    assert next(read_episodes(save("a.csv", "time,action\n" + "".join(f"{t},1\n" for t in times)))).fps is None


@pytest.mark.parametrize(("stored", "fps"), [('"30"', None), ("0", None), ("30", 30), ("null", None)])
def test_a_rate_that_is_no_number_is_named(stored, fps, save, caplog):
    (episode,) = read_episodes(save("a.json", f'{{"fps": {stored}, "actions": [[1], [2]]}}'))
    assert episode.fps == fps
    assert ("--robot.fps" in caplog.text) == (stored in ('"30"', "0"))


def test_a_rate_that_is_no_number_is_named_although_the_timestamps_give_one(save, caplog):
    text = '{"fps": "30", "timestamp": [0, 0.1, 0.2], "actions": [[1], [2], [3]]}'
    (episode,) = read_episodes(save("a.json", text))
    assert episode.fps == 10 and "frame rate '30'" in caplog.text


def test_the_encoding_can_be_given(save):
    path = save("a.csv", CSV.replace("café", "взять").encode("koi8-r"))
    assert next(read_episodes(path, encoding="koi8-r")).task == "взять"
    with pytest.raises(InputError, match=r"--data\.encoding"):
        list(read_episodes(path, encoding="utf-8"))


@pytest.mark.parametrize("name", KINDS)
def test_robot_data_is_told_from_text(name, save):
    content, expected = KINDS[name]
    assert is_robot_data(save(name, content)) is expected


@pytest.mark.parametrize(("text", "expected"), [("a.txt", False), ("books/a.md", False), ("README.txt", True)])
@pytest.mark.parametrize("stray", ["npy", "csv"])
def test_stray_numbers_do_not_make_texts_robot_data(stray, text, expected, save, tmp_path):
    (tmp_path / "books").mkdir()
    save(text, "Once upon a time.")
    if stray == "npy":
        np.save(tmp_path / "numbers.npy", np.ones((3, 2)))
    else:
        save("numbers.csv", "a,b\n1,2\n")
    assert is_robot_data(tmp_path) is expected


def test_a_guess_is_reported_once(save, caplog):
    path = save("1.csv", "Run 7\n" + CSV)
    save("2.csv", CSV)
    assert is_robot_data(path) and not caplog.text
    assert len(list(read_episodes(path.parent))) == 2
    assert caplog.text.count("above the header") == 1
