"""Recording the episodes of a rollout side by side, as a GIF or an MP4."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.core.errors import InputError, import_extra, require
from tokenloom.storage.atomic import atomic_write

_VIDEO_FPS = 25  # Faster environments skip frames.
_VIDEO_WIDTH = 1280  # Wider videos are scaled down.
_RENDER_HELP = "Without a screen, MuJoCo needs MUJOCO_GL=egl or MUJOCO_GL=osmesa, and that library installed."


@contextmanager
def filming(path: Path, envs: Sequence[Any]) -> Iterator[Callable[[int, Mapping[int, int]], None]]:
    """Give a function to call after each step, with the lengths of the finished rows. Frames stream to ffmpeg."""
    kind = path.suffix.lower()[1:]
    require(kind in ("gif", "mp4") and not path.is_dir(), f"The video must be a .gif or .mp4 file, not {path}.")
    ffmpeg = import_extra("imageio_ffmpeg", "sim", "A video")
    fps = envs[0].metadata.get("render_fps") or _VIDEO_FPS
    stride = math.ceil(fps / _VIDEO_FPS)
    tiles = [_render(each) for each in envs]
    height, width, _ = np.hstack(tiles).shape
    # A palette for each frame, since one for the whole GIF makes ffmpeg hold every frame. H.264 needs even sides.
    codec, pixels, filters = {
        "gif": ("gif", "pal8", "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1:dither=none"),
        "mp4": ("libx264", "yuv420p", "pad=ceil(iw/2)*2:ceil(ih/2)*2"),
    }[kind]

    def film(step: int, lengths: Mapping[int, int]) -> None:
        for row, each in enumerate(envs):
            if lengths.get(row) == step or (row not in lengths and step % stride == 0):
                tiles[row] = _render(each)
        if (step == max(lengths.values())) if len(lengths) == len(envs) else (step % stride == 0):
            writer.send(np.hstack(tiles).tobytes())

    with atomic_write(path) as partial:
        partial.touch()  # An unwritable folder fails here, and not as a broken pipe.
        writer = ffmpeg.write_frames(
            str(partial.absolute()),
            (width, height),
            fps=fps / stride,
            codec=codec,
            pix_fmt_out=pixels,
            macro_block_size=1,
            ffmpeg_log_level="error",
            output_params=["-vf", f"scale={min(width, _VIDEO_WIDTH)}:-1,{filters}", "-f", kind],
        )
        with closing(writer):
            writer.send(None)
            writer.send(np.hstack(tiles).tobytes())
            yield film


def _render(env: Any) -> NDArray[np.uint8]:
    try:
        frame = env.render()
    except Exception as error:  # Each graphics library has its own.
        hint = _RENDER_HELP if hasattr(env.unwrapped, "mujoco_renderer") else "Leave out --video."
        raise InputError(f"The environment cannot render ({type(error).__name__}: {error}). {hint}") from error
    require(np.ndim(frame) == 3, "The environment cannot render: it gives no image. Leave out --video.")
    return np.array(frame, dtype=np.uint8)[..., :3]
