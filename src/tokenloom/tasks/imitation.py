"""Imitation learning (behaviour cloning): a robot policy that predicts the action tokens of demonstrations.

The action codec needs numba, which is slow to import. So this module, which every run asks about its data, imports
the robot code only in the methods that use it.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

from tokenloom.checkpoint.format import Checkpoint
from tokenloom.checkpoint.locate import Located, Origin, locate
from tokenloom.checkpoint.trainer_state import DataIdentity
from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import InputError, require
from tokenloom.core.settings import fill, from_dict, to_dict
from tokenloom.data.examples import Datasets
from tokenloom.data.preview import JointPlot, Preview
from tokenloom.data.store import Split, Store, StoreWriter
from tokenloom.robot.config import PolicyConfig, RobotConfig, changeable, may_change, source_robots
from tokenloom.robot.record import PolicySummary
from tokenloom.robot.vision.config import VisionConfig
from tokenloom.sources.robot.episodes import is_robot_data
from tokenloom.storage.records import parse_record
from tokenloom.storage.run_folder import STORE_RECORD
from tokenloom.tasks.base import Defaults, Evaluation, ExampleLengths, Replica, Task, Training, perplexity
from tokenloom.text.config import TokenizerConfig

if TYPE_CHECKING:
    import torch

    from tokenloom.data.robot.dataset import RobotDataset
    from tokenloom.inference.policy.policy import Policy
    from tokenloom.models.policy import PolicyNetwork
    from tokenloom.robot.processor import Processor

log = logging.getLogger(__name__)

_EVALUATED_CHUNKS = 1024
_NEW_TASK_TOKENS = 64  # The context has this much room for a longer task text than any in the data.


@dataclass(frozen=True)
class Imitation(Task):
    continues: bool = False
    """Whether the run goes on from a checkpoint."""
    trains: bool = True
    """False if the store is only written to be scored, and so must not change the policy's processor."""

    sections = ("robot", "policy", "vision", "rollout")
    data_settings = ("episodes", "exclude_episodes", "validation_episodes", "only_successes", "clip_spikes", "cameras")
    asset = "policy"
    load_options = ("limits", "robot", "temperature", "execute", "samples", "smooth", "cameras", "corrected_images")
    defaults = Defaults(min_tokens=3_000_000, max_epochs=40, fine_tunes=False)  # Policies improve over many epochs.
    scores = ("rollout_score",)

    @classmethod
    def recognizes(cls, config: TrainConfig) -> bool:
        sources = config.data.sources
        described = (config.robot, config.policy, config.vision) != (RobotConfig(), PolicyConfig(), VisionConfig())
        if described or any(source.actions or source.states or source.robot or source.cameras for source in sources):
            return True
        return not any(source.column or source.include for source in sources) and is_robot_data(sources[0].path)

    def inherit(self, origin: Origin | None, continues: bool) -> Self:
        built_in = not self.overrides.has_data and self.overrides.model is None and self.overrides.tokenizer is None
        require(built_in, "A policy takes its data from files, and builds its own network.")
        require(
            self.config.tokenizer == TokenizerConfig(),
            "Robot data takes no tokenizer settings. Set data.kind if it is text.",
        )
        require(not self.config.data.skip_bad_records, "data.skip_bad_records is for text and chats, not episodes.")
        config = self.config
        if origin and not continues and _is_older(origin):  # A new run has the present defaults.
            config = replace(config, policy=fill(config.policy, smooth=True, prompt_start=config.data.trim_idle))
        return replace(self, config=config, continues=continues)

    def store_writer(self, origin: Origin | None) -> StoreWriter:
        from tokenloom.data.robot.writer import EpisodeWriter
        from tokenloom.tasks.policy_vision import camera_writer

        config = self.config
        policy = fill(config.policy, prompt_start=config.data.trim_idle)
        processor = self._inherited_processor(origin) if origin else policy
        keeps_behaviour = origin and self.continues and _is_older(origin)
        cameras = camera_writer(self, origin, self.continues)
        return EpisodeWriter(config.data, config.robot, processor, self.trains and not keeps_behaviour, cameras)

    def write_store(self, origin: Origin | None, accept: Callable[[Store], object] | None = None) -> None:
        from tokenloom.data.robot.cameras.cache import prune_cache

        super().write_store(origin, accept)
        if not self.shared:
            store = Store.open(self.folder)
            prune_cache(store.frames, {name for own in store.record.get("pixels", ()) for name in own})

    def check_shared(self, origin: Origin | None) -> None:
        from tokenloom.data.robot.cameras.stored import verify_pixels
        from tokenloom.data.robot.writer import was_written_for
        from tokenloom.tasks.policy_vision import camera_writer

        camera_writer(self, origin, self.continues)  # This refuses camera settings that do not fit the weights.
        is_new = self.trains and not self.continues
        if origin and not was_written_for(self.store, self._inherited_processor(origin), with_limits=is_new):
            raise InputError(
                f"The token store {self.store.folder} has another codec, scaling, cameras or limits than the policy in "
                f"{origin.path}. Prepare the episodes with that policy as --init."
            )
        if not self.store.settings:  # The frames of another run's store have no block checksums.
            verify_pixels(self._datasets.train)
            verify_pixels(self._datasets.validation)

    def with_store_choices(self) -> Self:
        from tokenloom.tasks.policy_vision import with_vision_choices

        summary = parse_record(self.store.record.get("policy"), PolicySummary, self.folder)
        config = with_vision_choices(super().with_store_choices().config, summary.vision)
        model, stored = config.model, summary.settings
        if model.vocab_size and model.vocab_size < self.store.vocab_size:  # New tasks have added tokens.
            model = replace(model, vocab_size=self.store.vocab_size)
        if self.continues and model.context:
            # If the episodes have changed, a branch takes the longer context, and a resume names the change.
            model = replace(model, context=max(model.context, self._needed_context()))
        return replace(self, config=replace(config, model=model, policy=fill(config.policy, **to_dict(stored))))

    def data_identity(self) -> DataIdentity:
        frames = " and their camera frames" if "pixels" in self.store.record else ""
        identity = super().data_identity()
        return replace(identity, size=identity.size + frames)

    def way_on(self, checkpoint: Checkpoint) -> str:
        return (
            "To fine-tune its weights on these episodes, with limits and scaling that cover them, give the same "
            f"settings and: --init {checkpoint.path} --out NEW_FOLDER"
        )

    def example_lengths(self) -> ExampleLengths:
        asked, needed = self.config.model.context, self._needed_context()
        require(not asked or asked >= needed, f"model.context must be at least {needed}, for the longest chunk.")
        return replace(self._lengths, context=needed)

    def datasets(self, context_length: int) -> Datasets[RobotDataset]:
        return self._datasets

    @cached_property
    def processor(self) -> Processor:
        """The store's processor, with the settings that a run may change, such as temperature and action limits."""
        config, dataset = self.config, self._datasets.train
        given = source_robots([source.robot for source in config.data.sources], config.robot)
        robots = {stored.robot: robot for robot, stored in zip(given, dataset.sources, strict=True)}
        return dataset.processor.with_settings(config.policy, robots)

    def preview(self, split: Split) -> Preview:
        from tokenloom.data.robot.dataset import RobotDataset
        from tokenloom.data.robot.summary import preview_episodes

        return preview_episodes(RobotDataset(self.store, split))

    def build_network(self, seed: int) -> PolicyNetwork:
        from tokenloom.models.build import build_policy

        return build_policy(self.config.model, seed, *self.processor.shape)

    def start(self, replica: Replica, datasets: Datasets, checkpoint: Checkpoint | None, dry: bool) -> Training:
        from tokenloom.tasks.policy_vision import start_vision

        is_new = checkpoint is None and not self.config.init
        start_vision(cast("PolicyNetwork", replica.model), self.config.vision, loads_pretrained=is_new and not dry)
        return super().start(replica, datasets, checkpoint, dry)

    def describe(self, datasets: Datasets) -> Iterator[str]:
        from tokenloom.data.robot.summary import stored_diagnoses
        from tokenloom.tasks.policy_vision import describe_cameras

        store, policy = self.store, self.processor.settings
        frames = store.count("train", "frames")
        yield (
            f"Data:    {frames:,} frames in {store.count('train', 'documents'):,} training episode(s), "
            f"{store.count('validation', 'documents'):,} held out"
        )
        yield (
            f"Policy:  chunks of {policy.horizon} frames, {policy.execute} executed, in "
            f"{self.training_tokens / frames:.1f} tokens of {policy.vocab_size:,}; history {policy.history}"
        )
        for robot in self.processor.robots:
            start = "its state" if robot.starts_from_state else "reset(command=...)"
            anchor = "its state" if robot.settings.anchor else f"the previous command, and the first from {start}"
            anchor = f"; chunks start from {anchor}" if robot.anchored else ""
            yield f"         {robot.name}: {robot.state_width} state and {robot.space.width} action columns{anchor}"
            if unmeasured := [robot.column_name(column) for column in robot.anchored if column not in robot.measured]:
                log.warning(
                    f"No state column measures {', '.join(unmeasured)}, so nothing keeps those commands near the arm. "
                    "If one does, in the same units, name it in robot.anchor."
                )
            own = {name: getattr(robot.settings, name) for name in changeable(RobotConfig)}
            limits = ", ".join(f"{name} {to_dict(value)}" for name, value in own.items() if value not in (None, ()))
            if limits:
                yield f"         its limits, beside the demonstrated ones: {limits}"
        yield from describe_cameras(self._datasets.train)
        store.log_notes(self.config.data.source_names)
        for diagnosis in stored_diagnoses(store):
            log.warning("%s", diagnosis)

    def check_validation(self, replica: Replica) -> None:
        from tokenloom.tasks.policy_eval import rollout_metrics

        rollout_metrics(replica, self.processor, replace(self.config.rollout, episodes=1, max_steps=1))

    def validation_extras(self, replica: Replica, datasets: Datasets[RobotDataset]) -> dict[str, Any]:
        from tokenloom.tasks.policy_eval import open_loop_metrics, rollout_metrics

        errors = open_loop_metrics(replica, self.processor, datasets.validation)
        return errors | rollout_metrics(replica, self.processor, self.config.rollout)

    def describe_validation(self, metrics: Mapping[str, Any]) -> Iterator[str]:
        yield from super().describe_validation(metrics)
        for name in (key.removeprefix("val_error/") for key in metrics if key.startswith("val_error/")):
            error, still = metrics[f"val_error/{name}"], metrics[f"val_still/{name}"]
            yield f"{name}: RMS error {error:.4g} on held-out chunks; holding still, {still:.4g}"
        if "rollout_score" in metrics:
            success = "" if metrics["rollout_success"] is None else f", success {metrics['rollout_success']:.0%}"
            yield f"rollout score {metrics['rollout_score']:.3f}{success}"

    def save_assets(self, folder: Path) -> dict[str, Any]:
        return {"policy": self.processor.write(folder)}

    @classmethod
    def load(cls, found: Located, device: torch.device, **options: Any) -> Policy:
        from tokenloom.inference.policy.acting import current_processor, with_limits
        from tokenloom.inference.policy.action_sampler import ActionSampler
        from tokenloom.inference.policy.policy import Policy
        from tokenloom.tasks.policy_vision import for_client

        assert found.folder
        if unused := [name for name in ("settings", "tokenizer", "model", "base", "int8") if options.get(name)]:
            log.warning("These options are for a text model, and have no effect on a policy: %s.", ", ".join(unused))
        processor = with_limits(current_processor(found.folder), options.get("limits") or {}, options.get("robot"))
        acting = {name: options.get(name) for name in ("temperature", "execute", "samples", "smooth")}
        processor = processor.with_settings(from_dict(PolicyConfig, acting, "policy."), {})
        processor = for_client(processor, options.get("corrected_images"))
        return Policy(ActionSampler.load(found, device, processor), options.get("robot"), options.get("cameras"))

    def evaluate(self, found: Located, device: torch.device, split: Split) -> Evaluation:
        from tokenloom.data.robot.cameras.stored import verify_pixels
        from tokenloom.data.robot.dataset import RobotDataset
        from tokenloom.inference.policy.action_sampler import ActionSampler
        from tokenloom.tasks.objectives import summed_loss
        from tokenloom.tasks.policy_eval import chunk_errors, joint_errors, predict_evenly

        sampler = ActionSampler.load(found, device)
        robot, *others = sampler.processor.robots
        has_files = self.config.data.sources and not self.shared
        require(not (others and has_files), "A policy of several robots is evaluated on its own split.")
        replace(self, config=replace(self.config, robot=robot.asked), trains=False).open_for_evaluation(found.folder)
        examples = RobotDataset(self.store, split)
        tokens = self.store.count(split, "tokens")
        verify_pixels(examples)
        loss = summed_loss(sampler.network, examples, int(examples.lengths.max()), device) / tokens
        predictions = predict_evenly(sampler, examples, _EVALUATED_CHUNKS)
        errors = chunk_errors(predictions, sampler.processor)
        joints = joint_errors(predictions, sampler.processor)
        return Evaluation(loss, perplexity(loss), None, tokens, 0, errors, joints)

    def plot_predictions(self, run: Path) -> list[list[JointPlot]]:
        require((self.folder / STORE_RECORD).is_file(), "The run has no token store.")
        require(self.store.count("validation", "frames"), "The run holds no episode out.")
        found = locate(run, purpose="test")
        require(found.folder, "The run's checkpoint.test names weights without a policy's processor.")
        self.open_for_evaluation(None)

        from tokenloom.data.robot.cameras.stored import verify_pixels
        from tokenloom.inference.policy.action_sampler import ActionSampler
        from tokenloom.models.build import pick_device
        from tokenloom.tasks.policy_eval import episode_plots

        verify_pixels(self._datasets.validation)
        return episode_plots(ActionSampler.load(found, pick_device("cpu")), self._datasets.validation)

    @classmethod
    def summarize_assets(cls, model: Origin) -> dict[str, Any]:
        policy = parse_record(model.assets["policy"], PolicySummary, model.path)
        robots = [robot.settings.name for robot in policy.robots]
        cameras = (
            {"cameras": [each.describe() for each in policy.vision.cameras], "image_encoder": policy.vision.encoder}
            if policy.vision
            else {}
        )
        return {"policy": to_dict(policy.settings), "robots": robots, "codec": policy.codec} | cameras

    @cached_property
    def _datasets(self) -> Datasets[RobotDataset]:
        from tokenloom.data.robot.dataset import RobotDataset

        train = RobotDataset(self.store, "train", self.config.policy.noise, self.config.vision.state_dropout)
        return Datasets(train, RobotDataset(self.store, "validation"))

    @cached_property
    def _lengths(self) -> ExampleLengths:
        return ExampleLengths.of(self._datasets.train.lengths, self._datasets.validation.lengths)

    def _needed_context(self) -> int:
        """The context must hold the longest chunk that the grammar allows, after any prompt."""
        processor, longest = self._datasets.train.processor, self._lengths.context
        room = max(each.max_tokens for each in processor.statistics) + processor.settings.history
        return room + longest + _NEW_TASK_TOKENS if processor.tasks.tokenizer else max(room, longest)

    def _inherited_processor(self, origin: Origin) -> Processor:
        """Weights keep the codec and the normalization that they were trained with, and their run's limits."""
        from tokenloom.inference.policy.acting import current_processor
        from tokenloom.robot.fit import disagreements
        from tokenloom.robot.processor import Processor

        processor = (
            Processor.read(origin.path, origin.assets["policy"]) if self.continues else current_processor(origin)
        )
        stored = to_dict(processor.settings)
        changes = [
            f"policy.{name}: {stored[name]} -> {value}"
            for name, value in to_dict(self.config.policy).items()
            if not may_change(PolicyConfig, name) and stored[name] != value
        ]
        for source in self.config.data.sources:
            given = source.robot or self.config.robot
            nearest = min((disagreements(robot, given) for robot in processor.robots), key=len)
            changes += nearest
        require(
            not changes,
            f"These settings would give other meanings to the inputs and ids of {origin.path}: {'; '.join(changes)}. "
            "Undo that, or start afresh in a new --out.",
        )
        if self.continues:
            return processor
        # The limits are inherited, but not the decision to do without them.
        robots = [replace(robot, settings=replace(robot.settings, safety=None)) for robot in processor.robots]
        return replace(processor, robots=tuple(robots))


def _is_older(origin: Origin) -> bool:
    """Whether a policy was stored before policies had an envelope."""
    return not any("envelope" in each for each in origin.assets["policy"].get("statistics", ()))
