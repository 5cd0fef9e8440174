"""The images in the observation of a client or an environment: finding each camera's, and making uint8 RGB of it."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from tokenloom.actions.inputs import as_array, depth
from tokenloom.core.errors import InputError, require, suggest
from tokenloom.robot.modalities.images import prepare
from tokenloom.robot.vision.names import client_alias, matching_keys, short_name
from tokenloom.robot.vision.record import SAME_ASPECT, Camera, Vision
from tokenloom.robot.vision.resize import Pixels

log = logging.getLogger(__name__)

_MAX_SIDE = 8192
_MAX_NESTING = 4
_MAX_WARNINGS = 100
_OVERSHOOT = 32  # Bicubic resizing takes floats up to about this far out of their range.
_CHANNELS = (3, 4, 1)


def find_images(observation: Any, prefix: str = "") -> dict[str, Any]:
    """Each image or batch of images, by its key. Nested keys are joined by dots, and a bare image is "pixels"."""
    if not isinstance(observation, Mapping):
        is_image = depth(observation) >= 3 or hasattr(observation, "getbands")  # A Pillow image has no axes.
        return {prefix or "pixels": observation} if is_image else {}
    if prefix.count(".") > _MAX_NESTING:
        return {}
    found = (find_images(value, f"{prefix}.{key}" if prefix else str(key)) for key, value in observation.items())
    return {key: image for each in found for key, image in each.items()}


def turned(image: Any, key: str) -> np.ndarray:
    """An image or a batch of images, with its channels first or last, rotated by 180°."""
    pixels = as_array(image, f"The image {key!r}")
    channels = _channels(pixels.shape)
    return np.flip(pixels, (-2, -1) if channels and channels[1] == -3 else (-3, -2))


class CameraReader:
    """Takes a policy's cameras from observations. `keys` has the client's key for those that go by another name."""

    def __init__(self, vision: Vision, keys: Mapping[str, str]) -> None:
        self._cameras = vision.cameras
        self._keys = dict[str, str]()
        self._warned = set[str]()
        require(isinstance(keys, Mapping), f"cameras must be a dict such as {{'wrist': 'hand'}}, not {keys!r:.60}.")
        for name, key in keys.items():
            found = matching_keys(name, vision.names)
            require(len(found) == 1, f"The policy has no camera {name!r}. {suggest(name, vision.names)}")
            self._keys[found[0]] = key

    def read(self, images: Mapping[str, Any], batch: int | None) -> list[tuple[Pixels, ...]]:
        """For each row of a batch, or for a single observation, the prepared frame of each camera."""
        keys = [self._key(camera.name, list(images)) for camera in self._cameras]
        if unused := [key for key in images if key not in keys]:
            self._warn(f"The policy was not trained on the images {', '.join(unused)!r:.200}, and ignores them.")
        frames = [
            [prepare(camera, self._unpadded(camera, frame)) for frame in _as_frames(images[key], key, batch)]
            for camera, key in zip(self._cameras, keys, strict=True)
        ]
        return list(zip(*frames, strict=True))

    def grey_images(self) -> dict[str, Pixels]:
        """Images that `read` takes. They are not of the recorded size, so that they need resizing."""
        shapes = {self._keys.get(c.name, c.name): (2 * c.stored[0], 2 * c.stored[1], 3) for c in self._cameras}
        return {key: np.full(shape, 128, np.uint8) for key, shape in shapes.items()}

    def _key(self, name: str, keys: list[str]) -> str:
        found = matching_keys(self._keys.get(name, name), keys)
        if not found and name not in self._keys:
            found = self._stand_ins(name, keys)
        if len(found) == 1:
            return found[0]
        wanted = f"{name!r} under the key {self._keys[name]!r}" if name in self._keys else repr(name)
        if not keys:
            raise InputError(
                f"The observation has no images, and the policy needs the camera {wanted}. "
                f'Give it as {{"state": state, "images": {{"{name}": frame}}}}, with the frame of shape (H, W, 3). '
                "A grey frame needs a channel axis, and a JPEG must be decoded."
            )
        raise InputError(
            f"The policy needs the camera {wanted}, and the observation's images are {', '.join(keys)!r:.200}. If one "
            f'of them is that camera, say so with load(cameras={{"{name}": KEY}}) or --cameras {name}=KEY.'
        )

    def _stand_ins(self, name: str, keys: list[str]) -> list[str]:
        """The keys that may be a camera which no key names. A pairing that could be wrong is warned of."""
        taken = [key for c in self._cameras for key in matching_keys(self._keys.get(c.name, c.name), keys)]
        alias = client_alias(name)
        is_shared = sum(client_alias(c.name) == alias for c in self._cameras if c.name not in self._keys) > 1
        if alias in keys and alias not in taken and not is_shared:
            self._warn(
                f"The image {alias!r} is taken for the camera {name!r}. If that is another camera, "
                f'name the right one with load(cameras={{"{name}": KEY}}) or --cameras {name}=KEY.'
            )
            return [alias]
        # An only image with a key such as "pixels" stands for an only camera.
        return keys if len(self._cameras) == len(keys) == 1 and not short_name(keys[0]) else []

    def _unpadded(self, camera: Camera, frame: Pixels) -> Pixels:
        """Cut off the black bars with which openpi's clients pad a frame to a square. Other shapes are stretched."""
        height, width = camera.stored
        scale = min(frame.shape[0] / height, frame.shape[1] / width)
        kept = max(1, int(height * scale + 1e-6)), max(1, int(width * scale + 1e-6))
        top, left = (frame.shape[0] - kept[0]) // 2, (frame.shape[1] - kept[1]) // 2
        if not (top or left):
            return frame
        # The row or column next to the picture is not checked, since tools round the picture's size differently.
        bars = frame[: max(0, top - 1)], frame[top + kept[0] + 1 :], frame[:, : max(0, left - 1)]
        if not any(bar.any() for bar in (*bars, frame[:, left + kept[1] + 1 :])) and max(top, left) > 1:
            return frame[top : top + kept[0], left : left + kept[1]]
        if 2 * max(top / frame.shape[0], left / frame.shape[1]) > SAME_ASPECT:
            self._warn(
                f"The camera {camera.name!r} was recorded at {height}x{width}, and its image of {frame.shape[0]}x"
                f"{frame.shape[1]} is stretched to match. That is right only if it shows the same field of view."
            )
        return frame

    def _warn(self, message: str) -> None:
        if message not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(message)
            log.warning("%s", message)


