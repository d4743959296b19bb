"""`audit`: which images are fragile for a model, and why."""

import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from advlib._engine.ensembles import check_members
from advlib._engine.inference import Unchanging, logits
from advlib._engine.outputs import same_logits
from advlib._engine.seeds import mix_seeds
from advlib.attackability import flags
from advlib.attacks.descent import check_norm
from advlib.attacks.fixed_budget import pgd
from advlib.attacks.task import ZeroGradientWarning
from advlib.auditing.comparison import AuditComparison, most_different
from advlib.auditing.export import check_exportable
from advlib.auditing.results import AuditReport
from advlib.auditing.search import ImageSource, Searcher, chunks
from advlib.checks import check_images, check_labels, check_sizes, check_whole
from advlib.data.image_files import ImageFiles
from advlib.errors import InputError
from advlib.js_delta import JSDelta
from advlib.robustness import robust_accuracy

# In L∞: paper B's thresholds for PGD, and the budgets at which a report gives the accuracy.
THRESHOLDS = {"attackable": 1.54 / 255, "robust": 5.1 / 255}
BUDGETS = tuple(step / 255 for step in (0, 1, 2, 4, 8, 16))
QUANTILES = {"attackable": 0.5, "robust": 0.9, "eps": 0.75}


def audit(
    model: nn.Module | Mapping[str, nn.Module],
    images: ImageSource,
    labels: Tensor | None = None,
    *,
    ensemble: Sequence[nn.Module] | Mapping[str, Sequence[nn.Module]] | None = None,
    reference: ImageSource | tuple[ImageSource, Tensor] | None = None,
    norm: str = "linf",
    eps: float | None = None,
    attackable: float | None = None,
    robust: float | None = None,
    quantiles: bool = False,
    bug_below: float = 0.1,
    class_names: Sequence[str] | None = None,
    image_names: Sequence[str] | None = None,
    export: str | Path | None = None,
    seed: int = 0,
    batch_size: int | None = None,
) -> AuditReport | AuditComparison:
    """Measure each image's minimum distance and, with sibling models, its JS_Δ.

    Args:
        model: Any module from images in [0, 1] to logits, or a dict of several by name, to compare them.
        images: Floats of shape (N, C, H, W).
        labels: True classes. Without them, distances are to a change of the model's own answer.
        ensemble: The siblings: models trained alike from other seeds. With several models, a dict of such lists.
        reference: The clean images behind ρ, alone or with their labels; by default, the audited ones.
        norm: "linf" or "l2".
        eps: The budget at which JS_Δ is measured; by default, the 75th percentile of the finite, positive distances.
        attackable: Images below this distance are attackable; by default, paper B's 1.54/255 in L∞.
        robust: Images above this distance are robust; by default, paper B's 5.1/255. In L2 both defaults are
            multiplied by half the root of the number of values in an image.
        quantiles: Whether those defaults are instead the median and the 90th percentile of the model's own distances.
        bug_below: A sample with a lower JS_Δ is a bug.
        class_names: One for each logit.
        image_names: One for each image.
        export: An empty folder for the adversarial images, as 8-bit PNG files that still fool the model.
        seed: Fixes the random starts.
        batch_size: The largest forward pass.
    """
    images = _checked(images, "images")
    options = {
        "reference": reference,
        "norm": norm,
        "given": {"attackable": attackable, "robust": robust, "eps": eps},
        "quantiles": quantiles,
        "bug_below": bug_below,
        "class_names": class_names,
        "image_names": image_names,
        "seed": seed,
        "batch_size": batch_size,
    }
    folder = None if export is None else Path(export).expanduser()
    if folder:
        check_exportable(folder, images[:1].shape[1])
    if isinstance(model, Mapping):
        return _compare(model, images, labels, ensemble, folder, options)
    return _audit_one(model, images, labels, ensemble, folder, **options)  # type: ignore[arg-type]


def _compare(
    models: Mapping[str, nn.Module],
    images: ImageSource,
    labels: Tensor | None,
    ensembles: Any,
    export: Path | None,
    options: dict[str, Any],
) -> AuditComparison:
    ensembles = {} if ensembles is None else ensembles
    if len(models) < 2:
        raise InputError(f"A comparison needs at least two models, not {len(models)}; pass a single model as it is.")
    if not isinstance(ensembles, Mapping) or not set(ensembles) <= set(models):
        raise InputError("Each model has siblings of its own; give ensemble as a dict of lists, by the models' names.")
    classes = {str(name): logits(each, images[:1]).shape[1] for name, each in models.items()}
    if len(set(classes.values())) > 1:
        raise InputError(f"The models' numbers of classes differ ({classes}); compare models of one task.")
    reports = {}
    for number, (name, model) in enumerate(models.items(), 1):
        folder = export and export / str(number)
        reports[str(name)] = _audit_one(model, images, labels, ensembles.get(name), folder, **options)
    rows = torch.tensor(most_different(reports).index.to_numpy(), dtype=torch.long)
    return AuditComparison(reports, images[rows].cpu())


