"""Paper A's metric: how far an adversarial sample moves an ensemble, relative to a real change of class."""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from scipy.optimize import brentq, minimize_scalar
from torch import Tensor, nn

from advlib._engine.ensembles import check_members, ensemble_logits, log_mean_softmax, mean_softmax
from advlib._engine.seeds import seeded_order
from advlib.checks import as_tensor, check_images, check_labels, check_whole
from advlib.data.image_files import ImageFiles
from advlib.errors import InputError

VALUES_AT_ONCE = 2**17  # keeps the intermediate tensors in a CPU's cache
LOG_TEMPERATURES = (-3, 3)
PER_CLASS = 200  # images behind ρ


def js_distance(p: Tensor, q: Tensor) -> Tensor:
    """The Jensen-Shannon distance between the probabilities on the last axes of `p` and `q`, in float64.

    It is the root of the divergence, with the natural log.
    """
    p, q = as_tensor(p, "p"), as_tensor(q, "q")
    axes = zip(p.shape[::-1], q.shape[::-1], strict=False)
    if not p.ndim or p.shape[-1:] != q.shape[-1:] or any(m != n and 1 not in (m, n) for m, n in axes):
        raise InputError(f"p and q have shapes {tuple(p.shape)} and {tuple(q.shape)}; give matching probabilities.")
    device = "cpu" if p.is_mps else p.device  # MPS has no float64
    p, q = torch.broadcast_tensors(p.to(device), q.to(device))
    shape, rows = p.shape[:-1], VALUES_AT_ONCE // max(p.shape[-1], 1) + 1
    parts = zip(*(each.reshape(shape.numel(), p.shape[-1]).split(rows) for each in (p, q)), strict=True)
    return torch.cat([_js_distance(_distribution(a, "p"), _distribution(b, "q")) for a, b in parts]).view(shape)


def _distribution(values: Tensor, name: str) -> Tensor:
    total = values.sum(-1, keepdim=True, dtype=torch.float64)
    if not ((values >= 0).all() and ((total - 1).abs() < 0.01).all()):
        raise InputError(f"{name} does not hold probabilities along its last axis; apply softmax to logits first.")
    return values / total


def _js_distance(p: Tensor, q: Tensor) -> Tensor:
    """Written with log1p of the relative difference, which keeps its digits when p and q are nearly equal."""
    difference = ((p - q) / (p + q)).nan_to_num_(0)
    terms = torch.special.xlog1py(p, difference.clamp_min(-1 + 1e-16))
    terms += torch.special.xlog1py(q, (-difference).clamp_min(-1 + 1e-16))
    return (terms.sum(-1) / 2).clamp_min(0).sqrt()


def fit_temperature(member_logits: Sequence[Tensor], labels: Tensor) -> float:
    """The one temperature, from 1/20 to 20, under which the ensemble finds the labels most likely."""

    def loss(log_temperature: float) -> float:
        return F.nll_loss(log_mean_softmax([each / math.exp(log_temperature) for each in member_logits]), labels).item()

    return math.exp(minimize_scalar(loss, bounds=LOG_TEMPERATURES, method="bounded").x)


def temperature_for(member_logits: Sequence[Tensor], confidence: float) -> float:
    """The temperature, from 1/20 to 20, that brings the ensemble's mean confidence as near `confidence` as it gets."""

    def excess(log_temperature: float) -> float:
        return mean_softmax(member_logits, math.exp(log_temperature)).amax(1).mean().item() - confidence

    coldest, hottest = LOG_TEMPERATURES
    if excess(coldest) * excess(hottest) > 0:
        return math.exp(min(LOG_TEMPERATURES, key=lambda end: abs(excess(end))))
    return math.exp(brentq(excess, coldest, hottest))


def rows_by_class(labels: Tensor, per_class: int = PER_CLASS, seed: int = 0) -> dict[int, Tensor]:
    """The images that measure ρ."""
    labels, order = labels.cpu(), seeded_order(len(labels), seed)
    return {label: order[labels[order] == label][:per_class] for label in labels.unique().tolist()}


