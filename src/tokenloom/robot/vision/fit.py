"""From the `vision` settings and the sizes of the recorded frames to a policy's `Vision`."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_type_hints

from tokenloom.core.errors import InputError, import_extra, require, suggest
from tokenloom.core.settings import convert, fill
from tokenloom.robot.vision.config import SMALL_ENCODER, VisionConfig
from tokenloom.robot.vision.names import matching_keys
from tokenloom.robot.vision.record import MIN_SIDE, Camera, Vision
from tokenloom.storage.hub import fetch_file, find_file, pin, split_revision
from tokenloom.storage.records import read_json

_PER_CAMERA = ("size", "crop", "rotate", "flip", "channels")
_SIZE = re.compile(r"(\d{1,9})(?:\s*[x×]\s*(\d{1,9}))?", re.IGNORECASE)
_CROP = re.compile(r"(\d{1,9})\s*,\s*(\d{1,9})\s*,\s*(\d{1,9})\s*,\s*(\d{1,9})")
_COUNTERCLOCKWISE = {"-90": "270", "-180": "180", "-270": "90"}
_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}


def fit_vision(config: VisionConfig, stored: Mapping[str, tuple[int, int]], known: Vision | None) -> Vision:
    """`stored` has the height and width of each camera's frames, by name.

    `known` belongs to the policy that training starts from. Its cameras, which are in the same order, keep each setting
    that `config` leaves out.
    """
    encoder = known.encoder if known else config.encoder or SMALL_ENCODER
    encoder = SMALL_ENCODER if encoder.strip().lower() == SMALL_ENCODER else encoder
    side = 96 if encoder == SMALL_ENCODER else 224
    given = {setting: _by_camera(setting, getattr(config, setting) or (), list(stored)) for setting in _PER_CAMERA}
    cameras = []
    for number, (name, size) in enumerate(stored.items()):
        own = {setting: values[name] for setting, values in given.items() if name in values}
        cameras.append(_camera(name, size, own, known.cameras[number] if known else None, side))
    if known:
        return replace(known, cameras=tuple(cameras))
    config = fill(config, history=1, keypoints=64, shift=0.04)
    assert config.history and config.keypoints and config.shift is not None
    vision = Vision(tuple(cameras), config.history, config.keypoints, config.shift, encoder)
    return vision if encoder == SMALL_ENCODER else _with_pretrained(vision)


def with_camera_settings(vision: Vision, config: VisionConfig) -> Vision:
    """A stored policy's vision, with those settings for each camera that `config` gives."""
    return fit_vision(config, {camera.name: camera.stored for camera in vision.cameras}, vision)


def with_choices(config: VisionConfig, vision: Vision) -> VisionConfig:
    """The settings with the automatic choices filled in. Those for each camera are stored with the policy."""
    config = fill(config, history=vision.history, keypoints=vision.keypoints, shift=vision.shift)
    config = fill(config, encoder_lr=0.01 if vision.architecture else 1.0, jitter=0.2, state_dropout=0.1)
    return replace(config, encoder=vision.encoder)


def disagreements(vision: Vision, given: VisionConfig) -> list[str]:
    """A line for each setting in `given` that the weights of a policy with this `vision` could not take."""
    if (name := given.encoder) and split_revision(vision.encoder)[0] in (name, name.lower(), _absolute(name)):
        given = replace(given, encoder=vision.encoder)
    return [
        f"vision.{name}: {getattr(vision, name)} -> {getattr(given, name)}"
        for name in ("history", "keypoints", "shift", "encoder")
        if getattr(given, name) not in (None, getattr(vision, name))
    ]


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _by_camera(setting: str, items: Sequence[int | str], names: Sequence[str]) -> dict[str, str]:
    """The value of a setting for each camera that has one. CAMERA=VALUE wins over a bare value."""
    shared, own = [], {}
    for item in items:
        camera, has_camera, value = (part.strip() for part in str(item).rpartition("="))
        if not has_camera:
            shared.append(value)
            continue
        found = matching_keys(camera, names)
        require(len(found) == 1, f"vision.{setting} names {camera!r}, which is no camera. {suggest(camera, names)}")
        require(found[0] not in own, f"vision.{setting} has two values for {found[0]!r}.")
        own[found[0]] = value
    example = {"size": "96x128", "crop": "80,0,560,480"}.get(setting, "VALUE")
    require(len(shared) <= 1, f"vision.{setting} has several values. Give one, as {example} or CAMERA={example}.")
    return {name: value for name in names for value in shared} | own


