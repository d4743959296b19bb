"""The smallest budget at which an attack succeeds, for each image (paper B, Eq 5)."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from advlib.attacks.descent import check_norm, steepest, unit_noise
from advlib.attacks.fixed_budget import TRAVEL, within_budget
from advlib.attacks.newton import follow_boundary
from advlib.attacks.search import Probe, Search, run_search
from advlib.attacks.task import AttackResult
from advlib.checks import check_images, check_sizes, check_whole
from advlib.errors import InputError, unknown

METHODS = ["auto", "fgsm", "pgd", "bim"]


def min_perturbation(
    model: nn.Module,
    images: Tensor,
    labels: Tensor | None = None,
    *,
    norm: str = "linf",
    method: str = "auto",
    steps: int | None = None,
    max_eps: float | None = None,
    targets: Tensor | None = None,
    seed: int = 0,
    batch_size: int | None = None,
) -> AttackResult:
    """The smallest perturbation that `method` finds, up to `max_eps` (by default, any valid image).

    "fgsm" follows one gradient to its first crossing. "pgd" and "bim" search for the smallest budget at which
    `steps` steps (8 by default) succeed. "auto" is the strongest and, after "fgsm", the fastest: see `newton`.
    """
    images = check_images(images)
    check_norm(norm)
    if method not in METHODS:
        raise unknown("method", method, METHODS)
    if steps is not None:
        check_whole(1, steps=steps)
    check_whole(0, seed=seed)
    ceiling = 1.0 if norm == "linf" else math.sqrt(images.shape[1:].numel())
    if max_eps is not None:
        ceiling = check_sizes(max_eps, 1, "max_eps", per_pixel=norm == "linf").item()
    if not ceiling:
        raise InputError("max_eps is 0, which leaves nothing to search; give a positive budget.")

    def explore(search: Search) -> None:
        if method == "auto":
            follow_boundary(search, steps, ceiling)
            too_far = search.distance > ceiling
            search.best[too_far] = search.task.images[too_far]
        elif method == "fgsm":
            _first_success(
                search, search.along(steepest(search.clean_gradient, norm).contiguous()), ceiling, ratio=2**0.25
            )
        else:
            _first_success(search, _iterated(search, steps or 8, seed if method == "pgd" else None), ceiling, ratio=2)

    return run_search(explore, model, images, labels, targets=targets, norm=norm, batch_size=batch_size)


def _iterated(search: Search, steps: int, seed: int | None) -> Probe:
    task, norm = search.task, search.norm
    noise = None if seed is None else unit_noise(task.images, task.rows, norm, seed, 0)
    # Along an L2 sphere the usual step leaves a random start some 12° from the best direction, which costs 2%.
    travel = TRAVEL * (2 if norm == "l2" else 1)
    return lambda which, eps: within_budget(
        task[which], eps, steps, eps * travel / steps, norm, None if noise is None else noise[which]
    )


def _first_success(search: Search, probe: Probe, ceiling: float, ratio: float) -> None:
    """Success is not monotone in the budget, so scan upwards by `ratio` and bisect only the first bracket."""
    low, high = torch.zeros_like(search.distance), torch.full_like(search.distance, torch.inf)
    first = min(0.5 / 255 * (1 if search.norm == "linf" else math.sqrt(search.best[0].numel())), ceiling / ratio)
    which = search.everything
    for eps in np.geomspace(first, ceiling, round(math.log(ceiling / first, ratio)) + 1).tolist():
        fooled = search.offer(probe(which, low.new_full(which.shape, eps)), which=which)
        high[which[fooled]] = eps
        which = which[~fooled]
        if not len(which):
            break
        low[which] = eps
    search.bisect(probe, low, high)
