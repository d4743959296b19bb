"""Accuracy under the strongest attack, as a job."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from advlib._engine.seeds import mix_seeds
from advlib.checks import check_sizes
from advlib.experiments.jobs.attack import Norm
from advlib.experiments.jobs.common import Data, Network, Table, passes
from advlib.experiments.jobs.costs import GRADIENT, SEARCH_GRADIENTS
from advlib.robustness import robust_accuracy
from advlib.settings import NonNegative
from advlib.store import Cost, Result, Work
from advlib.units import as_budget


@dataclass(frozen=True)
class Robustness(Table):
    """Each image's "label", and the `model`'s "prediction" after `robust_accuracy`'s attack on `data`.

    The attack stays within `eps` in `norm`, and `seed` fixes its restarts. "gradient_free" is as in that function.
    """

    model: Network
    data: Data
    eps: NonNegative
    norm: Norm
    seed: int
    version: ClassVar[int] = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_sizes(self.eps, 1, "eps", per_pixel=self.norm == "linf")

    def compute(self, work: Work) -> Result:
        model, (images, labels, _) = work.get(self.model), work.get(self.data)

        def attack(span: slice) -> Result:
            seed = mix_seeds(self.seed, span.start)
            curve = robust_accuracy(model, images[span], labels[span], eps=self.eps, norm=self.norm, seed=seed)
            prediction = curve.result.predictions.where(curve.result.distance <= self.eps, labels[span])
            return {"prediction": prediction, "gradient_free": curve.gradient_free}

        return {"label": labels, **work.in_chunks(len(images), attack)}

    def in_words(self) -> str:
        budget = as_budget(self.eps, self.norm)
        return f"robust accuracy at ε = {budget} of {self.model.in_words()} on {self.data.in_words()}"

    def estimate_cost(self, device: torch.device) -> Cost | None:
        return passes(self.model, self.data, GRADIENT * SEARCH_GRADIENTS["auto"], device)
