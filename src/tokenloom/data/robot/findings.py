"""What a robot store says of its data: what is left out, what is amiss, and what contradicts the action space."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from tokenloom.data.config import DataConfig
from tokenloom.data.robot.sources import Source
from tokenloom.data.robot.table import EpisodeRow
from tokenloom.robot.diagnose import diagnose, short_toml
from tokenloom.robot.embodiment import Robot
from tokenloom.sources.robot.episodes import Episode


def note_episodes(source: Source, rows: Sequence[EpisodeRow], data: DataConfig) -> None:
    notes, used = source.notes, [row for row in rows if row.split]
    for reason, count in Counter(row.left_out for row in rows if row.left_out).items():
        notes.remark(f"episode(s) are left out, because {reason}.", count)
    notes.warn(
        f"of {len(used):,} episode(s) failed, and are imitated all the same. --data.only-successes leaves them out.",
        sum(row.success is False for row in used),
    )
    if data.only_successes:
        notes.warn("episode(s) do not say whether they succeeded, and are kept.", sum(r.success is None for r in used))
    idle = "idle frame(s), in which the robot waits at its start pose,"
    if data.trim_idle:
        notes.remark(f"{idle} are left out. --data.trim-idle false keeps them.", sum(sum(row.idle) for row in used))
    else:
        notes.warn(f"{idle} are trained on, so the policy may never start.", sum(sum(row.idle) for row in used))
    if spiked := [row for row in used if row.spikes]:
        spikes = f"frame(s) have a spike, such as frame {spiked[0].spikes[0]} of {spiked[0].name}."
        count = sum(len(row.spikes) for row in spiked)
        if data.clip_spikes:
            notes.remark(f"{spikes} Each is replaced by the median of its neighbours.", count)
        else:
            notes.warn(
                f"{spikes} The limits ignore them, but they are imitated. --data.clip-spikes removes them.", count
            )


def diagnosis(robot: Robot, names: list[str], sources: list[list[Episode]]) -> dict[str, Any]:
    """Both splits are diagnosed as they were recorded, since the suggested space must be able to encode all of that."""
    episodes = [episode for name, own in zip(names, sources, strict=True) if name == robot.name for episode in own]
    found = diagnose(episodes, robot.space, robot.settings.fps)
    return {"robot": robot.name, "findings": found.findings, "space": found.space and short_toml(found.space)}


def note_robot(source: Source, episode: Episode, robot: Robot, sees: bool) -> None:
    """Warn where a source, of which this is an episode, disagrees with its robot."""
    if not robot.state_width and not sees:
        source.notes.warn("source has no states, so the policy acts blindly. Name them with --data.states.")
    if episode.fps and robot.settings.fps and abs(episode.fps / robot.settings.fps - 1) > 0.05:
        rates = f"{episode.fps:g} frames a second, but {robot.name!r} acts at {robot.settings.fps:g}"
        source.notes.warn(f"source is recorded at {rates}. Frames are not resampled.")
    for own, known in ((episode.action_names, robot.action_names), (episode.state_names, robot.state_names)):
        if own and known and own != known:
            columns = f"{', '.join(own)}, which are taken in this order for those of {robot.name!r}: {', '.join(known)}"
            source.notes.warn(f"source has the columns {columns}.")
