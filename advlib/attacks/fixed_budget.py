"""FGSM, BIM and PGD: one loop, which they enter with different starts and step counts."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from advlib.attacks.descent import ascend, check_norm, per_image, projection, unit_noise
from advlib.attacks.task import AttackResult, Task, run_attack
from advlib.checks import check_images, check_sizes, check_whole
from advlib.errors import InputError

TRAVEL = 2.5  # by default the steps add up to this many budgets, enough to cross the ball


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
    """One step of size `eps` from the clean image (Goodfellow et al., 2015)."""
    return _attack(model, images, labels, eps, 1, eps, norm, targets, [None], None, batch_size)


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
    batch_size: int | None = None,
) -> AttackResult:
    """Projected steps from the clean image (Kurakin et al., 2017). Returns the last iterate."""
    return _attack(model, images, labels, eps, steps, step_size, norm, targets, [None], None, batch_size)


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
    batch_size: int | None = None,
) -> AttackResult:
    """Projected steps from a random start (Madry et al., 2018). Returns the last iterate.

    `restarts` counts all starts; later ones retry the failures only. With `ensemble` the loss is paper A's Eq 6:
    reach the target while the ensemble keeps answering `labels`.
    """
    check_whole(1, restarts=restarts)
    check_whole(0, seed=seed)
    if ensemble is not None and targets is None:
        raise InputError("The ensemble-adjusted attack is targeted; pass targets as well as ensemble.")
    starts = [(seed, restart) for restart in range(restarts)]
    return _attack(model, images, labels, eps, steps, step_size, norm, targets, starts, ensemble, batch_size)


def within_budget(task: Task, eps: Tensor, steps: int, step_size: Tensor, norm: str, noise: Tensor | None) -> Tensor:
    start = task.images if noise is None else task.images + per_image(eps) * noise
    project = projection(task.images, eps, norm)
    return ascend(task.gain, start, project, steps=steps, step_size=step_size, norm=norm, gradient=task.gradient)


def _attack(
    model: nn.Module,
    images: Tensor,
    labels: Tensor | None,
    eps: float | Tensor,
    steps: int,
    step_size: float | Tensor | None,
    norm: str,
    targets: Tensor | None,
    starts: Sequence[tuple[int, int] | None],  # the seed of each random start, or None for the clean image
    ensemble: Sequence[nn.Module] | None,
    batch_size: int | None,
) -> AttackResult:
    images = check_images(images)
    check_norm(norm)
    check_whole(1, steps=steps)
    budgets = check_sizes(eps, len(images), "eps", per_pixel=norm == "linf")
    sizes = TRAVEL * budgets / steps if step_size is None else check_sizes(step_size, len(images), "step_size")

    def attempt(task: Task, start: tuple[int, int] | None) -> Tensor:
        budget, size = (values[task.rows.cpu()].to(task.images) for values in (budgets, sizes))
        noise = None if start is None else unit_noise(task.images, task.rows, norm, *start)
        return within_budget(task, budget, steps, size, norm, noise)

    def solve(task: Task) -> Tensor:
        found = attempt(task, starts[0])
        for start in starts[1:]:
            with torch.no_grad():
                failed = ~task.succeeded(task.model(found))
            if not failed.any():
                break
            found[failed] = attempt(task[failed], start)
        return found

    return run_attack(solve, model, images, labels, targets=targets, norm=norm, batch_size=batch_size, members=ensemble)
