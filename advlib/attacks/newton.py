"""Following a decision boundary to its nearest point: the search behind `min_perturbation` and `robust_accuracy`.

A perturbation is a radius times a direction of length 1. Each gradient serves both: the direction takes a step with
momentum, and Newton's method puts the radius where the linearised model says the boundary is. So every iterate, fooled
or not, estimates the distance along its direction, and a few forward passes then confirm the best estimate.
"""

import math
from dataclasses import dataclass, fields
from typing import NamedTuple

import torch
from torch import Tensor

from advlib.attacks.bracket import Bracket, ray
from advlib.attacks.descent import DUAL, cosine, dot, length, per_image, steepest
from advlib.attacks.losses import pick
from advlib.attacks.search import Search, keep_where


class Tuning(NamedTuple):
    steps: int  # at most
    first_step: float  # of the direction; it decays to `last_step`
    last_step: float
    momentum: float
    trust: float  # how much of a step's predicted gain the radius counts on
    cooling: float  # the share of the steps during which a targeted search mixes the classes that it has to beat


TUNING = {"linf": Tuning(28, 4.0, 0.2, 0.3, 0.7, 0.3), "l2": Tuning(12, 2.3, 0.17, 0.15, 0.3, 0.6)}
THOROUGH = {"first_step": 8.0, "last_step": 0.03, "momentum": 0.0}  # worth it with many steps
TEMPERATURE = 0.27  # at first, as a share of the clean margin
# An image whose estimate moves by only this share in a step goes through the schedule twice as fast, or faster still.
SETTLED, HURRY = 4e-3, 2.5
TINY = 1e-20
SMALLEST = 1e-7  # radius that can move a pixel


class Limits(NamedTuple):
    steps: int  # at most
    ceiling: Tensor  # each image's largest radius
    floor: float = SMALLEST  # the smallest radius; an image that is fooled there is done
    thorough: bool = False  # take the THOROUGH schedule, and all of it, even where an estimate settles
    slack: float = math.inf  # after n steps a search ends if it is 1 + slack / n times as far as its image's best
    hope: float = math.inf  # or 1 + hope / n times as far as its ceiling


@dataclass
class _State:
    """The images that are still being searched."""

    which: Tensor
    images: Tensor
    ceiling: Tensor
    temperature: Tensor
    clock: Tensor  # from 0 to 1 over the schedule
    radius: Tensor
    direction: Tensor
    velocity: Tensor  # how the point moves with the radius: the direction, less the pixels at their limit
    momentum: Tensor
    crossing: Tensor  # the latest estimate of the distance
    earlier: Tensor  # the one before it, which at first is the clean image's

    def __getitem__(self, keep: Tensor) -> "_State":
        return _State(*(getattr(self, field.name)[keep] for field in fields(self)))

    def point(self) -> Tensor:
        return self.images.addcmul(self.direction, per_image(self.radius)).clamp_(0, 1)


class Estimates:
    """Each image's most promising direction, and where along it the boundary should be."""

    def __init__(self, search: Search, ceiling: Tensor) -> None:
        self.score = torch.full_like(search.distance, torch.inf)
        self.crossing, self.direction = ceiling.clone(), torch.zeros_like(search.best)

    def update(self, state: _State, overshoot: Tensor) -> None:
        score = state.crossing + 2 * overshoot**2 / state.radius  # a long extrapolation counts for less
        better = score < self.score[state.which]
        for kept, new in ((self.score, score), (self.crossing, state.crossing), (self.direction, state.direction)):
            keep_where(better, new, kept, state.which)


def movable(vector: Tensor, x: Tensor) -> Tensor:
    """The vector without the parts that point out of the pixel range."""
    limit = torch.gt(vector, 0, out=torch.empty_like(vector))  # 1 or 0; floats are much faster here than masks
    return limit.ne_(x).mul_(vector)


