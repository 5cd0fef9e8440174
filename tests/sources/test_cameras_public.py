"""Camera frames of published data sets, compared with those of other decoders."""

import json
from itertools import islice

import av
import numpy as np
import pyarrow.parquet
import pytest
import zarr
from helpers import public_data

from tokenloom.sources.robot.cameras.footage import NoFootage
from tokenloom.sources.robot.episodes import read_episodes

G1 = "observation.images.cam_high"


def episodes_of(name):
    return list(read_episodes(public_data(f"cameras/{name}")))


def plain_decode(*paths):
    """Every frame of the files in order, without an index or a seek."""
    for path in paths:
        with av.open(str(path)) as container:
            yield from (frame.to_ndarray(format="rgb24") for frame in container.decode(video=0))


def opencv_decode(path):
    cv2 = pytest.importorskip("cv2")
    capture = cv2.VideoCapture(str(path))
    while (frame := capture.read()[1]) is not None:
        yield frame[..., ::-1]


def assert_same(frames, expected, tolerance=0):
    for frame, other in zip(frames, expected, strict=True):
        assert np.array_equal(frame, other) or np.abs(frame.astype(np.int16) - other).max() <= tolerance


@pytest.mark.parametrize(
    ("name", "camera", "count"),
    [("g1-video-v21", G1, 1), ("g1-video-v30", G1, 3), ("cr5-video-v30", "observation.images.top", 2)],
)
def test_av1_equals_a_plain_decode(name, camera, count):
    episodes = episodes_of(name)
    assert {episode.footage[camera].probe().pairing for episode in episodes} == {None}
    frames = (frame for episode in episodes[:count] for frame in episode.footage[camera].frames())
    expected = plain_decode(*sorted(public_data(f"cameras/{name}").rglob("*.mp4")))
    assert_same(frames, islice(expected, sum(len(episode.actions) for episode in episodes[:count])))


def test_long_gops_equal_opencv_and_a_listed_camera_is_absent():
    episode = episodes_of("gr1-video-v20")[4]
    (path,) = public_data("cameras/gr1-video-v20").rglob("episode_000004.mp4")
    assert_same(episode.footage["observation.images.ego_view"].frames(), opencv_decode(path), tolerance=3)
    with pytest.raises(NoFootage):
        episode.images("observation.images.egoview")


def test_droid_has_a_frame_for_every_third_action():
    root = public_data("cameras/droid-video-json")
    episodes = episodes_of("droid-video-json")
    assert {episode.cameras for episode in episodes} == {("videos.0", "videos.1", "videos.2")}
    pairings = {footage.probe().pairing for episode in episodes for footage in episode.footage.values()}
    assert pairings == {"have one video frame for every 3 actions, and are paired by time"}
    for number, video in enumerate(json.loads((root / "annotation/val/199.json").read_text())["videos"]):
        stored = list(opencv_decode(root / video["video_path"]))
        assert_same(episodes[0].images(f"videos.{number}"), (stored[row // 3] for row in range(97)), tolerance=3)


def test_png_in_parquet_equals_opencv():
    cv2 = pytest.importorskip("cv2")
    cells = pyarrow.parquet.read_table(public_data("cameras/g1-images-v30/data/chunk-000/file-000.parquet"))[G1]
    expected = (cv2.imdecode(np.frombuffer(cell["bytes"], np.uint8), 1)[..., ::-1] for cell in cells.to_pylist())
    assert_same(np.concatenate([episode.images(G1) for episode in episodes_of("g1-images-v30")]), expected)


def test_pusht_equals_zarr():
    path = public_data("cameras/pusht-images.zarr")
    root = zarr.open(path, mode="r")
    ends = [0, *root["meta/episode_ends"][:3]]
    for number, episode in enumerate(islice(read_episodes(path), 3)):
        assert np.array_equal(episode.images("img"), root["data/img"][ends[number] : ends[number + 1]])


def test_three_copies_of_an_episode_pair_the_same_pictures_with_the_same_rows():
    def motion(episode):
        """The change between successive frames, at 16 x 12 pixels. Colour casts of the codecs cancel out."""
        from PIL import Image

        frames = episode.footage[G1].frames()
        return np.diff([np.asarray(Image.fromarray(each).reduce(len(each) // 12), float) for each in frames], axis=0)

    copies = [episodes_of(name)[-1] for name in ("g1-video-v21", "g1-video-v30", "g1-images-v30")]
    original, *others = map(motion, copies)
    for episode, other in zip(copies[1:], others, strict=True):
        assert np.array_equal(episode.actions, copies[0].actions)
        errors = {shift: np.square(np.roll(other, shift, axis=0) - original).mean() for shift in (-1, 0, 1)}
        assert errors[0] < 0.7 * min(errors[-1], errors[1])


def test_the_banana_is_yellow():
    frame = next(episodes_of("cr5-video-v30")[1].footage["observation.images.top"].frames()).astype(int)
    red, green, blue = frame.transpose(2, 0, 1)
    yellow, cyan = (np.minimum(red, green) > blue + 70).sum(), (np.minimum(blue, green) > red + 70).sum()
    assert yellow > 500 > 10 * cyan
