"""Training augmentation: drawn for each image, applied to the whole batch at once."""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from advlib.settings import Natural, NonNegative, Proportion, Settings


class Augmentation(Settings):
    """Random changes to training images.

    Args:
        shift: Pad with this many black pixels, then crop.
        flip: Mirror left to right, half of the time.
        degrees: Rotate by up to this much either way.
        jitter: Scale brightness, contrast and saturation by 1 ± this.
    """

    shift: Natural = 0
    flip: bool = False
    degrees: NonNegative = 0
    jitter: Proportion = 0


def augment(images: Tensor, augmentation: Augmentation) -> Tensor:
    """One draw of `augmentation` for each of the `images`, from torch's global generator as in torchvision."""
    if augmentation.shift or augmentation.flip or augmentation.degrees:
        images = _move(images, augmentation)
    return _recolour(images, augmentation.jitter) if augmentation.jitter else images


def _around_zero(images: Tensor, spread: float) -> Tensor:
    return images.new_empty(len(images), 1, 1).uniform_(-spread, spread)


def _move(images: Tensor, augmentation: Augmentation) -> Tensor:
    """Shift, flip and rotation as one nearest-pixel lookup."""
    count, _, height, width = images.shape
    rows = torch.arange(height, device=images.device).view(-1, 1) - (height - 1) / 2
    columns = torch.arange(width, device=images.device) - (width - 1) / 2
    if augmentation.flip:
        columns = columns * torch.where(_around_zero(images, 1) < 0, -1, 1)
    angle = _around_zero(images, math.radians(augmentation.degrees))
    right, down = torch.randint(-augmentation.shift, augmentation.shift + 1, (2, count, 1, 1), device=images.device)
    x = (columns * angle.cos() + right) * (2 / width) - rows * angle.sin() * (2 / width)
    y = (rows * angle.cos() + down) * (2 / height) + columns * angle.sin() * (2 / height)
    return F.grid_sample(images, torch.stack([x, y], -1), mode="nearest", align_corners=False)


@cache
def _luma(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Kept, since copying it to a GPU would wait for the device at every step."""
    return torch.tensor([0.299, 0.587, 0.114], device=device, dtype=dtype)


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] != 3:
        return images.mean(1, keepdim=True)
    return (_luma(images.device, images.dtype) @ images.flatten(2)).view(len(images), 1, *images.shape[2:])


def _recolour(images: Tensor, jitter: float) -> Tensor:
    brightness, contrast, saturation = (1 + _around_zero(images, jitter)[:, None] for _ in range(3))
    images = (images * brightness).clamp_(0, 1)
    images = (images * contrast).add_(_grey(images).mean((2, 3), keepdim=True) * (1 - contrast)).clamp_(0, 1)
    return (images * saturation).add_(_grey(images) * (1 - saturation)).clamp_(0, 1)
