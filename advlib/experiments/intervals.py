"""95% intervals: Wilson's for a share, Student's for a mean over seeds, and a paired bootstrap for everything else."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from advlib.errors import InputError

RESAMPLES = 1000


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


def bootstrap(statistic: Callable[..., Any], *arrays: np.ndarray) -> Estimate:
    """Resample the arrays together: images on the last axis and, if there is one, seeds on the axis before it.

    Where a resample leaves the statistic undefined there are too few cases, and the interval is missing.
    """
    images = arrays[0].shape[-1]
    seeds = arrays[0].shape[-2] if arrays[0].ndim > 1 else 1

    def resampled(image_rows: np.ndarray, seed_rows: np.ndarray | None = None) -> float:
        picked = arrays if seed_rows is None else [array.take(seed_rows, -2) for array in arrays]
        return statistic(*(array.take(image_rows, -1) for array in picked))

    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        value, low, high = float(statistic(*arrays)), np.nan, np.nan
        if images > 1 and not np.isnan(value):
            axes = [np.arange(size) for size in (images, seeds) if size > 1]
            options = {"n_resamples": RESAMPLES, "method": "percentile", "vectorized": False, "rng": 0}
            low, high = stats.bootstrap(axes, resampled, **options).confidence_interval
    return Estimate(value, float(low), float(high), images)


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
