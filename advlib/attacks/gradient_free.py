"""Where gradients are masked: noticing it, and searching without them."""

import math

import torch
from torch import Tensor

from advlib._engine.seeds import generator
from advlib.attacks.descent import dot, largest_distance, per_image, steepest
from advlib.attacks.search import Search

QUERIES = 3000  # forward passes per image
SHRINK = 0.97  # of the radius, after each success
MISLEADING = 10  # a gradient whose prediction is off by this factor is no guide
WIDESPREAD = 0.2  # if so many of the images are masked, the others are not trusted either


def gain_ratio(search: Search, among: Tensor, radius: Tensor) -> Tensor:
    """What a step of `radius` gains, over what the gradient says it will. It is 1 outside the mask `among`."""
    ratio = torch.ones_like(search.distance)
    if among.any():
        task, x = search.task[among], search.task.images[among].requires_grad_()
        before = task.lead(task.model(x))
        gradient, x = task.gradient(before, x), x.detach()
        moved = x.addcmul(steepest(gradient, search.norm), per_image(radius[among])).clamp_(0, 1)
        with torch.no_grad():
            ratio[among] = (task.lead(task.model(moved)) - before) / dot(gradient, moved - x)
    return ratio


def looks_masked(ratio: Tensor, among: Tensor) -> Tensor:
    """Of the images in the mask `among`, those whose `gain_ratio` is nothing like 1."""
    misled = among & ~((ratio > 1 / MISLEADING) & (ratio < MISLEADING))  # no gradient at all gives NaN
    return misled | (among & (misled.sum() >= WIDESPREAD * among.sum()))


@torch.no_grad()
def search_without_gradients(search: Search, floor: float, seed: int) -> None:
    """Random changes to squares of pixels, after Andriushchenko et al. (2020), kept where they raise the lead.

    It stays just inside the best point, since saturated logits respond only near the boundary. Without such a point it
    starts from stripes at half of the largest distance there is, and later goes all the way.
    All images share the random choices, so batching cannot change a result. It stops for a point within `floor`.
    """
    images, random = search.task.images, generator(seed)
    channels, _, width = images.shape[1:]
    stripes = torch.randint(2, (1, channels, 1, width), generator=random).to(images) * 2 - 1
    found = (search.best - images) / per_image(search.distance)
    direction = found.where(per_image(search.distance.isfinite()), steepest(stripes.expand_as(images), search.norm))
    furthest = largest_distance(images, search.norm)
    best_lead = torch.full_like(search.distance, -torch.inf)
    radius = (SHRINK * search.distance).nan_to_num(posinf=furthest / 2)

    for query in range(QUERIES):
        if query == QUERIES // 10:
            lost = search.distance.isinf()
            radius[lost], best_lead[lost] = furthest, -torch.inf
        which = (search.distance > floor).nonzero()[:, 0]
        if not len(which):
            break
        tried = _mutated(direction[which], search.norm, query / QUERIES, random)
        is_new_radius = per_image(best_lead[which].isneginf())
        tried = direction[which].where(is_new_radius, tried)  # first see how the direction does there
        lead = search.offer(images[which].addcmul_(tried, per_image(radius[which])).clamp_(0, 1), which=which)
        better = lead > best_lead[which]
        direction[which[better]], best_lead[which[better]] = tried[better], lead[better]
        won = which[lead > 0]
        radius[won], best_lead[won] = SHRINK * radius[won], -torch.inf


def _mutated(direction: Tensor, norm: str, done: float, random: torch.Generator) -> Tensor:
    """Change one square of one channel, in place. Squares shrink as the search goes on."""
    channels, height, width = direction.shape[1:]
    size, channel, top, left, sign = torch.rand(5, generator=random).tolist()
    side = 1 + int(size * max(height, width) * 0.5 * (1 - done) ** 3)
    # A square may hang over the edge, so that every pixel is as likely to be in it.
    top, left = (int(share * (length + side - 1)) - side + 1 for share, length in ((top, height), (left, width)))
    square = direction[:, int(channel * channels), max(top, 0) : top + side, max(left, 0) : left + side]
    if norm == "linf":
        square.copy_(torch.where(square.sum((1, 2), keepdim=True) > 0, -1, 1))
        return direction
    square += math.copysign((0.2 - 0.15 * done) / math.sqrt(square[0].numel()), sign - 0.5)
    return steepest(direction, "l2")
