"""Logits that are squashed one by one, as by tanh, so that the gradient of a gap between two ignores the flatter."""

import torch
from torch import Tensor

from advlib.attacks.descent import DUAL, cosine, length, per_image, projection, steepest
from advlib.attacks.losses import pick, without
from advlib.attacks.search import RIVALS, Search

DISAPPOINTING = 0.5  # a `gain_ratio` below this is the first sign of it
LOPSIDED = 3  # and the second, that the strongest rival's slope and the label's differ by this factor
STEPS = 30


def undo_squashing(search: Search, radius: Tensor) -> None:
    """Go towards each rival within each image's `radius`, with the two logits' gradients brought to one length."""
    rivals = without(search.clean_logits, search.task.labels).topk(min(RIVALS, search.clean_logits.shape[1] - 1))
    _, slopes = _pull(search, search.task.images, rivals.indices[:, 0])
    rows = (slopes.amax(0) > LOPSIDED * slopes.amin(0)).nonzero()[:, 0]
    if not len(rows):
        return
    part = search.part(rows)
    project = projection(part.task.images, radius[rows], search.norm)
    for rival in rivals.indices[rows].T:
        x = part.task.images
        for step in range(STEPS):
            pull, _ = _pull(part, x, rival)
            x = project(x + per_image(radius[rows] * cosine(1, 0.05, step / STEPS)) * steepest(pull, search.norm))
    search.merge(rows, part)


def _pull(search: Search, x: Tensor, rival: Tensor) -> tuple[Tensor, Tensor]:
    """The direction at `x`, which is offered to the search, and the slopes of the rival's logit and the label's."""
    task, x = search.task, x.clone().requires_grad_()
    logits = task.model(x)
    search.offer(x.detach(), logits.detach())
    up, down = (task.gradient(pick(logits, each), x, keep_graph=True) for each in (rival, task.labels))
    slopes = torch.stack([length(each, DUAL[search.norm]) for each in (up, down)]).clamp_min(torch.finfo(x.dtype).tiny)
    return up / per_image(slopes[0]) - down / per_image(slopes[1]), slopes