def follow_boundary(search: Search, limits: Limits, rivals: Tensor | None = None) -> Estimates:
    """Towards where each image's class in `rivals` draws level with its label or, without those, its target leads."""
    task, norm, tuning, steps = search.task, search.norm, TUNING[search.norm], max(limits.steps, 2)
    if limits.thorough:
        tuning = tuning._replace(**THOROUGH)  # type: ignore[arg-type]

    def leads(logits: Tensor, span: slice) -> tuple[Tensor, Tensor]:
        """What the steps climb, and what has to pass 0."""
        if rivals is not None:
            gap = pick(logits, rivals[state.which[span]]) - pick(logits, task.labels[span])
            return gap, gap.detach()
        cooled = (1 - state.clock[span] / tuning.cooling).clamp_min(1e-3)
        heat = (state.temperature[span] * cooled).clamp_min(TINY)
        return task[span].smooth_lead(logits / heat[:, None]) * heat, task[span].lead(logits.detach())

    def measure(points: Tensor, span: slice) -> tuple[Tensor, Tensor, Tensor]:
        x = points[span].requires_grad_()
        logits = task.model.step(x, exact=True)
        smooth, lead = leads(logits, span)
        return logits.detach(), lead, task[span].gradient(smooth, x)

    zeros, still = torch.zeros_like(search.distance), torch.zeros_like(task.images)
    state = _State(
        which=search.everything,
        images=task.images,
        ceiling=limits.ceiling,
        temperature=-TEMPERATURE * task.lead(search.clean_logits),
        clock=zeros,
        radius=zeros,
        direction=still,
        velocity=still,
        momentum=still,
        crossing=zeros,
        earlier=zeros,
    )
    estimates = Estimates(search, limits.ceiling)
    _, clean_lead = leads(search.clean_logits, slice(None))
    _advance(state, task.images, search.clean_gradient, clean_lead, norm, tuning, first=True)

    for step in range(1, steps):
        state.radius = state.radius.clamp_min(limits.floor).minimum(state.ceiling)
        x, size = state.point(), task.model.batch_size  # with several rivals an image, they can be more than a batch
        parts = [measure(x, slice(first, first + size)) for first in range(0, len(x), size)]
        logits, lead, gradient = (torch.cat(each) if len(each) > 1 else each[0] for each in zip(*parts, strict=True))

        overshoot = lead / dot(gradient, state.velocity).clamp_min(TINY)
        before, state.crossing = state.crossing, state.radius - overshoot
        if step > 1:
            state.earlier = before
        change = (state.crossing - before).abs() / state.crossing.abs()
        haste = 0 if limits.thorough else (SETTLED / change).nan_to_num(0).clamp_max(HURRY)
        state.clock = state.clock + (1 + haste) / (steps - 2 or 1)
        estimates.update(state, overshoot)

        going: Tensor | slice = slice(None)
        if step < 5 or step % 2 or step == steps - 1:  # not at every step, since a GPU has to stop for it
            search.offer(x, logits, state.which)
            going = _worth_going_on(state, task.rows, search.distance[state.which], limits, step).nonzero()[:, 0]
            if not len(going):
                break
            if len(going) < len(x):
                state, task = state[going], task[going]
            else:
                going = slice(None)
        _advance(state, x[going], gradient[going], lead[going], norm, tuning, first=False)
    return estimates


def _worth_going_on(state: _State, images: Tensor, distance: Tensor, limits: Limits, step: int) -> Tensor:
    """Searches of the same one of the `images` race each other."""
    images = images - images.min()

    def least(values: Tensor) -> Tensor:
        return values.new_zeros(int(images.max()) + 1).scatter_reduce(0, images, values, "amin", include_self=False)[
            images
        ]

    estimate = state.crossing.maximum(state.radius / 2)  # a long extrapolation is not believed
    is_behind = estimate > (1 + limits.slack / step) * least(estimate.minimum(distance))
    # One gradient can point anywhere, so it takes two estimates in a row to give up.
    is_hopeless = estimate.minimum(state.earlier.maximum(state.radius / 2)) > (1 + limits.hope / step) * state.ceiling
    return (state.clock < 1) & ~is_behind & ~is_hopeless & ~is_inside(least(distance), limits.floor)


def is_inside(distance: Tensor, radius: float | Tensor) -> Tensor:
    """A point made at some radius can measure a little more, by rounding."""
    return distance <= radius * (1 + 1e-6) + 1e-7


def _advance(
    state: _State, x: Tensor, gradient: Tensor, lead: Tensor, norm: str, tuning: Tuning, *, first: bool
) -> None:
    pull = movable(gradient, x)
    state.momentum = (pull / per_image(length(pull, DUAL[norm]) + TINY)).add_(state.momentum, alpha=tuning.momentum)
    size = per_image(cosine(tuning.first_step, tuning.last_step, state.clock.clamp_max(1)))
    state.direction = steepest(pull, norm) if first else _turned(state, x, size, norm)

    moved = state.point()
    state.velocity = movable(state.direction, moved)
    expected = lead + tuning.trust * dot(gradient, moved - x)
    radius = state.radius - expected / dot(gradient, state.velocity).clamp_min(TINY)
    if first:
        state.earlier, state.radius = radius, 0.7 * radius
    else:
        state.radius = radius.clamp(state.radius / 2, state.radius * 2)


def _turned(state: _State, x: Tensor, size: Tensor, norm: str) -> Tensor:
    if norm == "l2":
        reached = (x - state.images) / per_image(state.radius)
        return steepest(reached.addcmul_(steepest(state.momentum, "l2"), size), "l2")
    # A soft sign: pixels whose gradient keeps changing its mind move less.
    scale = per_image(length(state.momentum, "l1") / x[0].numel() + TINY)
    return state.direction.addcmul((state.momentum / scale).clamp_(-1.5, 1.5), size).clamp_(-1, 1)


def confirm(search: Search, direction: Tensor, crossing: Tensor, limits: Limits, wanted: Tensor) -> None:
    """Try just beyond each `wanted` estimate, then ever further, wherever that could beat the best point so far."""
    crossing = crossing.clamp_min(limits.floor).minimum(limits.ceiling)
    bracket = Bracket(ray(search.task.images, direction), search.offer, low=crossing)
    wanted = wanted & ~is_inside(search.distance, limits.floor)
    for growth in range(8):
        radius = (crossing * (1 + 0.001 * 4**growth)).minimum(limits.ceiling)
        if not bracket.test(wanted & bracket.high.isinf() & (radius < search.distance), radius):
            break
        wanted = wanted & (radius < limits.ceiling)
    bracket.close()
