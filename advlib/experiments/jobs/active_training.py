"""Paper B's jobs for active adversarial training."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from advlib._engine.inference import logits
from advlib._engine.seeds import seeded_order
from advlib.attacks.fixed_budget import pgd
from advlib.detectors import calibration_split
from advlib.errors import InputError
from advlib.experiments.jobs.common import Data, Network, Table, passes
from advlib.experiments.jobs.costs import GRADIENT, TRIFLE, Shape
from advlib.experiments.jobs.detection import FitDetector
from advlib.experiments.jobs.networks import Predictions
from advlib.intervals import bootstrap
from advlib.settings import Budget, Count, Proportion
from advlib.store import Cost, Job, Result, Work
from advlib.training import Recipe, train
from advlib.training.loop import Diverged
from advlib.units import in_255ths

RATES = (1e-4, 1e-3, 1e-2, 1e-1)  # tried where the given recipe does not help
MOST_ACCURACY_LOST = 10  # points; a network that always gives one answer would withstand any attack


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


def _attacked_afresh(model: nn.Module, images: Tensor, labels: Tensor, like: AttackedOnce) -> dict[str, Tensor]:
    correct = logits(model, images).argmax(1) == labels
    fooled = correct.clone()
    attack = pgd(model, images[correct], labels[correct], eps=like.eps, steps=like.steps, seed=like.seed)
    fooled[correct] = attack.success
    return {"correct": correct, "fooled": fooled}


@dataclass(frozen=True)
class ChosenRecipe(Job):
    """The `recipe`, if fine-tuning by it on four fifths of the `samples` helps against a fresh attack on the rest.

    It helps if the 95% interval of the gain in accuracy under attack is above 0. Otherwise the rate and BatchNorm's
    mode are those with the largest gain. A recipe that diverges, or costs over 10 points of clean accuracy, is passed
    over. It opens as a dict of the chosen "recipe" and a table of the "trials".
    """

    samples: AttackedOnce
    recipe: Recipe

    def _candidates(self) -> list[Recipe]:
        changes = [{"learning_rate": rate, "freeze_batchnorm": frozen} for rate in RATES for frozen in (False, True)]
        return list(dict.fromkeys([self.recipe, *(self.recipe.changed(**each) for each in changes)]))

    def compute(self, work: Work) -> Result:
        made, (attacked, labels, _) = self.samples, work.get(self.samples)
        training, held_out = calibration_split(len(labels), made.seed)
        clean = work.get(made.data).images[held_out]

        def scored(model: nn.Module) -> np.ndarray:
            """Whether each image is right as it is, and under attack, in percent."""
            outcome = _attacked_afresh(model, clean, labels[held_out], made)
            return 100.0 * torch.stack([outcome["correct"], outcome["correct"] & ~outcome["fooled"]]).cpu().numpy()

        before, trials = scored(work.get(made.model)), []
        for recipe in self._candidates():
            try:
                model = train(
                    work.get(made.model), attacked[training], labels[training], seed=made.seed, **dict(recipe)
                )
                change = scored(model) - before
            except Diverged:
                change = np.full_like(before, np.nan)
            gain = bootstrap(np.mean, change[1])
            trials.append([change[0].mean(), *gain])
            if len(trials) == 1 and gain.low > 0 and change[0].mean() >= -MOST_ACCURACY_LOST:
                break
        return {"trials": np.array(trials, float)}

    def open(self, result: Result, work: Work) -> dict[str, Any]:
        recipes = self._candidates()[: len(result["trials"])]
        columns = ["clean accuracy gain %", "gain %", "gain %_low", "gain %_high", "n_images"]
        trials = pd.DataFrame(np.asarray(result["trials"]), columns=columns).astype({"n_images": int})
        trials.insert(0, "learning_rate", [f"{recipe.learning_rate:g}" for recipe in recipes])
        trials.insert(1, "freeze_batchnorm", [recipe.freeze_batchnorm for recipe in recipes])
        gains = trials["gain %"][trials["clean accuracy gain %"] >= -MOST_ACCURACY_LOST]
        best = int(gains.idxmax()) if len(gains) else 0
        return {"recipe": recipes[best], "trials": trials.assign(chosen=trials.index == best)}

    def in_words(self) -> str:
        return f"the recipe for fine-tuning on {self.samples.in_words()}"

    def estimate_cost(self, device: torch.device) -> Cost | None:
        return passes(self.samples.model, self.samples, 3 * self.recipe.epochs, device)


@dataclass(frozen=True)
class ActiveTraining(Table):
    """Fine-tune by `recipe` on the top `fraction` of the `samples`, then attack the `test` images afresh (Figure 3).

    Each test image is "correct" or not, and "fooled" or not. No `ranking` is needed to take no samples, or all.
    """

    samples: AttackedOnce
    fraction: Proportion
    ranking: Ranking | None
    recipe: Recipe | ChosenRecipe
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
            recipe = work.get(self.recipe)["recipe"] if isinstance(self.recipe, ChosenRecipe) else self.recipe
            train(model, images[rows], labels[rows], seed=made.seed, **dict(recipe))
        images, labels, _ = work.get(self.test)
        return _attacked_afresh(model, images, labels, made)

    def in_words(self) -> str:
        order = f", by {self.ranking.by}," if self.ranking else ""
        return f"fine-tuning on {self.fraction:.0%}{order} of {self.samples.in_words()}"

    def estimate_cost(self, device: torch.device) -> Cost | None:
        recipe = self.recipe.recipe if isinstance(self.recipe, ChosenRecipe) else self.recipe
        tuning = passes(self.samples.model, self.samples, self.fraction * recipe.epochs, device)
        testing = passes(self.samples.model, self.test, GRADIENT * self.samples.steps, device)
        return Cost(tuning.seconds + testing.seconds, testing.bytes) if tuning and testing else None
