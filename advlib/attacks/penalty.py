"""The two L2 attacks that weigh distance against a loss, with a constant that is searched for each image."""

import math
from collections import deque
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advlib.attacks.descent import TensorMap, cosine, dot, length, per_image
from advlib.attacks.search import Search, run_search, signed_distance
from advlib.attacks.task import AttackResult
from advlib.checks import check_images, check_whole

MEMORY = 6  # curvature pairs that L-BFGS keeps

Objective = Callable[[Tensor], Tensor]
Optimiser = Callable[[Search, Objective, Tensor, int], None]


def carlini_wagner(
    model: nn.Module,
    images: Tensor,
    labels: Tensor | None = None,
    *,
    steps: int = 100,
    searches: int = 5,
    targets: Tensor | None = None,
    batch_size: int | None = None,
) -> AttackResult:
    """Adam on ‖δ‖² + c·max(margin, 0) in tanh space (Carlini and Wagner, 2017), for `searches` values of c.

    Each value gets `steps` steps. `model`, `images`, `labels`, `targets` and `batch_size` are as in `pgd`.
    """
    return _attack(F.relu, _adam, model, images, labels, steps, searches, targets, batch_size)


def lbfgs(
    model: nn.Module,
    images: Tensor,
    labels: Tensor | None = None,
    *,
    steps: int = 20,
    searches: int = 8,
    targets: Tensor | None = None,
    batch_size: int | None = None,
) -> AttackResult:
    """Box-constrained L-BFGS on ‖δ‖² + c·cross-entropy (Szegedy et al., 2014), for `searches` values of c.

    The cross-entropy is that of two classes: the one to reach and the one to beat. Each value gets `steps` steps.
    `model`, `images`, `labels`, `targets` and `batch_size` are as in `pgd`.
    """
    return _attack(F.softplus, _projected_lbfgs, model, images, labels, steps, searches, targets, batch_size)


def _attack(
    loss: TensorMap,
    optimise: Optimiser,
    model: nn.Module,
    images: Tensor,
    labels: Tensor | None,
    steps: int,
    searches: int,
    targets: Tensor | None,
    batch_size: int | None,
) -> AttackResult:
    images = check_images(images)
    check_whole(1, steps=steps, searches=searches)

    def explore(search: Search) -> None:
        # Both terms are in units of the image's estimated distance, so one first constant suits every model.
        past_boundary = signed_distance(search)
        unit = past_boundary(search.clean_logits).abs().clamp_min(1e-5)
        constant = torch.full_like(unit, 5)
        low, high = torch.zeros_like(unit), torch.full_like(unit, torch.inf)
        fooled = torch.zeros_like(unit, dtype=torch.bool)

        def objective(x: Tensor) -> Tensor:
            logits = search.task.model(x)
            fooled.logical_or_(search.offer(x.detach(), logits) > 0)
            size = (x - search.task.images).square().sum((1, 2, 3)) / unit**2
            return size + constant * loss(-past_boundary(logits) / unit)

        for _ in range(searches):
            fooled.zero_()
            optimise(search, objective, unit, steps)
            low, high = low.where(fooled, constant), constant.where(fooled, high)
            constant = torch.where(high.isinf(), constant * 10, (low + high) / 2)
            unit = unit.where(high.isfinite(), unit * 2)  # nothing found yet, so the estimate was too small
        search.pull_back()

    return run_search(explore, model, images, labels, targets=targets, norm="l2", batch_size=batch_size)


def _adam(search: Search, objective: Objective, unit: Tensor, steps: int) -> None:
    """Adam's moves are proportional to its rate, so scaling its variable gives each image a rate of its own."""
    images = search.task.images
    start = ((2 * images - 1) * (1 - 1e-3)).atanh()
    offset = images - (start.tanh() + 1) / 2  # keeps black and white pixels where tanh still has a slope
    scale = per_image(unit) / math.sqrt(images[0].numel())
    change = torch.zeros_like(images, requires_grad=True)
    adam = torch.optim.Adam([change], fused=True)
    for step in range(steps):
        adam.param_groups[0]["lr"] = cosine(40 / max(steps, 20), 0, step / steps)
        x = (((start + scale * change).tanh() + 1) / 2 + offset).clamp(0, 1)
        change.grad = search.task.gradient(objective(x), change)
        adam.step()


def _projected_lbfgs(search: Search, objective: Objective, unit: Tensor, steps: int) -> None:
    """Every image has its own curvature history and line search; each pass tries one point for all of them."""

    def evaluate(x: Tensor) -> tuple[Tensor, Tensor]:
        x = x.detach().requires_grad_()
        value = objective(x)
        return per_image(value.detach()), search.task.gradient(value, x)

    x = search.task.images
    value, gradient = evaluate(x)
    scale = per_image(unit / length(gradient, "l2")).nan_to_num(0, posinf=0)  # the first step is one unit long
    step_size = torch.ones_like(scale)
    history: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=MEMORY)
    for _ in range(steps):
        free = ~((x <= 0) & (gradient > 0) | (x >= 1) & (gradient < 0))
        trial = (x - step_size * _inverse_hessian_times(gradient * free, history, scale) * free).clamp_(0, 1)
        trial_value, trial_gradient = evaluate(trial)
        moved, bent = trial - x, (trial_gradient - gradient) * free
        accepted = trial_value <= value + 1e-4 * per_image(dot(gradient, moved)).clamp_max(0)  # Armijo's condition
        curvature, bend = per_image(dot(moved, bent)), per_image(dot(bent, bent))
        usable = accepted & (curvature > 1e-12)
        history.append((moved, bent, torch.where(usable, 1 / curvature, 0)))
        scale = (curvature / bend).where(usable, scale)
        step_size = torch.where(accepted, 1, step_size / 3)
        x, value = trial.where(accepted, x), trial_value.where(accepted, value)
        gradient = trial_gradient.where(accepted, gradient)


def _inverse_hessian_times(vector: Tensor, history: deque[tuple[Tensor, Tensor, Tensor]], scale: Tensor) -> Tensor:
    """The two-loop recursion. A pair of weight zero has no effect."""
    shares = []
    for moved, bent, weight in reversed(history):
        shares.append(weight * per_image(dot(moved, vector)))
        vector = vector.addcmul(bent, shares[-1], value=-1)
    vector = vector * scale
    for moved, bent, weight in history:
        vector = vector.addcmul(moved, shares.pop() - weight * per_image(dot(bent, vector)))
    return vector
