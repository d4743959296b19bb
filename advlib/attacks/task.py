"""What all attacks share: input checks, batching, and the one place where success is judged."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from advlib._engine.ensembles import check_members, log_mean_softmax
from advlib._engine.inference import Prepared, prepared
from advlib._engine.outputs import call_for_logits
from advlib._engine.seeds import generator
from advlib.attacks.descent import gradient_of, length
from advlib.attacks.losses import ensemble_adjusted, log_odds_against, margin
from advlib.checks import check_labels
from advlib.errors import InputError


@dataclass(frozen=True)
class AttackResult:
    """What an attack returns, with one entry per image.

    `images` are the results, and `predictions` the model's answers on them. `success` says where the target was
    reached or, untargeted, the label left. `distance` is the norm of the perturbation, or infinity on failure.
    """

    images: Tensor
    predictions: Tensor
    success: Tensor
    distance: Tensor

    def __repr__(self) -> str:
        total, fooled = len(self.success), int(self.success.sum())
        median = f", median distance of successes {self.distance[self.success].median():.4g}" if fooled else ""
        return f"AttackResult({total} images, {fooled} succeeded, {total - fooled} failed{median})"


class ZeroGradientWarning(UserWarning):
    count: int


def warn_of_zero_gradients(count: int, total: int) -> None:
    if count:
        warning = ZeroGradientWarning(
            f"The gradient was zero for {count} of {total} images, so failing on them is no sign of robustness; "
            "look for rounding, detach() or no_grad() in the model."
        )
        warning.count = count
        warnings.warn(warning, stacklevel=2)


@dataclass(frozen=True)
class Task:
    """One batch of images to attack, on the model's device."""

    model: Prepared
    members: list[Prepared]
    rows: Tensor  # positions among the caller's images
    images: Tensor
    labels: Tensor
    targets: Tensor | None
    clean_logits: Tensor | None  # if finding the labels has computed them
    gradients_seen: Tensor  # for all of the caller's images: -1 none asked for, 0 all were zero, 1 some were not

    def __getitem__(self, keep: Tensor | slice) -> "Task":
        columns = {name: getattr(self, name) for name in ("rows", "images", "labels", "targets", "clean_logits")}
        return replace(self, **{name: column[keep] for name, column in columns.items() if column is not None})

    @property
    def anchor(self) -> Tensor:
        """The class that all others are measured against."""
        return self.labels if self.targets is None else self.targets

    def ensemble(self, x: Tensor) -> Tensor:
        return log_mean_softmax([member(x) for member in self.members])

    def gain(self, x: Tensor) -> Tensor:
        """What a fixed-budget attack raises."""
        if self.members and self.targets is not None:
            ensemble = log_mean_softmax([member.step(x) for member in self.members])
            return -ensemble_adjusted(self.model.step(x), self.targets, ensemble, self.labels)
        return self.smooth_lead(self.model.step(x))

    def smooth_lead(self, logits: Tensor) -> Tensor:
        return (
            log_odds_against(logits, self.labels) if self.targets is None else -log_odds_against(logits, self.targets)
        )

    def lead(self, logits: Tensor) -> Tensor:
        """By how much the attack is winning, in logits."""
        return -margin(logits, self.labels) if self.targets is None else margin(logits, self.targets)

    def succeeded(self, logits: Tensor) -> Tensor:
        predictions = logits.argmax(1)
        reached = predictions != self.labels if self.targets is None else predictions == self.targets
        return reached & ~logits.isnan().any(1)

    def gradient(self, values: Tensor, x: Tensor, *, keep_graph: bool = False) -> Tensor:
        result = gradient_of(values, x, keep_graph=keep_graph)
        self.gradients_seen.scatter_reduce_(0, self.rows, (length(result, "linf") > 0).long(), "amax")
        return result


def run_attack(
    solve: Callable[[Task], Tensor],
    model: nn.Module,
    images: Tensor,
    labels: Tensor | None,
    *,
    targets: Tensor | None,
    norm: str,
    batch_size: int | None,
    members: Sequence[nn.Module] | None = None,
) -> AttackResult:
    """Have `solve` attack each batch of checked `images`, and judge what it returns on the model as given."""
    members = [] if members is None else check_members(members, "The ensemble")
    if any(member is model for member in members):
        raise InputError("The attacked model is one of the ensemble's members; pass only the other models.")
    with ExitStack() as stack:
        ready, *others = (stack.enter_context(prepared(each, images, batch_size)) for each in (model, *members))
        count, device = len(images), ready.device
        result = AttackResult(
            images=torch.empty_like(images, dtype=ready.dtype),
            predictions=images.new_empty(count, dtype=torch.long),
            success=images.new_empty(count, dtype=torch.bool),
            distance=images.new_empty(count, dtype=ready.dtype),
        )
        labels, targets, clean = _goals(ready, others, images, labels, targets)
        seen = torch.full((count,), -1, device=device)

        def attack(span: slice) -> None:
            rows = torch.arange(span.start, span.stop, device=device)
            aims, known = (None if each is None else each[rows] for each in (targets, clean))
            task = Task(
                model=ready,
                members=others,
                rows=rows,
                images=ready.place(images[span]),
                labels=labels[rows],
                targets=aims,
                clean_logits=known,
                gradients_seen=seen,
            )
            found = solve(task).detach()
            logits = ready.apply(call_for_logits, found)
            success = task.succeeded(logits)
            result.images[span] = found
            result.predictions[span] = logits.argmax(1)
            result.success[span] = success
            result.distance[span] = length(found - task.images, norm).where(success, torch.inf)

        ready.in_batches(count, attack, "attacking")
    warn_of_zero_gradients(int((seen == 0).sum()), count)
    return result


def _goals(
    model: Prepared, members: list[Prepared], images: Tensor, labels: Tensor | None, targets: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Checked labels and targets. Labels default to the model's predictions, whose logits then come third."""
    count = len(images)
    if not count:
        return check_labels([] if labels is None else labels, 0, 0), None, None
    sample = images[:8]
    logits = model.checked_logits(images if labels is None else sample)
    model.check_repeatable()
    if members:  # raises if the classes differ
        log_mean_softmax([each.checked_logits(sample).cpu() for each in (model, *members)])
    for member in members:
        member.check_repeatable()
    given = None if labels is None else check_labels(labels, count, logits.shape[1]).to(model.device)
    if targets is not None:
        targets = check_labels(targets, count, logits.shape[1], "targets").to(model.device)
        same = 0 if given is None else int((targets == given).sum())
        if same:
            raise InputError(f"targets equal the labels for {same} of {count} images; aim at other classes.")
    return (logits.argmax(1), targets, logits) if given is None else (given, targets, None)


def random_other_classes(labels: Tensor, classes: int, seed: int) -> Tensor:
    """For each label, a target drawn uniformly from the other classes."""
    offsets = torch.randint(1, classes, labels.shape, generator=generator(seed))
    return (labels + offsets.to(labels.device)) % classes
