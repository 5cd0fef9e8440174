"""tokenloom codec fit DATA --out DIR, and tokenloom codec report CODEC [DATA]"""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

from tokenloom.cli.parsing import parse, print_result
from tokenloom.core.errors import MissingExtra, require

if TYPE_CHECKING:
    from tokenloom.actions import ActionCodec, ActionSpace, Episode, Report

log = logging.getLogger(__name__)

_USAGE = """usage: tokenloom codec fit DATA --out DIR    Fit an action codec to robot data
       tokenloom codec report CODEC [DATA]   Show its figures, and plot true against decoded motion"""


@dataclass(frozen=True, kw_only=True)
class Reading:
    space: str | None = None
    """A preset, such as libero or joints7_absolute_gripper, or a TOML file."""
    actions: Annotated[tuple[str, ...], tyro.conf.arg(aliases=["--data.actions"])] = ()
    """The keys or columns that hold the actions, or patterns of them. Default: the usual ones."""
    encoding: Annotated[str | None, tyro.conf.arg(aliases=["--data.encoding"])] = None
    """Of CSV and JSON files. Default: detected."""
    fps: float | None = None
    """The data's frames a second. Default: what the files say."""
    json: bool = False
    """Print JSON."""

    def episodes(self, path: str) -> Iterator["Episode"]:
        from tokenloom.actions import read_episodes

        episodes = read_episodes(path, actions=self.actions, states=None, encoding=self.encoding)
        return (replace(each, fps=each.fps if self.fps is None else self.fps) for each in episodes)


@dataclass(frozen=True, kw_only=True)
class Fit(Reading):
    """Fit an action codec. Without --space, the columns are plain numbers with tolerances from their ranges."""

    data: tyro.conf.Positional[str]
    """A LeRobot folder, or a file, folder or glob of HDF5, zarr, npy, npz, CSV or JSON episodes."""
    out: str
    """The folder to save the codec in."""
    tolerance: tuple[float, ...] = ()
    """For plain numbers, in stored units: one for all columns, or one for each."""
    order: int | None = None
    """1 codes the steps, and 2 the change of step. Default: as the space says, or 1."""
    horizon: int | None = None
    """The usual frames in a chunk. Default: one second, or 30."""
    vocab_size: int = 4096
    """The number of ids."""
    rate: float | None = None
    """Resample to this many frames a second."""
    work_dir: str | None = None
    """Where to stage the episodes. Default: the temporary folder."""
    overwrite: bool = False
    """Replace another codec in --out."""


@dataclass(frozen=True, kw_only=True)
class Show(Reading):
    """Print a codec's figures. Given data, measure them on that, and plot true against decoded motion."""

    codec: tyro.conf.Positional[str]
    """A codec's folder, a policy's model/ folder, or a Hugging Face name."""
    data: tyro.conf.Positional[str | None] = None
    """The episodes to measure and plot."""
    episode: int = 0
    """Which of them to plot, counted from 0."""
    plot: str | None = None
    """The picture to write: PNG, SVG or PDF. Default: codec-motion.png in the codec's folder."""


def run(arguments: Sequence[str]) -> None:
    action, *rest = arguments or ["--help"]
    if action == "fit":
        _fit(parse(Fit, "codec fit", rest))
    elif action == "report":
        _report(parse(Show, "codec report", rest))
    else:
        require(action in ("-h", "--help"), f"There is no action {action!r}.\n{_USAGE}")
        print(_USAGE)


def _fit(given: Fit) -> None:
    from tokenloom.actions import ActionCodec

    space = _space(given)
    space = space if given.order is None else space.with_order(given.order)
    options = {name: getattr(given, name) for name in ("horizon", "vocab_size", "rate", "work_dir")}
    codec = ActionCodec.fit(given.episodes(given.data), space=space, **options)
    codec.save(given.out, overwrite=given.overwrite)
    _print(codec, codec.report, given.json)
    log.info("Saved the codec in %s.", given.out)


def _space(given: Fit) -> "ActionSpace":
    from tokenloom.actions.fit.tolerances import assumptions, plain_space
    from tokenloom.actions.space import ActionSpace, as_space

    if given.space:
        require(not given.tolerance, "--tolerance is for plain numbers. A space has its own.")
        return as_space(given.space)
    first = next(episodes := given.episodes(given.data))
    if given.tolerance:
        tolerance = given.tolerance if len(given.tolerance) > 1 else given.tolerance[0]
        return ActionSpace.vector(first.actions.shape[1], tolerance=tolerance)
    space = plain_space(episode.actions for episode in itertools.chain([first], episodes))
    log.info("%s --tolerance or --space changes that.", assumptions(space, first.action_names))
    return space


def _report(given: Show) -> None:
    from tokenloom.actions import ActionCodec
    from tokenloom.actions.plot import plot_motion
    from tokenloom.actions.space import as_space

    codec = ActionCodec.load(given.codec)
    if given.data is None:
        require(codec.report and not given.plot, "That needs the episodes: tokenloom codec report CODEC DATA.")
        _print(codec, codec.report, given.json)
        log.info("To plot true against decoded motion, add the data: tokenloom codec report CODEC DATA")
        return
    report = codec.measure(given.episodes(given.data), space=given.space)
    space = next((each for each in codec.spaces if given.space in (None, each.name)), None) or as_space(
        given.space or ""
    )
    require(0 <= given.episode < report.episodes, f"--episode must be between 0 and {report.episodes - 1}.")
    _print(codec, report, given.json)
    folder = Path(given.codec).expanduser()
    path = Path(given.plot) if given.plot else (folder if folder.is_dir() else Path()) / "codec-motion.png"
    try:
        plot_motion(codec, space, next(itertools.islice(given.episodes(given.data), given.episode, None)), path)
        log.info("Plotted episode %d in %s.", given.episode, path)
    except MissingExtra as error:
        if given.plot:
            raise
        log.warning("%s", error)


def _print(codec: "ActionCodec", report: "Report | None", as_json: bool) -> None:
    assert report
    if as_json:
        about = {"horizon": codec.horizon, "vocab_size": codec.vocab_size, "fingerprint": codec.fingerprint}
        print_result(asdict(report) | about, as_json)
    else:
        print(f"Chunks of {codec.horizon} frames; {report}")
