"""Per-image losses that have cross-entropy's direction and do not saturate."""

import torch
import torch.nn.functional as F
from torch import Tensor


def pick(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.gather(1, labels[:, None])[:, 0]


def without(logits: Tensor, labels: Tensor, fill: float = -torch.inf) -> Tensor:
    return logits.scatter(1, labels[:, None], fill)


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The label's logit minus its best rival's."""
    return pick(logits, labels) - without(logits, labels).amax(1)


def log_odds_against(logits: Tensor, labels: Tensor) -> Tensor:
    """log((1 - p) / p) for the label. Cross-entropy is its softplus, and in float32 goes flat beyond a gap of 17."""
    return without(logits, labels).logsumexp(1) - pick(logits, labels)


def log_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    odds = log_odds_against(logits, labels)
    return torch.where(odds < -15, odds, F.softplus(odds.clamp_min(-15)).log())


def ensemble_adjusted(logits: Tensor, targets: Tensor, ensemble_log_probabilities: Tensor, sources: Tensor) -> Tensor:
    """The log of paper A's Eq 6, CE(model, target) + CE(ensemble, source). The log leaves its direction as it is."""
    return torch.logaddexp(log_cross_entropy(logits, targets), log_cross_entropy(ensemble_log_probabilities, sources))
