"""Paper A's rules. Each takes per-image frames as `Run.gather` returns them. Shares differ in percentage points."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from advlib.experiments.claims import Claim, Condition
from advlib.experiments.intervals import bootstrap, by_seed, percent

BUG = 0.1  # the JS_Δ below which the rules count a sample as a bug


def _mean_percent(values: np.ndarray) -> float:
    return 100 * values.mean()


def _bug_percent(js_delta: np.ndarray) -> float:
    return 100 * (js_delta < BUG).sum() / np.isfinite(js_delta).sum()


def _exceeds(
    quantity: str, statistic: Callable[[np.ndarray], float], column: str, more: pd.DataFrame, less: pd.DataFrame
) -> Condition:
    arrays = (by_seed(frame, frame[column]) for frame in (more, less))
    estimate = bootstrap(lambda a, b: statistic(a) - statistic(b), *arrays)
    rarer = min(frame.image[frame[column].notna()].nunique() for frame in (more, less))
    return Condition(quantity, estimate._replace(n=rarer), above=0)


def _split(frame: pd.DataFrame, column: str, *values: object) -> list[pd.DataFrame]:
    return [frame[frame[column] == value] for value in values]


def _at_shared_budgets(samples: pd.DataFrame, first: str, second: str) -> list[pd.DataFrame]:
    a, b = _split(samples, "recipe", first, second)
    return [a[a.eps.isin(b.eps)], b[b.eps.isin(a.eps)]]


def invariance(rows: pd.DataFrame) -> Claim:
    pair = _split(rows, "attack", "ordinary", "Eq 6")
    condition = _exceeds("% keeping the target: ordinary − Eq 6", _mean_percent, "augmented_target", *pair)
    statement = "Ordinary adversarial samples survive the training augmentation; Eq 6 samples revert."
    return Claim("A1", statement, [condition])


def bugs_fall_with_budget(samples: pd.DataFrame) -> Claim:
    standard = samples[samples.recipe == "standard"]
    pair = _split(standard, "eps", standard.eps.min(), standard.eps.max())
    condition = _exceeds("% bugs: smallest ε − largest ε", _bug_percent, "js_delta", *pair)
    return Claim("A2", "The share of bugs falls as ε grows.", [condition])


def adversarial_training_raises_budget(samples: pd.DataFrame) -> Claim:
    scored = samples.assign(correct=samples.prediction == samples.label)
    hardened, standard = _at_shared_budgets(scored, "adversarial", "standard")
    conditions = [
        _exceeds(f"accuracy at {eps * 255:.3g}/255: adversarial − standard", _mean_percent, "correct", more, less)
        for (eps, more), (_, less) in zip(hardened.groupby("eps"), standard.groupby("eps"), strict=True)
    ]
    return Claim("A3", "Adversarial training raises the budget that an attack needs.", conditions)


def bugs_are_sharper(rows: pd.DataFrame) -> Claim:
    def quarter(js_delta: np.ndarray, rise: np.ndarray, side: int) -> float:
        """The mean rise in the lowest (side 1) or highest (side -1) quarter of JS_Δ."""
        return rise[side * js_delta <= np.nanquantile(side * js_delta, 0.25)].mean()

    arrays = [by_seed(rows, rows[column]) for column in ("js_delta", "loss_rise", "clean_loss_rise")]
    over_highest = bootstrap(lambda js, rise, _: quarter(js, rise, 1) - quarter(js, rise, -1), *arrays)
    over_clean = bootstrap(lambda js, rise, clean: quarter(js, rise, 1) - clean.mean(), *arrays)
    counted = rows.image[rows.js_delta <= rows.js_delta.quantile(0.25)].nunique()
    conditions = [
        Condition("loss rise: lowest JS_Δ quarter − highest", over_highest._replace(n=counted), above=0),
        Condition("loss rise: lowest JS_Δ quarter − clean images", over_clean._replace(n=counted), above=0),
    ]
    return Claim("A4", "Bugs sit in sharper minima.", conditions)


def sam_lowers_bugs(samples: pd.DataFrame) -> Claim:
    pair = _at_shared_budgets(samples, "standard", "sam")
    condition = _exceeds("% bugs over the shared ε: standard − SAM", _bug_percent, "js_delta", *pair)
    return Claim("A5", "SAM lowers the share of bugs.", [condition])


def feature_distance(rows: pd.DataFrame) -> Claim:
    """ε_f is averaged over each model's correctly classified images on which the attack succeeded."""
    sizes = rows.distance.where(rows.correct & np.isfinite(rows.distance))
    conditions = []
    for recipe, bounds in (("sam", {"above": 0.8, "below": 1.25}), ("adversarial", {"above": 1.25})):
        for norm in rows.norm.unique():
            pair = [sizes[(rows.recipe == name) & (rows.norm == norm)].to_numpy() for name in (recipe, "standard")]
            ratio = bootstrap(lambda a, b: np.nanmean(a) / np.nanmean(b), *pair)
            ratio = ratio._replace(n=int(np.isfinite(pair).sum(1).min()))
            conditions.append(Condition(f"mean ε_f in {norm}: {recipe} / standard", ratio, **bounds))
    return Claim("A6", "SAM leaves ε_f as it is; adversarial training raises it.", conditions)


def robustness_gap(compared: pd.DataFrame, at_training_eps: pd.DataFrame) -> Claim:
    scored = compared.assign(correct=compared.prediction == compared.label)
    standard, robust, hardened = _split(scored, "recipe", "standard", "robust", "adversarial")
    conditions = [
        _exceeds("mean accuracy under attack: M_R − M", _mean_percent, "correct", robust, standard),
        _exceeds("mean accuracy under attack: M_adv − M_R", _mean_percent, "correct", hardened, robust),
        Condition("% bugs of M_R at the training ε", percent(at_training_eps.js_delta.dropna() < BUG), below=50),
    ]
    return Claim("A7", "M_R lies between M and M_adv, and falls mostly to features.", conditions)


def resemblance(rows: pd.DataFrame) -> Claim:
    rows = rows.assign(ratio=rows.to_source / rows.to_target)
    conditions = [
        _exceeds(f"distance to source / to target: D_R − {other}", np.mean, "ratio", *_split(rows, "set", "D_R", other))
        for other in ("D_NR", "D_R′")
    ]
    return Claim("A8", "D_R′ looks like its sources, as D_NR does, not like its targets.", conditions)


def chance(labels: pd.Series) -> float:
    """The accuracy of always answering the most common class. SVHN's classes are not equally common."""
    return 100 * labels.value_counts(normalize=True).max()


def generalisation(predictions: pd.DataFrame) -> Claim:
    conditions = []
    for name, rows in predictions.groupby("set", sort=False):
        bound = {"below" if "⊥" in name else "above": chance(rows.label) + 5}
        conditions.append(Condition(f"test accuracy from {name}", percent(rows.prediction == rows.label), **bound))
    return Claim("A9", "D_NR, D_rand and D_det generalise; the ⊥ sets do not.", conditions)
