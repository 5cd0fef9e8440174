"""Some frames of each camera, as the policy sees them, for `tokenloom data show`."""

from collections.abc import Iterator

import numpy as np

from tokenloom.data.preview import FilmStrip
from tokenloom.data.robot.cameras.cache import read_lines
from tokenloom.data.robot.dataset import RobotDataset
from tokenloom.data.robot.table import episode_rows
from tokenloom.robot.modalities.images import ImageEncoder
from tokenloom.storage.run_folder import FRAMES

_EPISODES = 3
_FRAMES = 6


def film_strips(dataset: RobotDataset) -> Iterator[FilmStrip]:
    """A strip for each camera in a few episodes of each source. Those of the data set's split come first."""
    if (vision := dataset.processor.vision) is None:
        return
    folder, encode = dataset.store.folder.with_name(FRAMES), ImageEncoder(vision)
    for source, names in enumerate(dataset.pixel_names):
        lines = [read_lines(folder, name) for name in names]
        rows = [row for row in episode_rows(dataset.store, source) if row.split]
        decoded = [row for row in rows if all(row.first in own for own in lines)]
        for row in sorted(decoded, key=lambda row: row.split != dataset.split)[:_EPISODES]:
            frames = np.unique(np.linspace(0, row.frames - 1, _FRAMES).round().astype(int)).tolist()
            images = [[pixels[row.first + frame][None] for pixels in dataset.pixels[source]] for frame in frames]
            for name, windows in zip(vision.names, encode(images, shifted=False).values(), strict=True):
                yield FilmStrip(row.name, name, frames, windows[:, -1])
