"""What the attacks that minimise a distance share: the best point so far, bisection, and a linear view of the model."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from advlib.attacks.descent import DUAL, TensorMap, length, per_image
from advlib.attacks.losses import pick, without
from advlib.attacks.task import AttackResult, Task, run_attack
from advlib.inference import call_for_logits

TOLERANCE = 0.004  # a bisection ends when its bracket is this narrow, relative to its upper end
MAX_BISECTIONS = 30
RIVALS = 9  # how many classes `signed_distance` measures

Probe = Callable[[Tensor, Tensor], Tensor]  # (indices into the batch, one size each) -> candidate images


class Search:
    """Keeps the closest adversarial point that has been offered for each image."""

    def __init__(self, task: Task, norm: str, clean_logits: Tensor) -> None:
        self.task, self.norm, self.clean_logits = task, norm, clean_logits
        self.guide = task.ensemble if task.members else task.model  # the source of gradients
        self.best = task.images.clone()
        self.distance = task.images.new_full((len(task.images),), torch.inf)
        self.everything = torch.arange(len(task.images), device=task.images.device)

        x = task.images.clone().requires_grad_()
        self.clean_gradient = task.gradient(task.smooth_lead(self.guide(x)), x)
        # A point must clear the boundary by more than rounding, or it could flip back in another batch.
        scale = clean_logits.nan_to_num(neginf=0).abs().amax(1)
        self.clearance = 5e-6 * scale + 5e-7 * length(self.clean_gradient, "l2")

    @torch.no_grad()
    def offer(self, candidates: Tensor, logits: Tensor | None = None, which: Tensor | None = None) -> Tensor:
        """Keep the candidates that are adversarial and closer than before. Returns which are adversarial."""
        task, which = (self.task, self.everything) if which is None else (self.task[which], which)
        fooled = task.lead(task.model(candidates) if logits is None else logits) > self.clearance[which]
        distance = length(candidates - task.images, self.norm)
        better = fooled & (distance < self.distance[which])
        self.distance[which] = distance.where(better, self.distance[which])
        self.best[which] = candidates.where(per_image(better), self.best[which])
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

    def pull_back(self) -> None:
        """Slide each best point towards its image, up to the boundary."""
        images, ends = self.task.images, self.best.clone()
        high = torch.where(self.distance.isfinite(), 1, self.distance)
        self.bisect(lambda which, t: images[which].lerp(ends[which], per_image(t)), torch.zeros_like(high), high)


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
        found = task.images.clone()
        logits = task.model.apply(call_for_logits, found)
        if (todo := ~task.succeeded(logits)).any():
            search = Search(task[todo], norm, logits[todo])
            explore(search)
            found[todo] = search.best
        return found

    return run_attack(solve, model, images, labels, targets=targets, norm=norm, batch_size=batch_size, members=members)


def signed_distance(search: Search) -> tuple[TensorMap, Tensor]:
    """A map from the guide's logits to how far past the boundary they are, and each clean image's distance to it.

    Each logit gap is divided by its slope at the clean image. That is exact for a linear model, ignores the scale of
    the logits, and finds the nearest class where the runner-up is a different one.
    """
    task = search.task
    anchor = task.labels if task.targets is None else task.targets
    x = task.images.clone().requires_grad_()
    logits = search.guide(x)
    rivals = without(logits, anchor).topk(min(RIVALS, logits.shape[1] - 1)).indices
    gaps = (pick(logits, rival) - pick(logits, anchor) for rival in rivals.T)
    measured = torch.stack([length(task.gradient(gap, x, keep_graph=True), DUAL[search.norm]) for gap in gaps], 1)
    slopes = measured.mean(1, keepdim=True).expand_as(logits).scatter(1, rivals, measured)
    slopes = slopes.where(slopes > 0, 1)

    def past_boundary(logits: Tensor) -> Tensor:
        nearest = without((logits - pick(logits, anchor)[:, None]) / slopes, anchor).amax(1)
        return nearest if task.targets is None else -nearest

    return past_boundary, past_boundary(logits.detach()).abs().clamp_min(1e-5)
