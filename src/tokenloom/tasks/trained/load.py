"""`load`: a stored model as the object that its task uses, such as a `TextModel` or a `Policy`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tokenloom.checkpoint.locate import locate
from tokenloom.checkpoint.retry import retry_if_pruned
from tokenloom.checkpoint.rules import StrPath
from tokenloom.core.errors import InputError, require
from tokenloom.inference.text.model import TextModel
from tokenloom.models.build import OwnNetwork, pick_device
from tokenloom.models.config import Dtype, ModelConfig
from tokenloom.tasks.select import get_task, kind_of_model
from tokenloom.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenloom.inference.policy.policy import Policy


@retry_if_pruned
def load(
    path: StrPath,
    *,
    rule: str | None = None,
    device: str | None = None,
    settings: ModelConfig | StrPath | None = None,
    tokenizer: Tokenizer | StrPath | None = None,
    model: OwnNetwork | None = None,
    base: str | None = None,
    int8: bool = False,
    limits: Mapping[str, Any] | None = None,
    robot: str | None = None,
    temperature: float | None = None,
    execute: int | None = None,
    samples: int | None = None,
    smooth: bool | None = None,
    cameras: Mapping[str, str] | None = None,
    corrected_images: bool | None = None,
    dtype: Dtype | None = None,
) -> "TextModel | Policy":
    """Load a run, a checkpoint, a `model/` folder or a weights file: a `TextModel`, or for robot data a `Policy`.

    `rule` picks among a run's checkpoints; by default its `checkpoint.deploy` does. Weights alone
    need `settings`: a run's config.toml, or a `ModelConfig` and a `tokenizer` (an object or a path).
    A network or tokenizer of your own is not stored as code, so pass it again. `path` may also be a Hugging Face
    name or folder. A LoRA is merged into its base, which `base` finds if it has moved. `int8` quantizes a
    GPT's weights, for faster decoding on a CPU. `dtype` is that of a text model's weights and activations: by default
    bfloat16 for a transformer on a GPU, and otherwise float32.

    The rest is for a policy, and replaces its run's settings. `limits` has those of the `robot` settings that are
    limits, as in {"high": [1.0], "max_lead": [0.2]}. `robot` names the robot to drive and to limit, if it has several.
    `cameras` has the observation's key for each camera that goes by another name there. With `corrected_images`, the
    images are upright and RGB already, so the policy does not rotate or flip them, or swap their channels.
    """
    found = locate(path, rule)
    task = get_task(kind_of_model(found.folder))
    options: dict[str, Any] = {"settings": settings, "tokenizer": tokenizer, "model": model, "base": base, "int8": int8}
    acting: dict[str, Any] = {"limits": limits, "robot": robot, "temperature": temperature, "execute": execute}
    acting |= {"samples": samples, "smooth": smooth, "cameras": cameras, "corrected_images": corrected_images}
    given = {name: value for name, value in (acting | {"dtype": dtype}).items() if value is not None}
    foreign = ", ".join(name for name in given if name not in task.load_options)
    require(not foreign, f"{path} is {'' if task.asset else 'not '}a robot policy, and so takes no {foreign}.")
    return task.load(found, pick_device(device), **options, **given)


def load_text_model(
    path: StrPath, *, rule: str | None = None, device: str | None = None, int8: bool = False, dtype: Dtype | None = None
) -> TextModel:
    loaded = load(path, rule=rule, device=device, int8=int8, dtype=dtype)
    if not isinstance(loaded, TextModel):
        raise InputError(f"{path} is a robot policy, and writes no text. Try: tokenloom rollout")
    return loaded


def load_policy(path: StrPath, *, rule: str | None = None, **options: Any) -> "Policy":
    loaded = load(path, rule=rule, **options)
    if isinstance(loaded, TextModel):
        raise InputError(f"{path} is a text model, not a robot policy. Try: tokenloom generate")
    return loaded
