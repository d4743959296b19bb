"""95% intervals: Wilson's for a share, a paired bootstrap over images, and Student's wherever there are seeds."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from advlib.errors import InputError

RESAMPLES = 1000
RESAMPLES_BY_SEED = 200  # these give only a variance, which needs fewer


class Estimate(NamedTuple):
    """A `value`, the `low` and `high` ends of its 95% interval, and the `n` images behind it."""

    value: float
    low: float
    high: float
    n: int

    def columns(self, name: str) -> dict[str, float]:
        """The value and its interval as three cells of a table, which `run.table` shows as one under `name`."""
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def percent(hits: ArrayLike) -> Estimate:
    """The share of true values. A share of nothing is missing."""
    n = np.size(hits)
    if not n:
        return Estimate(np.nan, np.nan, np.nan, 0)
    count = int(np.count_nonzero(hits))
    low, high = stats.binomtest(count, n).proportion_ci(method="wilson")
    return Estimate(100 * count / n, 100 * low, 100 * high, n)


def paired_percent(first: ArrayLike, second: ArrayLike) -> Estimate:
    """The share of true values in `first` minus that in `second`, paired, with Agresti and Min's interval."""
    gaps = np.asarray(first, int) - np.asarray(second, int)
    gained, lost, n = (gaps > 0).sum() + 0.5, (gaps < 0).sum() + 0.5, len(gaps) + 2
    centre, reach = (gained - lost) / n, stats.norm.ppf(0.975) * np.sqrt(gained + lost - (gained - lost) ** 2 / n) / n
    return Estimate(100 * gaps.mean(), max(100 * (centre - reach), -100), min(100 * (centre + reach), 100), len(gaps))


def bootstrap(statistic: Callable[..., Any], *arrays: np.ndarray) -> Estimate:
    """A `statistic` of `arrays` that have images on the last axis and, if there is one, seeds on the axis before it.

    The images are resampled together. With several seeds the interval is Student's, and spans both kinds of noise.
    Where a resample leaves the statistic undefined there are too few cases, and the interval is missing.
    """
    images = arrays[0].shape[-1]
    seeds = arrays[0].shape[-2] if arrays[0].ndim > 1 else 1
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        value = float(statistic(*arrays))
        if images < 2 or np.isnan(value):
            return Estimate(value, np.nan, np.nan, images)
        if seeds == 1:
            low, high = np.percentile(_resampled(statistic, arrays, RESAMPLES), [2.5, 97.5])
            return Estimate(value, float(low), float(high), images)
        reach = _reach_with_seeds(statistic, arrays, seeds)
    return Estimate(value, value - reach, value + reach, images)


def _resampled(statistic: Callable[..., Any], arrays: Sequence[np.ndarray], count: int) -> np.ndarray:
    """Every call draws the same resamples of the images."""

    def of_rows(rows: np.ndarray) -> float:
        return statistic(*(array.take(rows, -1) for array in arrays))

    options = {"n_resamples": count, "method": "percentile", "vectorized": False, "rng": 0}
    return stats.bootstrap([np.arange(arrays[0].shape[-1])], of_rows, **options).bootstrap_distribution


def _reach_with_seeds(statistic: Callable[..., Any], arrays: Sequence[np.ndarray], seeds: int) -> float:
    """Half the width of a t-interval for seeds that share their images, with Satterthwaite's degrees of freedom."""
    alone = [[array.take([seed], -2) for array in arrays] for seed in range(seeds)]
    alone = [each for each in alone if np.isfinite(statistic(*each))]  # a seed may have no case
    seeds = len(alone)
    if seeds < 2:
        return np.nan
    from_images = _resampled(statistic, arrays, RESAMPLES).var(ddof=1)
    from_seeds = np.var([statistic(*each) for each in alone], ddof=1) / seeds
    # Seeds also differ by their luck on single images, which both of those variances count.
    by_seed = np.array([_resampled(statistic, each, RESAMPLES_BY_SEED) for each in alone])
    from_both = np.nansum(np.nanvar(by_seed - by_seed.mean(0), axis=1, ddof=1)) / (seeds * (seeds - 1))
    variance = from_images + np.maximum(from_seeds - from_both, 0)
    freedom = seeds - 1.0
    if seeds > 2:  # the one difference between two seeds is too rough a guide to how little they matter
        freedom *= max(variance / from_seeds, 1) ** 2 if from_seeds else np.inf
    return float(stats.t.ppf(0.975, freedom) * np.sqrt(variance))


def by_seed(frame: pd.DataFrame, values: pd.Series) -> np.ndarray:
    """`values` as an array of (groups, seeds, images). Each seed's groups keep the order that they have in `frame`."""
    seeds = frame.seed if "seed" in frame else np.zeros(len(frame))
    return np.stack([part.to_numpy().reshape(-1, frame.image.nunique()) for _, part in values.groupby(seeds)], 1)


def mean_percent(values: np.ndarray) -> float:
    """The mean of `values` from 0 to 1, in percent."""
    return 100 * values.mean()


def percent_below(limit: float) -> Callable[[np.ndarray], float]:
    """A statistic: the percentage below `limit` of those values that are not missing."""
    return lambda values: 100 * (values < limit).sum() / np.isfinite(values).sum()


def difference(
    statistic: Callable[[np.ndarray], float], column: str, first: pd.DataFrame, second: pd.DataFrame
) -> Estimate:
    """The `statistic` of a `column` in the rows `first`, minus the same in the rows `second`.

    Both are gathered rows of the same images and seeds, which are resampled together. n counts the rarer side's images.
    """
    if first.empty or second.empty:
        raise InputError(f"One side of a difference in {column} has no rows; check the labels that select them.")
    arrays = [by_seed(rows, rows[column]) for rows in (first, second)]
    if arrays[0].shape[1:] != arrays[1].shape[1:]:
        raise InputError(
            f"The two sides of a difference in {column} are not paired; give both the same images and seeds."
        )
    estimate = bootstrap(lambda a, b: statistic(a) - statistic(b), *arrays)
    return estimate._replace(n=min(rows.image[rows[column].notna()].nunique() for rows in (first, second)))


def over_seeds(values: ArrayLike, within: tuple[float, float] = (-np.inf, np.inf)) -> Estimate:
    """The mean of one value for each seed, with Student's interval, which is cut to lie `within` what is possible.

    Seeds without a value are left out of it, and of n.
    """
    found = np.asarray(values, float)
    found = found[np.isfinite(found)]
    if len(found) < 2:
        return Estimate(float(found[0]) if len(found) else np.nan, np.nan, np.nan, len(found))
    mean, reach = float(found.mean()), float(stats.t.ppf(0.975, len(found) - 1) * stats.sem(found))
    return Estimate(mean, max(mean - reach, within[0]), min(mean + reach, within[1]), len(found))
