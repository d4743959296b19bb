"""Comparing bugs with feature samples at equal logit margin, since a sample's margin decides much of how it behaves."""

import numpy as np
import pandas as pd

from advlib.intervals import Estimate, bootstrap, by_seed

FEATURE_ABOVE = 0.5  # of JS_Δ
BINS = 10


def at_equal_margin(samples: pd.DataFrame, bug_below: float = 0.1) -> pd.DataFrame:
    """The gathered `samples` with a "kind", "bug" or "feature", and a "bin" of "margin", where those overlap.

    The range of margins that both kinds reach is cut into bins of equally many samples. "bin" is missing for any other
    sample, and where a bin holds only one kind.
    """
    kind = np.select([samples.js_delta < bug_below, samples.js_delta > FEATURE_ABOVE], ["bug", "feature"], "other")
    rows = samples.assign(kind=kind, bin=np.nan)
    ranges = rows.groupby("kind").margin.agg(["min", "max"]).reindex(["bug", "feature"])
    low, high = ranges["min"].max(skipna=False), ranges["max"].min(skipna=False)
    shared = rows[(rows.kind != "other") & rows.margin.between(low, high)]
    bins = (BINS * (shared.margin.rank(method="min") - 1)) // len(shared)
    rows["bin"] = bins.where(shared.kind.groupby(bins).transform("nunique") == 2)
    return rows


def overlap_counts(rows: pd.DataFrame) -> dict[str, int]:
    """How many images of each kind the bins of `at_equal_margin`'s `rows` hold."""
    return {kind: rows.image[(rows.kind == kind) & rows.bin.notna()].nunique() for kind in ("bug", "feature")}


def gap_within_bins(rows: pd.DataFrame, column: str) -> Estimate:
    """The mean of a `column` for bugs minus that for feature samples, within the bins of `at_equal_margin`'s `rows`."""
    arrays = [by_seed(rows, values) for values in (rows[column], rows.kind == "bug", rows.margin, rows.bin)]
    return bootstrap(_slope_within_bins, *arrays)._replace(n=min(overlap_counts(rows).values()))


def _slope_within_bins(values: np.ndarray, is_bug: np.ndarray, margins: np.ndarray, bins: np.ndarray) -> float:
    """Least squares with a straight line in the margin for each bin, since the kinds' margins differ within one too."""
    used = np.isfinite(bins)
    values, is_bug, margins, bins = values[used], is_bug[used], margins[used], bins[used].astype(int)

    def bin_mean(column: np.ndarray) -> np.ndarray:
        return (np.bincount(bins, column) / np.bincount(bins))[bins]

    is_bug, margins = is_bug - bin_mean(is_bug), margins - bin_mean(margins)
    unexplained = is_bug - margins * bin_mean(is_bug * margins) / (bin_mean(margins**2) + 1e-12)
    return (unexplained @ values) / (unexplained @ unexplained)
