"""Finding, for each image, the size at which a family of perturbations starts to succeed."""

from collections.abc import Callable

import torch
from torch import Tensor

from advlib.attacks.descent import per_image

TOLERANCE = 0.004  # a bracket is closed when it is this narrow, relative to its upper end
INTERPOLATIONS, MAX_PROBES = 5, 35  # after the former, halving takes over

Probe = Callable[[Tensor, Tensor], Tensor]  # (indices into the batch, one size each) -> candidate images


def ray(images: Tensor, direction: Tensor) -> Probe:
    direction = direction.contiguous()
    return lambda which, size: (
        images.index_select(0, which).addcmul_(direction.index_select(0, which), per_image(size)).clamp_(0, 1)
    )


class Bracket:
    """A size that fails and one that succeeds (infinity until there is one), with the attack's lead at each."""

    def __init__(self, probe: Probe, offer: Callable[..., Tensor], low: Tensor, low_lead: Tensor | None = None) -> None:
        self.probe, self.offer = probe, offer
        self._sizes = torch.stack([low, torch.full_like(low, torch.inf)])
        self._leads = torch.full_like(self._sizes, torch.nan)
        (self.low, self.high), (self.low_lead, self.high_lead) = self._sizes, self._leads
        if low_lead is not None:
            self.low_lead[:] = low_lead

    def test(self, wanted: Tensor, sizes: Tensor) -> bool:
        """Probe the images in the mask `wanted`, and move one end of each bracket. False if there are none."""
        which = wanted.nonzero()[:, 0]
        if not len(which):
            return False
        lead = self.offer(self.probe(which, sizes[which]), which=which)
        end = (lead > 0).long()
        # Anderson and Björck's weight on the end that stays, without which a curved lead would never move it.
        weight = (1 - lead / self._leads[end, which]).nan_to_num(1)
        self._leads[1 - end, which] *= weight.where(weight > 0, 0.5)
        self._sizes[end, which], self._leads[end, which] = sizes[which], lead
        return True

    def close(self) -> None:
        """Interpolate the leads, and aim just past the crossing, so that the end that is further from it moves."""
        for attempt in range(MAX_PROBES):
            width = self.high - self.low
            sizes = self.low + width / 2
            if attempt < INTERPOLATIONS:
                share = (self.low_lead / (self.low_lead - self.high_lead)).nan_to_num(0.5).clamp(0, 1)
                sizes = (self.low + share * width) * (1 + torch.where(share < 0.5, 0.3, -0.5) * TOLERANCE)
            if not self.test(width > TOLERANCE * self.high, sizes):
                break