def _audit_one(
    model: nn.Module,
    images: ImageSource,
    labels: Tensor | None,
    ensemble: Sequence[nn.Module] | None,
    export: Path | None,
    *,
    reference: Any,
    norm: str,
    given: dict[str, float | None],
    quantiles: bool,
    bug_below: float,
    class_names: Sequence[str] | None,
    image_names: Sequence[str] | None,
    seed: int,
    batch_size: int | None,
) -> AuditReport:
    check_norm(norm)
    check_whole(0, seed=seed)
    check_sizes(bug_below, 1, "bug_below")
    fixed = {k: check_sizes(v, 1, k, per_pixel=norm == "linf").item() for k, v in given.items() if v is not None}
    if fixed.get("attackable", 0) > fixed.get("robust", np.inf):
        raise InputError("attackable is above robust, so an image could be both; swap them.")
    members = [] if ensemble is None else check_members(ensemble, "ensemble")
    sample = logits(model, images[:8], batch_size=batch_size)
    classes = sample.shape[1]
    for member in members:
        if same_logits(sample, logits(member, images[:8], batch_size=batch_size).to(sample), 1e-5):
            raise InputError("The audited model, or a copy of it, is in the ensemble; pass only its siblings.")
    _check_names(class_names, classes, "class_names")
    _check_names(image_names, len(images), "image_names")
    model, members = Unchanging(model), [Unchanging(each) for each in members]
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
    if export:
        export.mkdir(parents=True, exist_ok=True)
    searcher = Searcher(model, norm, seed, batch_size, export)
    found = searcher.table(images, goals)
    distances, checks = torch.tensor(found.distance.to_numpy()), dict(searcher.checks)
    # A minimal L2 perturbation moves the values by about half of what the minimal L∞ one does, in root mean square.
    scale = 1 if norm == "linf" else math.sqrt(images[:1].numel()) / 2
    defaults = {} if quantiles else {name: scale * size for name, size in THRESHOLDS.items() if name not in fixed}
    limits = _limits(distances, defaults, fixed)
    table = pd.DataFrame({"label": pd.array([None] * len(goals) if truth is None else truth.numpy(), "Int64")})
    table = table.assign(prediction=predictions.numpy(), confidence=confidences.numpy()).join(found)
    table["attackable"] = (flags(distances, "attackable", limits["attackable"]) | (distances == 0)).numpy()
    table["robust"] = flags(distances, "robust", limits["robust"]).numpy()
    if metric:
        columns = [
            _judge(model, metric, batch, goals[span], predictions[span], limits, mix_seeds(seed, span.start), options)
            for span, batch in chunks(images, model, "asking the siblings")
        ]
        table = table.join(pd.concat(columns, ignore_index=True))
        agreeing = [_predict(each, images, batch_size)[1] == predictions for each in members]
        checks["sibling_agreement"] = min(100 * int(each.sum()) // len(each) for each in agreeing)
        table["kind"] = pd.Series(np.where(table.js_delta < bug_below, "bug", "feature")).where(table.js_delta.notna())
        table["universally_attackable"] = table.attackable & (table.siblings_attackable == len(members))
    if class_names is not None:
        for column in ("label", "prediction", "falls_to"):
            table[f"{column}_name"] = table[column].map(dict(enumerate(class_names)))
    if image_names is not None:
        table.insert(0, "name", list(image_names))
    settings = {
        **limits,
        "quantiles": {name: share for name, share in QUANTILES.items() if name not in fixed | defaults},
        "norm": norm,
        "bug_below": bug_below,
        "siblings": len(members),
        "seed": seed,
        "classes": classes,
        "budgets": [scale * each for each in BUDGETS],
        "defaults": [name for name in defaults if defaults[name] == limits[name]],
        "shape": tuple(images[:1].shape[1:]),
        "own_reference": reference is None,
    }
    return AuditReport(table.rename_axis("image"), settings, checks, searcher.gallery, class_names)


def _checked(images: Any, name: str) -> ImageSource:
    images = images if isinstance(images, ImageFiles) else check_images(images, name)
    if not len(images):
        raise InputError(f"{name} is empty; pass at least one image.")
    return images


def _check_names(texts: Sequence[str] | None, count: int, name: str) -> None:
    if texts is not None and (isinstance(texts, Mapping) or len(texts) != count):
        raise InputError(f"{name} is a {type(texts).__name__} of {len(texts)}; give {count} in a list, in order.")


def _predict(model: nn.Module, images: ImageSource, batch_size: int | None = None) -> tuple[Tensor, Tensor]:
    tops = [
        logits(model, batch, batch_size=batch_size).double().softmax(1).max(1)
        for _, batch in chunks(images, model, "predicting")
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


def _limits(distances: Tensor, defaults: dict[str, float], fixed: dict[str, float]) -> dict[str, float]:
    """Without any finite, positive distance the quantiles are 0. A default threshold never passes a given one."""
    usable = distances[distances.isfinite() & (distances > 0)].double()
    limits = {name: usable.quantile(share).item() if len(usable) else 0.0 for name, share in QUANTILES.items()}
    limits |= defaults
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
    """JS_Δ after paper A's PGD-100, here untargeted, and for how many siblings each image is attackable."""
    eps = limits["eps"]
    with warnings.catch_warnings(action="ignore", category=ZeroGradientWarning):  # counted by the search
        attack = pgd(model, images, before, eps=eps, steps=100, step_size=eps / 10, seed=seed, **options)
    rows = attack.success & (metric.scale(before, attack.predictions) > 0)
    js_delta = torch.full((len(images),), torch.nan, dtype=torch.float64)
    js_delta[rows] = metric(images[rows], before[rows], attack.images[rows], attack.predictions[rows])

    curves = [
        robust_accuracy(each, images, labels, eps=limits["attackable"], seed=seed, **options) for each in metric.members
    ]
    fallen = torch.stack([curve.result.distance <= limits["attackable"] for curve in curves]).sum(0)
    columns = {"adversarial_prediction": attack.predictions, "js_delta": js_delta, "siblings_attackable": fallen}
    return pd.DataFrame({name: column.numpy() for name, column in columns.items()})
