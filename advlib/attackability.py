"""Paper B's labels: which images are attackable or robust, for one model and across models."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from advlib.checks import as_tensor, check_sizes
from advlib.errors import InputError, unknown

KINDS = ["attackable", "robust"]
SETTINGS = ["all", "uni", "spec", "vspec"]


def flags(distances: Tensor, kind: str, threshold: float) -> Tensor:
    """Attackable below the threshold, or robust above it. An image that was never flipped is always robust."""
    if kind not in KINDS:
        raise unknown("kind", kind, KINDS)
    distances, limit = as_tensor(distances, "distances"), check_sizes(threshold, 1, "threshold").item()
    if not (distances >= 0).all():
        raise InputError("The distances include NaN or negative values; mark a failed attack with infinity.")
    return distances < limit if kind == "attackable" else distances > limit


def setting_labels(seen: Tensor, target: Tensor, *, kind: str, threshold: float) -> dict[str, Tensor]:
    """Eq 12 to 15: which images are of this `kind`, "attackable" or "robust", in each of the four settings.

    `seen` (models × images) and `target` (images) are minimum distances, and `threshold` is ε_a or ε_r.
    """
    seen, target = flags(seen, kind, threshold), flags(target, kind, threshold)
    if seen.ndim != 2 or not len(seen) or seen.shape[1:] != target.shape:
        shapes = f"{tuple(seen.shape)} and {tuple(target.shape)}"
        raise InputError(f"seen and target have shapes {shapes}; give (models, images) and (images,).")
    return {"all": target, "uni": target & seen.all(0), "spec": target & ~seen.all(0), "vspec": target & ~seen.any(0)}


def quantile_threshold(distances: Tensor, quantile: float, ceiling: float) -> float:
    """A quantile of the pooled distances, in which failures count as the search's ceiling."""
    return torch.quantile(distances.double().clamp_max(ceiling), quantile).item()


class Curve(NamedTuple):
    precision: np.ndarray
    recall: np.ndarray


def precision_recall(labels: np.ndarray, scores: np.ndarray) -> Curve:
    """One point for each distinct score, from the strictest threshold to flagging everything. Needs a positive."""
    order = np.argsort(-scores)
    flagged = np.append(np.flatnonzero(np.diff(scores[order])), len(scores) - 1) + 1
    hits = np.cumsum(labels[order])[flagged - 1]
    return Curve(hits / flagged, hits / hits[-1])


def best_f1(labels: np.ndarray, scores: np.ndarray) -> float:
    """The highest F1 over all thresholds, or NaN without positives. A bootstrap calls it thousands of times."""
    if not labels.any():
        return np.nan
    precision, recall = precision_recall(labels, scores)
    return float(np.max(2 * precision * recall / np.maximum(precision + recall, 1e-300)))
