"""Paper A's metric: how far an adversarial sample moves an ensemble, relative to a real change of class."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from advlib.checks import as_tensor, check_images, check_labels, check_whole
from advlib.errors import InputError
from advlib.inference import check_members, ensemble_probabilities


def js_distance(p: Tensor, q: Tensor) -> Tensor:
    """The Jensen-Shannon distance (the root of the divergence, natural log) along the last axis, in float64."""
    p, q = _distribution(p, "p"), _distribution(q, "q")
    axes = zip(p.shape[::-1], q.shape[::-1], strict=False)
    if p.shape[-1] != q.shape[-1] or any(m != n and 1 not in (m, n) for m, n in axes):
        raise InputError(f"p and q have shapes {tuple(p.shape)} and {tuple(q.shape)}; give shapes that match.")
    return _js_distance(p, q.to(p.device))


def _distribution(values: Tensor, name: str) -> Tensor:
    values = as_tensor(values, name)
    values = (values.cpu() if values.is_mps else values).double()  # MPS has no float64
    total = values.sum(-1, keepdim=True)
    if not values.ndim or not ((values >= 0).all() and ((total - 1).abs() < 0.01).all()):
        raise InputError(f"{name} does not hold probabilities along its last axis; apply softmax to logits first.")
    return values / total


def _js_distance(p: Tensor, q: Tensor) -> Tensor:
    """Written with log1p of the relative difference, which keeps its digits when p and q are nearly equal."""
    difference = ((p - q) / (p + q)).nan_to_num_(0)
    terms = torch.special.xlog1py(p, difference.clamp_min(-1 + 1e-16))
    terms += torch.special.xlog1py(q, (-difference).clamp_min(-1 + 1e-16))
    return (terms.sum(-1) / 2).clamp_min(0).sqrt()


class JSDelta:
    """Eq 4. Near 0 the sample is a bug of the attacked model; near 1 it has moved the data's features.

    `members` are other seeds of the attacked model's recipe, never that model itself. `rho[a, b]` is the mean
    distance between the ensemble's outputs on clean images of classes a and b, over all pairs of up to `per_class`
    images each. It is NaN for a class without images.
    """

    def __init__(
        self,
        members: Sequence[nn.Module],
        clean_images: Tensor,
        clean_labels: Tensor,
        *,
        per_class: int = 200,
        seed: int = 0,
        batch_size: int | None = None,
    ) -> None:
        self.members, self.batch_size = check_members(members, "members"), batch_size
        check_whole(1, per_class=per_class)
        clean_images = check_images(clean_images, "clean_images")
        if not len(clean_images):
            raise InputError("clean_images is empty; pass held-out images of every class.")
        classes = self.probabilities(clean_images[:1]).shape[1]
        labels = check_labels(clean_labels, len(clean_images), classes, "clean_labels").cpu()

        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
        chosen = {label: order[labels[order] == label][:per_class] for label in labels.unique().tolist()}
        outputs = self.probabilities(clean_images[torch.cat(list(chosen.values()))])
        groups = list(zip(chosen, outputs.split([len(rows) for rows in chosen.values()]), strict=True))
        self.rho = torch.full((classes, classes), torch.nan, dtype=torch.float64)
        for index, (a, first) in enumerate(groups):
            for b, second in groups[index:]:
                pairs = len(first) * (len(second) - (a == b))  # an image does not pair with itself
                self.rho[a, b] = self.rho[b, a] = _js_distance(first[:, None], second).sum() / pairs

    def probabilities(self, images: Tensor) -> Tensor:
        """The ensemble's output: the mean of its members' softmax."""
        return ensemble_probabilities(self.members, images, self.batch_size)

    def __call__(self, source_images: Tensor, source_labels: Tensor, adv_images: Tensor, adv_labels: Tensor) -> Tensor:
        """One value per pair. The labels are the attacked model's predictions before and after the attack."""
        before, after = check_images(source_images, "source_images"), check_images(adv_images, "adv_images")
        if before.shape != after.shape:
            shapes = f"{tuple(before.shape)} and {tuple(after.shape)}"
            raise InputError(f"source_images and adv_images have shapes {shapes}; pass one sample for each source.")
        sources = check_labels(source_labels, len(before), len(self.rho), "source_labels").cpu()
        results = check_labels(adv_labels, len(before), len(self.rho), "adv_labels").cpu()
        rho = self.rho[sources, results]
        if not len(rho):
            return rho
        if not (usable := rho > 0).all():
            raise InputError(self._why_no_scale(int(sources[~usable][0]), int(results[~usable][0])))
        return _js_distance(self.probabilities(before), self.probabilities(after)) / rho

    def _why_no_scale(self, a: int, b: int) -> str:
        if self.rho[a, b] == 0:
            return f"The ensemble answers the same for all clean images of classes {a} and {b}; use trained members."
        lacking = a if self.rho[a].isnan().all() else b
        return f"clean_images has too few images of class {lacking} to measure ρ; add images of that class."
