"""What `fit` takes and refuses, what it leaves behind, refitting, and the report."""

import copy
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from actions.oracle import DELTA, HORIZON, SPACES, VECTOR, at_rest, errors, fit, fitted, records, round_trip, walk

from tokenloom.actions import ActionCodec, ActionSpace
from tokenloom.actions.fit import cache as staging
from tokenloom.core.errors import InputError

JOINTS, LIBERO = ActionSpace.preset("joints7_absolute_gripper"), SPACES["libero"]
STILL, ORIGIN = np.zeros((5, 3)), np.zeros(3)


def routed(space, fps=20, **options):
    return [record | {"action_space": space, "fps": fps} for record in records(space, **options)]


@pytest.fixture(scope="module")
def mixed():
    data = routed(JOINTS, 30) + routed(LIBERO) + routed(SPACES["six of seven"], 10, count=2)
    return ActionCodec.fit(data, horizon=HORIZON, vocab_size={"joints": 100, "eef": 150})


def test_every_form_of_the_same_data_gives_the_same_codec():
    batch = np.array([walk(DELTA, 30, seed) for seed in range(4)])

    def one_buffer():
        buffer = np.empty((30, 3))
        for episode in batch:
            buffer[:] = episode
            yield buffer

    forms = [list(batch), batch.tolist(), iter(batch), one_buffer(), {"actions": batch}, [batch[:3], batch[3]]]
    assert {fit(form, DELTA).fingerprint for form in forms} == {fit(batch, DELTA).fingerprint}
    alone = [batch[0], batch[0].tolist(), batch[:1], {"actions": batch[0]}]
    assert len({fit(form, DELTA).fingerprint for form in alone} - {fit(batch, DELTA).fingerprint}) == 1


def test_padding_is_not_fitted():
    episodes, padded = [walk(DELTA, frames, frames) for frames in (30, 1, 17)], np.full((3, 30, 3), np.nan)
    for row, episode in zip(padded, episodes, strict=True):
        row[: len(episode)] = episode
    codec, plain = fit({"actions": padded, "lengths": [30, 1, 17]}, DELTA), fit(episodes, DELTA)
    assert (codec.fingerprint, codec.report, codec.report.frames) == (plain.fingerprint, plain.report, 48)


def test_chunks_do_not_cross_episodes():
    poses = [{"actions": np.full((24, 3), 0.1 * n), "current_state": np.full(3, 0.1 * n)} for n in range(9)]
    codec = fit(poses)
    assert codec.fingerprint == fit(np.zeros((9, 24, 3)), current_state=ORIGIN).fingerprint
    assert codec.report.profiles[0].tokens_per_chunk == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fps": 20}, "fps is given twice"),
        ({"action_space": VECTOR}, "action_space is given twice"),
        ({"curent_state": ORIGIN}, "no field 'curent_state'. Did you mean current_state"),
        ({"actions": None}, "no actions"),
        ({"actions": STILL[:0]}, "is empty"),
        ({"actions": STILL[:, :2]}, r"shape \(5, 2\)"),
        ({"actions": [["a", "b", "c"]]}, "numbers"),
        ({"actions": [[0, 0, 0], [0, 0, np.nan]]}, "frame 1, column 2: nan"),
        ({"actions": [[0, 0, 0], [0, 1e30, 0]]}, "frame 1, column 1.*units"),
        ({"current_state": None}, "needs current_state"),
        ({"current_state": [0, 0]}, "current_state has the shape"),
        ({"current_state": [0, np.nan, 0]}, "current_state, column 1"),
        ({"previous_first_order": ORIGIN}, "takes no previous_first_order"),
        ({"lengths": [6]}, "lengths holds 6"),
        ({"lengths": [0]}, "is empty"),
        ({"lengths": [1, 2]}, "one integer for each"),
    ],
)
def test_a_bad_record_is_named_and_the_cache_removed(change, message, tmp_path):
    good = {"actions": STILL, "current_state": ORIGIN}
    with pytest.raises(InputError, match=f"^Episode 2.*{message}"):
        fit([good, good, good | change, good], work_dir=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([], {}, "no data"),
        (iter(()), {}, "no data"),
        ("a/folder", {}, "read_episodes"),
        (STILL, {"current_state": ORIGIN}, "Episode 0.*takes no current_state"),
        (STILL, {"space": DELTA.with_order(2)}, "Episode 0.*needs previous_first_order"),
        (STILL, {"space": None}, "Episode 0.*no action space"),
        (STILL, {"fsp": 20}, "no field 'fsp'"),
        (STILL, {"fps": 0}, "Episode 0.*fps"),
        (STILL, {"fps": None, "rate": 10}, "Episode 0.*needs the data's fps"),
        (STILL, {"fps": None, "space": ActionSpace.vector(3, "velocity", tolerance=1)}, "Episode 0.*fps is needed"),
        (STILL, {"bootstrap_context": True, "previous_first_order": ORIGIN}, "Episode 0.*excludes"),
        (STILL[:2], {"bootstrap_context": True, "space": DELTA.with_order(2)}, "Episode 0 needs three frames"),
        (STILL[:1], {"bootstrap_context": True, "space": SPACES["vector"]}, "Episode 0 needs two frames"),
        (STILL, {"bootstrap_context": "false"}, "bootstrap_context must be True or False, not 'false'"),
        (STILL, {"horizon": 0}, "horizon"),
        (STILL, {"vocab_size": 19}, "budget between 20"),
        (STILL, {"vocab_size": {"vector": 64}}, "Did you mean vector3"),
        (STILL, {"vocab_size": {}}, "no budget"),
    ],
)
def test_fit_refuses(data, options, message):
    with pytest.raises(InputError, match=message):
        fit(data, **{"space": DELTA} | options)


