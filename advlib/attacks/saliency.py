"""The Jacobian saliency map attack, JSMA (Papernot et al., 2016)."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advlib.attacks.losses import pick, without
from advlib.attacks.search import Search, run_search
from advlib.attacks.task import AttackResult
from advlib.checks import check_images
from advlib.errors import InputError

PAIRS_AT_ONCE = 2**24


def jsma(
    model: nn.Module,
    images: Tensor,
    labels: Tensor | None = None,
    *,
    theta: float = 1.0,
    max_fraction: float = 0.1,
    targets: Tensor | None = None,
    batch_size: int | None = None,
) -> AttackResult:
    """Add `theta` to the most salient pair of values, again and again, up to `max_fraction` of an image's values.

    Without `targets` it aims at the runner-up class and stops at any other. `distance` counts the changed values.
    `model`, `images`, `labels` and `batch_size` are as in `pgd`.
    """
    images = check_images(images)
    if not 0 < abs(theta) <= 1:
        raise InputError(f"theta is {theta}; give a change of pixel value between -1 and 1, other than 0.")
    if not 0 < max_fraction <= 1:
        raise InputError(f"max_fraction is {max_fraction}; give a share of the image above 0 and at most 1.")
    explore = partial(_change_pairs, theta=theta, pairs=int(max_fraction * images.shape[1:].numel()) // 2)
    return run_search(explore, model, images, labels, targets=targets, norm="l0", batch_size=batch_size)


def _change_pairs(search: Search, theta: float, pairs: int) -> None:
    task, which = search.task, search.everything
    aims = without(search.clean_logits, task.labels).argmax(1) if task.targets is None else task.targets
    values = task.images.flatten(1).clone()
    unused = values < 1 if theta > 0 else values > 0
    for remaining in range(pairs, -1, -1):
        x = values[which].view(-1, *task.images.shape[1:]).requires_grad_()
        logits = task.model(x)
        fooled = search.offer(x.detach(), logits, which) > 0
        if not remaining or fooled.all():
            break
        # The saliency map needs only two sums of the Jacobian's rows, however many classes there are.
        part = task[which]
        helps = part.gradient(pick(logits, aims[which]), x, keep_graph=True).flatten(1) * theta
        hinders = part.gradient(without(logits, aims[which], 0).sum(1), x).flatten(1) * theta
        pair, found = most_salient_pair(helps, -hinders, unused[which])
        which, pair = which[found & ~fooled], pair[found & ~fooled]
        if not len(which):
            break
        values[which[:, None], pair] = (values[which[:, None], pair] + theta).clamp_(0, 1)
        unused[which[:, None], pair] = False


def most_salient_pair(a: Tensor, b: Tensor, allowed: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, the allowed p ≠ q with the largest (a_p + a_q)(b_p + b_q), both sums positive, and if one exists.

    A value that two others match or beat in both a and b can be swapped for one of them without loss. So the best
    pair lies in the first two Pareto fronts: a few dozen values where a CIFAR image has 3,072.
    """
    a, order = a.masked_fill(~allowed, -torch.inf).sort(1, descending=True)
    b = b.masked_fill(~allowed, -torch.inf).gather(1, order)
    in_fronts = torch.zeros_like(allowed)
    for _ in range(2):
        rest = b.masked_fill(in_fronts, -torch.inf)
        in_fronts |= rest > F.pad(rest.cummax(1).values[:, :-1], (1, 0), value=-torch.inf)
    width = max(int(in_fronts.sum(1).max()), 2)
    kept = in_fronts.byte().topk(width).indices
    a, b, order = (each.gather(1, kept) for each in (a, b, order))

    best = []
    rows = max(PAIRS_AT_ONCE // width**2, 1)
    for some_a, some_b in zip(a.split(rows), b.split(rows), strict=True):
        saliency = (some_a[:, None] + some_a[..., None]).relu_() * (some_b[:, None] + some_b[..., None]).relu_()
        saliency.diagonal(dim1=1, dim2=2).zero_()
        best.append(saliency.flatten(1).max(1))
    score, index = (torch.cat(column) for column in zip(*best, strict=True))
    return order.gather(1, torch.stack([index // width, index % width], 1)), score > 0
