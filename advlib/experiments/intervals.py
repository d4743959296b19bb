"""95% intervals: Wilson's for a share, and a paired bootstrap for everything else."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

RESAMPLES = 1000


class Estimate(NamedTuple):
    value: float
    low: float
    high: float
    n: int

    def columns(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def percent(hits: ArrayLike) -> Estimate:
    """The share of true values. A share of nothing is missing."""
    if not (n := np.size(hits)):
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
