"""Which class is nearest: ranking the rivals at the clean image, and racing towards the likely ones."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advlib.attacks.descent import DUAL, length
from advlib.attacks.losses import pick
from advlib.attacks.newton import Limits, confirm, follow_boundary, movable
from advlib.attacks.search import Search, rival_gaps

LIKELY = 1.5  # a rival joins the race if it seems at most this many times as far as the nearest
SLACK = 0.5  # see `Limits`


@dataclass
class Rivals:
    """The strongest other classes for each image of a search, as tensors of (images, rivals)."""

    classes: Tensor
    gradients: Tensor  # of each one's lead over the label, at the clean image
    remoteness: Tensor  # its distance by that gradient, as a multiple of the nearest one's
    reach: Tensor  # its distance at best, as estimated by following it, and infinity until then


def rank_rivals(search: Search) -> Rivals:
    task = search.task
    classes, gaps, one_by_one = rival_gaps(task, search.guide)
    gradients = torch.stack(list(one_by_one), 1)
    slopes = torch.stack([length(movable(each, task.images), DUAL[search.norm]) for each in gradients.unbind(1)], 1)
    distances = (gaps / slopes).nan_to_num(torch.inf, posinf=torch.inf)
    nearest, first = distances.min(1)
    search.clean_gradient = gradients[search.everything, first]
    remoteness = (distances / nearest[:, None]).nan_to_num(torch.inf, posinf=torch.inf)
    remoteness[search.everything, first] = 1  # also where there is no gradient to go by
    return Rivals(classes, gradients, remoteness, torch.full_like(distances, torch.inf))


def follow_rivals(search: Search, rivals: Rivals, chosen: Tensor, limits: Limits) -> None:
    """Search towards each of the `chosen` rivals, and confirm every image's best estimate."""
    rows, columns = chosen.nonzero().T
    if not len(rows):
        return
    part = search.part(rows)
    part.clean_gradient = rivals.gradients[rows, columns]
    estimates = follow_boundary(part, limits._replace(ceiling=limits.ceiling[rows]), rivals.classes[rows, columns])
    search.merge(rows, part)
    scores = torch.full_like(rivals.reach, torch.inf).index_put_((rows, columns), estimates.score.nan_to_num())
    rivals.reach = rivals.reach.minimum(scores)

    pairs = torch.zeros_like(rivals.classes).index_put_((rows, columns), torch.arange(len(rows), device=rows.device))
    best = pick(pairs, scores.argmin(1))
    confirm(search, estimates.direction[best], estimates.crossing[best], limits, wanted=chosen.any(1))
