"""The search behind `min_perturbation(method="auto")`.

A perturbation is a radius times a direction of length 1. Each gradient serves both: the direction takes a step with
momentum, and Newton's method puts the radius where the linearised model says the boundary is. So every iterate, fooled
or not, estimates the distance along its direction, and a few forward passes then confirm the best estimate.
"""

from dataclasses import dataclass, fields
from typing import NamedTuple

import torch
from torch import Tensor

from advlib.attacks.bracket import Bracket, ray
from advlib.attacks.descent import DUAL, cosine, dot, gradient_of, length, per_image, steepest
from advlib.attacks.fmn import shrink_norm
from advlib.attacks.search import Search, keep_where, signed_distance


class Tuning(NamedTuple):
    steps: int  # at most
    first_step: float  # of the direction; it decays to `last_step`
    last_step: float
    momentum: float
    trust: float  # how much of a step's predicted gain the radius counts on
    cooling: float  # the share of the steps during which several rival classes are mixed


TUNING = {"linf": Tuning(28, 4.0, 0.2, 0.3, 0.7, 0.3), "l2": Tuning(12, 2.3, 0.17, 0.15, 0.3, 0.6)}
TEMPERATURE = 0.27  # at first, as a share of the clean margin
# An image whose estimate moves by only this share in a step goes through the schedule twice as fast, or faster still.
SETTLED, HURRY = 4e-3, 2.5
TINY, HUGE = 1e-20, 1e30


@dataclass
class _State:
    """The images that are still being searched."""

    which: Tensor
    images: Tensor
    temperature: Tensor
    clock: Tensor  # from 0 to 1 over the schedule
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


def _movable(vector: Tensor, x: Tensor) -> Tensor:
    """The vector without the parts that point out of the pixel range."""
    return vector.clamp(x.ceil().mul_(-HUGE), (1 - x).ceil_().mul_(HUGE))


def follow_boundary(search: Search, steps: int | None, ceiling: float) -> None:
    task, norm, tuning = search.task, search.norm, TUNING[search.norm]
    steps = max(steps or tuning.steps, 2)
    zeros, still = torch.zeros_like(search.distance), torch.zeros_like(task.images)
    temperature = -TEMPERATURE * task.lead(search.clean_logits)
    state = _State(
        which=search.everything,
        images=task.images,
        temperature=temperature,
        clock=zeros,
        radius=zeros,
        direction=still,
        velocity=still,
        momentum=still,
        crossing=zeros,
    )
    estimates, x = _Estimates(search, ceiling), task.images.clone()

    for step in range(steps):
        logits = task.model.step(x.requires_grad_(), exact=True)
        heat = (state.temperature * (1 - state.clock / tuning.cooling).clamp_min(1e-3)).clamp_min(TINY)
        smooth = task.smooth_lead(logits / heat[:, None]) * heat
        if step == 0:
            class_weights = gradient_of(smooth, logits, keep_graph=True)
        gradient = task.gradient(smooth, x)
        x, logits = x.detach(), logits.detach()
        lead = task.lead(logits)

        if step == 0:
            search.clean_gradient = gradient
        else:
            if step == 1:
                search.retry(_acted_linearly(search, class_weights, x, logits), _aim_at_nearest_class)
            overshoot = lead / dot(gradient, state.velocity).clamp_min(TINY)
            before = state.crossing
            state.crossing = state.radius - overshoot
            change = (state.crossing - before).abs() / state.crossing.abs()
            state.clock = state.clock + (1 + (SETTLED / change).nan_to_num(0).clamp_max(HURRY)) / (steps - 2 or 1)
            estimates.update(state, overshoot)
        if step == steps - 1:
            search.offer(x, logits, state.which)
            break

        _advance(state, x, gradient, lead, norm, first=step == 0)
        state.radius.clamp_(1e-7, ceiling)
        if step > steps // 3 and step % 2:  # not at every step, since a GPU has to stop for it
            search.offer(x, logits, state.which)
            state, task = state[state.clock < 1], task[state.clock < 1]
            if not len(state.which):
                break
        x = state.point()

    _confirm(search, estimates.direction, estimates.crossing.clamp(1e-7, ceiling), ceiling)
    search.retry(search.distance.isinf(), lambda rest: shrink_norm(rest, steps=100))


def _advance(state: _State, x: Tensor, gradient: Tensor, lead: Tensor, norm: str, *, first: bool) -> None:
    tuning = TUNING[norm]
    pull = _movable(gradient, state.images if norm == "linf" else x)
    state.momentum = (pull / per_image(length(pull, DUAL[norm]) + TINY)).add_(state.momentum, alpha=tuning.momentum)
    size = per_image(cosine(tuning.first_step, tuning.last_step, state.clock.clamp_max(1)))
    state.direction = steepest(pull, norm) if first else _turned(state, x, size, norm)

    moved = state.point()
    state.velocity = _movable(state.direction, moved)
    expected = lead + tuning.trust * dot(gradient, moved - x)
    radius = state.radius - expected / dot(gradient, state.velocity).clamp_min(TINY)
    state.radius = 0.7 * radius if first else radius.clamp(state.radius / 2, state.radius * 2)


def _turned(state: _State, x: Tensor, size: Tensor, norm: str) -> Tensor:
    if norm == "l2":
        reached = (x - state.images) / per_image(state.radius)
        return steepest(reached.addcmul_(steepest(state.momentum, "l2"), size), "l2")
    # A soft sign: pixels whose gradient keeps changing its mind move less.
    scale = per_image(length(state.momentum, "l1") / x[0].numel() + TINY)
    return state.direction.addcmul((state.momentum / scale).clamp_(-1.5, 1.5), size).clamp_(-1, 1)


def _acted_linearly(search: Search, class_weights: Tensor, x: Tensor, logits: Tensor) -> Tensor:
    """Where the first step did just what its gradient said."""
    predicted = dot(search.clean_gradient, x - search.task.images)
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
    bracket = Bracket(ray(search.task.images, direction), search.offer, low=crossing)
    for growth in range(8):
        radius = (crossing * (1 + 0.001 * 4**growth)).clamp_max(ceiling)
        if not bracket.test(bracket.high.isinf() & (radius < search.distance), radius):
            break
    bracket.close()
