"""Logits that are squashed one by one, as by tanh, so that the gradient of a gap between two ignores the flatter."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advlib._engine.outputs import watching
from advlib.attacks.descent import DUAL, cosine, length, per_image, projection, steepest
from advlib.attacks.losses import pick
from advlib.attacks.search import Search, strongest_rivals

DISAPPOINTING = 0.5  # a `gain_ratio` below this is the first sign of it
LOPSIDED = 3  # and the second, that the strongest rival's slope and the label's differ by this factor, or vanish
STEPS = 30


def undo_squashing(search: Search, radius: Tensor) -> None:
    """Go towards each rival within each image's `radius`, with the two logits' gradients brought to one length."""
    rivals = strongest_rivals(search.clean_logits, search.task.labels)
    _, slopes = _pull(search, search.task.images, rivals[:, 0], see_through=False)
    pull, _ = _pull(search, search.task.images, rivals[:, 0], see_through=True)
    is_squashed = (slopes.amax(0) >= LOPSIDED * slopes.amin(0)) & (length(pull, "linf") > 0)
    rows = is_squashed.nonzero()[:, 0]
    if not len(rows):
        return
    part = search.part(rows)
    project = projection(part.task.images, radius[rows], search.norm)
    for rival in rivals[rows].T:
        x = part.task.images
        for step in range(STEPS):
            pull, _ = _pull(part, x, rival, see_through=True)
            x = project(x + per_image(radius[rows] * cosine(1, 0.05, step / STEPS)) * steepest(pull, search.norm))
    search.merge(rows, part)


def _pull(search: Search, x: Tensor, rival: Tensor, *, see_through: bool) -> tuple[Tensor, Tensor]:
    """The direction at `x`, which is offered to the search, and the slopes of the rival's logit and the label's.

    With `see_through` they are those of the linear layer that makes the logits, if there is one. It is never flat.
    """
    task, x = search.task, x.clone().requires_grad_()
    outputs: list[Tensor] = []
    with watching(task.model.fast, nn.Linear, lambda _, output: outputs.append(output.clone())):
        logits = task.model(x)
    unsquashed = _before_squashing(logits, outputs) if see_through else logits
    search.offer(x.detach(), _with_clear_answers(logits.detach(), unsquashed.detach()))
    up, down = (task.gradient(pick(unsquashed, each), x, keep_graph=True) for each in (rival, task.labels))
    slopes = torch.stack([length(each, DUAL[search.norm]) for each in (up, down)])
    divisors = slopes.clamp_min(torch.finfo(x.dtype).tiny)
    return up / per_image(divisors[0]) - down / per_image(divisors[1]), slopes


def _before_squashing(logits: Tensor, outputs: list[Tensor]) -> Tensor:
    """The last of the layers' `outputs` with the logits' shape, for the images whose classes it ranks as they do."""
    heads = [output.to(logits.device) for output in outputs if output.shape == logits.shape]
    if not heads:
        return logits
    is_in_order = (logits.gather(1, heads[-1].argsort(1)).diff() >= 0).all(1, keepdim=True)
    return heads[-1].where(is_in_order, logits)


def _with_clear_answers(logits: Tensor, unsquashed: Tensor) -> Tensor:
    """Logits with the same answers. Squashed ones can tie, or nearly, which a search would take for rounding."""
    answers, leading = logits.argmax(1), logits.topk(2).values
    is_tied = leading[:, :1] == leading[:, 1:]
    untied = logits + is_tied * F.one_hot(answers, logits.shape[1])
    return unsquashed.where((unsquashed.argmax(1) == answers)[:, None] & ~is_tied, untied)
