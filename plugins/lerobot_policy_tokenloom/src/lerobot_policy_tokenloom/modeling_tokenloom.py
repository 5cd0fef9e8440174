"""A tokenloom `Policy` behind LeRobot's policy interface. The `Policy` plans, and applies the safety limits."""

import logging
import math
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from huggingface_hub import snapshot_download
from lerobot.configs import PreTrainedConfig
from lerobot.policies import PreTrainedPolicy
from lerobot.policies.chunk import ChunkPolicySpec, ExecutionMode

from lerobot_policy_tokenloom import joints
from lerobot_policy_tokenloom.chunks import ChunkHistory
from lerobot_policy_tokenloom.configuration_tokenloom import NO_TRAINING, TokenloomConfig
from lerobot_policy_tokenloom.hook import hook_rollout
from tokenloom import InputError
from tokenloom.inference.policy.lerobot_folder import MODEL, PIPELINE_FILES
from tokenloom.inference.policy.policy import warm_up
from tokenloom.tasks.trained.load import load_policy

log = logging.getLogger(__name__)

_LOAD_OPTIONS = ("device", "temperature", "samples", "execute", "smooth", "corrected_images", "limits")
_HUB_OPTIONS = ("revision", "cache_dir", "token", "force_download", "local_files_only")
_RATE_TOLERANCE = 0.05


