"""Accuracy under the strongest attack that advlib has, at several budgets at once."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
import torch
from torch import Tensor, nn

from advlib._engine.seeds import mix_seeds
from advlib.attacks.descent import check_norm, per_image, steepest
from advlib.attacks.fmn import shrink_norm
from advlib.attacks.gradient_free import gain_ratio, looks_masked, search_without_gradients
from advlib.attacks.newton import TUNING, Limits, is_inside
from advlib.attacks.rivals import follow_rivals, rank_rivals
from advlib.attacks.saturation import DISAPPOINTING, undo_squashing
from advlib.attacks.search import Search, run_search
from advlib.attacks.task import AttackResult, ZeroGradientWarning
from advlib.checks import as_tensor, check_images, check_sizes, check_whole
from advlib.errors import InputError
from advlib.intervals import percent
from advlib.units import as_budget, with_interval

LIKELY, POSSIBLE = 1.5, 2.5  # rivals that seem at most so many times as far as the nearest
CLOSE = 1.3  # a possible rival is met too, if it or the best so far seems within so many times the budget
SLACK, FIRST_HOPE, SECOND_HOPE = 0.5, 3.0, 1.5  # see `Limits`
VERY_CLOSE, LONG = 1.08, 40  # a rival within so many times the budget gets a thorough search of so many steps
ON_THE_EDGE, LONGEST, RESTARTS = 1.025, 100, 4  # and then several more, since their ends differ by a percent or two


@dataclass(frozen=True)
class RobustAccuracy:
    """What `robust_accuracy` returns.

    `table` has a row for each budget in `norm`, with the accuracy and its 95% interval in percent. `result` has each
    image's closest adversarial point. `gradient_free` marks the images that were searched without gradients too,
    because theirs looked masked.
    """

    table: pd.DataFrame
    result: AttackResult
    gradient_free: Tensor
    norm: str

    def __repr__(self) -> str:
        lines = [f"Accuracy under attack on {len(self.gradient_free)} images, in percent with 95% intervals:"]
        for eps, accuracy, low, high, _ in self.table.itertuples(index=False):
            lines.append(f"  {as_budget(eps, self.norm)}: {with_interval(accuracy, low, high, 1)}")
        if count := int(self.gradient_free.sum()):
            lines.append(f"The gradients looked masked, so {count} images were searched without them too.")
        return "\n".join(lines)


def robust_accuracy(
    model: nn.Module,
    images: Tensor,
    labels: Tensor | None = None,
    *,
    eps: float | Sequence[float] | Tensor,
    norm: str = "linf",
    seed: int = 0,
    batch_size: int | None = None,
) -> RobustAccuracy:
    """The share of `images` that keep their `labels` under every perturbation found within each budget in `eps`.

    It is an upper bound. An image's search ends once it is inside the smallest budget, and goes no further out than the
    largest. Where gradients look masked, a search without them goes on. `seed` fixes that search and the restarts.
    `model`, `norm` and `batch_size` are as in `pgd`.
    """
    images = check_images(images)
    check_norm(norm)
    check_whole(0, seed=seed)
    given = as_tensor(eps, "eps").flatten()
    if not len(given):
        raise InputError("eps is empty; give at least one budget, such as 8/255.")
    budgets = check_sizes(given, len(given), "eps", per_pixel=norm == "linf").double().unique()
    gradient_free = torch.zeros(len(images), dtype=torch.bool, device=images.device)

    def explore(search: Search) -> None:
        radii = (budgets[budgets > 0] * (1 - 2e-6) - 1e-7).clamp_min(1e-7).to(search.distance)  # room for rounding
        if len(radii):
            masked = _break_within(search, radii, seed)
            gradient_free[search.task.rows.to(images.device)] = masked.to(images.device)

    with warnings.catch_warnings(action="ignore", category=ZeroGradientWarning):  # those images are searched without
        result = run_search(explore, model, images, labels, targets=None, norm=norm, batch_size=batch_size)
    return RobustAccuracy(accuracy_curve(result.distance, budgets.tolist()), result, gradient_free, norm)


def accuracy_curve(distances: Tensor, budgets: Sequence[float]) -> pd.DataFrame:
    """The percentage of `distances` beyond each of the `budgets`."""
    sizes = distances.cpu().double().numpy()
    return pd.DataFrame({"eps": eps, **percent(sizes > eps).columns("accuracy"), "n": len(sizes)} for eps in budgets)


def _break_within(search: Search, radii: Tensor, seed: int) -> Tensor:
    """Spend ever more on ever fewer images. Returns the mask of those that were searched without gradients."""
    floor = radii[0].item()

    def goals(part: Search) -> Tensor:
        """The largest radius within which each image still stands, or 0."""
        return torch.where(is_inside(part.distance[:, None], radii), 0, radii).amax(1)

    def with_gradients(part: Search) -> None:
        rivals, steps = rank_rivals(part), TUNING[part.norm].steps
        race = Limits(steps, goals(part), floor, slack=SLACK, hope=FIRST_HOPE)
        follow_rivals(part, rivals, rivals.remoteness <= LIKELY, race)

        nearest = rivals.reach.amin(1, keepdim=True)
        runners_up = (rivals.remoteness <= POSSIBLE) & (rivals.reach > nearest)
        is_close = nearest.minimum(rivals.distances) <= CLOSE * goals(part)[:, None]
        follow_rivals(part, rivals, is_close & runners_up, Limits(steps, goals(part), floor, hope=SECOND_HOPE))

        is_close = rivals.reach <= VERY_CLOSE * goals(part)[:, None]
        follow_rivals(part, rivals, is_close, Limits(LONG, goals(part), floor, thorough=True))

        is_close = rivals.reach <= ON_THE_EDGE * goals(part)[:, None]
        seeds = [mix_seeds(seed, restart) for restart in range(RESTARTS)]
        follow_rivals(part, rivals, is_close, Limits(LONGEST, goals(part), floor, thorough=True), seeds)

    one_step = steepest(search.clean_gradient, search.norm)
    search.offer(search.task.images.addcmul(one_step, per_image(radii[:1])).clamp_(0, 1))
    search.retry(goals(search) > 0, with_gradients)
    ratio = gain_ratio(search, goals(search) > 0, goals(search))
    search.retry(ratio.nan_to_num(0) < DISAPPOINTING, lambda part: undo_squashing(part, goals(part)))
    masked = looks_masked(ratio, goals(search) > 0)
    search.retry(masked, lambda part: shrink_norm(part, steps=100))  # beyond the budgets, gradients may work again
    search.retry(masked, lambda part: search_without_gradients(part, floor, seed))
    return masked
