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
from advlib.attacks.search import Search, keep_where, signed_distance


class Tuning(NamedTuple):
    steps: int
    first_step: float  # of the direction; it decays to `last_step`
    last_step: float
    momentum: float
    trust: float  # how much of a step's predicted gain the radius counts on
    cooling: float  # the share of the steps during which several rival classes are mixed


TUNING = {"linf": Tuning(20, 4.0, 0.2, 0.3, 0.7, 0.3), "l2": Tuning(10, 2.3, 0.17, 0.15, 0.3, 0.6)}
TEMPERATURE = 0.27  # at first, as a share of the clean margin
SETTLED = 2e-3  # an image retires once its estimate moves by less than this share
TINY, HUGE = 1e-20, 1e30


@dataclass
class _State:
    """The images that are still being searched."""

    which: Tensor
    images: Tensor
    temperature: Tensor
    radius: Tensor
    direction: Tensor
    velocity: Tensor  # how the point moves with the radius: the direction, less the pixels at their limit
    momentum: Tensor
    crossing: Tensor  # the latest estimate of the distance

    def __getitem__(self, keep: Tensor) -> "_State":
        return _State(*(getattr(self, field.name)[keep] for field in fields(self)))

    def point(self) -> Tensor:
        return self.images.addcmul(self.direction, per_image(self.radius)).clamp_(0, 1)


class _Estimates:
    """Each image's most promising direction, and where along it the boundary should be."""

    def __init__(self, search: Search, ceiling: float) -> None:
        self.score = torch.full_like(search.distance, torch.inf)
        self.crossing, self.direction = torch.full_like(self.score, ceiling), torch.zeros_like(search.best)

    def update(self, state: _State, overshoot: Tensor) -> None:
        score = state.crossing + 2 * overshoot**2 / state.radius  # a long extrapolation counts for less
        better = score < self.score[state.which]
        for kept, new in ((self.score, score), (self.crossing, state.crossing), (self.direction, state.direction)):
            keep_where(better, new, kept, state.which)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return torch.linalg.vecdot(a.flatten(1), b.flatten(1))


def _movable(vector: Tensor, x: Tensor) -> Tensor:
    """The vector without the parts that point out of the pixel range."""
    return vector.clamp(x.ceil().mul_(-HUGE), (1 - x).ceil_().mul_(HUGE))


def follow_boundary(search: Search, steps: int | None, ceiling: float) -> None:
    task, norm, tuning = search.task, search.norm, TUNING[search.norm]
    steps = max(steps or tuning.steps, 2)
    zeros, still = torch.zeros_like(search.distance), torch.zeros_like(task.images)
    temperature = -TEMPERATURE * task.lead(search.clean_logits)
    state = _State(search.everything, task.images, temperature, zeros, still, still, still, zeros)
    estimates, x = _Estimates(search, ceiling), task.images.clone()

    for step in range(steps):
        logits = task.model.step(x.requires_grad_(), exact=True)
        heat = (state.temperature * max(1 - step / steps / tuning.cooling, 1e-3)).clamp_min(TINY)
        smooth = task.smooth_lead(logits / heat[:, None]) * heat
        if step == 0:
            class_weights = gradient_of(smooth, logits, keep_graph=True)
        gradient = task.gradient(smooth, x).contiguous()
        x, logits = x.detach(), logits.detach()
        lead = task.lead(logits)

        if step == 0:
            search.clean_gradient = gradient
        else:
            if step == 1:
                search.retry(_acted_linearly(search, class_weights, x, logits), _aim_at_nearest_class)
            overshoot = lead / _dot(gradient, state.velocity).clamp_min(TINY)
            before, state.crossing = state.crossing, state.radius - overshoot
            settled = (state.crossing - before).abs() + overshoot.abs() < SETTLED * state.crossing
            estimates.update(state, overshoot)
        if step == steps - 1:
            search.offer(x, logits, state.which)
            break

        _advance(state, x, gradient, lead, norm, step, steps)
        state.radius.clamp_(1e-7, ceiling)
        if step > tuning.cooling * steps and step % 2:  # not at every step, since a GPU has to stop for it
            search.offer(x, logits, state.which)
            state, task = state[~settled], task[~settled]
            if not len(state.which):
                break
        x = state.point()

    _confirm(search, estimates.direction, estimates.crossing.clamp(1e-7, ceiling), ceiling)
    search.retry(search.distance.isinf(), lambda rest: shrink_norm(rest, steps=100))


def _advance(state: _State, x: Tensor, gradient: Tensor, lead: Tensor, norm: str, step: int, steps: int) -> None:
    tuning = TUNING[norm]
    pull = _movable(gradient, state.images if norm == "linf" else x)
    state.momentum = (pull / per_image(length(pull, DUAL[norm]) + TINY)).add_(state.momentum, alpha=tuning.momentum)
    size = cosine(tuning.first_step, tuning.last_step, max(step - 1, 0), max(steps - 2, 1))
    state.direction = _turned(state, x, size, norm) if step else steepest(pull, norm)

    moved = state.point()
    state.velocity = _movable(state.direction, moved)
    expected = lead + tuning.trust * _dot(gradient, moved - x)
    radius = state.radius - expected / _dot(gradient, state.velocity).clamp_min(TINY)
    state.radius = radius.clamp(state.radius / 2, state.radius * 2) if step else 0.7 * radius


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
