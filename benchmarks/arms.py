"""Policies trained on real recordings drive a simulated arm that lags, sticks, and is sent home by hand.

python benchmarks/arms.py [g1] [cr5] [--runs FOLDER]

The limits that each command is checked against are computed here, from the recordings. The last case needs openpi's
client (packages/openpi-client in its repository) and dm-tree. With --runs, trained runs are kept and used again.
"""

import argparse
import logging
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from measure import public_data, tokenloom
from openpi_client.action_chunk_broker import ActionChunkBroker
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from serving import serving

from tokenloom import load
from tokenloom.actions import read_episodes

SETS = {"g1": "robot/g1-lerobot-v21", "cr5": "robot/cr5-lerobot-v21"}
FRAMES = 120
LAG = 4  # Real arms trail their commands by 4 to 6 frames.
MARGIN, ROUNDING = 0.05, 0.01  # The default margin, and two default tolerances, as shares of a column's range.


class PositionArm:
    def __init__(self, pose):
        self.pose = np.array(pose)

    def move(self, command):
        self.pose = self.pose + (command - self.pose) / (1 + LAG)


class VelocityArm:
    def __init__(self, pose):
        self.pose, self.velocity = np.array(pose), np.zeros(len(pose))

    def move(self, command):
        self.velocity += (command[: len(self.pose)] - self.velocity) / (1 + LAG)
        self.pose = self.pose + self.velocity / 10


def trained(name, run):
    data = ["--data.path", public_data(SETS[name])]
    if not run.exists():
        if space := tokenloom("data", "show", *data, "--json").json()["suggested_space"]:
            run.with_suffix(".toml").write_text(space)
            data += ["--robot.space", run.with_suffix(".toml")]
        tokenloom("train", *data, "--out", run)
    return run


def drive(act, arm, case):
    """The poses and commands of one episode."""
    home, poses, commands = arm.pose, [], []
    for frame in range(FRAMES):
        if case == "sent home" and frame == FRAMES // 2 + 3:
            arm = type(arm)(home)
        poses.append(arm.pose)
        commands.append(act(arm.pose))
        if case != "blocked" or frame < FRAMES // 4:
            arm.move(commands[-1])
    return np.array(poses), np.array(commands)


def report(case, results, episodes, interventions):
    """Each limit is given as the largest share of it that any command used. Above 1 is a violation."""
    actions, states = (np.concatenate([getattr(e, name) for e in episodes]) for name in ("actions", "states"))
    span, middle = np.ptp(actions, axis=0), (actions.max(axis=0) + actions.min(axis=0)) / 2
    poses, commands = (np.array(each) for each in zip(*results, strict=True))
    usual = np.median([np.abs(e.states[:FRAMES] - e.states[0]).max() for e in episodes])
    moved = (np.abs(poses - poses[:, :1]).max(axis=(1, 2)) > 0.25 * usual).sum()
    shares = {"range": np.abs(commands - middle) / ((0.5 + MARGIN + ROUNDING) * span)}
    if poses.shape == commands.shape:
        step = np.max([np.abs(np.diff(e.actions, axis=0)).max(axis=0) for e in episodes], axis=0)
        steps = np.abs(np.diff(commands, axis=1)) / ((1 + MARGIN) * step + ROUNDING * span)
        shares["step"] = np.delete(steps, FRAMES // 2 + 2, axis=1) if case == "sent home" else steps
        lead = np.abs(actions - states).max(axis=0)
        shares["lead"] = np.abs(commands - poses) / ((1 + MARGIN) * lead + ROUNDING * span)
    used = ", ".join(f"{name} {values.max():.2f}" for name, values in shares.items())
    print(f"  {case}: {moved} of {len(results)} move; limits used: {used}; {dict(interventions)}", flush=True)


def measure(name, run):
    episodes = list(read_episodes(public_data(SETS[name])))
    shown = tokenloom("data", "show", run, "--json").json()["episodes"]
    held_out = {each["name"] for each in shown if each["split"] == "validation"}
    starts = [episode.states[0] for episode in episodes if episode.name in held_out]
    Arm, policy = PositionArm if name == "g1" else VelocityArm, load(run)
    print(f"{name}, from {len(starts)} held-out start poses:")
    for case in ("free", "blocked", "sent home"):
        results, policy.interventions = [], Counter()
        for seed, start in enumerate(starts):
            policy.reset(seed=seed)
            results.append(drive(policy.act, Arm(start), case))
        report(case, results, episodes, policy.interventions)
    with serving(run) as (port, _):
        # One connection serves all episodes, and openpi's reset tells the server nothing.
        broker, answers = ActionChunkBroker(WebsocketClientPolicy("127.0.0.1", port), action_horizon=5), []

        def act(pose):
            answers.append(broker.infer({"observation/state": pose}))
            return answers[-1]["actions"]

        results = [broker.reset() or drive(act, Arm(start), "free") for start in starts]
        report("openpi, 5 of 8", results, episodes, answers[-1]["interventions"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=list(SETS))
    parser.add_argument("--runs", type=Path)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.names:
            measure(name, trained(name, Path(arguments.runs or scratch, name)))
