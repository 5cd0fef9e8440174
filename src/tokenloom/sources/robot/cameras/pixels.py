"""Turn raw pixels, and PNG or JPEG bytes, into RGB pictures."""

import io
from collections.abc import Iterable
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.core.errors import import_extra, require
from tokenloom.sources.io.streams import blame_file
from tokenloom.sources.robot.cameras.footage import NotPictures, Picture

MAX_SIDE = 8192
MAX_PIXELS = 40_000_000
_CHANNELS = (1, 3, 4)
_IMAGE_MAGIC = (b"\xff\xd8\xff", b"\x89PNG")
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF")
_OVERSHOOT = 1.05  # Resizing leaves floats slightly outside their range.


def check_size(name: object, height: int, width: int) -> tuple[int, int]:
    """Return the size that a header declares, unless it is absurd."""
    require(
        0 < height <= MAX_SIDE and 0 < width <= MAX_SIDE and height * width <= MAX_PIXELS,
        f"{name} has frames of {width} x {height} pixels, but the limits are 1 to {MAX_SIDE} pixels a side and "
        f"{MAX_PIXELS // 10**6} megapixels. Export it at a usual size.",
    )
    return height, width


def raw_size(name: object, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[int, int]:
    """Return the height and width of a raw frame, which is (H, W), (H, W, C) or (C, H, W)."""
    if len(shape) in (2, 3):
        height, width, channels = _channels_last(np.broadcast_to(0, shape)).shape
        is_depth = dtype.name in ("uint16", "int16") or (dtype.kind == "f" and channels == 1)
        if channels in _CHANNELS and dtype.kind in "uif" and not is_depth:
            return check_size(name, height, width)
    raise NotPictures(f"{name} holds {dtype} of shape {shape} for each frame, not a colour or 8-bit grey picture.")


def _channels_last(frame: NDArray[Any]) -> NDArray[Any]:
    if frame.ndim == 2:
        return frame[..., None]
    return frame if frame.shape[2] in _CHANNELS else frame.transpose(1, 2, 0)


def _check_range(name: object, frame: NDArray[Any], scale: int) -> None:
    low, high = float(frame.min()), float(frame.max())
    slack = 255 * (_OVERSHOOT - 1) if frame.dtype.kind == "f" else 0
    if not -slack <= low * scale <= high * scale <= 255 + slack:
        raise NotPictures(f"{name} holds values from {low:g} to {high:g}, not pixels in 0..{255 // scale}.")


def float_scale(name: object, samples: Iterable[NDArray[Any]]) -> int:
    """Return 1 for floats in 0..255, and 255 for floats in 0..1. Samples are drawn until they tell which."""
    telling = 0
    for sample in samples:
        scale = 1 if sample.max() > _OVERSHOOT else 255
        _check_range(name, sample, scale)
        if scale == 1:
            return 1
        telling += bool((sample != np.rint(sample)).any())  # Frames of only zeros and ones fit both ranges.
        if telling == 3:
            break
    return 255


def raw_to_rgb(name: object, frame: NDArray[Any], scale: int = 1) -> Picture:
    """Convert a frame whose shape `raw_size` accepts. The result shares no memory with it."""
    frame = _channels_last(frame)[..., :3]
    if frame.dtype != np.uint8:
        _check_range(name, frame, scale)
    if frame.dtype.kind == "f":
        frame = np.rint(frame * np.float32(scale)).clip(0, 255)
    return np.broadcast_to(frame, (*frame.shape[:2], 3)).astype(np.uint8, order="C")


def is_encoded(data: object) -> bool:
    """Whether `data` is bytes that begin like a JPEG or PNG file."""
    return isinstance(data, bytes) and data.startswith(_IMAGE_MAGIC)


def decode_image(name: object, data: bytes | IO[bytes]) -> Picture:
    """Decode an image file. Whatever follows its end, such as ALOHA's padding, is ignored."""
    pillow = import_extra("PIL.Image", "cameras", f"Reading the images of {name}")
    with blame_file(name, "a damaged image"):
        try:
            image = pillow.open(io.BytesIO(data) if isinstance(data, bytes) else data, formats=_IMAGE_FORMATS)
        except pillow.UnidentifiedImageError:
            raise NotPictures(f"{name} is not a PNG, JPEG, WebP, BMP or TIFF image.") from None
        check_size(name, image.height, image.width)
        if image.mode.startswith(("I", "F")):
            raise NotPictures(f"{name} has 16-bit or float pixels, as depth does, and is no colour or 8-bit picture.")
        return np.array(image if image.mode == "RGB" else image.convert("RGBA").convert("RGB"))
