"""The fast minimum-norm attack, FMN (Pintor et al., 2021)."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from advlib.attacks.descent import DUAL, check_norm, cosine, length, projection, steepest
from advlib.attacks.search import Search, run_search, signed_distance
from advlib.attacks.task import AttackResult
from advlib.checks import check_images, check_whole

FIRST_STEP = 1.0  # an L2 length in both norms; it decays to a hundredth
RADIUS_RATE = (0.05, 0.001)  # by how much the radius changes in the first step and in the last


def fmn(
    model: nn.Module,
    images: Tensor,
    labels: Tensor | None = None,
    *,
    norm: str = "linf",
    steps: int = 100,
    targets: Tensor | None = None,
    gradients_from: Sequence[nn.Module] | None = None,
    batch_size: int | None = None,
) -> AttackResult:
    """Step up the margin inside a radius that shrinks while the point is adversarial and grows while it is not.

    With `gradients_from`, every gradient comes from that ensemble and `model` only judges success: paper A's ε_f.
    `model`, `images`, `labels`, `norm`, `steps`, `targets` and `batch_size` are as in `pgd`.
    """
    images = check_images(images)
    check_norm(norm)
    check_whole(1, steps=steps)
    explore = partial(shrink_norm, steps=steps)
    return run_search(
        explore, model, images, labels, targets=targets, norm=norm, batch_size=batch_size, members=gradients_from
    )


def shrink_norm(search: Search, steps: int) -> None:
    task, norm = search.task, search.norm
    past_boundary = signed_distance(search)
    x, radius = task.images.clone(), torch.zeros_like(search.distance)
    for step in range(steps):
        logits = search.guide(x.requires_grad_())
        lead = past_boundary(logits)
        gradient = task.gradient(lead, x)
        x = x.detach()
        fooled = search.offer(x, None if task.members else logits) > 0

        rate = cosine(*RADIUS_RATE, step / steps)
        grown = radius * (1 + rate)
        remaining = (lead.detach().abs() / length(gradient, DUAL[norm])).nan_to_num(0, posinf=0)
        estimate = (length(x - task.images, norm) + remaining).maximum(grown).clamp_min(1e-6)
        grown = grown.where(search.distance.isfinite(), estimate)
        radius = torch.where(fooled, (radius * (1 - rate)).minimum(search.distance), grown)

        size = cosine(FIRST_STEP, FIRST_STEP / 100, step / steps)
        x = projection(task.images, radius, norm)(x.add(steepest(gradient, "l2"), alpha=size))
    search.offer(x)
