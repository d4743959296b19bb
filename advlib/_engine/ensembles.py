"""Several models that answer as one, by the mean of their probabilities."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from advlib._engine.inference import logits
from advlib.errors import InputError


def check_members(members: Sequence[nn.Module], name: str) -> list[nn.Module]:
    if isinstance(members, nn.Module) and not isinstance(members, nn.ModuleList):
        raise InputError(f"{name} is a single module; pass a list of models.")
    members = list(members)
    if not members:
        raise InputError(f"{name} is empty; pass at least one model.")
    return members


def log_mean_softmax(member_logits: Sequence[Tensor]) -> Tensor:
    """The log of an ensemble's output, which is the mean of its members' probabilities."""
    classes = {each.shape[1] for each in member_logits}
    if len(classes) > 1:
        raise InputError(f"The models have {sorted(classes)} classes; use models that were trained for the same task.")
    return torch.stack([each.log_softmax(1) for each in member_logits]).logsumexp(0) - math.log(len(member_logits))


def ensemble_logits(members: Sequence[nn.Module], images: Tensor, batch_size: int | None = None) -> list[Tensor]:
    """Each member's, in float64 on the CPU."""
    return [logits(member, images, batch_size=batch_size).cpu().double() for member in members]


def mean_softmax(member_logits: Sequence[Tensor], temperature: float = 1) -> Tensor:
    return log_mean_softmax([each / temperature for each in member_logits]).exp()
