"""The search behind `min_perturbation(method="auto")`.

A perturbation is a radius times a direction of length 1. Each gradient serves both: the direction takes a step with
momentum, and Newton's method puts the radius where the linearised model says the boundary is. So every iterate, fooled
or not, estimates the distance along its direction, and a few forward passes then confirm the best estimate.
"""

from dataclasses import dataclass, fields
from typing import NamedTuple

import torch
from torch import Tensor

from advlib.attacks.descent import DUAL, gradient_of, length, per_image, steepest
from advlib.attacks.minimum_norm import cosine, shrink_norm
from advlib.attacks.search import Search, signed_distance


class Tuning(NamedTuple):
    steps: int
    first_step: float  # of the direction; it decays to `last_step`
    last_step: float
    momentum: float
    trust: float  # how much of a step's predicted gain the radius counts on
    cooling: float  # the share of the steps during which several rival classes are mixed


TUNING = {"linf": Tuning(20, 4.0, 0.2, 0.3, 0.7, 0.3), "l2": Tuning(10, 2.3, 0.17, 0.15, 0.3, 0.6)}
TEMPERATURE = 0.27  # at first, as a share of the clean margin
TINY = 1e-20


@dataclass
class _State:
    """The images that are still being searched."""

    which: Tensor
    images: Tensor
    temperature: Tensor
    radius: Tensor
    direction: Tensor
    momentum: Tensor
    crossing: Tensor  # the latest estimate of the distance

    def __getitem__(self, keep: Tensor) -> "_State":
        return _State(*(getattr(self, field.name)[keep] for field in fields(self)))

    def point(self) -> Tensor:
        return self.images.addcmul(self.direction, per_image(self.radius)).clamp_(0, 1)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum((1, 2, 3))


def _movable(vector: Tensor, x: Tensor) -> Tensor:
    """The vector without the parts that point out of the pixel range."""
    return vector * (x != (vector > 0))


def follow_boundary(search: Search, steps: int | None, ceiling: float) -> None:
    norm, images, tuning = search.norm, search.task.images, TUNING[search.norm]
    steps = max(steps or tuning.steps, 2)
    zeros, still = torch.zeros_like(search.distance), torch.zeros_like(images)
    temperature = -TEMPERATURE * search.task.lead(search.clean_logits)
    state = _State(search.everything, images, temperature, zeros, still, still, zeros)
    best_score, best_crossing, best_direction = zeros + torch.inf, zeros + ceiling, still.clone()
    task, x = search.task, images.clone()

    for step in range(steps):
        logits = task.model.step(x.requires_grad_(), exact=True)
        heat = (state.temperature * max(1 - step / steps / tuning.cooling, 1e-3)).clamp_min(TINY)
        smooth = task.smooth_lead(logits / heat[:, None]) * heat
        if step == 0:
            class_weights = gradient_of(smooth, logits, keep_graph=True)
        gradient, lead, x = task.gradient(smooth, x), task.lead(logits).detach(), x.detach()

        if step == 0:
            search.clean_gradient = gradient
        else:
            if step == 1:
                search.retry(_acted_linearly(search, class_weights, x, logits.detach()), _aim_at_nearest_class)
            search.offer(x, logits, state.which)
            overshoot = lead / _dot(gradient, _movable(state.direction, x)).clamp_min(TINY)
            crossing = state.radius - overshoot
            score = crossing + 2 * overshoot**2 / state.radius  # a long extrapolation counts for less
            better = score < best_score[state.which]
            for best, new in ((best_score, score), (best_crossing, crossing), (best_direction, state.direction)):
                best[state.which] = new.where(better.view(-1, *[1] * (new.ndim - 1)), best[state.which])
            settled = (crossing - state.crossing).abs() + overshoot.abs() < 1e-3 * crossing
            state.crossing = crossing
        if step == steps - 1:
            break

        pull = _movable(gradient, state.images if norm == "linf" else x)
        state.momentum = tuning.momentum * state.momentum + pull / per_image(length(pull, DUAL[norm]) + TINY)
        size = cosine(tuning.first_step, tuning.last_step, max(step - 1, 0), max(steps - 2, 1))
        state.direction = _turned(state, x, size, norm) if step else steepest(pull, norm)

        moved = state.point()
        slope = _dot(gradient, _movable(state.direction, moved)).clamp_min(TINY)
        radius = state.radius - (lead + tuning.trust * _dot(gradient, moved - x)) / slope
        radius = radius.clamp(state.radius / 2, state.radius * 2) if step else 0.7 * radius
        state.radius = radius.clamp(1e-7, ceiling)

        if step > tuning.cooling * steps and step % 2:  # not at every step, since a GPU has to stop for it
            state, task = state[~settled], task[~settled]
            if not len(state.which):
                break
        x = state.point()

    _confirm(search, best_direction, best_crossing.clamp(1e-7, ceiling), ceiling)
    search.retry(search.distance.isinf(), lambda rest: shrink_norm(rest, steps=100))


def _turned(state: _State, x: Tensor, size: float, norm: str) -> Tensor:
    if norm == "l2":
        reached = (x - state.images) / per_image(state.radius)
        return steepest(reached.add_(steepest(state.momentum, "l2"), alpha=size), "l2")
    # A soft sign: pixels whose gradient keeps changing its mind move less.
    scale = per_image(length(state.momentum, "l1") / x[0].numel() + TINY)
    return state.direction.add((state.momentum / scale).clamp_(-1.5, 1.5), alpha=size).clamp_(-1, 1)


def _acted_linearly(search: Search, class_weights: Tensor, x: Tensor, logits: Tensor) -> Tensor:
    """Where the first step did just what its gradient said."""
    predicted = _dot(search.clean_gradient, x - search.task.images)
    actual = (class_weights * (logits - search.clean_logits)).nansum(1)
    return (actual - predicted).abs() < 1e-4 * predicted + search.clearance


def _aim_at_nearest_class(search: Search) -> None:
    """On a linear model each class's slope gives the exact answer, at the price of a backward pass for each."""
    x = search.task.images.clone().requires_grad_()
    lead = signed_distance(search)(search.guide(x))
    gradient = _movable(gradient_of(lead, x), x.detach())
    crossing = (-lead.detach() / length(gradient, DUAL[search.norm]).clamp_min(TINY)).clamp(1e-7, 1e3)
    _confirm(search, steepest(gradient, search.norm), crossing, 1e3)


def _confirm(search: Search, direction: Tensor, crossing: Tensor, ceiling: float) -> None:
    """Try just beyond each estimate, then ever further, wherever that could beat the best point so far."""
    probe = search.along(direction)
    low, high = crossing.clone(), torch.full_like(crossing, torch.inf)
    for extra in 0.001 * 4.0 ** torch.arange(8):
        radius = (crossing * (1 + extra.item())).clamp_max(ceiling)
        which = (high.isinf() & (radius < search.distance)).nonzero()[:, 0]
        if not len(which):
            break
        fooled = search.offer(probe(which, radius[which]), which=which)
        high[which[fooled]], low[which[~fooled]] = radius[which[fooled]], radius[which[~fooled]]
    search.bisect(probe, low, high)
