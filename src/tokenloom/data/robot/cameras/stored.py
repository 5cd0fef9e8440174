"""Using a run's frame cache without its videos: checking it, and taking some frames to show."""

from collections.abc import Iterator

import numpy as np

from tokenloom.core.errors import DamagedError
from tokenloom.data.preview import FilmStrip
from tokenloom.data.robot.cameras.cache import REPAIR, checksum, read_lines
from tokenloom.data.robot.dataset import RobotDataset
from tokenloom.data.robot.table import episode_rows
from tokenloom.robot.modalities.images import ImageEncoder

_EPISODES = 3
_FRAMES = 6


def verify_pixels(dataset: RobotDataset) -> None:
    """Refuse a cache whose frames of this split are not those that the store was written with."""
    folder = dataset.store.frames
    for source, (names, cameras) in enumerate(zip(dataset.pixel_names, dataset.pixels, strict=True)):
        if not names:
            continue
        lines = (dataset.store.folder / f"{source}.images").read_text(encoding="utf-8").splitlines()
        for row, line in zip(episode_rows(dataset.store, source), lines, strict=False):
            places = [(folder / f"{name}.pixels", each[0].nbytes) for name, each in zip(names, cameras, strict=True)]
            if row.split == dataset.split and line.split() != [
                checksum(*each, row.first, row.frames) for each in places
            ]:
                raise DamagedError(f"{folder} has damaged frames of {row.name}. {REPAIR}")


def film_strips(dataset: RobotDataset) -> Iterator[FilmStrip]:
    """A strip for each camera in a few episodes of each source. Those of the data set's split come first."""
    if (vision := dataset.processor.vision) is None:
        return
    folder, encode = dataset.store.frames, ImageEncoder(vision)
    for source, names in enumerate(dataset.pixel_names):
        lines = [read_lines(folder, name) for name in names]
        rows = [row for row in episode_rows(dataset.store, source) if row.split]
        decoded = [row for row in rows if all(row.first in own for own in lines)]
        for row in sorted(decoded, key=lambda row: row.split != dataset.split)[:_EPISODES]:
            frames = np.unique(np.linspace(0, row.frames - 1, _FRAMES).round().astype(int)).tolist()
            images = [[pixels[row.first + frame][None] for pixels in dataset.pixels[source]] for frame in frames]
            for name, windows in zip(vision.names, encode(images, shifted=False).values(), strict=True):
                yield FilmStrip(row.name, name, frames, windows[:, -1])
