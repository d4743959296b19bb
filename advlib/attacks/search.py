"""What the attacks that minimise a distance share: the best point so far, bisection, and a linear view of the model."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from advlib.attacks.descent import DUAL, TensorMap, length, per_image
from advlib.attacks.losses import pick, without
from advlib.attacks.task import AttackResult, Task, run_attack
from advlib.inference import call_for_logits, without_tf32

TOLERANCE = 0.004  # a bisection ends when its bracket is this narrow, relative to its upper end
MAX_BISECTIONS = 30
RIVALS = 9  # how many classes `class_slopes` measures

Probe = Callable[[Tensor, Tensor], Tensor]  # (indices into the batch, one size each) -> candidate images


def keep_where(better: Tensor, new: Tensor, kept: Tensor, which: Tensor) -> None:
    """Write the better rows of `new` into the rows `which` of `kept`. Unlike a mask, this never stops a GPU."""
    kept.index_copy_(0, which, new.where(better.view(-1, *[1] * (new.ndim - 1)), kept.index_select(0, which)))


class Search:
    """Keeps the closest adversarial point that has been offered for each image."""

    def __init__(self, task: Task, norm: str, clean_logits: Tensor) -> None:
        self.task, self.norm, self.clean_logits = task, norm, clean_logits
        self.guide = task.ensemble if task.members else task.model  # the source of gradients
        self.best = task.images.clone()
        self.distance = task.images.new_full((len(task.images),), torch.inf)
        self.everything = torch.arange(len(task.images), device=task.images.device)

    @cached_property
    @torch.enable_grad()
    def clean_gradient(self) -> Tensor:
        x = self.task.images.clone().requires_grad_()
        return self.task.gradient(self.task.smooth_lead(self.guide(x)), x)

    @cached_property
    def clearance(self) -> Tensor:
        """A point must pass the boundary by more than rounding, or it could flip back in another batch."""
        scale = self.clean_logits.nan_to_num(neginf=0).abs().amax(1)
        return 5e-6 * scale + 5e-7 * length(self.clean_gradient, "l2")

    @torch.no_grad()
    def offer(self, candidates: Tensor, logits: Tensor | None = None, which: Tensor | None = None) -> Tensor:
        """Keep the candidates that are adversarial and closer than before. Returns which are adversarial."""
        task, which = (self.task, self.everything) if which is None else (self.task[which], which)
        fooled = task.lead(task.model(candidates) if logits is None else logits) > self.clearance[which]
        distance = length(candidates - task.images, self.norm)
        better = fooled & (distance < self.distance[which])
        keep_where(better, distance, self.distance, which)
        keep_where(better, candidates, self.best, which)
        return fooled

    def bisect(self, probe: Probe, low: Tensor, high: Tensor) -> None:
        """Narrow each bracket, in place, from a size that fails to one that succeeds. Infinite ones are skipped."""
        for _ in range(MAX_BISECTIONS):
            which = (high - low > TOLERANCE * high).nonzero()[:, 0]
            if not len(which):
                break
            middle = (low[which] + high[which]) / 2
            fooled = self.offer(probe(which, middle), which=which)
            high[which[fooled]], low[which[~fooled]] = middle[fooled], middle[~fooled]

    def along(self, direction: Tensor) -> Probe:
        images = self.task.images
        return lambda which, size: (
            images.index_select(0, which).addcmul_(direction.index_select(0, which), per_image(size)).clamp_(0, 1)
        )

    def retry(self, rows: Tensor, explore: Callable[["Search"], None]) -> None:
        """Search afresh for the images in the mask `rows`."""
        if rows.any():
            explore(part := Search(self.task[rows], self.norm, self.clean_logits[rows]))
            self.best[rows], self.distance[rows] = part.best, part.distance

    def pull_back(self) -> None:
        """Slide each best point towards its image, up to the boundary."""
        high = torch.where(self.distance.isfinite(), 1, self.distance)
        self.bisect(self.along(self.best - self.task.images), torch.zeros_like(high), high)


def run_search(
    explore: Callable[[Search], None],
    model: nn.Module,
    images: Tensor,
    labels: Tensor | None,
    *,
    targets: Tensor | None,
    norm: str,
    batch_size: int | None,
    members: Sequence[nn.Module] | None = None,
) -> AttackResult:
    """Images that need no attack, and those for which nothing is found, come back unchanged."""

    def solve(task: Task) -> Tensor:
        logits = task.model.apply(call_for_logits, task.images) if task.clean_logits is None else task.clean_logits
        search = Search(task, norm, logits)
        with without_tf32(task.model.device):
            search.retry(~task.succeeded(logits), explore)
        return search.best

    return run_attack(solve, model, images, labels, targets=targets, norm=norm, batch_size=batch_size, members=members)


def class_slopes(task: Task, guide: TensorMap, norm: str) -> Tensor:
    """How fast each class's logit gap can change, per unit of distance from the clean image."""
    x = task.images.clone().requires_grad_()
    logits = guide(x)
    rivals = without(logits, task.anchor).topk(min(RIVALS, logits.shape[1] - 1)).indices
    gaps = (pick(logits, rival) - pick(logits, task.anchor) for rival in rivals.T)
    measured = torch.stack([length(task.gradient(gap, x, keep_graph=True), DUAL[norm]) for gap in gaps], 1)
    slopes = measured.mean(1, keepdim=True).expand_as(logits).scatter(1, rivals, measured)
    return slopes.where(slopes > 0, 1)


def signed_distance(search: Search) -> TensorMap:
    """A map from the guide's logits to how far past the boundary they are.

    Each logit gap is divided by its slope at the clean image. That is exact for a linear model, ignores the scale of
    the logits, and finds the nearest class where the runner-up is a different one.
    """
    task, slopes = search.task, class_slopes(search.task, search.guide, search.norm)
    return lambda logits: task.lead((logits - pick(logits, task.anchor)[:, None]) / slopes)
