"""Camera frames from synthetic data sets, whose frames show their own numbers."""

import gc
import json
import os
import pickle
import struct
import subprocess
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from footage import (
    CAMERA,
    SIZE,
    encoded,
    image_cells,
    motion,
    numbers_in,
    painted,
    write_aloha,
    write_arrays,
    write_json_episode,
    write_lerobot,
    write_robomimic,
    write_video,
)

from tokenloom.core.errors import InputError
from tokenloom.sources.robot.cameras import parquet_frames, video
from tokenloom.sources.robot.cameras.footage import NoFootage, NotPictures, Probe
from tokenloom.sources.robot.episodes import read_episodes

ALOHA = "observations/images/cam_high"
V2_VIDEO = f"videos/chunk-000/{CAMERA}/episode_000000.mp4"
V2_DATA = "data/chunk-000/episode_000000.parquet"
V3_VIDEO = f"videos/{CAMERA}/chunk-000/file-000.mp4"
V3_DATA = "data/chunk-000/file-000.parquet"


def shown(path, camera=CAMERA, **options):
    """The numbers in each episode's frames, read last episode first, after the reader has closed its files."""
    numbers = []
    for episode in reversed(list(read_episodes(path, **options))):
        assert tuple(episode.footage) == episode.cameras
        frames = list(pickle.loads(pickle.dumps(episode)).footage[camera].frames())
        assert len(frames) == len(episode.actions)
        assert episode.footage[camera].probe().size == SIZE
        for frame in frames:
            assert (frame.shape, frame.dtype, frame.flags.c_contiguous) == ((*SIZE, 3), np.uint8, True)
            assert np.abs(frame[-2, 5].astype(int) - (220, 40, 20)).max() < 20
        numbers.insert(0, numbers_in(frames))
    return numbers


def first_footage(path, camera=CAMERA):
    return next(read_episodes(path)).footage[camera]


def change_rows(path, change):
    rows = change(pyarrow.parquet.read_table(path).to_pylist())
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
@pytest.mark.parametrize("kind", ["video", "struct", "jpeg", "lists"])
def test_lerobot_frames_pair_by_number(tmp_path, version, kind):
    expected = write_lerobot(tmp_path, version=version, kind=kind, cameras=(CAMERA, f"{CAMERA}_left"))
    assert shown(tmp_path) == expected
    last = list(read_episodes(tmp_path))[-1]
    assert numbers_in(last.images(f"{CAMERA}_left")) == [1000 + number for number in expected[-1]]
    assert last.footage[CAMERA].probe() == Probe(SIZE, None)


@pytest.mark.parametrize(
    ("suffix", "settings"),
    [
        (".mp4", {"options": {"x264-params": "keyint=8:scenecut=0:bframes=3:b-adapt=0:open-gop=1"}}),
        (".mp4", {"options": {"x264-params": "keyint=3:scenecut=0:bframes=2:b-adapt=0"}}),
        (".mp4", {"muxing": {"movflags": "frag_keyframe+empty_moov"}}),
        (".mkv", {}),
        (".avi", {}),
        (".mp4", {"codec": "mpeg4", "options": {"bf": "2", "g": "6", "qmax": "3"}}),
    ],
)
def test_every_frame_of_a_shared_video_can_begin_an_episode(tmp_path, suffix, settings):
    expected = write_lerobot(tmp_path, [1] * 20 + [6])
    (tmp_path / V3_VIDEO).unlink()
    write_video((tmp_path / V3_VIDEO).with_suffix(suffix), painted(range(26)), **settings)
    assert shown(tmp_path) == expected


