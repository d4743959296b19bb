"""An audit's search: each image's closest adversarial point, why it is so close, and whether to believe it."""

import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from advlib._engine.devices import values_at_once
from advlib._engine.inference import logits
from advlib._engine.progress import progress
from advlib.attacks.descent import DUAL, largest_distance, length, per_image, steepest, unit_noise
from advlib.attacks.fixed_budget import fgsm
from advlib.attacks.gradient_free import gain_ratio, looks_masked, search_without_gradients
from advlib.attacks.losses import margin
from advlib.attacks.min_perturbation import find_nearest
from advlib.attacks.search import Search, run_search
from advlib.attacks.task import AttackResult, ZeroGradientWarning
from advlib.auditing.export import as_picture, round_to_bytes
from advlib.auditing.results import Sample
from advlib.data.image_files import ImageFiles

GALLERY = 8

ImageSource = Tensor | ImageFiles


def chunks(images: ImageSource, model: nn.Module, description: str) -> Iterator[tuple[slice, Tensor]]:
    """As many images as two batches can hold on the `model`'s device, however many there are in all."""
    device = next(model.parameters(), torch.empty(0)).device
    size = max(2 * values_at_once(device) // images[:1].numel(), 1)
    for first in progress(range(0, len(images), size), description):
        yield slice(first, first + size), images[first : first + size].cpu()


@dataclass
class Searcher:
    """Searches one `model`, chunk by chunk. It keeps the `gallery` of the most fragile samples, and counts `checks`."""

    model: nn.Module
    norm: str
    seed: int
    batch_size: int | None
    export: Path | None
    gallery: list[Sample] = field(default_factory=list)
    checks: Counter[str] = field(default_factory=Counter)

    def table(self, images: ImageSource, labels: Tensor) -> pd.DataFrame:
        parts = [self._rows(batch, labels[span], span.start) for span, batch in chunks(images, self.model, "searching")]
        return pd.concat(parts, ignore_index=True)

    def _rows(self, images: Tensor, labels: Tensor, first: int) -> pd.DataFrame:
        result, slopes, masked = self._closest(images, labels)
        found = (result.success & (result.distance > 0)).nonzero()[:, 0]
        self.checks.update(zero_gradient=int((slopes == 0).sum()), gradient_free=int(masked.sum()))
        self._try_crude_attacks(images[found], labels[found], result.distance[found], first + found)

        rounded, stretches = round_to_bytes(
            self.model, images[found], result.images[found], labels[found], self.batch_size
        )
        self.checks.update(lost_by_rounding=int((stretches != 1).sum()), lost_in_bytes=int(stretches.isnan().sum()))
        for index in result.distance[found].argsort()[:GALLERY].tolist():
            row, survives = int(found[index]), bool(stretches[index] == 1)
            pair = images[row].clone(), result.images[row].clone()
            sample = Sample(result.distance[row].item(), first + row, *pair, int(result.predictions[row]), survives)
            self.gallery = sorted([*self.gallery, sample], key=lambda each: each.distance)[:GALLERY]

        table = pd.DataFrame({"distance": result.distance.numpy()})
        table["margin"] = margin(logits(self.model, images, batch_size=self.batch_size), labels).numpy()
        table["gradient"] = slopes.numpy()
        table["falls_to"] = pd.Series(result.predictions[found].numpy(), found.numpy(), "Int64")
        if self.export:
            kept, sizes = stretches.isfinite(), length(rounded - images[found], self.norm)
            rows, names = found[kept].numpy(), [f"{first + row}.png" for row in found[kept].tolist()]
            for name, image in zip(names, rounded[kept], strict=True):
                as_picture(image).save(self.export / name)
            table["file"], table["file_distance"] = pd.Series(names, rows, object), pd.Series(sizes[kept].numpy(), rows)
        return table

    def _closest(self, images: Tensor, labels: Tensor) -> tuple[AttackResult, Tensor, Tensor]:
        """As `min_perturbation`, and on without gradients where they look masked. Then each slope, and that mask."""
        slopes, masked = torch.full((len(images),), torch.nan), torch.zeros(len(images), dtype=torch.bool)
        ceiling = largest_distance(images, self.norm)

        def explore(search: Search) -> None:
            task, x = search.task, search.task.images.clone().requires_grad_()
            slopes[task.rows.cpu()] = length(task.gradient(task.lead(task.model(x)), x), DUAL[self.norm]).cpu().float()
            find_nearest(search, None, ceiling)
            failed = search.distance.isinf()
            suspect = failed | looks_masked(gain_ratio(search, ~failed, search.distance), ~failed)
            search.retry(suspect, lambda part: search_without_gradients(part, 0, self.seed))
            masked[task.rows.cpu()] = suspect.cpu()

        options: dict[str, Any] = {"targets": None, "norm": self.norm, "batch_size": self.batch_size}
        with warnings.catch_warnings(action="ignore", category=ZeroGradientWarning):  # the report counts them
            return run_search(explore, self.model, images, labels, **options), slopes, masked

    def _try_crude_attacks(self, images: Tensor, labels: Tensor, distances: Tensor, rows: Tensor) -> None:
        """They should not win well inside the distance that the search found."""
        inside = 0.8 * distances
        with warnings.catch_warnings(action="ignore", category=ZeroGradientWarning):
            one_step = fgsm(self.model, images, labels, eps=inside, norm=self.norm, batch_size=self.batch_size)
        noise = steepest(unit_noise(images, rows, "l2", self.seed), self.norm)
        noisy = logits(self.model, (images + per_image(inside) * noise).clamp(0, 1), batch_size=self.batch_size)
        self.checks.update(one_step=int(one_step.success.sum()), noise=int((noisy.argmax(1) != labels).sum()))
