"""The smallest budget at which an attack succeeds, for each image (paper B, Eq 5)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from advlib.attacks.bracket import Probe, ray
from advlib.attacks.descent import DUAL, check_norm, largest_distance, length, steepest, unit_noise
from advlib.attacks.fixed_budget import TRAVEL, within_budget
from advlib.attacks.fmn import shrink_norm
from advlib.attacks.newton import TUNING, Limits, confirm, follow_boundary
from advlib.attacks.rivals import follow_rivals, rank_rivals
from advlib.attacks.search import Search, run_search
from advlib.attacks.task import AttackResult
from advlib.checks import check_images, check_sizes, check_whole
from advlib.errors import InputError, unknown

METHODS = ["auto", "fgsm", "pgd", "bim"]
STRIDE = 0.6  # of FGSM's first scan: see `_first_success`


class Race(NamedTuple):
    """How "auto" searches without targets."""

    steps: int
    measured: float  # `within`, for `rank_rivals`
    entered: float  # a rival races if it seems at most this many times as far as the nearest
    slack: float  # see `Limits`


RACES = {"linf": Race(21, 2.5, 1.5, 0.3), "l2": Race(11, 1.7, 1.3, 0.25)}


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
    `steps` steps (8 by default) succeed. "auto" follows the boundary of each class that may be the nearest; it is the
    strongest of these and, after "fgsm", the fastest.
    `model`, `images`, `labels`, `norm`, `targets`, `seed` and `batch_size` are as in `pgd`.
    """
    images = check_images(images)
    check_norm(norm)
    if method not in METHODS:
        raise unknown("method", method, METHODS)
    if steps is not None:
        check_whole(1, steps=steps)
    check_whole(0, seed=seed)
    ceiling = largest_distance(images, norm)
    if max_eps is not None:
        ceiling = check_sizes(max_eps, 1, "max_eps", per_pixel=norm == "linf").item()
    if not ceiling:
        raise InputError("max_eps is 0, which leaves nothing to search; give a positive budget.")

    def explore(search: Search) -> None:
        if method == "auto":
            find_nearest(search, steps, ceiling)
            too_far = search.distance > ceiling
            search.best[too_far] = search.task.images[too_far]
        elif method == "fgsm":
            _along_gradient(search, ceiling, STRIDE)
            search.retry(search.distance.isinf(), lambda rest: _along_gradient(rest, ceiling, stride=0))
        else:
            _first_success(search, _iterated(search, steps or 8, seed if method == "pgd" else None), ceiling, ratio=2)

    return run_search(explore, model, images, labels, targets=targets, norm=norm, batch_size=batch_size)


def find_nearest(search: Search, steps: int | None, ceiling: float) -> None:
    limits = Limits(steps or TUNING[search.norm].steps, torch.full_like(search.distance, ceiling))
    if search.task.targets is None:
        race = RACES[search.norm]
        rivals = rank_rivals(search, within=race.measured)
        limits = limits._replace(steps=steps or race.steps, slack=race.slack)
        follow_rivals(search, rivals, rivals.remoteness <= race.entered, limits)
    else:
        estimates = follow_boundary(search, limits)
        confirm(search, estimates.direction, estimates.crossing, limits, wanted=search.distance > 0)
    search.retry(search.distance.isinf(), lambda rest: shrink_norm(rest, steps=100))


def _along_gradient(search: Search, ceiling: float, stride: float) -> None:
    probe = ray(search.task.images, steepest(search.clean_gradient, search.norm))
    _first_success(search, probe, ceiling, 2**0.25, stride)


def _iterated(search: Search, steps: int, seed: int | None) -> Probe:
    task, norm = search.task, search.norm
    noise = torch.zeros_like(task.images) if seed is None else unit_noise(task.images, task.rows, norm, seed, 0)
    # Along an L2 sphere the usual step leaves a random start some 12° from the best direction, which costs 2%.
    travel, start = TRAVEL * (2 if norm == "l2" else 1), ray(task.images, noise)
    return lambda which, eps: within_budget(task[which], start(which, eps), eps, steps, eps * travel / steps, norm)


def _first_success(search: Search, probe: Probe, ceiling: float, ratio: float, stride: float = 0) -> None:
    """Success is not monotone in the budget, so scan upwards by `ratio` and close only the first bracket.

    A step grows, up to doubling, to `stride` of the way to where the clean image's slope would reach the boundary.
    """
    bracket, slope = search.from_clean_images(probe), length(search.clean_gradient, DUAL[search.norm])
    first = 0.5 / 255 * largest_distance(search.best, search.norm)
    sizes = torch.full_like(slope, min(first, ceiling / ratio)).clamp_min(torch.finfo(slope.dtype).tiny)
    while bracket.test(bracket.high.isinf() & (bracket.low < ceiling), sizes):
        reach = (bracket.low - stride * bracket.low_lead / slope).nan_to_num(0, posinf=0)
        sizes = reach.clamp(ratio * bracket.low, 2 * bracket.low).clamp_max(ceiling)
    bracket.close()
