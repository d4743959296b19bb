"""Paper B's jobs for active adversarial training."""

from dataclasses import dataclass
from typing import Literal

import torch

from advlib._engine.inference import logits
from advlib._engine.seeds import seeded_order
from advlib.attacks.fixed_budget import pgd
from advlib.errors import InputError
from advlib.experiments.jobs.common import Data, Network, Predictions, Table, passes
from advlib.experiments.jobs.costs import GRADIENT, TRIFLE, Shape
from advlib.experiments.jobs.detection import FitDetector
from advlib.settings import Budget, Count, Proportion
from advlib.store import Cost, Job, Result, Work
from advlib.training import Recipe, train
from advlib.units import in_255ths


@dataclass(frozen=True)
class Ranking(Job):
    """The "rows" of the images behind `predictions`, with the most useful for adversarial training first.

    They are ranked `by` chance from `seed`, by entropy, or by a `detector`.
    """

    by: Literal["random", "entropy", "detector"]
    predictions: Predictions
    detector: FitDetector | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.by == "detector") != (self.detector is not None):
            raise InputError("A Ranking takes a detector exactly if it is by 'detector'; change one of the two.")

    def compute(self, work: Work) -> Result:
        entropy = torch.tensor(work.get(self.predictions).entropy.to_numpy())
        if self.by == "random":
            return {"rows": seeded_order(len(entropy), self.seed)}
        images = work.get(self.predictions.data).images
        scores = work.get(self.detector).score(images) if self.detector else entropy
        return {"rows": scores.argsort(descending=True, stable=True)}

    def in_words(self) -> str:
        return f"{self.by} ranking of {self.predictions.data.in_words()}"

    def estimate_cost(self, device: torch.device) -> Cost | None:
        return TRIFLE


@dataclass(frozen=True)
class AttackedOnce(Data):
    """`data` after `steps` of untargeted PGD within `eps` on the `model`, from `seed`, under its true labels."""

    model: Network
    data: Data
    eps: Budget
    steps: Count
    seed: int

    def compute(self, work: Work) -> Result:
        images, labels, classes = work.get(self.data)
        result = pgd(work.get(self.model), images, labels, eps=self.eps, steps=self.steps, seed=self.seed)
        return {"images": result.images, "labels": labels, "classes": classes}

    def in_words(self) -> str:
        return f"{self.data.in_words()}, attacked at ε = {in_255ths(self.eps)} against {self.model.in_words()}"

    def estimate_shape(self) -> Shape | None:
        return self.data.estimate_shape()

    def estimate_cost(self, device: torch.device) -> Cost | None:
        return passes(self.model, self.data, GRADIENT * self.steps, device, keeps_images=True)


@dataclass(frozen=True)
class ActiveTraining(Table):
    """Fine-tune by `recipe` on the top `fraction` of the `samples`, then attack the `test` images afresh (Figure 3).

    Each test image is "correct" or not, and "fooled" or not. No `ranking` is needed to take no samples, or all.
    """

    samples: AttackedOnce
    fraction: Proportion
    ranking: Ranking | None
    recipe: Recipe
    test: Data

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ranking is None and 0 < self.fraction < 1:
            raise InputError("Training on a part of the samples needs a ranking, to say which part; give one.")
        if self.ranking and self.ranking.predictions.data != self.samples.data:
            raise InputError("The ranking and the samples are of different images; give both the same data.")

    def compute(self, work: Work) -> Result:
        made, (images, labels, _) = self.samples, work.get(self.samples)
        model = work.get(made.model)
        rows = work.get(self.ranking)["rows"] if self.ranking else torch.arange(len(images))
        rows = rows[: round(self.fraction * len(rows))].sort().values
        if len(rows):
            train(model, images[rows], labels[rows], seed=made.seed, **dict(self.recipe))
        images, labels, _ = work.get(self.test)
        correct = logits(model, images).argmax(1) == labels
        fooled = correct.clone()
        attack = pgd(model, images[correct], labels[correct], eps=made.eps, steps=made.steps, seed=made.seed)
        fooled[correct] = attack.success
        return {"correct": correct, "fooled": fooled}

    def in_words(self) -> str:
        order = f", by {self.ranking.by}," if self.ranking else ""
        return f"fine-tuning on {self.fraction:.0%}{order} of {self.samples.in_words()}"

    def estimate_cost(self, device: torch.device) -> Cost | None:
        tuning = passes(self.samples.model, self.samples, self.fraction * self.recipe.epochs, device)
        testing = passes(self.samples.model, self.test, GRADIENT * self.samples.steps, device)
        return Cost(tuning.seconds + testing.seconds, testing.bytes) if tuning and testing else None
