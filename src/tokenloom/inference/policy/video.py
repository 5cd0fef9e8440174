"""Records the episodes of a rollout side by side, as a GIF or an MP4 video."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.core.errors import InputError, import_extra, require
from tokenloom.storage.atomic import atomic_write

_MAX_FPS = 25  # A faster environment has frames skipped, so that the video still plays in real time.
_MAX_WIDTH = 1280  # A wider video is scaled down.
_MUJOCO_HINT = "Without a screen, MuJoCo needs MUJOCO_GL=egl or MUJOCO_GL=osmesa, and that library installed."


@contextmanager
def record_video(path: Path, envs: Sequence[Any]) -> Iterator[Callable[[int, Mapping[int, int]], None]]:
    """Record `envs` to `path`, which appears only when the video is complete.

    Call the yielded function after each step, with the number of steps taken and the length of each finished episode
    by its index in `envs`. A finished episode keeps showing its last frame.
    """
    is_video_file = path.suffix.lower() in (".gif", ".mp4") and not path.is_dir()
    require(is_video_file, f"The video must be a .gif or .mp4 file, not {path}.")
    fps = envs[0].metadata.get("render_fps") or _MAX_FPS
    stride = math.ceil(fps / _MAX_FPS)
    tiles = [_render(env) for env in envs]

    def record_step(step: int, lengths: Mapping[int, int]) -> None:
        on_stride = step % stride == 0
        for row, env in enumerate(envs):
            if lengths.get(row) == step or (row not in lengths and on_stride):
                tiles[row] = _render(env)
        # The video ends on the last step of its longest episode, even if episodes that are not recorded go on.
        all_finished = len(lengths) == len(envs)
        if step == max(lengths.values()) if all_finished else on_stride:
            write_frame(np.hstack(tiles))

    with _video_writer(path, np.hstack(tiles).shape, fps / stride) as write_frame:
        write_frame(np.hstack(tiles))
        yield record_step


@contextmanager
def _video_writer(path: Path, shape: tuple[int, ...], fps: float) -> Iterator[Callable[[NDArray[np.uint8]], None]]:
    """Yield a function that encodes one (height, width, 3) RGB frame. Frames are streamed, so memory is bounded."""
    av = import_extra("av", "sim", "A video")
    pillow = import_extra("PIL.Image", "sim", "A video")
    is_gif = path.suffix.lower() == ".gif"
    scale = min(1, _MAX_WIDTH / shape[1])
    multiple = 1 if is_gif else 2  # H.264 with 4:2:0 chroma needs an even width and height.
    height, width = (multiple * max(1, round(side * scale / multiple)) for side in shape[:2])

    def write_frame(pixels: NDArray[np.uint8]) -> None:
        image = pillow.fromarray(pixels).resize((width, height))
        if is_gif:
            # Each frame gets its own 256 colours, because one palette for the whole GIF needs every frame in memory.
            image = image.quantize()
            rgba = np.resize(np.array(image.getpalette("RGBA"), np.uint8), (256, 4))
            frame = av.VideoFrame.from_ndarray((np.asarray(image), np.roll(rgba, 1, axis=1)), "pal8")  # Takes ARGB.
        else:
            frame = av.VideoFrame.from_image(image)
        container.mux(stream.encode(frame))

    with atomic_write(path) as partial, av.open(str(partial.absolute()), "w", "gif" if is_gif else "mp4") as container:
        partial.touch()  # A folder that cannot be written to fails here, before any episode is run.
        stream = container.add_stream("gif" if is_gif else "libx264", Fraction(fps).limit_denominator(1001))
        stream.width, stream.height = width, height
        stream.pix_fmt = "pal8" if is_gif else "yuv420p"
        if is_gif:  # The encoder's frame differencing compares palette indices, which is wrong when palettes change.
            stream.options = {"gifflags": "0"}
        yield write_frame
        container.mux(stream.encode())  # Flush the frames that the encoder still holds.


def _render(env: Any) -> NDArray[np.uint8]:
    """The current (height, width, 3) RGB frame of an environment."""
    try:
        frame = env.render()
    except Exception as error:  # Each graphics library raises its own types.
        hint = _MUJOCO_HINT if hasattr(env.unwrapped, "mujoco_renderer") else "Leave out --video."
        raise InputError(f"The environment cannot render ({type(error).__name__}: {error}). {hint}") from error
    require(np.ndim(frame) == 3, "The environment cannot render: it gives no image. Leave out --video.")
    return np.array(frame, dtype=np.uint8)[..., :3]