class TokenloomPolicy(PreTrainedPolicy):
    """Load it with `from_pretrained`, from a folder that `tokenloom export --format lerobot` wrote."""

    config_class = TokenloomConfig
    name = "tokenloom"

    def __init__(self, config: TokenloomConfig, folder: Path | None = None, **_: Any) -> None:
        super().__init__(config)
        if folder is None:
            raise NotImplementedError(NO_TRAINING)
        self._folder = folder
        self.policy = load_policy(folder / MODEL, **{name: getattr(config, name) for name in _LOAD_OPTIONS})
        (self._columns,) = self.policy.limits.values()
        joints.check_renaming("action", config.action_feature_names, self._columns["actions"])
        joints.check_renaming("state", config.state_feature_names, self._columns["states"])
        hook_rollout()
        self._state_columns: list[int] | slice = slice(None)
        self._fps = config.fps
        self._episodes = 0  # Those that have begun. Each has a seed of its own.
        warm_up(self.policy)
        self.reset()

    @classmethod
    def from_pretrained(
        cls, pretrained_name_or_path: str | Path, *, config: TokenloomConfig | None = None, **options: Any
    ) -> "TokenloomPolicy":
        """Load an exported folder, or a Hub repository that holds one."""
        folder = Path(pretrained_name_or_path)
        if not folder.is_dir():
            hub_options = {name: options[name] for name in _HUB_OPTIONS if name in options}
            folder = Path(snapshot_download(str(pretrained_name_or_path), **hub_options))
        return cls(config or PreTrainedConfig.from_pretrained(folder), folder).eval()

    def _save_pretrained(self, save_directory: Path) -> None:
        self.config._save_pretrained(save_directory)
        if save_directory.resolve() != self._folder.resolve():
            shutil.copytree(self._folder / MODEL, save_directory / MODEL, dirs_exist_ok=True)
            for name in PIPELINE_FILES:
                shutil.copyfile(self._folder / name, save_directory / name)

    def match_robot(self, actions: Sequence[str], states: Sequence[str], fps: float) -> None:
        """Check the names of a robot's action and state columns and its control rate, and read its state by name."""
        joints.check_actions(self.config.action_feature_names, actions)
        if self._columns["states"]:
            self._state_columns = joints.state_columns(self.config.state_feature_names, states)
        if self.config.fps and not math.isclose(fps, self.config.fps, rel_tol=_RATE_TOLERANCE):
            raise InputError(
                f"The policy was trained at {self.config.fps:g} frames a second, and --fps is {fps:g}. Give "
                f"--fps={self.config.fps:g}, or --policy.fps={fps:g} to move at another speed on purpose."
            )
        self._fps = fps

    def reset(self) -> None:
        """Begin an episode. Its seeds depend on the size of the batch, so they wait for the first observation."""
        self._has_begun = False
        self._must_replan = False
        self._chunks = ChunkHistory(self.policy)
        self.last_sent: np.ndarray | None = None
        """The last action (D,) that lerobot-rollout took for the robot."""

    def drop_queued_actions(self) -> None:
        """Have the next `select_action` plan a new chunk, as after a change of task. The episode goes on."""
        self._must_replan = True

    def select_action(self, batch: dict[str, Any], **_: Any) -> torch.Tensor:
        """The next action of each environment, (N, D)."""
        observation = self._observation(batch)
        # `stream` begins a chunk at once, and `act` goes on with that chunk.
        actions = next(self.policy.stream(observation)) if self._must_replan else self.policy.act(observation)
        self._must_replan = False
        return self._tensor(actions)

    def supports_rtc(self) -> bool:
        return True

    def chunk_inference_spec(self) -> ChunkPolicySpec:
        """Plain asynchronous chunks are not offered: without a prefix, the step between two chunks has no limit."""
        horizon, execute = self.policy.horizon, self.policy.execute
        return ChunkPolicySpec(prediction_steps=horizon, execution_steps=execute, modes=(ExecutionMode.RTC_GUIDED,))

    def predict_action_chunk(
        self,
        batch: dict[str, Any],
        inference_delay: int | None = None,
        prev_chunk_left_over: torch.Tensor | None = None,
        **_: Any,
    ) -> torch.Tensor:
        """An action chunk for each environment, (N, horizon, D).

        In real-time chunking, the robot goes on with `prev_chunk_left_over` while this runs, for an estimated
        `inference_delay` frames. LeRobot then skips as many frames of the new chunk as have really passed.
        """
        began = time.monotonic()
        observation = self._observation(batch)
        if prev_chunk_left_over is None:
            # LeRobot's queue is empty, so the robot is holding its last action, if it has had one.
            return self._tensor(self._chunks.plan(observation, executed=self._chunks.executed(self.last_sent)))
        left_over = prev_chunk_left_over.detach().cpu().numpy()
        queued = self._chunks.whole_queue(left_over[None] if left_over.ndim == 2 else left_over)
        return self._tensor(self._plan_after(observation, queued, inference_delay or 0, began))

    def _plan_after(self, observation: dict[str, Any], queued: np.ndarray, delay: int, began: float) -> np.ndarray:
        """A chunk that begins with all the queued actions that the robot will have executed when it arrives."""
        queued = queued[:, : self.policy.horizon - 1]
        committed = queued[:, : delay + self.config.delay_margin]
        chunk = self._chunks.plan(observation, prefix=committed)
        # One frame is added for the time that LeRobot takes before and after this call.
        passed = math.ceil((time.monotonic() - began) * self._fps) + 1 if self._fps else 0
        # A chunk that begins with the whole queue cannot be late: if the queue runs dry, LeRobot warns and discards it.
        if passed <= committed.shape[1] or committed.shape == queued.shape:
            return chunk
        # The robot has gone past the prefix, and would jump from the old chunk to the new one.
        log.warning(f"Planning took {passed} frames, and {committed.shape[1]} were committed. Planning again.")
        self._chunks.undo()
        return self._chunks.plan(observation, prefix=queued)

    def _observation(self, batch: dict[str, Any]) -> dict[str, Any]:
        """LeRobot's batch as the policy takes it. The first one after a reset begins the episodes."""
        keys = dict(self.config.camera_keys)
        if self._columns["states"]:
            keys["state"] = "observation.state"
        if missing := [key for key in keys.values() if key not in batch]:
            present = [key for key in batch if key.startswith("observation.")]
            raise InputError(f"The policy needs {missing}, and the robot gives {present}. Use --rename_map.")
        observation = {name: batch[key].cpu() for name, key in keys.items()}
        if "state" in observation:
            observation["state"] = observation["state"][:, self._state_columns]
        # LeRobot gives an empty text when no task was named.
        task = batch.get("task")
        observation["task"] = [text or None for text in task] if isinstance(task, list | tuple) else task or None
        if not self._has_begun:
            self._begin(batch)
        return observation

    def _begin(self, batch: dict[str, Any]) -> None:
        """Reset the policy, with a new seed for each environment of the batch."""
        count = next(len(value) for key, value in batch.items() if key.startswith("observation."))
        first = self.config.seed
        seeds = None if first is None else [first + self._episodes + row for row in range(count)]
        self.policy.reset(seed=seeds)
        self._episodes += count
        self._has_begun = True

    def _tensor(self, actions: np.ndarray) -> torch.Tensor:
        return torch.as_tensor(actions, dtype=torch.float32, device=self.config.device)

    def get_optim_params(self) -> NoReturn:
        raise NotImplementedError(NO_TRAINING)

    def forward(self, batch: dict[str, Any]) -> NoReturn:
        raise NotImplementedError(NO_TRAINING)
