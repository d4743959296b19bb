"""Paper A's jobs for the data sets that it derives from a network."""

from dataclasses import dataclass

import torch

from advlib._engine.inference import features
from advlib.attacks.descent import length
from advlib.attacks.feature_matching import match_features
from advlib.attacks.task import random_other_classes
from advlib.experiments.jobs.attack import Attack, check_has_images, check_targeted
from advlib.experiments.jobs.common import Data, Network, Table, passes
from advlib.experiments.jobs.costs import GRADIENT, TRIFLE, Shape
from advlib.settings import Count, NonNegative
from advlib.store import Cost, Result, Work


@dataclass(frozen=True)
class Relabelled(Data):
    """Every sample of an `attack`, fooled or not, under its target's label: D_rand, D_det and their ⊥ forms."""

    attack: Attack

    def __post_init__(self) -> None:
        super().__post_init__()
        check_has_images(self.attack, self)
        check_targeted(self.attack, self)

    def compute(self, work: Work) -> Result:
        classes, attack = work.get(self.attack.data).classes, work.get(self.attack)
        return {"images": attack["images"], "labels": attack["target"], "classes": classes}

    def in_words(self) -> str:
        return f"the relabelled samples of {self.attack.in_words()}"

    def estimate_shape(self) -> Shape | None:
        return self.attack.data.estimate_shape()

    def estimate_cost(self, device: torch.device) -> Cost | None:
        shape = self.estimate_shape()
        return Cost(0.5, 4 * shape.values) if shape else None


@dataclass(frozen=True)
class Matched(Data):
    """Eq 3 with the first `limit` images of `data` as targets: D_NR, D_R or D_R′, depending on the `model`.

    Each starts from another image, which `seed` chooses, and takes `steps` steps of L2 length `step_size`.
    """

    model: Network
    data: Data
    steps: Count
    step_size: NonNegative
    seed: int
    limit: Count | None = None

    def source_rows(self, count: int) -> torch.Tensor:
        """For each target, the row of the other image that it starts from."""
        return random_other_classes(torch.arange(count), count, self.seed)

    def compute(self, work: Work) -> Result:
        model, (images, labels, classes) = work.get(self.model), work.get(self.data)
        starts, labels = self.source_rows(len(images)), labels[: self.limit]

        def match(span: slice) -> Result:
            sources, targets = images[starts[span]], images[span]
            return {"images": match_features(model, sources, targets, steps=self.steps, step_size=self.step_size)}

        return {**work.in_chunks(len(labels), match), "labels": labels, "classes": classes}

    def in_words(self) -> str:
        return f"images matched through {self.model.in_words()}"

    def estimate_shape(self) -> Shape | None:
        shape = self.data.estimate_shape()
        return shape.limited(self.limit) if shape else None

    def estimate_cost(self, device: torch.device) -> Cost | None:
        return passes(self.model, self, GRADIENT * self.steps, device, keeps_images=True)


@dataclass(frozen=True)
class Resemblance(Table):
    """How far the first `limit` `matched` images lie from sources and targets, in pixels and features (Figure 6)."""

    matched: Matched
    limit: Count

    def compute(self, work: Work) -> Result:
        model, originals = work.get(self.matched.model), work.get(self.matched.data).images
        results = work.get(self.matched).images[: self.limit]
        rows = self.matched.source_rows(len(originals))[: len(results)]
        sources, targets = originals[rows], originals[: len(results)]
        goal = features(model, targets)
        return {
            "source_row": rows,
            "to_source": length(results - sources, "l2"),
            "to_target": length(results - targets, "l2"),
            "feature_gap_before": length(features(model, sources) - goal, "l2"),
            "feature_gap_after": length(features(model, results) - goal, "l2"),
        }

    def in_words(self) -> str:
        return f"resemblance of {self.matched.in_words()}"

    def estimate_cost(self, device: torch.device) -> Cost | None:
        return TRIFLE
