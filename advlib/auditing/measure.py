"""`audit`: which images are fragile for a model, and why."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from advlib._engine.inference import check_members, logits
from advlib._engine.progress import progress
from advlib._engine.seeds import mix_seeds
from advlib.attackability import flags
from advlib.attacks.descent import check_norm, per_image, steepest, unit_noise
from advlib.attacks.fixed_budget import fgsm, pgd
from advlib.attacks.min_perturbation import min_perturbation
from advlib.attacks.task import ZeroGradientWarning, warn_of_zero_gradients
from advlib.auditing.results import AuditReport, Sample
from advlib.checks import check_images, check_labels, check_sizes, check_whole
from advlib.data.image_files import ImageFiles
from advlib.errors import InputError
from advlib.js_delta import JSDelta

VALUES_AT_ONCE = 2**22  # pixel values in memory, whatever the number of images
QUANTILES = {"attackable": 0.5, "robust": 0.9, "eps": 0.75}
GALLERY = 8

ImageSource = Tensor | ImageFiles


def audit(
    model: nn.Module,
    images: ImageSource,
    labels: Tensor | None = None,
    *,
    ensemble: Sequence[nn.Module] | None = None,
    reference: ImageSource | tuple[ImageSource, Tensor] | None = None,
    norm: str = "linf",
    eps: float | None = None,
    attackable: float | None = None,
    robust: float | None = None,
    bug_below: float = 0.1,
    class_names: Sequence[str] | None = None,
    image_names: Sequence[str] | None = None,
    seed: int = 0,
    batch_size: int | None = None,
) -> AuditReport:
    """Measure each image's minimum distance and, with sibling models, its JS_Δ.

    Args:
        model: Any module from images in [0, 1] to logits.
        images: Floats of shape (N, C, H, W).
        labels: True classes. Without them, distances are to a change of the model's own answer.
        ensemble: The siblings: models trained alike from other seeds.
        reference: The clean images behind ρ, alone or with their labels; by default, the audited ones.
        norm: "linf" or "l2".
        eps: The budget at which JS_Δ is measured; by default, the 75th percentile of the finite, positive distances.
        attackable: Images below this distance are attackable; by default, the median.
        robust: Images above this distance are robust; by default, the 90th percentile.
        bug_below: A sample with a lower JS_Δ is a bug.
        class_names: One for each logit.
        image_names: One for each image.
        seed: Fixes the random starts.
        batch_size: The largest forward pass.
    """
    images = _checked(images, "images")
    check_norm(norm)
    check_whole(0, seed=seed)
    check_sizes(bug_below, 1, "bug_below")
    given = {"attackable": attackable, "robust": robust, "eps": eps}
    fixed = {k: check_sizes(v, 1, k, per_pixel=norm == "linf").item() for k, v in given.items() if v is not None}
    if fixed.get("attackable", 0) > fixed.get("robust", np.inf):
        raise InputError("attackable is above robust, so an image could be both; swap them.")
    members = [] if ensemble is None else check_members(ensemble, "ensemble")
    sample = logits(model, images[:8], batch_size=batch_size)
    classes = sample.shape[1]
    theirs = [logits(member, images[:8], batch_size=batch_size).to(sample) for member in members]
    if any(each.shape == sample.shape and (each - sample).abs().max() <= 1e-5 * sample.abs().max() for each in theirs):
        raise InputError("The audited model, or a copy of it, is in the ensemble; pass only its siblings.")
    for name, texts, count in (("class_names", class_names, classes), ("image_names", image_names, len(images))):
        if texts is not None and (isinstance(texts, Mapping) or len(texts) != count):
            raise InputError(f"{name} is a {type(texts).__name__} of {len(texts)}; give {count} in a list, in order.")
    truth = None if labels is None else check_labels(labels, len(images), classes).cpu()

    confidences, predictions = _predict(model, images, batch_size)
    goals = predictions if truth is None else truth
    metric = None
    if members:
        metric = JSDelta(
            members, *_reference(reference, model, images, goals, batch_size), seed=seed, batch_size=batch_size
        )
        if metric.classes != classes:
            raise InputError(f"The model has {classes} classes and its siblings {metric.classes}; pass true siblings.")

    options: dict[str, Any] = {"norm": norm, "batch_size": batch_size}
    distances, gallery, checks = _search(model, images, goals, seed, options)
    limits = _limits(distances, fixed)
    table = pd.DataFrame({"label": pd.array([None] * len(goals) if truth is None else truth.numpy(), "Int64")})
    table = table.assign(prediction=predictions.numpy(), confidence=confidences.numpy(), distance=distances.numpy())
    table["attackable"] = (flags(distances, "attackable", limits["attackable"]) | (distances == 0)).numpy()
    table["robust"] = flags(distances, "robust", limits["robust"]).numpy()
    if metric:
        columns = [
            _judge(model, metric, batch, goals[span], predictions[span], limits, mix_seeds(seed, span.start), options)
            for span, batch in _chunks(images, "asking the siblings")
        ]
        table = table.join(pd.concat(columns, ignore_index=True))
        agreeing = [_predict(each, images, batch_size)[1] == predictions for each in members]
        checks["sibling_agreement"] = min(100 * int(each.sum()) // len(each) for each in agreeing)
        table["kind"] = pd.Series(np.where(table.js_delta < bug_below, "bug", "feature")).where(table.js_delta.notna())
        table["universally_attackable"] = table.attackable & table.attackable_for_siblings
        table = table.drop(columns="attackable_for_siblings")
    if class_names is not None:
        for column in ("label", "prediction"):
            table[f"{column}_name"] = table[column].map(dict(enumerate(class_names)))
    if image_names is not None:
        table.insert(0, "name", list(image_names))
    quantiles = {name: share for name, share in QUANTILES.items() if name not in fixed}
    settings = {**limits, "quantiles": quantiles, "norm": norm, "bug_below": bug_below, "siblings": len(members)}
    settings |= {"seed": seed, "classes": classes}
    settings |= {"shape": tuple(images[:1].shape[1:]), "own_reference": reference is None}
    return AuditReport(table.rename_axis("image"), settings, checks, gallery, class_names)


def _checked(images: Any, name: str) -> ImageSource:
    images = images if isinstance(images, ImageFiles) else check_images(images, name)
    if not len(images):
        raise InputError(f"{name} is empty; pass at least one image.")
    return images


def _chunks(images: ImageSource, description: str) -> Iterator[tuple[slice, Tensor]]:
    size = max(VALUES_AT_ONCE // images[:1].numel(), 1)
    for first in progress(range(0, len(images), size), description):
        yield slice(first, first + size), images[first : first + size].cpu()


def _predict(model: nn.Module, images: ImageSource, batch_size: int | None = None) -> tuple[Tensor, Tensor]:
    tops = [
        logits(model, batch, batch_size=batch_size).double().softmax(1).max(1)
        for _, batch in _chunks(images, "predicting")
    ]
    return torch.cat([top.values for top in tops]), torch.cat([top.indices for top in tops])


def _reference(
    reference: Any, model: nn.Module, images: ImageSource, labels: Tensor, batch_size: int | None
) -> tuple[ImageSource, Tensor]:
    if isinstance(reference, tuple):
        return reference
    if reference is None:
        return images, labels
    reference = _checked(reference, "reference")
    return reference, _predict(model, reference, batch_size)[1]


def _search(
    model: nn.Module, images: ImageSource, labels: Tensor, seed: int, options: dict[str, Any]
) -> tuple[Tensor, list[Sample], dict[str, int]]:
    """The distances, the most fragile samples, and counts of the signs that gradients are masked."""
    distances, gallery = [], []
    checks = dict.fromkeys(("zero_gradient", "one_step", "noise"), 0)
    for span, batch in _chunks(images, "searching"):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ZeroGradientWarning)
            result = min_perturbation(model, batch, labels[span], **options)
        checks["zero_gradient"] += sum(
            each.message.count for each in caught if isinstance(each.message, ZeroGradientWarning)
        )
        distances.append(result.distance)

        found = (result.success & (result.distance > 0)).nonzero()[:, 0]
        rows = found[result.distance[found].argsort()[:GALLERY]]
        as_bytes = (result.images[rows] * 255).round() / 255
        still = logits(model, as_bytes, batch_size=options["batch_size"]).argmax(1) != labels[span][rows]
        for row, survives in zip(rows.tolist(), still.tolist(), strict=True):
            pair = batch[row].clone(), result.images[row].clone()
            gallery.append(
                Sample(result.distance[row].item(), span.start + row, *pair, int(result.predictions[row]), survives)
            )
        gallery = sorted(gallery, key=lambda sample: sample.distance)[:GALLERY]

        # A crude attack should not win well inside the distance that the search found.
        sources, goals, inside = batch[found], labels[span][found], 0.8 * result.distance[found]
        with warnings.catch_warnings(action="ignore", category=ZeroGradientWarning):
            checks["one_step"] += int(fgsm(model, sources, goals, eps=inside, **options).success.sum())
        noise = steepest(unit_noise(sources, found + span.start, "l2", seed), options["norm"])
        noisy = (sources + per_image(inside) * noise).clamp(0, 1)
        checks["noise"] += int((logits(model, noisy, batch_size=options["batch_size"]).argmax(1) != goals).sum())
    warn_of_zero_gradients(checks["zero_gradient"], len(images))
    return torch.cat(distances), gallery, checks


def _limits(distances: Tensor, fixed: dict[str, float]) -> dict[str, float]:
    """Without any finite, positive distance the quantiles are 0. A default threshold never passes a given one."""
    usable = distances[distances.isfinite() & (distances > 0)].double()
    limits = {name: usable.quantile(share).item() if len(usable) else 0.0 for name, share in QUANTILES.items()}
    limits["attackable"] = min(limits["attackable"], fixed.get("robust", np.inf))
    limits["robust"] = max(limits["robust"], fixed.get("attackable", 0))
    return limits | fixed


def _judge(
    model: nn.Module,
    metric: JSDelta,
    images: Tensor,
    labels: Tensor,
    before: Tensor,
    limits: dict[str, float],
    seed: int,
    options: dict[str, Any],
) -> pd.DataFrame:
    """JS_Δ after paper A's PGD-100, here untargeted, and whether every sibling is attackable too."""
    eps = limits["eps"]
    with warnings.catch_warnings(action="ignore", category=ZeroGradientWarning):  # counted by the search
        attack = pgd(model, images, before, eps=eps, steps=100, step_size=eps / 10, seed=seed, **options)
    rows = attack.success & (metric.scale(before, attack.predictions) > 0)
    js_delta = torch.full((len(images),), torch.nan, dtype=torch.float64)
    js_delta[rows] = metric(images[rows], before[rows], attack.images[rows], attack.predictions[rows])

    shared = torch.ones_like(rows)
    for member in metric.members:  # each one looks only at the images that all before it found attackable
        sizes = min_perturbation(member, images[shared], labels[shared], **options).distance
        shared[shared.clone()] = flags(sizes, "attackable", limits["attackable"]) | (sizes == 0)
    columns = {"adversarial_prediction": attack.predictions, "js_delta": js_delta, "attackable_for_siblings": shared}
    return pd.DataFrame({name: column.numpy() for name, column in columns.items()})