def _as_frames(value: Any, key: str, batch: int | None) -> list[Pixels]:
    """The (H, W, 3) frames of an image with its channels first or last, or of a batch of that many."""
    images = as_array(value.convert("RGB") if hasattr(value, "getbands") else value, f"The image {key!r}")
    shape, leading = images.shape[-3:], () if batch is None else (batch,)
    channels = _channels(shape)
    if images.shape[:-3] != leading or channels is None or not images.size:
        wanted = "(H, W, 3) or (3, H, W)" if batch is None else f"({batch}, H, W, 3) or ({batch}, 3, H, W), as a batch"
        raise InputError(f"The image {key!r} has the shape {images.shape}. To go with the state, it must be {wanted}.")
    require(max(shape) <= _MAX_SIDE, f"The image {key!r} is {shape}, and a side may have {_MAX_SIDE:,} pixels at most.")
    count, axis = channels
    frames = _as_bytes(images, key).reshape(-1, *shape)
    if (count, axis) == (3, -1):
        return list(frames)
    return [np.stack([np.moveaxis(frame, axis, 0)[c % count] for c in range(3)], axis=-1) for frame in frames]


def _channels(shape: tuple[int, ...]) -> tuple[int, int] | None:
    """The number of channels in an image of this shape, and their axis."""
    return next(((count, axis) for count in _CHANNELS for axis in (-1, -3) if shape[axis] == count), None)


def _as_bytes(images: np.ndarray, key: str) -> Pixels:
    if images.dtype == np.uint8:
        return images
    low, high = images.min(), images.max()
    # A normalized image stays below 4, and has negative values.
    scale = 1 if images.dtype.kind != "f" or high > 4 else 255
    if low * scale > -_OVERSHOOT and high * scale < 255 + _OVERSHOOT:
        values = images * np.float32(scale) + np.float32(0.5)
        return (values if low >= 0 and high * scale <= 255 else values.clip(0, 255)).astype(np.uint8)
    raise InputError(
        f"The image {key!r} has values from {low:.4g} to {high:.4g}. Give values from 0 to 255, or floats from "
        "0 to 1. The policy normalizes them itself."
    )
