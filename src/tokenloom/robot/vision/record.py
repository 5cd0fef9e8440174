"""What a policy stores of its cameras and its image encoder. Reading it imports neither PyTorch nor numba."""

from dataclasses import dataclass, replace
from typing import Literal

from tokenloom.core.errors import require
from tokenloom.robot.vision.config import VisionConfig

MIN_SIDE, MAX_SIDE = 16, 1024
SAME_ASPECT = 0.03  # Aspect ratios that differ by less than this fraction count as the same.


@dataclass(frozen=True)
class Camera:
    """One camera of a policy. Its frames are rotated, flipped, cropped and resized, in that order."""

    name: str
    recorded: tuple[int, int]
    """The height and width of the recorded frames, once they are rotated."""
    size: tuple[int, int]
    crop: tuple[float, float, float, float] = (0.0, 0.0, 1.0, 1.0)
    """Left, top, right and bottom, as fractions, so that they fit frames of any size."""
    rotate: Literal[0, 90, 180, 270] = 0
    flip: Literal["none", "vertical", "horizontal"] = "none"
    channels: Literal["rgb", "bgr"] = "rgb"

    def __post_init__(self) -> None:
        require(
            min(self.size) >= MIN_SIDE and max(self.size) <= MAX_SIDE,
            f"The camera {self.name!r} would be resized to {self.size[0]:,}x{self.size[1]:,}, and each side must be "
            f"between {MIN_SIDE} and {MAX_SIDE:,} pixels. Set vision.size.",
        )
        left, top, right, bottom = self.crop
        require(
            min(self.recorded) > 0 and 0 <= left < right <= 1 and 0 <= top < bottom <= 1,
            f"vision.crop of {self.name!r} must be LEFT,TOP,RIGHT,BOTTOM within 0,0,{self.recorded[1]},"
            f"{self.recorded[0]}, with LEFT less than RIGHT, and TOP less than BOTTOM.",
        )

    @property
    def stored(self) -> tuple[int, int]:
        """The height and width of the recorded frames, before they are rotated."""
        return (self.recorded[1], self.recorded[0]) if self.rotate % 180 else self.recorded

    @property
    def corrections(self) -> list[str]:
        """What is done to a frame to make it upright and RGB."""
        steps = {f"rotated by {self.rotate}°": self.rotate, f"flipped {self.flip}ly": self.flip != "none"}
        return [step for step, applies in (steps | {"read as BGR": self.channels == "bgr"}).items() if applies]

    def describe(self) -> str:
        steps = ["{}x{}".format(*self.stored), *self.corrections, *(["cropped"] if self.crop != Camera.crop else [])]
        return "{}: {}, seen at {}x{}".format(self.name, ", ".join(steps), *self.size)


@dataclass(frozen=True)
class Vision:
    """`VisionConfig` describes the fields that have no comment."""

    cameras: tuple[Camera, ...]
    history: int
    keypoints: int
    shift: float
    encoder: str
    architecture: str | None = None
    """The config.json of a pretrained encoder. With it, a stored policy loads without the encoder's own files."""
    mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    """For each channel, on a scale of 0 to 1: the encoder is given (value - mean) / std."""
    std: tuple[float, float, float] = (0.25, 0.25, 0.25)

    def __post_init__(self) -> None:
        VisionConfig(history=self.history, keypoints=self.keypoints, shift=self.shift)  # This checks their ranges.
        require(self.cameras and len(set(self.names)) == len(self.cameras), "Each camera needs a name of its own.")
        require(min(self.std) > 0, "An image encoder's standard deviations must be above 0.")

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(camera.name for camera in self.cameras)

    def borders(self, camera: Camera) -> tuple[int, int]:
        """The largest shift down and across, in pixels. The network sees the frame less that much on each side."""
        return round(self.shift * camera.size[0]), round(self.shift * camera.size[1])

    def for_corrected_images(self) -> "Vision":
        """The same cameras, for a client whose images are upright and RGB already."""
        return replace(self, cameras=tuple(Camera(c.name, c.recorded, c.size, c.crop) for c in self.cameras))
