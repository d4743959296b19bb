"""Each kind of interval, on simulated experiments with a known truth, which it should cover 95% of the time."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from advlib import intervals
from advlib.attackability import best_f1
from advlib.experiments.margins import at_equal_margin, gap_within_bins
from advlib.intervals import bootstrap, over_seeds, paired_percent, percent, percent_below
from advlib.tables import f1_advantage, spearman

pytestmark = pytest.mark.slow
TRIALS = 300  # a coverage is then known to ±2.5 points


@pytest.fixture(autouse=True)
def fewer_resamples(monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 200)
    monkeypatch.setattr(intervals, "RESAMPLES_BY_SEED", 40)


def coverage(experiment, truth):
    random = np.random.default_rng(0)
    estimates = [experiment(random) for _ in range(TRIALS)]
    covered = np.mean([each.low <= truth <= each.high for each in estimates])
    print(f"coverage {covered:.1%}")
    return covered


def is_about_95(share):
    return 0.91 <= share <= 0.985


@pytest.mark.parametrize(("share", "n"), [(0.5, 30), (0.05, 300)])
def test_a_share(share, n):
    assert is_about_95(coverage(lambda random: percent(random.random(n) < share), 100 * share))


def test_a_paired_difference_of_shares():
    def experiment(random):
        luck = random.random(100)
        return paired_percent(luck < 0.55, (luck > 0.03) & (luck < 0.5))

    assert is_about_95(coverage(experiment, 8))


def test_a_mean_over_three_seeds():
    assert is_about_95(coverage(lambda random: over_seeds(random.normal(size=3)), 0))


def bug_share(seeds, seed_spread):
    """Images differ, seeds differ, and each seed has its own luck on each image. A third do not change."""

    def experiment(random):
        values = (
            random.normal(size=300) + seed_spread * random.normal(size=(seeds, 1)) + random.normal(size=(seeds, 300))
        )
        return bootstrap(percent_below(-1), np.where(random.random(values.shape) < 2 / 3, values, np.nan))

    return coverage(experiment, 100 * norm.cdf(-1 / np.sqrt(2 + seed_spread**2)))


@pytest.mark.parametrize(("seeds", "seed_spread"), [(1, 0), (3, 0), (3, 0.15), (3, 0.5), (5, 0), (5, 0.15), (5, 0.5)])
def test_images_and_seeds_together(seeds, seed_spread):
    assert is_about_95(bug_share(seeds, seed_spread))


def test_two_seeds_err_on_the_wide_side():
    assert bug_share(2, 0.5) >= 0.95


def test_a_ratio_of_means():
    def experiment(random):
        sizes = random.lognormal(0, 0.6, 150) * random.lognormal(0, 0.3, (2, 150))
        return bootstrap(lambda first, second: first.mean() / second.mean(), 2 * sizes[0], sizes[1])

    assert is_about_95(coverage(experiment, 2))


def test_a_rank_correlation():
    def experiment(random):
        return bootstrap(spearman, *random.multivariate_normal([0, 0], [[1, 0.85], [0.85, 1]], 120).T)

    assert is_about_95(coverage(experiment, 6 / np.pi * np.arcsin(0.85 / 2)))


@pytest.mark.parametrize("prevalence", [0.3, 0.03])
def test_a_gap_in_best_f1(prevalence):
    def draw(random, n):
        labels, shared = random.random(n) < prevalence, random.normal(size=n)
        return labels, *(lead * labels + shared + 0.7 * random.normal(size=n) for lead in (2.5, 2))

    labels, ours, theirs = draw(np.random.default_rng(1), 1_000_000)
    truth = best_f1(labels, ours) - best_f1(labels, theirs)
    assert 0.91 <= coverage(lambda random: f1_advantage(*draw(random, 1000)), truth) <= 0.995  # wide with 30 positives


def test_a_gap_at_equal_margin():
    """Bugs have lower margins, and the drop grows with the margin."""

    def experiment(random):
        is_bug = random.random(300) < 0.4
        margin = random.normal(size=300) - is_bug
        drop = 0.5 * margin + 0.3 * is_bug + random.normal(size=300)
        rows = pd.DataFrame({"image": range(300), "js_delta": 1.0 - is_bug, "margin": margin, "drop": drop})
        return gap_within_bins(at_equal_margin(rows), "drop")

    assert is_about_95(coverage(experiment, 0.3))
