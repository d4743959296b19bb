"""Paper B's rules."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from advlib.attackability import KINDS, best_f1
from advlib.experiments.claims import Claim, Condition
from advlib.experiments.intervals import Estimate, bootstrap, by_seed


def _beats_confidence(kind: str, universal: np.ndarray, scores: pd.DataFrame) -> list[Condition]:
    def advantage(labels: np.ndarray, deep: np.ndarray, baseline: np.ndarray) -> float:
        return best_f1(labels, deep) - best_f1(labels, baseline)

    estimates = {
        name: bootstrap(advantage, universal, scores["deep"].to_numpy(), scores[name].to_numpy())
        for name in ("conf-s", "conf-u")
    }
    return [Condition(f"best F1, {kind}: deep − {name}", each, above=0) for name, each in estimates.items()]


def detector_beats_confidence(kind: str, universal: np.ndarray, scores: pd.DataFrame) -> Claim:
    statement = f"The deep detector beats confidence on universally {kind} samples."
    return Claim({"attackable": "B1", "robust": "B2"}[kind], statement, _beats_confidence(kind, universal, scores))


def attacks_rank_alike(correlations: Mapping[tuple[str, str], Estimate]) -> Claim:
    conditions = [
        Condition(f"Spearman, FGSM with {attack} on {model}", estimate, above=0.8)
        for (attack, model), estimate in correlations.items()
    ]
    return Claim("B3", "Attacks rank samples alike.", conditions)


def detectors_transfer(universal: Mapping[str, np.ndarray], scores: Mapping[str, pd.DataFrame]) -> Claim:
    conditions = [each for kind in KINDS for each in _beats_confidence(kind, universal[kind], scores[kind])]
    return Claim("B4", "The same detectors win when the test labels come from PGD.", conditions)


def detector_picks_best(trials: pd.DataFrame) -> Claim:
    def outcomes(ranking: str) -> np.ndarray:
        """1 if fooled, 0 if not, and NaN for an image that was misclassified anyway."""
        rows = trials[(trials.ranking == ranking) & trials.fraction.between(0, 1, inclusive="neither")]
        return by_seed(rows, rows.fooled.astype(float).where(rows.correct))

    def difference(ours: np.ndarray, theirs: np.ndarray) -> float:
        return 100 * (np.nanmean(ours, -1) - np.nanmean(theirs, -1)).mean()

    conditions = [
        Condition(
            f"% fooled: detector − {other}", bootstrap(difference, outcomes("detector"), outcomes(other)), below=0
        )
        for other in ("entropy", "random")
    ]
    return Claim("B5", "The detector picks the best samples for adversarial training.", conditions)
