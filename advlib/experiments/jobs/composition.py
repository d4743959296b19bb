"""Paper A's jobs that ask an ensemble: a sample's JS_Δ, and the distance along the features."""

from dataclasses import dataclass
from typing import Annotated

import pandas as pd
import torch
from pydantic import Field

from advlib._engine.ensembles import ensemble_logits, mean_softmax
from advlib._engine.inference import logits
from advlib.attacks.fmn import fmn
from advlib.experiments.jobs.attack import Attack, Norm, check_apart, check_has_images
from advlib.experiments.jobs.common import Data, Network, Table, passes
from advlib.experiments.jobs.costs import FORWARD, GRADIENT
from advlib.js_delta import JSDelta, fit_temperature, temperature_for
from advlib.settings import Count, Proportion
from advlib.store import Cost, Job, Result, Work

Ensemble = Annotated[tuple[Network, ...], Field(min_length=1)]


@dataclass(frozen=True)
class Calibration(Job):
    """The "temperature" that calibrates an `ensemble` on held-out `data`, with its accuracy and mean confidence.

    Given a `confidence`, it is the temperature that brings the mean confidence to that, or as near as it gets.
    """

    ensemble: Ensemble
    data: Data
    confidence: Proportion | None = None

    def compute(self, work: Work) -> Result:
        images, labels, _ = work.get(self.data)
        outputs, labels = ensemble_logits([work.get(member) for member in self.ensemble], images), labels.cpu()
        if self.confidence is None:
            temperature = fit_temperature(outputs, labels)
        else:
            temperature = temperature_for(outputs, self.confidence)
        before, after = (mean_softmax(outputs, each).max(1) for each in (1, temperature))
        shares = {
            "accuracy": before.indices == labels,
            "confidence_before": before.values,
            "confidence_after": after.values,
        }
        return {"temperature": temperature} | {name: 100 * each.double().mean().item() for name, each in shares.items()}

    def in_words(self) -> str:
        return f"temperature of {len(self.ensemble)} networks like {self.ensemble[0].in_words()}"

    def estimate_cost(self, device: torch.device) -> Cost | None:
        return passes(self.ensemble[0], self.data, FORWARD * len(self.ensemble), device)


@dataclass(frozen=True)
class Composition(Table):
    """An `attack`'s outcome with its "js_delta", which is missing where the prediction did not change.

    The `ensemble` judges, at the temperature of `calibration` if there is one. ρ comes from the `reference` images.
    """

    attack: Attack
    ensemble: Ensemble
    reference: Data
    calibration: Calibration | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_has_images(self.attack, self)
        check_apart(self.attack.model, self.ensemble)

    def compute(self, work: Work) -> Result:
        columns, clean = work.get(self.attack), work.get(self.attack.data).images.cpu()
        adversarial = columns.pop("images")
        before, after = columns["source"], columns["prediction"]
        members = [work.get(member) for member in self.ensemble]
        temperature = work.get(self.calibration)["temperature"] if self.calibration else 1
        metric = JSDelta(members, *work.get(self.reference)[:2], temperature=temperature)
        changed = before != after
        values = torch.full(changed.shape, torch.nan, dtype=torch.float64)
        values[changed] = metric(clean[changed], before[changed], adversarial[changed], after[changed])
        return {**columns, "js_delta": values, "ensemble_prediction": metric.probabilities(adversarial).argmax(1)}

    def open(self, result: Result, work: Work) -> pd.DataFrame:
        return super().open(result, work).assign(goal=self.attack.goal, norm=self.attack.norm)  # for the labels

    def in_words(self) -> str:
        judges = f"{len(self.ensemble)} calibrated" if self.calibration else len(self.ensemble)
        return f"JS_Δ by {judges} judges of {self.attack.in_words()}"

    def estimate_cost(self, device: torch.device) -> Cost | None:
        return passes(self.attack.model, self.attack.data, 4 * FORWARD * len(self.ensemble), device)


@dataclass(frozen=True)
class FeatureDistance(Table):
    """ε_f: the smallest perturbation in `norm` that fools the `model` along its `ensemble`'s gradients (Table 5).

    FMN takes `steps` steps. Each image of `data` gets a "distance", and whether it was "correct" to begin with.
    """

    model: Network
    ensemble: Ensemble
    data: Data
    norm: Norm
    steps: Count

    def __post_init__(self) -> None:
        super().__post_init__()
        check_apart(self.model, self.ensemble)

    def compute(self, work: Work) -> Result:
        model, (images, labels, _) = work.get(self.model), work.get(self.data)
        members = [work.get(member) for member in self.ensemble]

        def attack(span: slice) -> Result:
            result = fmn(model, images[span], labels[span], norm=self.norm, steps=self.steps, gradients_from=members)
            return {"distance": result.distance}

        return {"correct": logits(model, images).argmax(1) == labels, **work.in_chunks(len(images), attack)}

    def in_words(self) -> str:
        return f"ε_f in {self.norm} of {self.data.in_words()} for {self.model.in_words()}"

    def estimate_cost(self, device: torch.device) -> Cost | None:
        return passes(self.model, self.data, self.steps * (FORWARD + GRADIENT * len(self.ensemble)), device)