def _camera(name: str, stored: tuple[int, int], given: Mapping[str, str], known: Camera | None, side: int) -> Camera:
    camera = known or Camera(name, stored, (side, side))
    hints = get_type_hints(Camera)
    if "rotate" in given:
        given = {**given, "rotate": _COUNTERCLOCKWISE.get(given["rotate"], given["rotate"])}
    turns = {key: convert(hints[key], given[key], f"vision.{key}") for key in given if key not in ("size", "crop")}
    camera = replace(camera, name=name, **turns)
    height, width = stored[::-1] if camera.rotate % 180 else stored
    camera = replace(camera, recorded=(height, width))
    if "crop" in given:
        if not (box := _CROP.fullmatch(given["crop"])):
            raise InputError(f"vision.crop must be LEFT,TOP,RIGHT,BOTTOM in whole pixels, not {given['crop']!r}.")
        left, top, right, bottom = map(int, box.groups())
        camera = replace(camera, crop=(left / width, top / height, right / width, bottom / height))
    if known and "size" not in given and (camera.crop, camera.rotate % 180) == (known.crop, known.rotate % 180):
        return camera
    height = round(height * (camera.crop[3] - camera.crop[1]))
    width = round(width * (camera.crop[2] - camera.crop[0]))
    shorter = max(1, min(height, width))
    usual = min(known.size) if known else max(MIN_SIDE, min(side, shorter))
    if not (size := _SIZE.fullmatch(given.get("size", str(usual)))):
        raise InputError(f"vision.size must be the shorter side or HEIGHTxWIDTH, in pixels, not {given['size']!r}.")
    if size[2]:
        return replace(camera, size=(int(size[1]), int(size[2])))
    scale = int(size[1]) / shorter
    return replace(camera, size=(round(height * scale), round(width * scale)))


def _with_pretrained(vision: Vision) -> Vision:
    """Pin a pretrained encoder to its present commit, and take its architecture and its normalization."""
    if not find_spec("transformers"):  # It is imported only to raise the error, as that takes seconds.
        import_extra("transformers", "transformers", "A pretrained image encoder")
    is_folder = Path(vision.encoder).expanduser().is_dir()
    name = _absolute(vision.encoder) if is_folder else pin(vision.encoder, "config.json")
    preprocessor = find_file(name, "preprocessor_config.json")
    values: dict[str, Any] = _IMAGENET | (read_json(preprocessor) if preprocessor else {})
    mean, std = (convert(tuple[float, ...], values[key], f"{key} of {name}") for key in _IMAGENET)
    require(len(mean) == len(std) == 3, f"{name} does not take images of three channels.")
    config = read_json(fetch_file(name, "config.json"))
    if isinstance(tower := config.get("vision_config"), dict):  # CLIP and SigLIP also have a text tower.
        config = {"model_type": f"{config.get('model_type')}_vision_model"} | tower
    require(
        tower or config.keys() & {"hidden_sizes", "patch_size"},
        f"{name} is no image encoder of transformers. Try microsoft/resnet-50, facebook/dinov2-small, or small.",
    )
    fetch_file(name, "model.safetensors")  # Now, so that a failure does not wait until the videos are decoded.
    architecture = json.dumps({key: value for key, value in config.items() if key not in ("id2label", "label2id")})
    return replace(vision, encoder=name, architecture=architecture, mean=mean, std=std)
