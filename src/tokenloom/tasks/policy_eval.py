"""Evaluating a policy: its open-loop error against held-out action chunks, and its score in an environment."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from tokenloom.actions.geometry.paths import offsets_of
from tokenloom.actions.kernels.motion import Floats
from tokenloom.actions.space import per_column
from tokenloom.config.train import RolloutConfig
from tokenloom.core.errors import require
from tokenloom.core.seeds import derive_seed
from tokenloom.data.preview import Curve, JointPlot
from tokenloom.data.robot.dataset import RobotDataset, Sample
from tokenloom.data.robot.table import episode_rows
from tokenloom.inference.policy.action_sampler import ActionSampler, ChunkQuery
from tokenloom.inference.policy.interventions import unlogged
from tokenloom.inference.policy.policy import Policy
from tokenloom.inference.policy.rollout import groups, run_group, summarize
from tokenloom.models.network import evaluating
from tokenloom.models.policy import PolicyNetwork
from tokenloom.robot.embodiment import Robot
from tokenloom.robot.processor import Processor
from tokenloom.tasks.base import JointError, Replica

_VALIDATED_CHUNKS = 64
_PLOTTED_CHUNKS = 128
_BATCH_SIZE = 64


@dataclass(frozen=True)
class Prediction:
    """An open-loop chunk, beside the demonstrated one. Each array is (frames, action columns)."""

    robot: Robot
    sample: Sample
    actions: Floats
    still: Floats  # What a baseline does that holds the last command.


def predict(sampler: ActionSampler, examples: RobotDataset, indices: Sequence[int]) -> Iterator[Prediction]:
    """The chunks for these examples. The network must be in eval mode."""
    processor = sampler.processor
    for first in range(0, len(indices), _BATCH_SIZE):
        samples = {index: examples.sample(index) for index in indices[first : first + _BATCH_SIZE]}
        queries = [
            ChunkQuery(sample.observation, sample.start, np.random.default_rng(derive_seed("error", index)))
            for index, sample in samples.items()
        ]
        chunks = sampler.sample(queries, processor.settings.temperature)
        for sample, chunk in zip(samples.values(), chunks, strict=True):
            robot = processor.robots[sample.observation.robot]
            frames = len(sample.actions)
            still = np.array([robot.holding(sample.previous)] * frames)
            yield Prediction(robot, sample, np.clip(chunk.frames(frames), *robot.limits), still)


def predict_evenly(sampler: ActionSampler, examples: RobotDataset, count: int) -> list[Prediction]:
    """The chunks at `count` evenly spread frames."""
    indices = np.unique(np.linspace(0, len(examples) - 1, min(count, len(examples))).astype(int)).tolist()
    return list(predict(sampler, examples, indices))


def chunk_errors(predictions: Sequence[Prediction], processor: Processor) -> dict[str, float]:
    """The RMS error of each component in physical units: "error/NAME" of the policy, "still/NAME" of holding still."""
    squares = defaultdict(list)
    for prediction in predictions:
        robot, sample = prediction.robot, prediction.sample
        true, *guesses = (
            robot.geometry.path(np.array(actions), offsets_of([len(actions)]), sample.start.points)
            for actions in (sample.actions, prediction.actions, prediction.still)
        )
        for kind, guess in zip(("error", "still"), guesses, strict=True):
            for component, errors in robot.geometry.errors(true, guess).items():
                squares[f"{kind}/{_qualified(component, robot, processor)}"].append(np.square(errors).ravel())
    return {name: math.sqrt(np.concatenate(parts).mean()) for name, parts in squares.items()}


def joint_errors(predictions: Sequence[Prediction], processor: Processor) -> list[JointError]:
    """The RMS error of each action column that the space does not ignore, in stored units."""
    joints = []
    for robot in processor.robots:
        if own := [prediction for prediction in predictions if prediction.robot is robot]:
            true = np.concatenate([each.sample.actions for each in own])
            guesses = np.concatenate([each.actions for each in own]), np.concatenate([each.still for each in own])
            errors, still = (np.sqrt(np.square(_nearest(robot, each, true) - true).mean(axis=0)) for each in guesses)
            for column, name in _joint_names(robot, processor).items():
                joints.append(JointError(name, float(errors[column]), float(still[column])))
    return joints


def episode_plots(sampler: ActionSampler, examples: RobotDataset) -> list[list[JointPlot]]:
    """For each robot, a plot of each joint in its first episode: the demonstration, and chunks laid end to end."""
    processor = sampler.processor
    is_own = processor.codec.fingerprint == examples.processor.codec.fingerprint
    require(is_own, "The checkpoint was trained with another action codec than the token store has.")
    groups: dict[int, list[JointPlot]] = {}
    for number, source in enumerate(examples.sources):
        if source.robot in groups or not len(source.chunks):
            continue
        start, stop = source.chunks[0, 3:5].tolist()  # The rows of the frames file that this episode's examples span.
        row = [row for row in episode_rows(examples.store, number) if row.split and row.first <= start][-1]
        robot = processor.robots[source.robot]
        offset = sum(examples.counts[:number])
        places = range(0, stop - start, processor.settings.horizon)[:_PLOTTED_CHUNKS]
        predictions = predict(sampler, examples, [offset + place for place in places])
        chunks = [(each.sample.actions, _nearest(robot, each.actions, each.sample.actions)) for each in predictions]
        true = np.concatenate([actions for actions, _ in chunks])
        frames = start - row.first + np.arange(len(true))
        plots = groups.setdefault(source.robot, [])
        for column, name in _joint_names(robot, processor).items():
            curves = [Curve(0, "demonstrated", frames, true[:, column])]
            for place, (_, chunk) in zip(places, chunks, strict=True):
                curves.append(Curve(0, "predicted", frames[place : place + len(chunk)], chunk[:, column]))
            plots.append(JointPlot(name, [row.name], curves))
    return list(groups.values())


def open_loop_metrics(replica: Replica, processor: Processor, held_out: RobotDataset) -> dict[str, float]:
    if replica.collectives.rank:
        return {}
    with evaluating(replica.model):
        sampler = ActionSampler(cast(PolicyNetwork, replica.model), processor)
        errors = chunk_errors(predict_evenly(sampler, held_out, _VALIDATED_CHUNKS), processor)
    return {f"val_{name}": value for name, value in errors.items()}


def rollout_metrics(replica: Replica, processor: Processor, config: RolloutConfig) -> dict[str, Any]:
    """The workers share the episodes in fixed groups, so their number cannot change the result."""
    if not config.env:
        return {}
    collectives = replica.collectives
    options = json.loads(config.options)
    outcomes = []
    reset: dict[str, Any] = {"task": config.task, "robot": config.robot, "command": config.command or None}
    with evaluating(replica.model), unlogged():
        policy = Policy(ActionSampler(cast(PolicyNetwork, replica.model), processor), cameras=config.camera_keys)
        for seeds in groups(config.seed, config.episodes)[collectives.rank :: collectives.world_size]:
            outcomes += run_group(policy, config.env, seeds, options, config.max_steps, **reset)
    result = summarize(outcome for each in collectives.all_gather(outcomes) for outcome in each)
    return {"rollout_score": result.score, "rollout_success": result.success_rate}


def _qualified(name: str, robot: Robot, processor: Processor) -> str:
    return f"{robot.name}.{name}" if len(processor.robots) > 1 else name


def _joint_names(robot: Robot, processor: Processor) -> dict[int, str]:
    columns = (column for column in range(robot.space.width) if column not in robot.space.ignored)
    return {column: _qualified(robot.column_name(column), robot, processor) for column in columns}


def _nearest(robot: Robot, actions: Floats, true: Floats) -> Floats:
    """The same actions, with each angle and rotation written in the way that is nearest to the true one."""
    actions = actions.copy()
    for c in robot.space.components:
        if c.mode == "velocity" or c.kind not in ("angle", "rotation"):
            continue
        scale = np.array(per_column(c, "scale"))
        values, wanted = actions[:, c.columns] * scale, true[:, c.columns] * scale
        if c.kind == "angle" or c.format == "euler":
            values = wanted + (values - wanted + math.pi) % math.tau - math.pi
        elif c.format in ("quat_xyzw", "quat_wxyz", "rotvec"):
            lengths = np.linalg.norm(values, axis=1, keepdims=True).clip(1e-9)
            other = values * (1 - math.tau / lengths) if c.format == "rotvec" else -values
            is_nearer = np.linalg.norm(other - wanted, axis=1) < np.linalg.norm(values - wanted, axis=1)
            values[is_nearer] = other[is_nearer]
        actions[:, c.columns] = values / scale
    return actions
