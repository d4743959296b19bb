"""Which class is nearest: ranking the rivals at the clean image, and racing towards the likely ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from advlib.attacks.descent import DUAL, length, unit_noise
from advlib.attacks.newton import Limits, confirm, follow_boundary, movable
from advlib.attacks.search import Search, rival_gaps

STRONG = 3  # rivals, by their logits, that are always measured
NOISE = 3  # in a restart's first direction, as a multiple of the gradient


@dataclass
class Rivals:
    """The strongest other classes for each image of a search, as tensors of (images, rivals)."""

    classes: Tensor
    gradients: Tensor  # of each one's lead over the label, at the clean image
    distances: Tensor  # by that gradient, as if the model were linear
    remoteness: Tensor  # the same, as a multiple of the nearest one's
    reach: Tensor  # its distance at best, as estimated by following it, and infinity until then


def rank_rivals(search: Search, within: float = torch.inf) -> Rivals:
    """Weak rivals are measured only for images where, if as steep as any strong one, they would be `within` reach.

    That is a multiple of the nearest one's distance.
    """
    task = search.task
    classes, gaps, one_by_one = rival_gaps(task, search.guide)
    gradients, slopes = task.images.new_zeros(*classes.shape, *task.images.shape[1:]), torch.zeros_like(gaps)

    def measure(rows: Tensor | slice, columns: range, found: Iterator[Tensor]) -> None:
        for column, gradient in zip(columns, found, strict=False):
            gradients[rows, column] = gradient
            slopes[rows, column] = length(movable(gradient, task.images[rows]), DUAL[search.norm])

    count = classes.shape[1]
    strong = count if within == torch.inf else min(STRONG, count)
    measure(slice(None), range(strong), one_by_one)
    if strong < count:
        at_best = gaps[:, strong] / slopes.amax(1)
        rows = (~(at_best > within * (gaps / slopes).amin(1))).nonzero()[:, 0]
        if len(rows):
            _, _, of_the_weak = rival_gaps(task[rows], search.guide, classes[rows, strong:])
            measure(rows, range(strong, count), of_the_weak)
    distances = (gaps / slopes).nan_to_num(torch.inf, posinf=torch.inf)
    nearest, first = distances.min(1)
    search.clean_gradient = gradients[search.everything, first]
    remoteness = (distances / nearest[:, None]).nan_to_num(torch.inf, posinf=torch.inf)
    remoteness[search.everything, first] = 1  # also where there is no gradient to go by
    return Rivals(classes, gradients, distances, remoteness, torch.full_like(distances, torch.inf))


def follow_rivals(search: Search, rivals: Rivals, chosen: Tensor, limits: Limits, seeds: Sequence[int] = ()) -> None:
    """Search towards each of the `chosen` rivals, and confirm every image's best estimate.

    With `seeds`, each rival gets a search for each, which starts in a direction of its own.
    """
    rows, columns = chosen.nonzero().T
    if not len(rows):
        return
    gradients = rivals.gradients[rows, columns]
    if seeds:
        noises = [unit_noise(gradients, search.task.rows[rows], "linf", seed) for seed in seeds]
        gradients = torch.cat([gradients * (1 + NOISE * noise) for noise in noises])
        rows, columns = rows.repeat(len(seeds)), columns.repeat(len(seeds))
    part = search.part(rows)
    part.clean_gradient = gradients
    estimates = follow_boundary(part, limits._replace(ceiling=limits.ceiling[rows]), rivals.classes[rows, columns])
    search.merge(rows, part)
    scores = estimates.score.nan_to_num()
    rivals.reach.view(-1).scatter_reduce_(0, rows * chosen.shape[1] + columns, scores, "amin")

    lowest = torch.full_like(search.distance, torch.inf).scatter_reduce_(0, rows, scores, "amin")
    winners = (scores == lowest[rows]).nonzero()[:, 0]
    best = torch.zeros_like(search.everything).scatter_reduce_(0, rows[winners], winners, "amax")
    confirm(search, estimates.direction[best], estimates.crossing[best], limits, wanted=chosen.any(1))
