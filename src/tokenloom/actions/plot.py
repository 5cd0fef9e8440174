"""A plot of the true motion against its reconstruction from tokens."""

from pathlib import Path

from tokenloom.actions.codec import ActionCodec
from tokenloom.actions.geometry.paths import Geometry, offsets_of
from tokenloom.actions.inputs import boundary_at_rest
from tokenloom.actions.space import ActionSpace, dimensions
from tokenloom.core.arithmetic import ceil_div
from tokenloom.core.errors import InputError, import_extra
from tokenloom.sources.robot.episodes import Episode

_MAX_FRAMES, _MAX_PANELS = 600, 48


def plot_motion(codec: ActionCodec, space: ActionSpace, episode: Episode, path: Path) -> None:
    """Encode and decode the start of an episode, and draw each dimension of its path."""
    figures = import_extra("matplotlib.figure", "plot", "A plot")
    true, fps = episode.actions[:_MAX_FRAMES], episode.fps
    options: dict = {"space": space, "fps": fps, **boundary_at_rest(space, true[0])}
    decoded = codec.decode(codec.encode(true, **options), frames=len(true), **options)
    geometry = Geometry(space, fps, None)
    paths = [geometry.path(rows, offsets_of([len(true)]), geometry.origin[None]) for rows in (true, decoded)]
    lines, panels = [geometry.vectors(each) for each in paths], []
    for c in space.components:
        for i, column in enumerate(c.columns[: dimensions(c)]):
            name = episode.action_names[column] if episode.action_names else f"{c.name}, column {column}"
            if c.levels:
                panels.append((name, true[:, column], decoded[:, column]))
            else:
                name = f"{c.name}, rotation vector {'xyz'[i]}" if c.format else name
                wanted, got = (line[:, geometry.cells[c.name].start + i] for line in lines)
                panels.append((name + " (integral)" * (c.mode != "absolute"), wanted, got))

    panels = panels[:_MAX_PANELS]
    across = min(len(panels), 2 if len(panels) <= 8 else 4)
    down = ceil_div(len(panels), across)
    figure = figures.Figure((4.5 * max(2, across), 1.7 * down + 0.8), layout="constrained")
    for number, (name, wanted, got) in enumerate(panels, start=1):
        axes = figure.add_subplot(down, across, number)
        axes.plot(wanted, color="0.7", linewidth=3, label="true")
        axes.plot(got, color="C0", linewidth=1, label="decoded")
        axes.set_title(name, fontsize=9, loc="left", parse_math=False)
        axes.tick_params(labelsize=8)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=2)
    figure.supxlabel("frame", fontsize=9)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        figure.savefig(path, dpi=110)
    except ValueError as error:
        raise InputError(f"Cannot write {path}: {error}.") from None