@pytest.mark.parametrize("horizon", [1, HORIZON])
@pytest.mark.parametrize("vocab_size", [20, 21, 25])
def test_the_smallest_vocabularies_still_encode(vocab_size, horizon):
    codec, actions = fit(records(LIBERO), LIBERO, vocab_size=vocab_size, horizon=horizon), walk(LIBERO, 20, 9)
    assert errors(LIBERO, actions, round_trip(codec, actions)).max() <= 1


@pytest.mark.parametrize("name", ["second order", "dual"])
def test_bootstrap_uses_up_two_frames_in_second_order(name):
    space = SPACES[name]
    episodes = [walk(space, 30, seed) for seed in range(4)]
    by_hand = [{"actions": e[2:], **fitted(space).boundary(e[:2], current_state=e[0])} for e in episodes]
    assert fit(episodes, space, bootstrap_context=True).fingerprint == fit(by_hand, space).fingerprint


@pytest.mark.parametrize(("name", "given", "taken"), [("vector", False, 1), ("vector", True, 0), ("libero", False, 0)])
def test_bootstrap_in_first_order_takes_only_an_anchor_that_is_missing(name, given, taken):
    space = SPACES[name]
    episodes = [walk(space, 30, seed) for seed in range(4)]
    by_hand = [{"actions": e[taken:], **at_rest(space, e[0] + given)} for e in episodes]
    codec = fit(by_hand if given else episodes, space, bootstrap_context=True)
    expected = fit(by_hand, space)
    assert codec.fingerprint == expected.fingerprint
    assert codec.report == replace(expected.report, bootstrap_context=True, bootstrap_frames=4 * taken)
    assert f"bootstrap_context took {4 * taken} " in str(codec.report)
    assert "bootstrap" not in str(expected.report)


def test_bootstrap_takes_no_frame_from_a_first_order_profile_beside_a_second_order_one():
    space = SPACES["two profiles"]
    episodes = [walk(space, 30, seed) for seed in range(4)]
    whole = fit([{"actions": e, **at_rest(space, e[0])} for e in episodes], space).report
    cut = fit([{"actions": e[2:], **fitted(space).boundary(e[:2], current_state=e[0])} for e in episodes], space).report
    report = fit(episodes, space, bootstrap_context=True).report
    assert report.profiles == (whole.profiles[0], cut.profiles[1])
    assert (report.frames, report.bootstrap_frames, [p.frames for p in report.profiles]) == (112, 8, [120, 112])


def test_the_cache_is_a_file_a_profile_and_goes_whatever_happens(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "_BLOCK_NUMBERS", 1)
    space, starts = SPACES["two profiles"], []

    def source(error):
        yield from records(space)
        starts.append([path.read_bytes()[:6] for path in tmp_path.glob("new/*/*")])
        if error:
            raise error

    fit(source(None), space, work_dir=tmp_path / "new")
    with pytest.raises(KeyboardInterrupt):
        fit(source(KeyboardInterrupt), space, work_dir=tmp_path / "new")
    assert starts == [[b"\x93NUMPY"] * 2] * 2
    assert not list((tmp_path / "new").iterdir())


def test_memory_does_not_grow_with_the_source(monkeypatch):
    monkeypatch.setattr(staging, "_BLOCK_NUMBERS", 3000)
    monkeypatch.setattr("tokenloom.actions.fit.profiles._ROUND_CELLS", 10_000)
    fitted(DELTA)  # Loads the compiled code.
    tracemalloc.start()
    try:
        codec = fit((walk(DELTA, 2500, seed) for seed in range(80)), DELTA)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert codec.report.frames == 200_000
    assert peak < 200_000 * 3 * 8 / 2


