"""A policy's image encoder: a backbone that gives a feature map, and a spatial softmax that makes keypoints of it.

Each cell of a feature map is an image token, and the keypoints are one way to pool those.
Shapes: B batch, F frames of history, N = B * F, C channels, H height, W width, K keypoints.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LUMA = (0.299, 0.587, 0.114)
_EVALUATED_FRAMES = 32


class Vision(Protocol):
    """What a `VisionEncoder` is built from. `robot/vision/record.py` has the record itself."""

    @property
    def names(self) -> Sequence[str]: ...
    @property
    def history(self) -> int: ...
    @property
    def keypoints(self) -> int: ...
    @property
    def mean(self) -> Sequence[float]: ...
    @property
    def std(self) -> Sequence[float]: ...
    @property
    def architecture(self) -> str | None: ...


class Backbone(nn.Module):
    """Maps normalized images (N, 3, H, W) to a smaller feature map (N, `channels`, H', W'). It keeps no statistics."""

    channels: int


class SmallBackbone(Backbone):
    """Four convolutions, to an eighth of the resolution. So shallow a network needs no normalization layer."""

    channels = 64

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 32, 8, stride=4, padding=2)
        self.down = nn.Conv2d(32, self.channels, 3, stride=2, padding=1)
        self.residuals = nn.ModuleList(nn.Conv2d(self.channels, self.channels, 3, padding=1) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu_(self.down(F.relu_(self.stem(x))))
        for layer in self.residuals:
            x = x + F.relu_(layer(x))
        return x


class SpatialSoftmax(nn.Module):
    """From a feature map (N, C, H, W) to (N, 2 K): the expected x and y, in -1 to 1, under each of K heat maps."""

    def __init__(self, channels: int, keypoints: int) -> None:
        super().__init__()
        self.heat = nn.Conv2d(channels, keypoints, 1, bias=False)  # A softmax would cancel a bias.

    def forward(self, features: Tensor) -> Tensor:
        heat = self.heat(features).permute(0, 2, 3, 1)  # (N, H, W, K), which is how it lies in memory.
        with torch.autocast(heat.device.type, enabled=False):  # bfloat16 would round a position to half a pixel.
            ys, xs = (torch.linspace(-1, 1, size, device=heat.device) for size in heat.shape[1:3])
            weights = heat.flatten(1, 2).float().softmax(dim=1)
            return (torch.cartesian_prod(ys, xs).T @ weights).flatten(1)


class VisionEncoder(nn.Module):
    """Each camera has a small backbone of its own, or all share a pretrained one."""

    mean: Tensor
    std: Tensor
    luma: Tensor
    jitter = 0.0
    """The strength of colour jitter in training mode."""

    def __init__(self, shape: Vision) -> None:
        super().__init__()
        cameras = len(shape.names)
        self.is_pretrained = bool(shape.architecture)
        self.width = cameras * shape.history * 2 * shape.keypoints
        backbones: list[Backbone]
        if shape.architecture:
            from tokenloom.models.pretrained_vision import PretrainedBackbone

            backbones = [PretrainedBackbone(shape.architecture)]
        else:
            backbones = [SmallBackbone() for _ in range(cameras)]
        self.backbones = nn.ModuleList(backbones)
        self.pools = nn.ModuleList(SpatialSoftmax(backbones[0].channels, shape.keypoints) for _ in range(cameras))
        self.register_buffer("mean", 255 * torch.tensor(shape.mean), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(shape.std), persistent=False)
        self.register_buffer("luma", torch.tensor(_LUMA), persistent=False)

    def forward(self, images: Sequence[Tensor]) -> Tensor:
        """From each camera's uint8 frames (B, F, H, W, 3) to all their keypoints (B, `width`)."""
        keypoints = []
        for number, (frames, pool) in enumerate(zip(images, self.pools, strict=True)):
            backbone = self.backbones[number % len(self.backbones)]
            normalized = self._normalized(frames)
            # Evaluation's batches are sized for tokens, and would be too large for a pretrained backbone.
            parts = [normalized] if torch.is_grad_enabled() else normalized.split(_EVALUATED_FRAMES)
            keypoints.append(torch.cat([pool(backbone(part)) for part in parts]).view(len(frames), -1))
        return torch.cat(keypoints, dim=1)

    def _normalized(self, frames: Tensor) -> Tensor:
        """(B, F, H, W, 3) to (N, 3, H, W), with the channels still last in memory, where convolutions are fastest."""
        width = frames.shape[3]
        rows = frames.flatten(3).float()  # Whole rows are long enough for vector instructions, and three channels not.
        if self.training and self.jitter:
            rows = self._jittered(rows)
        rows = rows.sub_(self.mean.repeat(width)).div_(self.std.repeat(width))
        return rows.view(-1, *frames.shape[2:]).permute(0, 3, 1, 2)

    def _jittered(self, rows: Tensor) -> Tensor:
        """Change each example's brightness, contrast and saturation, alike in all frames of its history."""
        pixels = rows.view(len(rows), -1, 3)
        with torch.autocast(rows.device.type, enabled=False):
            brightness, contrast, saturation = 1 + self.jitter * (2 * torch.rand(3, len(rows), 1, 1).to(rows) - 1)
            # All three are affine, so they are applied as one colour matrix and one offset.
            colours = saturation * torch.eye(3, device=rows.device) + (1 - saturation) * self.luma[:, None]
            offset = brightness * (1 - contrast) * pixels.mean(dim=(1, 2), keepdim=True)
            return (pixels @ (brightness * contrast * colours)).add_(offset).clamp_(0, 255).view_as(rows)
