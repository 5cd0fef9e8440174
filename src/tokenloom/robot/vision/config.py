"""The settings of a policy's cameras, of its image encoder, and of image augmentation."""

from dataclasses import dataclass

from tokenloom.core.errors import require, require_integer
from tokenloom.core.resume_rules import by_content, fixed, permanent

SMALL_ENCODER = "small"
_MAX_FRAME_HISTORY = 1024
_MAX_KEYPOINTS = 1024


@dataclass(frozen=True)
class VisionConfig:
    """How a policy sees the cameras of data.cameras. A setting for each camera takes a value for all of them,
    CAMERA=VALUE for one, or both."""

    size: tuple[int | str, ...] | None = by_content(None, automatic=True)
    """The size that each camera's frames are resized to, in pixels: the shorter side, or HEIGHTxWIDTH. Default: 96, or
    224 for a pretrained encoder, and no more than is recorded."""
    crop: tuple[str, ...] | None = by_content(None, automatic=True)
    """The part of each camera's frames to keep, as LEFT,TOP,RIGHT,BOTTOM in recorded pixels, after rotating and
    flipping. Default: all."""
    rotate: tuple[int | str, ...] | None = by_content(None, automatic=True)
    """The degrees by which each camera's frames are turned clockwise: 0, 90, 180 or 270. Default: 0."""
    flip: tuple[str, ...] | None = by_content(None, automatic=True)
    """How each camera's frames are mirrored after rotating: none, vertical or horizontal. Default: none."""
    channels: tuple[str, ...] | None = by_content(None, automatic=True)
    """The channel order in which each camera was recorded: rgb or bgr. Default: rgb."""
    history: int | None = permanent(None, automatic=True)
    """How many frames of each camera the policy sees, the present one included. Default: 1."""
    encoder: str | None = permanent(None, automatic=True)
    """The image encoder: small is a convolutional network that is trained from scratch. A pretrained one is named by
    its Hugging Face name or folder, such as microsoft/resnet-50. Default: small."""
    encoder_lr: float | None = fixed(None, automatic=True)
    """The learning rate of the image encoder, as a fraction of optimizer.lr. 0 freezes it. Default: 1, or 0.01 for a
    pretrained encoder."""
    keypoints: int | None = permanent(None, automatic=True)
    """The keypoints that the spatial softmax finds in each frame. Default: 64."""
    shift: float | None = permanent(None, automatic=True)
    """The largest random shift of a frame in training, as a fraction of its side. The policy never sees more than the
    frame less a border this wide. Default: 0.04."""
    jitter: float | None = fixed(None, automatic=True)
    """Colour jitter in training: the largest relative change of brightness, contrast and saturation. Default: 0.2."""
    state_dropout: float | None = fixed(None, automatic=True)
    """The share of training examples whose state is hidden, so that the policy learns to use its cameras. Default:
    0.1."""

    def __post_init__(self) -> None:
        for name, most in (("history", _MAX_FRAME_HISTORY), ("keypoints", _MAX_KEYPOINTS)):
            if (value := getattr(self, name)) is not None:
                require_integer(f"vision.{name}", value)
                require(value <= most, f"vision.{name} may be at most {most:,}.")
        for name, most in (("jitter", 1), ("state_dropout", 1)):
            require(0 <= (getattr(self, name) or 0) <= most, f"vision.{name} must be between 0 and {most}.")
        require(0 <= (self.shift or 0) <= 0.25, "vision.shift is a fraction of a frame's side, between 0 and 0.25.")
        require((self.encoder_lr or 0) >= 0, "vision.encoder_lr cannot be negative.")