def test_a_router_sends_mixed_spaces_and_rates_to_their_profiles(mixed):
    assert (mixed.profiles, mixed.vocab_size) == ({"joints": range(100), "eef": range(100, 250)}, 250)
    assert [(p.name, p.episodes, p.frames) for p in mixed.report.profiles] == [("joints", 8, 320), ("eef", 6, 240)]
    for space in (*mixed.spaces, ActionSpace.preset("dual_joints6_absolute")):
        actions = walk(space, HORIZON, 42)
        options = at_rest(space, actions[0]) | {"space": space.name}
        assert set(mixed.encode(actions, **options)) <= set(mixed.profiles[space.components[0].profile])
        assert errors(space, actions, round_trip(mixed, actions, **options)).max() <= 1
    with pytest.raises(InputError, match="several spaces"):
        mixed.encode(actions)


def test_one_space_at_two_rates_needs_to_be_told_which():
    codec, actions = ActionCodec.fit(routed(DELTA, 10) + routed(DELTA, 50), rate=10, vocab_size=64), walk(DELTA, 50)
    assert codec.horizon == 50
    assert errors(DELTA, actions, round_trip(codec, actions, fps=10)).max() <= 1
    assert errors(DELTA, actions, round_trip(codec, actions, fps=50))[4::5].max() <= 1
    with pytest.raises(InputError, match="fps"):
        codec.encode(actions)


def test_a_total_is_shared_evenly():
    assert fit(records(SPACES["two profiles"]), SPACES["two profiles"], vocab_size=101).profiles == {
        "base": range(50),
        "arm": range(50, 101),
    }


def test_a_refit_changes_only_the_profiles_that_it_sees(mixed):
    chunk, probe = walk(LIBERO, HORIZON), records(JOINTS, 1)[0] | {"space": JOINTS}
    data = routed(JOINTS, 30, seed=20) + routed(DELTA)
    before = copy.deepcopy((data, mixed.report, mixed.encode(chunk, space=LIBERO), mixed.encode(**probe)))
    new = mixed.refit(data, vocab_size={"vector3": 50})
    np.testing.assert_equal((data, mixed.report, mixed.encode(chunk, space=LIBERO), mixed.encode(**probe)), before)
    assert new.profiles == mixed.profiles | {"vector3": range(250, 300)}
    assert new.encode(chunk, space=LIBERO) == before[2]
    assert new.encode(**probe) != before[3]
    assert new.fingerprint != mixed.fingerprint
    assert new.report.kept == ("eef",)
    assert "unchanged: eef" in str(new.report)


def test_refit_and_measure_know_the_fps_of_a_fitted_space():
    codec = fitted(DELTA, 3)
    assert codec.refit(records(DELTA)).fingerprint == codec.fingerprint
    assert codec.measure(records(DELTA)) == codec.measure(records(DELTA), fps=20)


def test_the_held_out_episodes_are_unseen_by_the_report_and_used_in_the_end():
    odd = np.resize([0.02, -0.04, 0.04, 0.0], (48, 3))
    codec = fit([odd, *np.zeros((4, 48, 3))], DELTA)
    (report,) = codec.report.profiles
    assert report.held_out == 1
    assert report.tokens_per_chunk > 30
    assert len(codec.encode(odd[:HORIZON])) < 10


def test_the_report_has_the_true_figures():
    episodes = [walk(DELTA, 2 * HORIZON, seed) for seed in range(7)]
    codec, chunks = fit(episodes, DELTA), np.reshape(episodes, (14, HORIZON, 3))
    batch = codec.encode(chunks)
    gaps = np.abs((codec.decode(batch) - chunks).cumsum(1))
    (profile,), (measured,) = codec.report.profiles, codec.measure(episodes).profiles
    (error,) = profile.errors
    assert (profile.episodes, profile.frames, profile.held_out, profile.budget) == (7, 168, 2, 128)
    assert max(map(max, batch)) < profile.vocabulary_used <= 128
    assert (error.worst, error.rms) == pytest.approx((gaps.max(), np.sqrt(np.mean(gaps**2))))
    assert measured.tokens_per_second == pytest.approx(sum(map(len, batch)) / (168 / 20))


def test_the_report_names_constant_columns_and_jumps():
    episodes = np.array([walk(DELTA, 100, seed) for seed in range(3)]) * [1, 0, 1]
    assert fit(episodes, DELTA).report.jump_count == 0
    episodes[2, 33, 2] = 30
    text = str(fit(episodes, DELTA).report)
    assert "Constant columns of vector3: 1\n" in text
    assert "1 suspicious jump" in text
    assert "Episode 2, frame 33, column 2: 30" in text


def test_a_glitch_does_not_use_up_the_vocabulary():
    episodes = np.array([walk(DELTA, 200, seed) for seed in range(10)])
    (clean,) = fit(episodes, DELTA, vocab_size=512).report.profiles
    episodes[3, 50, 1] = 30
    (glitched,) = fit(episodes, DELTA, vocab_size=512).report.profiles
    assert glitched.tokens_per_chunk < 1.04 * clean.tokens_per_chunk


def test_the_report_shows_the_error_between_codec_frames():
    assert fitted(DELTA, 3).report.profiles[0].errors[0].worst_in_tolerances > 2