def test_a_shared_video_is_indexed_once_and_decoded_from_the_nearest_keyframe(tmp_path, monkeypatch):
    expected = write_lerobot(tmp_path, [20] * 12)
    calls, open_video = [], video._open_video

    class Counting:
        def __init__(self, container):
            self.container = container

        def __getattr__(self, name):
            calls.append(name)
            return getattr(self.container, name)

        def decode(self, stream):
            for frame in self.container.decode(stream):
                calls.append("frame")
                yield frame

    @video.contextmanager
    def counted(path):
        with open_video(path) as (container, stream):
            yield Counting(container), stream

    monkeypatch.setattr(video, "_open_video", counted)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda episode: numbers_in(episode.images(CAMERA)), read_episodes(tmp_path))) == expected
    assert (calls.count("demux"), calls.count("seek")) == (1, 11)
    assert calls.count("frame") < 12 * (20 + 12)


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize(
    ("rate", "phrase"), [(10 / 3, "one video frame for every 3 actions"), (25, "2.5 video frames for each action")]
)
def test_video_at_another_rate_is_paired_by_time(tmp_path, version, rate, phrase):
    lengths = (14, 9, 22)
    stored = write_lerobot(tmp_path, lengths, version, rate=rate)
    expected = [[own[int(row * rate / 10 + 1e-6)] for row in range(n)] for own, n in zip(stored, lengths, strict=True)]
    assert shown(tmp_path) == expected
    pairings = {episode.footage[CAMERA].probe().pairing for episode in read_episodes(tmp_path)}
    assert pairings == {f"have {phrase}, and are paired by time"}


def test_frames_that_an_edit_list_hides_are_not_counted(tmp_path):
    write_lerobot(tmp_path, [15], "v2.1")
    write_video(tmp_path / V2_VIDEO, painted(range(45)), muxing={"output_ts_offset": "-3"})
    assert shown(tmp_path) == [list(range(30, 45))]


def test_one_more_video_frame_is_left_out(tmp_path):
    write_lerobot(tmp_path, [20], "v2.1")
    write_video(tmp_path / V2_VIDEO, painted(range(21)))
    assert shown(tmp_path) == [list(range(20))]
    assert first_footage(tmp_path).probe().pairing is None


@pytest.mark.parametrize(("count", "rate"), [(29, 10), (15, 10), (10, 10), (32, 10), (9, 10 / 3), (30 + 30, 25)])
def test_a_video_of_the_wrong_duration_is_refused(tmp_path, count, rate):
    write_lerobot(tmp_path, [30], "v2.1")
    write_video(tmp_path / V2_VIDEO, painted(range(count)), rate)
    with pytest.raises(InputError, match=f"episode_000000.mp4 has {count} frames at .* for 30 actions at 10 fps"):
        first_footage(tmp_path).probe()


def test_a_short_shared_video_fails_only_the_episodes_that_it_lacks(tmp_path):
    expected = write_lerobot(tmp_path, [12, 12, 12])
    write_video(tmp_path / V3_VIDEO, painted(range(18)))
    whole, cut, absent = read_episodes(tmp_path)
    assert numbers_in(whole.images(CAMERA)) == expected[0]
    with pytest.raises(InputError, match=f"episode 1, camera '{CAMERA}': .*has 6 frames"):
        cut.images(CAMERA)
    with pytest.raises(InputError, match="ends after 18 frames"):
        absent.images(CAMERA)


def test_rows_that_were_sorted_deleted_or_split_keep_their_frames(tmp_path):
    for kind in ("video", "struct"):
        expected = write_lerobot(tmp_path / kind, [12], "v2.1", kind=kind)
        change_rows(tmp_path / kind / V2_DATA, lambda rows: rows[::-1])
        assert shown(tmp_path / kind) == expected
        change_rows(tmp_path / kind / V2_DATA, lambda rows: [row for row in rows if row["frame_index"] != 4])
        assert shown(tmp_path / kind) == [[0, 1, 2, 3, *range(5, 12)]]
        write_lerobot(tmp_path / kind, [12], "v2.1", kind=kind)
        change_rows(tmp_path / kind / V2_DATA, lambda rows: [r | {"frame_index": n % 7} for n, r in enumerate(rows)])
        assert shown(tmp_path / kind) == [list(range(7)), list(range(7, 12))]
    write_video(tmp_path / "video" / V2_VIDEO, painted(range(7)))
    with pytest.raises(InputError, match="unclear which frames are whose"):
        first_footage(tmp_path / "video").probe()


