"""What the attacks that minimise a distance share: the best point so far, and a linear view of the model."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from advlib._engine.devices import without_tf32
from advlib._engine.outputs import call_for_logits, logit_scale
from advlib.attacks.bracket import Bracket, Probe, ray
from advlib.attacks.descent import DUAL, TensorMap, length
from advlib.attacks.losses import pick, without
from advlib.attacks.task import AttackResult, Task, run_attack

RIVALS = 9  # how many other classes are measured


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
        return 5e-6 * logit_scale(self.clean_logits) + 5e-7 * length(self.clean_gradient, "l2")

    @torch.no_grad()
    def offer(self, candidates: Tensor, logits: Tensor | None = None, which: Tensor | None = None) -> Tensor:
        """Keep the candidates that are adversarial and closer than before.

        Returns each one's lead beyond the clearance, which is positive exactly where it counts as adversarial.
        """
        task, which = (self.task, self.everything) if which is None else (self.task[which], which)
        lead = task.lead(task.model(candidates) if logits is None else logits) - self.clearance[which]
        distance = length(candidates - task.images, self.norm)
        better = (lead > 0) & (distance < self.distance[which])
        keep_where(better, distance, self.distance, which)
        keep_where(better, candidates, self.best, which)
        return lead

    def from_clean_images(self, probe: Probe) -> Bracket:
        return Bracket(probe, self.offer, torch.zeros_like(self.distance), self.task.lead(self.clean_logits))

    def part(self, rows: Tensor) -> "Search":
        """A search of these `rows` alone, from the best points so far. A row may be named twice."""
        part = Search(self.task[rows], self.norm, self.clean_logits[rows])
        part.best, part.distance = self.best[rows], self.distance[rows]
        if "clean_gradient" in vars(self):  # it has been computed
            part.clean_gradient, part.clearance = self.clean_gradient[rows], self.clearance[rows]
        return part

    def merge(self, rows: Tensor, part: "Search") -> None:
        """Take over the closest points that the `part` for those `rows` has found."""
        self.distance.scatter_reduce_(0, rows, part.distance, "amin")
        is_best = part.distance == self.distance[rows]
        self.best[rows[is_best]] = part.best[is_best]

    def retry(self, mask: Tensor, explore: Callable[["Search"], None]) -> None:
        """Have `explore` go on with the images in the `mask`."""
        rows = mask.nonzero()[:, 0]
        if len(rows):
            part = self.part(rows)
            explore(part)
            self.best[rows], self.distance[rows] = part.best, part.distance

    def pull_back(self) -> None:
        """Slide each best point towards its image, up to the boundary."""
        bracket = self.from_clean_images(ray(self.task.images, self.best - self.task.images))
        bracket.test(self.distance.isfinite(), torch.ones_like(self.distance))
        bracket.close()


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
    """Run an attack that minimises a distance in `norm`. `explore` offers points to the `Search` of each batch.

    Images that need no attack, and those for which nothing is found, come back unchanged. With `members`, gradients
    come from that ensemble. `model`, `images`, `labels`, `targets` and `batch_size` are as in `pgd`.
    """

    def solve(task: Task) -> Tensor:
        logits = task.model.apply(call_for_logits, task.images) if task.clean_logits is None else task.clean_logits
        search = Search(task, norm, logits)
        with without_tf32(task.model.device):
            search.retry(~task.succeeded(logits), explore)
        return search.best

    return run_attack(solve, model, images, labels, targets=targets, norm=norm, batch_size=batch_size, members=members)


def strongest_rivals(logits: Tensor, anchor: Tensor) -> Tensor:
    """Each image's classes with the highest logits, other than its `anchor`."""
    return without(logits, anchor).topk(min(RIVALS, logits.shape[1] - 1)).indices


def rival_gaps(task: Task, guide: TensorMap, rivals: Tensor | None = None) -> tuple[Tensor, Tensor, Iterator[Tensor]]:
    """The `rivals`, by default the strongest, by how much they trail when clean, and their leads' gradients."""
    x = task.images.clone().requires_grad_()
    logits = guide(x)
    if rivals is None:
        rivals = strongest_rivals(logits, task.anchor)
    leads = logits.gather(1, rivals) - pick(logits, task.anchor)[:, None]
    return rivals, -leads.detach(), (task.gradient(lead, x, keep_graph=True) for lead in leads.T)


def class_slopes(search: Search) -> Tensor:
    """How fast each class's logit gap can change, per unit of distance from the clean image."""
    rivals, _, gradients = rival_gaps(search.task, search.guide)
    measured = torch.stack([length(each, DUAL[search.norm]) for each in gradients], 1)
    slopes = measured.mean(1, keepdim=True).expand_as(search.clean_logits).scatter(1, rivals, measured)
    return slopes.where(slopes > 0, 1)


def signed_distance(search: Search) -> TensorMap:
    """A map from the guide's logits to how far past the boundary they are.

    Each logit gap is divided by its slope at the clean image. That is exact for a linear model, ignores the scale of
    the logits, and finds the nearest class where the runner-up is a different one.
    """
    task, slopes = search.task, class_slopes(search)
    return lambda logits: task.lead((logits - pick(logits, task.anchor)[:, None]) / slopes)
