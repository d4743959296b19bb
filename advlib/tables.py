"""The tables that several notebooks build. Shares are percentages, each with its 95% interval and its n."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from scipy.stats import rankdata

from advlib.attackability import best_f1, precision_recall, setting_labels
from advlib.errors import InputError
from advlib.intervals import Estimate, bootstrap, percent

BETAS = (0.01, 0.05, 0.1)
DETECTORS = ["conf-s", "conf-u", "margin", "deep", "deep-fixed"]
ATTACKS = {"fgsm": "FGSM", "pgd": "PGD", "bim": "BIM", "carlini_wagner": "C&W", "lbfgs": "L-BFGS", "jsma": "JSMA"}


def accuracy_table(predictions: pd.DataFrame, by: str) -> pd.DataFrame:
    """The accuracy of gathered `predictions`, with a row for each value of the label `by`."""
    return pd.DataFrame(
        {by: name, "n_images": len(rows), **percent(rows.prediction == rows.label).columns("accuracy")}
        for name, rows in predictions.groupby(by, sort=False)
    )


def composition_table(
    samples: pd.DataFrame, untargeted: pd.DataFrame | None = None, bug_below: float = 0.1
) -> pd.DataFrame:
    """One model's row per budget, as in paper A's Table 2. Bug shares are of the samples whose prediction changed.

    They are given below each of the paper's thresholds, and below `bug_below`.
    """
    goals = set(samples.get("goal", ["other class"]))
    accuracy = "random_target_accuracy" if goals <= {"other class", "any class"} else "attacked_accuracy"
    rows = []
    for eps, group in samples.groupby("eps"):
        if "image" in group and group.image.duplicated().any():
            raise InputError("The samples hold an image twice at one budget; select one network and one attack first.")
        row = {"eps": eps, "n_images": len(group)}
        if set(group.get("norm", ())) == {"l2"}:
            row["norm"] = "l2"
        row |= percent(group.prediction == group.label).columns(accuracy)
        if untargeted is not None:
            outcome = untargeted[untargeted.eps == eps]
            row |= percent(outcome.prediction == outcome.label).columns("untargeted_accuracy")
        changed = group.js_delta.dropna()
        row["n_changed"] = len(changed)
        for beta in sorted({*BETAS, bug_below}):
            row |= percent(changed < beta).columns(f"below_{beta}")
        rows.append(row)
    return pd.DataFrame(rows)


def composition_by_seed(samples: pd.DataFrame, bug_below: float = 0.1) -> pd.DataFrame:
    """The same rows for every recipe and every attacked seed."""
    tables = {
        key: composition_table(group, bug_below=bug_below)
        for key, group in samples.groupby(["recipe", "seed"], sort=False)
    }
    return pd.concat(tables, names=["recipe", "seed"]).reset_index(["recipe", "seed"]).reset_index(drop=True)


def controls_table(controls: pd.DataFrame, bug_below: float = 0.1) -> pd.DataFrame:
    """One model's share of bugs at each budget, beside measures that depend less on its ensemble's confidence.

    Shares are of the changed samples, but for that of bugs among all attacked images.
    """
    rows = []
    for eps, group in controls.groupby("eps"):
        as_trained = group[(group.temperature == 1) & ~group.matched]
        changed, matched = as_trained.dropna(), group[group.matched].dropna()
        row = {"eps": eps} | ({"norm": "l2"} if set(group.norm) == {"l2"} else {})
        row |= {"n_images": len(as_trained)} | percent(as_trained.js_delta < bug_below).columns("bugs of all images %")
        row |= {"n_changed": len(changed)} | percent(changed.js_delta < bug_below).columns("bugs %")
        row |= percent(matched.js_delta < bug_below).columns("bugs at matched confidence %")
        row |= percent(changed.kept).columns("source class kept %")
        row |= {"median JS, attack": changed.moved.median(), "median JS, noise": changed.moved_by_noise.median()}
        rows.append(row)
    return pd.DataFrame(rows)


def average_precision(labels: np.ndarray, scores: np.ndarray) -> float:
    """The area under the precision-recall curve of `scores` for boolean `labels`, or NaN without positives."""
    if not labels.any():
        return np.nan
    precision, recall = precision_recall(labels, scores)
    return float(np.diff(recall, prepend=0) @ precision)


def detection_labels(distances: pd.DataFrame, target: str, kind: str, eps: float) -> dict[str, np.ndarray]:
    """The four settings' labels, from a frame with a column of distances for each model."""
    seen, own = torch.tensor(distances.drop(columns=target).to_numpy().T), torch.tensor(distances[target].to_numpy())
    return {name: column.numpy() for name, column in setting_labels(seen, own, kind=kind, threshold=eps).items()}


def detection_table(labels: Mapping[str, np.ndarray], scores: pd.DataFrame) -> pd.DataFrame:
    """Each detector's best F1 in each setting, as in paper B's Table 2, beside what is needed to read it."""
    rows = []
    for setting, truth in labels.items():
        columns = {name: scores[name].to_numpy() for name in DETECTORS if name in scores}
        rows.append(
            {
                "setting": setting,
                **{name: best_f1(truth, column) for name, column in columns.items()},
                "flag_all": best_f1(truth, np.zeros(len(truth))),
                **percent(truth).columns("prevalence"),
                "n_positive": int(truth.sum()),
                "n_images": len(truth),
                **{f"ap_{name}": average_precision(truth, column) for name, column in columns.items()},
            }
        )
    return pd.DataFrame(rows)


def spearman(first: np.ndarray, second: np.ndarray) -> float:
    """Failed attacks are infinite, so they tie for the last rank."""
    return float(np.corrcoef(rankdata([first, second], axis=1))[0, 1])


def partial_spearman(first: np.ndarray, second: np.ndarray, control: np.ndarray) -> float:
    """The rank correlation that remains once what each shares with `control` is taken out."""
    (_, ab, ac), (_, _, bc), _ = np.corrcoef(rankdata([first, second, control], axis=1))
    return float((ab - ac * bc) / np.sqrt((1 - ac**2) * (1 - bc**2)))


def correlations_with_fgsm(sizes: pd.DataFrame) -> dict[tuple[str, str], Estimate]:
    """By attack and model, from a row for each model, attack and image."""
    distances = {key: rows.distance.to_numpy() for key, rows in sizes.groupby(["attack", "model"])}
    return {
        (ATTACKS.get(attack, attack), model): bootstrap(spearman, distances["fgsm", model], distances[attack, model])
        for attack in sizes.attack.unique()
        if attack != "fgsm"
        for model in sizes.model.unique()
    }


def by_model(distances: pd.DataFrame) -> pd.DataFrame:
    """Gathered `distances` with a row for each image and a column for each value of the label "model"."""
    return distances.pivot(index="image", columns="model", values="distance")


def chance(labels: pd.Series) -> float:
    """The accuracy of always answering the most common of the `labels`. SVHN's classes are not equally common."""
    return 100 * labels.value_counts(normalize=True).max()


def f1_advantage(labels: np.ndarray, scores: ArrayLike, baseline: ArrayLike) -> Estimate:
    """The best F1 of `scores` for boolean `labels`, minus that of the `baseline` scores, with a paired interval."""

    def gap(labels: np.ndarray, ours: np.ndarray, theirs: np.ndarray) -> float:
        return best_f1(labels, ours) - best_f1(labels, theirs)

    return bootstrap(gap, labels, np.asarray(scores), np.asarray(baseline))