def test_recordings_under_one_index_keep_their_place_in_a_shared_video(tmp_path):
    write_lerobot(tmp_path, [7, 12])
    change_rows(tmp_path / V3_DATA, lambda rows: [row | {"frame_index": row["frame_index"] % 7} for row in rows])
    assert shown(tmp_path) == [list(range(7)), list(range(7, 14)), list(range(14, 19))]


def test_wall_clock_timestamps_count_only_when_the_numbers_differ(tmp_path):
    write_lerobot(tmp_path, [10], "v2.1")
    change_rows(tmp_path / V2_DATA, lambda rows: [row | {"timestamp": 7 + 0.2 * n} for n, row in enumerate(rows)])
    assert shown(tmp_path) == [list(range(10))]
    write_video(tmp_path / V2_VIDEO, painted(range(19)))
    assert shown(tmp_path) == [list(range(0, 20, 2))]


@pytest.mark.parametrize("muxing", [{}, {"movflags": "faststart"}])
def test_a_video_that_was_copied_in_part_is_refused(tmp_path, muxing):
    write_lerobot(tmp_path, [30], "v2.1")
    path = write_video(tmp_path / V2_VIDEO, painted(range(30)), muxing=muxing)
    data = path.read_bytes()
    for size in (len(data) - 5 if muxing else len(data) // 2, len(data) // 3, 0):
        path.write_bytes(data[:size])
        with pytest.raises(InputError, match=r"episode_000000\.mp4.* truncated"):
            first_footage(tmp_path).probe()


def test_a_video_that_is_damaged_inside_is_refused_when_decoded(tmp_path):
    write_lerobot(tmp_path, [30], "v2.1")
    data = bytearray((tmp_path / V2_VIDEO).read_bytes())
    end = data.index(b"moov")
    data[end - 300 : end - 150] = bytes(150)
    (tmp_path / V2_VIDEO).write_bytes(data)
    with pytest.raises(InputError, match=r"episode_000000\.mp4.* damaged"):
        list(first_footage(tmp_path).frames())


def test_absent_depth_and_absurd_videos_are_refused(tmp_path):
    write_lerobot(tmp_path, [2], "v2.1")
    (tmp_path / V2_VIDEO).unlink()
    assert first_footage(tmp_path).stamp()
    with pytest.raises(NoFootage, match=f"camera '{CAMERA}'.* has no episode 0"):
        next(read_episodes(tmp_path)).images(CAMERA)
    path = (tmp_path / V2_VIDEO).with_suffix(".mkv")
    write_video(path, painted(range(2)), codec="ffv1", pixels="gray16le")
    with pytest.raises(NotPictures, match="gray16le"):
        first_footage(tmp_path).probe()
    write_video(path, painted(range(2), (2, 8200)), codec="ffv1")
    with pytest.raises(InputError, match="8200 x 2 pixels"):
        first_footage(tmp_path).probe()


def test_names_lead_only_to_local_video_files(tmp_path):
    path = write_json_episode(tmp_path, rows=5)
    real = tmp_path / "videos/train/7/0.mp4"
    (real.parent / "list.mp4").write_text("ffconcat version 1.0\nfile 0.mp4\n")
    (real.parent / "folder.mp4").mkdir()
    names = [f"file:{real}", "videos/train/7/folder.mp4", "x" * 5000 + ".mp4", "videos/train/7/list.mp4"]
    path.write_text(json.dumps({"action": motion(5).tolist(), "videos": names}))
    *absent, playlist = next(read_episodes(path)).footage.values()
    for footage in absent:
        assert footage.stamp()
        with pytest.raises(NoFootage):
            footage.probe()
    with pytest.raises(InputError, match="not an MP4"):
        playlist.probe()


@pytest.mark.parametrize(
    "evidence", [{"video_length": 5}, {"video_length": "5.0"}, {"fps": 15}, {"joints": motion(5).tolist()}]
)
def test_json_episodes_name_their_videos(tmp_path, evidence):
    path = write_json_episode(tmp_path, cameras=2, **evidence)
    assert shown(path, "videos.1") == [[1000 + row // 3 for row in range(13)]]
    episode = next(read_episodes(path))
    assert episode.cameras == ("videos.0", "videos.1")
    first, second, *_ = episode.footage["videos.0"].frames()
    assert first is second


@pytest.mark.parametrize("evidence", [{}, {"video_length": 13}, {"fps": 5}])
def test_a_short_video_is_not_taken_for_a_slow_one_without_evidence(tmp_path, evidence):
    with pytest.raises(InputError, match="may be truncated"):
        first_footage(write_json_episode(tmp_path, **evidence), "videos.0").probe()


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_tables_name_an_image_for_each_frame(tmp_path, suffix):
    (tmp_path / "front").mkdir()
    for number, frame in enumerate(painted(range(6))):
        (tmp_path / f"front/{number}.png").write_bytes(encoded(frame))
    rows = [{"episode": n // 4, "action": n / 7, "front": f"front/{n}.png"} for n in range(6)]
    path = tmp_path / f"rows{suffix}"
    if suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        lines = [",".join(map(str, row)) for row in (rows[0], *map(dict.values, rows))]
        path.write_text("\n".join(lines if suffix == ".csv" else map(json.dumps, rows)))
    assert shown(path, "front") == [[0, 1, 2, 3], [4, 5]]
    before = first_footage(path, "front").stamp()
    (tmp_path / "front/2.png").unlink()
    assert first_footage(path, "front").stamp() != before
    with pytest.raises(NoFootage, match=r"front/2\.png"):
        first_footage(path, "front").probe()


def test_lerobot_cells_may_hold_only_a_path(tmp_path):
    expected = write_lerobot(tmp_path, [3, 2], kind="struct")
    for number, frame in enumerate(painted(range(5))):
        (tmp_path / f"{number}.png").write_bytes(encoded(frame))
    cells = [{"bytes": None, "path": f"{number}.png"} for number in range(5)]
    change_rows(tmp_path / V3_DATA, lambda rows: [row | {CAMERA: cell} for row, cell in zip(rows, cells, strict=True)])
    assert shown(tmp_path) == expected
    before = first_footage(tmp_path).stamp()
    os.utime(tmp_path / "1.png", ns=(1, 1))
    assert first_footage(tmp_path).stamp() != before
    (tmp_path / "1.png").unlink()
    with pytest.raises(NoFootage, match=r"file-000\.parquet names '1\.png', but no folder above it holds that file"):
        next(read_episodes(tmp_path)).images(CAMERA)


@pytest.mark.parametrize("kind", ["struct", "jpeg", "lists", "floats"])
@pytest.mark.parametrize("layout", ["frames", "nested", "episodes"])
def test_bare_parquet(tmp_path, kind, layout):
    frames, actions = painted(range(9)), motion(9).tolist()
    cells = image_cells(frames / 255, "lists") if kind == "floats" else image_cells(frames, kind)
    if layout == "episodes":
        rows = [{"action": actions[part], "wrist": cells[part]} for part in (slice(5), slice(5, 9))]
    else:
        views = [{"obs": {"wrist": cell}} if layout == "nested" else {"wrist": cell} for cell in cells]
        rows = [{"episode": n // 5, "action": actions[n], **views[n]} for n in range(9)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=4)
    camera = "obs.wrist" if layout == "nested" else "wrist"
    assert next(read_episodes(tmp_path)).cameras == (camera,)
    assert shown(tmp_path, camera) == [[0, 1, 2, 3, 4], [5, 6, 7, 8]]


def test_a_row_group_of_many_episodes_is_not_read_again_for_each(tmp_path, monkeypatch):
    expected = write_lerobot(tmp_path, [30] * 40, kind="jpeg")
    read, batches = [], parquet_frames.ParquetColumn.batches

    def counted(*arguments):
        for batch in batches(*arguments):
            read.append(len(batch))
            yield batch

    monkeypatch.setattr(parquet_frames.ParquetColumn, "batches", counted)
    with ThreadPoolExecutor(4) as pool:
        episodes = list(read_episodes(tmp_path))[::-1]
        assert list(pool.map(lambda episode: numbers_in(episode.images(CAMERA)), episodes)) == expected[::-1]
    assert sum(read) < 2 * 1200


@pytest.mark.parametrize("kind", ["struct", "jpeg", "lists"])
def test_the_copy_of_a_row_group_follows_its_file(tmp_path, kind):
    expected = write_lerobot(tmp_path, [3, 10], kind=kind)
    change_rows(tmp_path / V3_DATA, lambda rows: rows[2::-1] + rows[:2:-1])  # Unsorted rows are read from a copy.
    assert shown(tmp_path) == expected
    cell = image_cells(painted([77]), kind)[0]
    change_rows(tmp_path / V3_DATA, lambda rows: [row | {CAMERA: cell} for row in rows])
    assert shown(tmp_path) == [[77] * 3, [77] * 10]


@pytest.mark.parametrize("key", [ALOHA, "observations/cam_high"])
@pytest.mark.parametrize("kind", ["raw", "padded", "variable"])
def test_aloha(tmp_path, kind, key, caplog):
    path = write_aloha(tmp_path / "episode_0.hdf5", painted(range(8)), kind, key=key, rows=7)
    assert shown(path, key) == [list(range(7))]
    assert next(read_episodes(path)).states.shape == (7, 2)
    assert "WARNING" not in caplog.text


def test_channels_first_grey_and_alpha_become_rgb(tmp_path):
    frames = painted(range(5))
    grey = frames[..., 1:2]
    for stored, expected in [
        (frames.transpose(0, 3, 1, 2), frames),
        (np.concatenate([frames, grey], axis=3), frames),
        (grey, grey.repeat(3, axis=3)),
        (grey[..., 0], grey.repeat(3, axis=3)),
    ]:
        assert np.array_equal(next(read_episodes(write_aloha(tmp_path / "a.h5", stored))).images(ALOHA), expected)


def test_libero_cameras_are_shifted_like_its_states(tmp_path):
    camera = "obs/agentview_rgb"
    assert shown(write_robomimic(tmp_path / "a.h5", [3, 4]), camera) == [[0, 1, 2], [100, 101, 102, 103]]
    path = write_robomimic(tmp_path / "b.h5", [3, 4], libero=True)
    assert shown(path, camera) == [[0, 1], [100, 101, 102]]
    assert first_footage(path, camera).probe().pairing is None
    assert shown(path, camera, states=None) == [[0, 0, 1], [100, 100, 101, 102]]
    assert "after each action" in next(read_episodes(path, states=None)).footage[camera].probe().pairing


@pytest.mark.parametrize("name", ["a.zarr", "a.zarr.zip", "a.npz", "a"])
@pytest.mark.parametrize("peak", [None, 255, 1])
def test_flat_arrays_have_one_scale_however_dark_an_episode_is(tmp_path, name, peak):
    frames = painted(range(20))
    frames[:9] = frames[:9] > 127
    path = write_arrays(tmp_path / name, frames if peak is None else frames / np.float32(255 / peak), [9, 8, 3])
    episodes = list(read_episodes(path))
    assert np.array_equal(np.concatenate([episode.images("img") for episode in episodes]), frames)
    assert len({episode.footage["img"].stamp() for episode in episodes}) == 3


def test_threads_may_read_numpy_files_at_once(tmp_path):
    """Python 3.11.7 fails to parse a header if another thread parses one while the garbage collector runs."""
    [episode] = read_episodes(write_arrays(tmp_path / "a.npz", painted(range(4)), [4]))

    def count_frames(depth):
        return count_frames(depth - 1) if depth else len(list(episode.footage["img"].frames()))

    def switch_threads(phase, info):
        time.sleep(1e-5)

    thresholds = gc.get_threshold()
    gc.callbacks.append(switch_threads)
    gc.set_threshold(5, 10**6, 10**6)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(count_frames, list(range(20)) * 10)) == [4] * 200
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(switch_threads)


def test_an_axis_of_episodes(tmp_path):
    np.savez(tmp_path / "a.npz", action=motion(12).reshape(3, 4, 2), rgb=painted(range(12)).reshape(3, 4, *SIZE, 3))
    assert shown(tmp_path, "rgb") == np.arange(12).reshape(3, 4).tolist()


@pytest.mark.parametrize(
    "stored",
    [
        np.ones((4, 16, 16), np.uint16),
        np.full((4, 16, 16, 1), 0.5, np.float32),
        np.full((4, 16, 16, 3), -0.7, np.float32),
        np.ones((4, 16, 16, 2), np.uint8),
        np.ones((4, 512), np.float32),
        np.ones((4, 512), np.uint8),
    ],
)
def test_what_is_no_picture_is_refused(tmp_path, stored):
    with pytest.raises(NotPictures, match=r"a\.h5"):
        first_footage(write_aloha(tmp_path / "a.h5", stored), ALOHA).probe()


def test_arrays_of_the_wrong_length_or_an_absurd_size_are_refused(tmp_path):
    path = write_aloha(tmp_path / "a.h5", painted(range(4)), rows=6)
    with pytest.raises(InputError, match="has 4 frames, but there are 6 actions"):
        first_footage(path, ALOHA).probe()
    with h5py.File(path, "a") as file:
        file.create_dataset("image", (6, 8000, 8000, 3), np.uint8, chunks=(1, 64, 64, 3))
    with pytest.raises(InputError, match="8000 x 8000 pixels"):
        next(read_episodes(path)).images("image")


def test_each_encoded_image_is_checked(tmp_path):
    def footage_with(second):
        rows = [{"action": [0.0, 1.0], "image": cell} for cell in (good, second)]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
        return first_footage(tmp_path, "image")

    good = encoded(painted([1])[0])
    header = b"IHDR" + struct.pack(">II", 9000, 9000) + good[24:29]
    huge = good[:12] + header + struct.pack(">I", zlib.crc32(header)) + good[33:]
    depth = encoded(np.ones(SIZE, np.uint16))
    for cell, problem in [(huge, "9000 x 9000"), (good[:60], "damaged"), (depth, "16-bit"), (None, "no picture")]:
        with pytest.raises(InputError, match=f"row 2.*{problem}"):
            list(footage_with(cell).frames())
    smaller = footage_with(encoded(np.full((8, 8), 7, np.uint8)))
    assert [frame.shape for frame in smaller.frames()] == [(*SIZE, 3), (8, 8, 3)]
    with pytest.raises(InputError, match="size changes at frame 1"):
        next(read_episodes(tmp_path)).images("image")


@pytest.mark.parametrize("kind", ["video", "struct", "zarr"])
def test_a_stamp_survives_a_move_but_not_a_change(tmp_path, kind):
    root, camera = tmp_path / "a.zarr", "img" if kind == "zarr" else CAMERA
    write_arrays(root, painted(range(9)), [9]) if kind == "zarr" else write_lerobot(root, kind=kind)
    before = first_footage(root, camera).stamp()
    root = root.rename(tmp_path / "moved")
    assert first_footage(root, camera).stamp() == before
    os.utime(root / {"video": V3_VIDEO, "struct": V3_DATA, "zarr": "data/img/c/1/0/0/0"}[kind], ns=(1, 1))
    assert first_footage(root, camera).stamp() != before


def test_an_unknown_camera_gets_a_suggestion(tmp_path):
    episode = next(read_episodes(write_aloha(tmp_path / "a.h5", painted(range(3)))))
    with pytest.raises(InputError, match=f"a.h5 has no camera 'images/cam_high'. Did you mean {ALOHA}"):
        episode.images("images/cam_high")


def test_only_frames_need_the_extra(tmp_path):
    write_lerobot(tmp_path / "video")
    write_lerobot(tmp_path / "images", kind="struct")
    script = f"""
import sys
sys.modules.update(av=None, PIL=None)
from tokenloom.sources.robot.episodes import read_episodes
for episode in list(read_episodes(sys.argv[1]))[::3]:
    episode.footage[{CAMERA!r}].stamp()
    try:
        episode.images({CAMERA!r})
    except ValueError as error:
        print(type(error).__name__, error)
"""
    output = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, check=True).stdout
    assert output.count("MissingExtra") == output.count("tokenloom[cameras]") == 2