class ClassDistances:
    """ρ, from the ensemble's `outputs` for the clean images of each class."""

    def __init__(self, outputs: dict[int, Tensor]) -> None:
        self.outputs = outputs
        self._rho: dict[tuple[int, int], float] = {}  # measured on demand: 1,000 classes make half a million pairs

    def of_pair(self, a: int, b: int) -> float:
        if a not in self.outputs or b not in self.outputs:
            return torch.nan
        pair = min(a, b), max(a, b)
        if pair not in self._rho:
            first, second = self.outputs[pair[0]], self.outputs[pair[1]]
            total = torch.stack([_js_distance(part[:, None], second).sum() for part in first.split(50)]).sum()
            self._rho[pair] = (total / (len(first) * (len(second) - (a == b)))).item()  # no image pairs with itself
        return self._rho[pair]

    def between(self, sources: Tensor, results: Tensor) -> Tensor:
        pairs = zip(sources.tolist(), results.tolist(), strict=True)
        return torch.tensor([self.of_pair(a, b) for a, b in pairs], dtype=torch.float64)


class JSDelta:
    """Eq 4. Near 0 the sample is a bug of the attacked model; near 1 it has moved the data's features.

    `members` are other seeds of the attacked model's recipe, never that model itself. `rho[a, b]` is the mean
    distance between the ensemble's outputs on `clean_images` whose `clean_labels` are a and b, over all pairs of up to
    `per_class` images each, which `seed` chooses. It is NaN for a class without images. The members' logits are
    divided by `temperature`. No forward pass exceeds `batch_size`.
    """

    def __init__(
        self,
        members: Sequence[nn.Module],
        clean_images: Tensor | ImageFiles,
        clean_labels: Tensor,
        *,
        per_class: int = PER_CLASS,
        temperature: float = 1,
        seed: int = 0,
        batch_size: int | None = None,
    ) -> None:
        self.members, self.batch_size = check_members(members, "members"), batch_size
        if not 0 < temperature < math.inf:
            raise InputError(f"temperature is {temperature}; give a positive number.")
        self.temperature = temperature
        check_whole(1, per_class=per_class)
        if not isinstance(clean_images, ImageFiles):
            clean_images = check_images(clean_images, "clean_images")
        if not len(clean_images):
            raise InputError("clean_images is empty; pass held-out images of every class.")
        self.classes = self.probabilities(clean_images[:1]).shape[1]
        labels = check_labels(clean_labels, len(clean_images), self.classes, "clean_labels")
        chosen = rows_by_class(labels, per_class, seed)
        outputs = {label: self.probabilities(clean_images[rows]) for label, rows in chosen.items()}
        self._distances = ClassDistances(outputs)

    def scale(self, sources: Tensor, results: Tensor) -> Tensor:
        """ρ for each pair of classes."""
        return self._distances.between(sources, results)

    @cached_property
    def rho(self) -> Tensor:
        """ρ for all pairs of classes, as a matrix."""
        return self.scale(*torch.cartesian_prod(*[torch.arange(self.classes)] * 2).T).view(self.classes, -1)

    def probabilities(self, images: Tensor) -> Tensor:
        """The ensemble's output: the mean of its members' softmax."""
        return mean_softmax(ensemble_logits(self.members, images, self.batch_size), self.temperature)

    def __call__(self, source_images: Tensor, source_labels: Tensor, adv_images: Tensor, adv_labels: Tensor) -> Tensor:
        """One value per pair. The labels are the attacked model's predictions before and after the attack."""
        before, after = check_images(source_images, "source_images"), check_images(adv_images, "adv_images")
        if before.shape != after.shape:
            shapes = f"{tuple(before.shape)} and {tuple(after.shape)}"
            raise InputError(f"source_images and adv_images have shapes {shapes}; pass one sample for each source.")
        sources = check_labels(source_labels, len(before), self.classes, "source_labels").cpu()
        results = check_labels(adv_labels, len(before), self.classes, "adv_labels").cpu()
        rho = self.scale(sources, results)
        if not len(rho):
            return rho
        if not (usable := rho > 0).all():
            raise InputError(self._why_no_scale(int(sources[~usable][0]), int(results[~usable][0])))
        return _js_distance(self.probabilities(before), self.probabilities(after)) / rho

    def _why_no_scale(self, a: int, b: int) -> str:
        if self._distances.of_pair(a, b) == 0:
            return f"The ensemble answers the same for all clean images of classes {a} and {b}; use trained members."
        lacking = b if a in self._distances.outputs else a
        return f"clean_images has too few images of class {lacking} to measure ρ; add images of that class."
