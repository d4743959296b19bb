"""The one projected-gradient loop, with its norms. Nothing here checks its input."""

import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from advlib._engine.failures import explained
from advlib.errors import unknown

DUAL = {"linf": "l1", "l2": "l2"}

TensorMap = Callable[[Tensor], Tensor]
Share = TypeVar("Share", float, Tensor)


def check_norm(norm: str) -> None:
    if norm not in DUAL:
        raise unknown("norm", norm, DUAL)


def per_image(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


def length(vectors: Tensor, norm: str) -> Tensor:
    """L∞ and L1 are spelt out, since `vector_norm` is several times slower for them on a CPU."""
    if norm == "linf":
        return vectors.abs().flatten(1).amax(1)
    if norm == "l1":
        return vectors.abs().flatten(1).sum(1)
    return torch.linalg.vector_norm(vectors.flatten(1), {"l2": 2, "l0": 0}[norm], dim=1)


def largest_distance(images: Tensor, norm: str) -> float:
    """From a black image to a white one."""
    return 1.0 if norm == "linf" else math.sqrt(images.shape[1:].numel())


def dot(a: Tensor, b: Tensor) -> Tensor:
    return torch.linalg.vecdot(a.flatten(1), b.flatten(1))


def cosine(first: float, last: float, done: Share) -> Share:
    """From `first` to `last` along half a cosine, as `done` goes from 0 to 1."""
    wave = (math.pi * done).cos() if isinstance(done, Tensor) else math.cos(math.pi * done)
    return last + (first - last) * (1 + wave) / 2


def steepest(gradient: Tensor, norm: str) -> Tensor:
    """The direction of length 1 that gains most. A zero gradient gives zero."""
    if norm == "linf":
        return gradient.sign()
    tiny = torch.finfo(gradient.dtype).tiny
    scaled = gradient / per_image(length(gradient, "linf").clamp_min(tiny))  # squares neither overflow nor vanish
    return scaled.div_(per_image(length(scaled, "l2").clamp_min(tiny)))


def projection(images: Tensor, eps: Tensor, norm: str) -> TensorMap:
    """The map onto the valid images within `eps` of `images`. It may overwrite its argument."""
    if norm == "linf":
        low, high = (_edge(images, per_image(eps), side) for side in (-1, 1))
        return lambda x: x.clamp_(low, high)

    def project(x: Tensor) -> Tensor:
        change = x - images
        shrink = (eps * (1 - 1e-6) / length(change, "l2")).nan_to_num_(1).clamp_(max=1)
        return images.addcmul(change, per_image(shrink)).clamp_(0, 1)

    return project


def _edge(images: Tensor, radius: Tensor, side: int) -> Tensor:
    """Of the L∞ ball. Rounding can put a value one float outside it, and that one steps back."""
    edge = (images + side * radius).clamp_(0, 1)
    is_outside = (edge - images).abs_().gt_(radius)
    return edge.nextafter_(is_outside.mul_(-side).add_(edge))


def unit_noise(images: Tensor, rows: Tensor, norm: str, *seed: int) -> Tensor:
    """Uniform in the unit ball. Each row has its own stream, so batching cannot change an image's start."""
    noise = np.empty(images.shape, np.float32)
    for one, row in zip(noise, rows.tolist(), strict=True):
        generator = np.random.default_rng([*seed, row])
        if norm == "linf":
            one[:] = generator.random(one.shape, np.float32) * 2 - 1
        else:
            one[:] = generator.standard_normal(one.shape, np.float32)
            one *= generator.random() ** (1 / one.size) / np.sqrt(np.square(one).sum())
    return torch.from_numpy(noise).to(images)


def gradient_of(values: Tensor, x: Tensor, *, keep_graph: bool = False) -> Tensor:
    """The gradient of each image's value. It is zero where the model gives none."""
    if not values.requires_grad:
        return torch.zeros_like(x)
    with explained(x):
        (gradient,) = torch.autograd.grad(values.sum(), x, retain_graph=keep_graph, materialize_grads=True)
    return torch.nan_to_num(gradient.detach(), out=torch.empty_like(x))


def ascend(
    gain: TensorMap,
    start: Tensor,
    project: TensorMap,
    *,
    steps: int,
    step_size: Tensor,
    norm: str,
    first_gradient: Callable[[Tensor, Tensor], Tensor] = gradient_of,
) -> Tensor:
    """Take `steps` steps that raise the per-image `gain`, and return the last iterate."""
    x = project(start.clone())
    for step in range(steps):
        gradient = (gradient_of if step else first_gradient)(gain(x.requires_grad_()), x)
        direction = steepest(gradient, norm)
        x = project(torch.addcmul(x.detach(), direction, per_image(step_size), out=direction))
    return x
