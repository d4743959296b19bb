"""Paper B's jobs: minimum distances, the thresholds and detectors made from them, and active training."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch

from advlib._engine.inference import logits
from advlib._engine.seeds import mix_seeds, seeded_order
from advlib.attackability import flags, quantile_threshold
from advlib.attacks.fixed_budget import pgd
from advlib.attacks.min_perturbation import min_perturbation
from advlib.attacks.penalty import carlini_wagner, lbfgs
from advlib.attacks.saliency import jsma
from advlib.detectors import Detector, confidence
from advlib.experiments.jobs.common import Data, Fit, Predictions, Table
from advlib.store import Job, Result, Store, Work
from advlib.training import Recipe, train

OWN_NORM_ATTACKS: dict[str, Any] = {"carlini_wagner": carlini_wagner, "lbfgs": lbfgs, "jsma": jsma}


@dataclass(frozen=True)
class Distances(Table):
    """The smallest perturbation that changes each prediction (Eq 5), or infinity."""

    model: Fit
    data: Data
    method: str  # one of min_perturbation's, or of OWN_NORM_ATTACKS
    options: tuple[tuple[str, float], ...]  # the attack's keywords

    def compute(self, work: Work) -> Result:
        model, images, options = work.get(self.model), work.get(self.data).images, dict(self.options)

        def search(span: slice) -> Result:
            attack = OWN_NORM_ATTACKS.get(self.method, partial(min_perturbation, method=self.method))
            seed = {"seed": mix_seeds(int(options["seed"]), span.start)} if "seed" in options else {}
            return {"distance": attack(model, images[span], **options | seed).distance}

        return work.in_chunks(len(images), search)


def _stacked(work: Work, distances: tuple[Distances, ...]) -> torch.Tensor:
    return torch.stack([torch.tensor(work.get(each).distance.to_numpy()) for each in distances])


@dataclass(frozen=True)
class Threshold(Job):
    """ε_a or ε_r: a fixed budget, or else a quantile of the pooled distances, capped at the ceiling."""

    eps: float | None = None
    quantile: float = 0.5
    distances: tuple[Distances, ...] = ()
    ceiling: float = 1

    def compute(self, work: Work) -> Result:
        return {"eps": self.eps or quantile_threshold(_stacked(work, self.distances), self.quantile, self.ceiling)}

    def open(self, result: Result, store: Store) -> float:
        return result["eps"]


@dataclass(frozen=True)
class FitDetector(Job):
    """A deep detector, trained on the models and images whose distances it is given."""

    distances: tuple[Distances, ...]
    kind: str
    threshold: Threshold
    recipe: Recipe
    seed: int

    def compute(self, work: Work) -> Result:
        labels = flags(_stacked(work, self.distances), self.kind, work.get(self.threshold))
        detector = Detector([work.get(each.model) for each in self.distances])
        images = work.get(self.distances[0].data).images
        return detector.fit(images, labels, seed=self.seed, **self.recipe.model_dump()).state()

    def open(self, result: Result, store: Store) -> Detector:
        return Detector.from_state(result, [store.get(each.model) for each in self.distances])


@dataclass(frozen=True)
class Scores(Table):
    """The three detectors' scores. Higher means more likely to be of the detector's kind."""

    detector: FitDetector
    target: Fit
    data: Data

    def compute(self, work: Work) -> Result:
        detector, images = work.get(self.detector), work.get(self.data).images
        sign = -1 if self.detector.kind == "attackable" else 1
        return {
            "conf-s": sign * confidence([work.get(self.target)], images),
            "conf-u": sign * confidence(detector.models, images),
            "deep": detector.score(images),
        }


@dataclass(frozen=True)
class Ranking(Job):
    """The images' rows, with the most useful for adversarial training first."""

    by: Literal["random", "entropy", "detector"]
    predictions: Predictions
    detector: FitDetector | None = None
    seed: int = 0

    def compute(self, work: Work) -> Result:
        entropy = torch.tensor(work.get(self.predictions).entropy.to_numpy())
        if self.by == "random":
            return {"rows": seeded_order(len(entropy), self.seed)}
        images = work.get(self.predictions.data).images
        scores = work.get(self.detector).score(images) if self.detector else entropy
        return {"rows": scores.argsort(descending=True, stable=True)}


@dataclass(frozen=True)
class AttackedOnce(Data):
    """Untargeted PGD samples under their true labels."""

    model: Fit
    data: Data
    eps: float
    steps: int
    seed: int

    def compute(self, work: Work) -> Result:
        images, labels, classes = work.get(self.data)
        result = pgd(work.get(self.model), images, labels, eps=self.eps, steps=self.steps, seed=self.seed)
        return {"images": result.images, "labels": labels, "classes": classes}


@dataclass(frozen=True)
class ActiveTraining(Table):
    """Fine-tune on the top `fraction` of the samples, then attack the test images afresh (Figure 3)."""

    samples: AttackedOnce
    fraction: float
    ranking: Ranking | None  # none is needed to take no samples, or all
    recipe: Recipe
    test: Data

    def compute(self, work: Work) -> Result:
        made, (images, labels, _) = self.samples, work.get(self.samples)
        model = work.get(made.model)
        rows = work.get(self.ranking)["rows"] if self.ranking else torch.arange(len(images))
        if len(rows := rows[: round(self.fraction * len(rows))].sort().values):
            train(model, images[rows], labels[rows], seed=made.seed, **self.recipe.model_dump())
        images, labels, _ = work.get(self.test)
        correct = logits(model, images).argmax(1) == labels
        fooled = correct.clone()
        attack = pgd(model, images[correct], labels[correct], eps=made.eps, steps=made.steps, seed=made.seed)
        fooled[correct] = attack.success
        return {"correct": correct, "fooled": fooled}
