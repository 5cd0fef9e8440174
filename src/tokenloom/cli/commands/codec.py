"""tokenloom codec fit DATA --out DIR, and tokenloom codec report CODEC [DATA]"""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

from tokenloom.cli.shared import OutputFlags, print_result
from tokenloom.core.errors import MissingExtra, require
from tokenloom.core.printable import printable

if TYPE_CHECKING:
    from tokenloom.actions import ActionCodec, Episode, Report

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class EpisodeFlags(OutputFlags):
    """The flags that say how to read robot episodes."""

    space: str | None = None
    """The robot's action space: a preset, such as so101, libero or joints7_absolute_gripper, or a TOML file."""
    actions: Annotated[tuple[str, ...], tyro.conf.arg(aliases=["--data.actions"])] = ()
    """The keys or columns that hold the actions, or glob patterns of them. Default: the usual names of each format."""
    encoding: Annotated[str | None, tyro.conf.arg(aliases=["--data.encoding"])] = None
    """The text encoding of CSV and JSON files, such as cp1252. Default: detected."""
    fps: float | None = None
    """The control rate of the data, in frames a second. Default: what the files say."""

    def read(self, path: str) -> Iterator["Episode"]:
        """Stream the episodes in `path`. Each call reads them from the start."""
        from tokenloom.actions import read_episodes

        episodes = read_episodes(path, actions=self.actions, states=None, encoding=self.encoding)
        return (replace(each, fps=each.fps if self.fps is None else self.fps) for each in episodes)


@dataclass(frozen=True, kw_only=True)
class FitFlags(EpisodeFlags):
    """Fit an action codec. Without --space, the columns are plain numbers with tolerances from their ranges."""

    data: tyro.conf.Positional[str]
    """The episodes to fit on: a LeRobot folder, or a file, folder or glob of HDF5, zarr, npy, npz, CSV or JSON."""
    out: str
    """The folder to save the codec in."""
    tolerance: tuple[float, ...] = ()
    """The largest reconstruction error without --space, in stored units: one for all columns, or one for each."""
    order: int | None = None
    """The order of the codec: 1 encodes each step, and 2 the change between steps. Default: the space's, or 1."""
    horizon: int | None = None
    """The action horizon: the usual number of frames in one action chunk. Default: one second, or 30 frames."""
    vocab_size: int = 4096
    """The vocabulary size of the codec: the number of action tokens."""
    rate: float | None = None
    """Resample the episodes to this many frames a second before fitting."""
    work_dir: str | None = None
    """The folder for temporary copies of the episodes. Default: the system's temporary folder."""
    overwrite: bool = False
    """Replace a different codec that --out already holds."""


@dataclass(frozen=True, kw_only=True)
class ReportFlags(EpisodeFlags):
    """Print a codec's compression and error. With DATA, measure them on it, and plot true against decoded motion."""

    codec: tyro.conf.Positional[str]
    """The codec to report on: its folder, a policy's model/ folder, or a Hugging Face name."""
    data: tyro.conf.Positional[str | None] = None
    """The robot episodes to measure the codec on, and to plot."""
    episode: int = 0
    """The number of the episode to plot, counted from 0."""
    plot: str | None = None
    """The PNG, SVG or PDF file to write the plot to. Default: codec-motion.png in the codec's folder."""


Arguments = Annotated[FitFlags, tyro.conf.subcommand("fit")] | Annotated[ReportFlags, tyro.conf.subcommand("report")]


def preprocess(words: Sequence[str]) -> Sequence[str]:
    return words or ["--help"]


def run(arguments: FitFlags | ReportFlags) -> None:
    if isinstance(arguments, FitFlags):
        _fit(arguments)
    else:
        _report(arguments)


def _fit(arguments: FitFlags) -> None:
    from tokenloom.actions import ActionCodec
    from tokenloom.actions.fit.tolerances import plain_space
    from tokenloom.actions.space import as_space

    require(not (arguments.space and arguments.tolerance), "--tolerance is for plain numbers. A space has its own.")
    space = as_space(arguments.space or plain_space(arguments.read(arguments.data), arguments.tolerance, None, "--"))
    if arguments.order is not None:
        space = space.with_order(arguments.order)
    options = {name: getattr(arguments, name) for name in ("horizon", "vocab_size", "rate", "work_dir")}
    codec = ActionCodec.fit(arguments.read(arguments.data), space=space, **options)
    codec.save(arguments.out, overwrite=arguments.overwrite)
    _print_report(codec, codec.report, arguments.json)
    log.info("Saved the codec in %s.", arguments.out)


def _report(arguments: ReportFlags) -> None:
    from tokenloom.actions import ActionCodec
    from tokenloom.actions.plot import plot_motion
    from tokenloom.actions.space import find_space

    codec = ActionCodec.load(arguments.codec)
    if arguments.data is None:
        require(codec.report and not arguments.plot, "That needs the episodes: tokenloom codec report CODEC DATA.")
        _print_report(codec, codec.report, arguments.json)
        log.info("To plot true against decoded motion, add the data: tokenloom codec report CODEC DATA")
        return
    report = codec.measure(arguments.read(arguments.data), space=arguments.space)
    require(0 <= arguments.episode < report.episodes, f"--episode must be between 0 and {report.episodes - 1}.")
    _print_report(codec, report, arguments.json)
    folder = Path(arguments.codec).expanduser()
    path = Path(arguments.plot) if arguments.plot else (folder if folder.is_dir() else Path()) / "codec-motion.png"
    try:
        episode = next(itertools.islice(arguments.read(arguments.data), arguments.episode, None))
        plot_motion(codec, find_space(codec.spaces, arguments.space), episode, path)
        log.info("Plotted episode %d in %s.", arguments.episode, path)
    except MissingExtra as error:
        if arguments.plot:
            raise
        log.warning("%s", error)


def _print_report(codec: "ActionCodec", report: "Report | None", as_json: bool) -> None:
    assert report
    if as_json:
        about = {"horizon": codec.horizon, "vocab_size": codec.vocab_size, "fingerprint": codec.fingerprint}
        print_result(asdict(report) | about, as_json)
    else:
        print(printable(f"Chunks of {codec.horizon} frames; {report}"))
