"""FGSM, BIM and PGD: one loop, which they enter with different starts and step counts."""

from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor, nn

from advlib.attacks.descent import ascend, check_norm, per_image, projection, unit_noise
from advlib.attacks.task import AttackResult, Task, run_attack
from advlib.checks import check_images, check_sizes, check_whole
from advlib.errors import InputError

TRAVEL = 2.5  # by default the steps add up to this many budgets, enough to cross the ball
STEPS_BETWEEN_CHECKS = 8  # with stop_early; a check costs nearly half a step


def fgsm(
    model: nn.Module,
    images: Tensor,
    labels: Tensor | None = None,
    *,
    eps: float | Tensor,
    norm: str = "linf",
    targets: Tensor | None = None,
    batch_size: int | None = None,
) -> AttackResult:
    """One step of size `eps` in `norm` from the clean image (Goodfellow et al., 2015).

    `model`, `images`, `labels`, `targets` and `batch_size` are as in `pgd`.
    """
    return _attack(model, images, labels, eps, 1, eps, norm, targets, batch_size)


def bim(
    model: nn.Module,
    images: Tensor,
    labels: Tensor | None = None,
    *,
    eps: float | Tensor,
    steps: int = 100,
    step_size: float | Tensor | None = None,
    norm: str = "linf",
    targets: Tensor | None = None,
    stop_early: bool = False,
    batch_size: int | None = None,
) -> AttackResult:
    """Projected steps from the clean image (Kurakin et al., 2017). Returns the last iterate.

    `model`, `images`, `labels`, `eps`, `steps`, `step_size`, `norm`, `targets`, `stop_early` and `batch_size` are as in
    `pgd`.
    """
    return _attack(model, images, labels, eps, steps, step_size, norm, targets, batch_size, stop_early)


def pgd(
    model: nn.Module,
    images: Tensor,
    labels: Tensor | None = None,
    *,
    eps: float | Tensor,
    steps: int = 100,
    step_size: float | Tensor | None = None,
    norm: str = "linf",
    targets: Tensor | None = None,
    restarts: int = 1,
    seed: int = 0,
    ensemble: Sequence[nn.Module] | None = None,
    stop_early: bool = False,
    batch_size: int | None = None,
) -> AttackResult:
    """Projected steps from a random start (Madry et al., 2018). Returns the last iterate.

    Args:
        model: Any module from images to logits. It runs in eval mode, and is left as it was.
        images: Floats in [0, 1], of shape (N, C, H, W).
        labels: The classes to move away from; by default, the model's predictions.
        eps: The budget in pixel units, as a number or one for each image.
        steps: How many steps to take.
        step_size: The length of a step; by default, 2.5 eps / steps.
        norm: "linf" or "l2".
        targets: The classes to reach. They make the attack targeted.
        restarts: How many starts in all. Later ones retry the failures only.
        seed: Fixes the random starts.
        ensemble: Other models, for paper A's Eq 6: reach the target while they keep answering `labels`.
        stop_early: Leave each image soon after it succeeds, which suits robust accuracy but not JS_Δ.
        batch_size: The largest forward pass; by default, one that suits the device.
    """
    check_whole(1, restarts=restarts)
    check_whole(0, seed=seed)
    if ensemble is not None and targets is None:
        raise InputError("The ensemble-adjusted attack is targeted; pass targets as well as ensemble.")
    starts = [(seed, restart) for restart in range(restarts)]
    return _attack(
        model, images, labels, eps, steps, step_size, norm, targets, batch_size, stop_early, starts, ensemble
    )


def within_budget(task: Task, start: Tensor, eps: Tensor, steps: int, step_size: Tensor, norm: str) -> Tensor:
    project, watched = projection(task.images, eps, norm), task.gradient  # after a zero gradient nothing moves
    return ascend(task.gain, start, project, steps=steps, step_size=step_size, norm=norm, first_gradient=watched)


def _attack(
    model: nn.Module,
    images: Tensor,
    labels: Tensor | None,
    eps: float | Tensor,
    steps: int,
    step_size: float | Tensor | None,
    norm: str,
    targets: Tensor | None,
    batch_size: int | None,
    stop_early: bool = False,
    starts: Sequence[tuple[int, int] | None] = (None,),  # the seed of each random start, or None for the clean image
    ensemble: Sequence[nn.Module] | None = None,
) -> AttackResult:
    images = check_images(images)
    check_norm(norm)
    check_whole(1, steps=steps)
    budgets = check_sizes(eps, len(images), "eps", per_pixel=norm == "linf")
    sizes = TRAVEL * budgets / steps if step_size is None else check_sizes(step_size, len(images), "step_size")
    leg = STEPS_BETWEEN_CHECKS if stop_early else steps

    def solve(whole: Task) -> Tensor:
        """After each leg of each start, only the images that have not succeeded go on."""
        whole.model.tuned.passes_expected = leg * len(images)
        task, found, x = whole, torch.empty_like(whole.images), whole.images
        for index, (start, done) in enumerate(product(starts, range(0, steps, leg))):
            if index:
                with torch.no_grad():
                    failed = ~task.succeeded(task.model(x))
                task, x = task[failed], x[failed]
                if not len(x):
                    break
            budget, size = (values[task.rows.cpu()].to(x) for values in (budgets, sizes))
            if start and not done:
                x = task.images + per_image(budget) * unit_noise(x, task.rows, norm, *start)
            x = within_budget(task, x, budget, min(leg, steps - done), size, norm)
            found.index_copy_(0, task.rows - whole.rows[0], x)
        return found

    return run_attack(solve, model, images, labels, targets=targets, norm=norm, batch_size=batch_size, members=ensemble)
