"""Input checks that the public functions share."""

import math
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advlib.errors import InputError


def as_tensor(values: Any, name: str) -> Tensor:
    try:
        return values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    except (TypeError, ValueError):
        raise InputError(
            f"{name} must be a tensor or an array of numbers, not {getattr(values, 'dtype', type(values).__name__)}."
        ) from None


def check_images(images: Any, name: str = "images") -> Tensor:
    """`images` as a tensor of floats in [0, 1] and shape (N, C, H, W), or an error that calls them `name`."""
    images = as_tensor(images, name)
    shape = tuple(images.shape)
    if images.ndim == 2:
        raise InputError(
            f"{name} have shape {shape}, not (N, C, H, W); pass {name}[None, None] for one image, "
            f"or for a table {name}[:, None, None] and begin the model with nn.Flatten()."
        )
    if images.ndim != 4:
        raise InputError(f"{name} have shape {shape}, not (N, C, H, W); for a single image pass image[None].")
    if shape[1] > 4 and shape[3] in (1, 3, 4):
        raise InputError(f"{name} have shape {shape}, which looks channels-last; pass {name}.permute(0, 3, 1, 2).")
    if not images.is_floating_point():
        raise InputError(f"{name} are {images.dtype}, not floats in [0, 1]; pass {name} / 255.")
    if images.numel():
        low, high = images.amin().item(), images.amax().item()
        if not math.isfinite(high - low):
            raise InputError(f"{name} contain NaN or infinity; remove or repair those images.")
        if low < 0 or high > 1:
            fix = "undo the normalisation and make it the model's first layer"
            if low > -0.2 and high < 1.2:
                fix = f"pass {name}.clamp(0, 1)" if name.isidentifier() else "end with clamp(0, 1)"
            elif low >= 0:
                fix = "divide them by 255"
            raise InputError(f"{name} run from {low:.7g} to {high:.7g}, not within [0, 1]; {fix}.")
    return images


def check_labels(labels: Any, count: int, classes: int, name: str = "labels") -> Tensor:
    labels = as_tensor(labels, name)
    if labels.shape != (count,):
        raise InputError(f"{name} have shape {tuple(labels.shape)}; give one class index for each of {count} images.")
    if count and labels.is_floating_point():
        raise InputError(f"{name} are {labels.dtype}; give whole class indices, as in {name}.long().")
    labels = labels.long()
    if count and (labels.min() < 0 or labels.max() >= classes):
        seen = f"{labels.min()} to {labels.max()}"
        raise InputError(f"{name} run from {seen}, but the model has {classes} classes; use 0 to {classes - 1}.")
    return labels


def check_whole(minimum: int, **values: Any) -> None:
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
            raise InputError(f"{name} is {value!r}; give a whole number of at least {minimum}.")


def check_sizes(sizes: Any, count: int, name: str, *, per_pixel: bool = False) -> Tensor:
    """One finite, non-negative float64 per image, from a number or a sequence."""
    sizes = as_tensor(sizes, name).cpu().double()
    if sizes.shape not in ((), (count,)):
        raise InputError(f"{name} has shape {tuple(sizes.shape)}; give a number, or one for each of {count} images.")
    if not (sizes.isfinite() & (sizes >= 0)).all():
        raise InputError(f"{name} is negative or not finite; give a size of 0 or more.")
    if per_pixel and (sizes > 1).any():
        raise InputError(f"{name}={sizes.max():g} exceeds the pixel range [0, 1]; did you mean {sizes.max():g}/255?")
    return sizes.expand(count)
