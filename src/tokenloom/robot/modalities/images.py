"""Camera frames. `prepare` fills the frame cache and takes a client's images, and `ImageEncoder` feeds the network."""

from collections.abc import Sequence

import numpy as np

from tokenloom.robot.vision.record import Camera, Vision
from tokenloom.robot.vision.resize import Pixels, resize


def prepare(camera: Camera, frame: Pixels) -> Pixels:
    """A frame (H, W, 3) of any size, as it was recorded, to one that is upright, RGB, cropped and of `camera.size`."""
    turned = _flipped(np.rot90(frame, -camera.rotate // 90), camera.flip)
    left, top, right, bottom = camera.crop
    kept = turned[_span(top, bottom, turned.shape[0]), _span(left, right, turned.shape[1])]
    # These are all views. Turning back lets the large frame be read in the order in which it lies in memory.
    kept = np.rot90(_flipped(kept, camera.flip), camera.rotate // 90)
    small = resize(kept, *(camera.size[::-1] if camera.rotate % 180 else camera.size))
    small = _flipped(np.rot90(small, -camera.rotate // 90), camera.flip)
    return np.array(small[..., ::-1] if camera.channels == "bgr" else small, order="C")


def count_black(frames: Pixels) -> int:
    """How many of these frames are black. Compression and sensor noise keep their values from being 0."""
    return int((frames.reshape(len(frames), -1).max(axis=1) < 16).sum())


def _flipped(frame: Pixels, flip: str) -> Pixels:
    return frame if flip == "none" else np.flip(frame, axis=0 if flip == "vertical" else 1)


def _span(start: float, stop: float, length: int) -> slice:
    first = min(round(start * length), length - 1)
    return slice(first, max(first + 1, round(stop * length)))


class ImageEncoder:
    """Cuts out of prepared frames the window that the network sees. It is centred, unless it is shifted at random."""

    def __init__(self, vision: Vision) -> None:
        self._history = vision.history
        self._borders = [vision.borders(camera) for camera in vision.cameras]

    def __call__(self, images: Sequence[Sequence[Pixels]], shifted: bool) -> dict[str, Pixels]:
        """For each observation and camera (frames, h, w, 3), to (batch, history, less than h, less than w, 3).

        A history that is too short repeats its oldest frame. Shifts are drawn from numpy's global generator.
        """
        features = {}
        for number, (down, across) in enumerate(self._borders):
            height = images[0][number].shape[1] - 2 * down
            width = images[0][number].shape[2] - 2 * across
            windows = np.empty((len(images), self._history, height, width, 3), np.uint8)
            corners = np.full((len(images), 2), (down, across))
            if shifted:
                corners = np.random.randint(2 * corners + 1)
            for window, cameras, (top, left) in zip(windows, images, corners.tolist(), strict=True):
                frames = cameras[number][:, top : top + height, left : left + width]
                window[: -len(frames)], window[-len(frames) :] = frames[0], frames
            features[f"camera{number}"] = windows
        return features
