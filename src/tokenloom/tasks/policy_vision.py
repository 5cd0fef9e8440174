"""What cameras add to imitation learning: their checks, their automatic settings, and the start of their encoder."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from tokenloom.checkpoint.locate import Origin
from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import require
from tokenloom.core.settings import fill
from tokenloom.data.robot.cameras.writer import CameraWriter
from tokenloom.data.robot.dataset import RobotDataset
from tokenloom.robot.processor import Processor
from tokenloom.robot.record import PolicySummary
from tokenloom.robot.vision.config import VisionConfig
from tokenloom.robot.vision.fit import disagreements, with_camera_settings, with_choices
from tokenloom.robot.vision.record import Vision
from tokenloom.storage.records import parse_record
from tokenloom.tasks.base import Task

if TYPE_CHECKING:
    from tokenloom.models.policy import PolicyNetwork

log = logging.getLogger(__name__)

_PRETRAINED_FRAMES = 16  # A pretrained encoder keeps about 100 MB of activations for each frame of a micro-batch.


def camera_writer(task: Task, origin: Origin | None, continues: bool) -> CameraWriter | None:
    """None for a policy that has no cameras. Settings that contradict the weights in `origin` are refused."""
    config = task.config
    asked = any(source.cameras for source in config.data.sources)
    known = parse_record(origin.assets["policy"], PolicySummary, origin.path).vision if origin else None
    if origin and known:
        changes = "; ".join(disagreements(known, config.vision))
        require(
            not changes,
            f"These settings do not fit the weights of {origin.path}: {changes}. Undo that, or start afresh in a new "
            "--out.",
        )
        require(
            not continues or with_camera_settings(known, config.vision) == known,
            f"{origin.path} was trained with another size, crop, rotation, flip or channel order of its cameras. Undo "
            f"that to go on, or fine-tune with the change: --init {origin.path} --out NEW_FOLDER",
        )
    elif origin:
        require(not asked, f"{origin.path} was trained without cameras. To use them, start afresh in a new --out.")
    if not (asked or known):
        require(config.vision == VisionConfig(), "The vision settings are for cameras. Give --data.cameras all.")
        return None
    return CameraWriter(config.vision, known, task.dry, resumes=continues and task.folder.exists())


def with_vision_choices(config: TrainConfig, vision: Vision | None) -> TrainConfig:
    if vision is None:
        return config
    loop = config.train
    if vision.architecture:
        loop = fill(loop, micro_batch_size=max(1, _PRETRAINED_FRAMES // (len(vision.cameras) * vision.history)))
    return replace(config, train=loop, vision=with_choices(config.vision, vision))


def start_vision(network: PolicyNetwork, config: VisionConfig, loads_pretrained: bool) -> None:
    """Make the image encoder ready to train, if there is one."""
    if network.vision is None:
        return
    assert config.encoder and config.encoder_lr is not None and config.jitter is not None
    if network.vision.is_pretrained and loads_pretrained:
        from tokenloom.models.pretrained_vision import load_pretrained

        load_pretrained(network.vision.backbones[0], config.encoder)
    network.vision.jitter, network.backbone_lr = config.jitter, config.encoder_lr
    if not config.encoder_lr:
        network.vision.backbones.requires_grad_(False)


def describe_cameras(dataset: RobotDataset) -> Iterator[str]:
    """The launch's lines on the cameras. A policy that has none, though its data has, gets a warning."""
    store, vision = dataset.store, dataset.processor.vision
    if vision is None:
        if keys := parse_record(store.record.get("cameras"), list[str], store.folder):
            log.warning(f"The cameras ({', '.join(keys)}) are not used. --data.cameras all trains on them.")
        return
    size = sum(pixels.nbytes for own in dataset.pixels for pixels in own)
    space = f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
    yield f"Cameras: {vision.encoder} encoder, history {vision.history}; the frame cache takes {space} of disk space"
    for camera in vision.cameras:
        yield f"         {camera.describe()}"
        left, top, right, bottom = camera.crop
        tallness = camera.recorded[0] * (bottom - top) / (camera.recorded[1] * (right - left))
        if (tallness - 1) * (camera.size[0] - camera.size[1]) < 0:
            log.warning(f"{camera.name} is stretched from one orientation to the other. vision.size is HEIGHTxWIDTH.")


def for_client(processor: Processor, corrected_images: bool | None) -> Processor:
    """The processor for a client's images. Unless the client has said which kind it sends, say what is assumed."""
    vision = processor.vision
    require(vision or not corrected_images, "This policy was trained without cameras, so it takes no images.")
    if vision and corrected_images:
        return replace(processor, vision=vision.for_corrected_images())
    corrected = (
        [f"{c.name} is {' and '.join(c.corrections)}" for c in vision.cameras if c.corrections] if vision else []
    )
    if corrected and corrected_images is None:
        log.warning(
            f"As in training, {'; '.join(corrected)}. If your images are upright and RGB already, give "
            "--corrected-images, or load(corrected_images=True)."
        )
    return processor
