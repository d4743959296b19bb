"""Paper A's jobs: attacks, what their samples are made of, and data sets derived from a model."""

from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Literal

import torch
from scipy.optimize import brentq

from advlib._engine.inference import features, log_mean_softmax, logits
from advlib._engine.seeds import generator, mix_seeds, seeded
from advlib.attacks.descent import length
from advlib.attacks.feature_matching import match_features
from advlib.attacks.fixed_budget import pgd
from advlib.attacks.fmn import fmn
from advlib.attacks.task import random_other_classes
from advlib.experiments.jobs.common import Data, Fit, Table
from advlib.js_delta import JSDelta, fit_temperature
from advlib.sharpness import sharpness
from advlib.store import Job, Result, Work
from advlib.training.augmentation import Augmentation, augment

Goal = Literal["untargeted", "other class", "any class", "next class"]


@dataclass(frozen=True)
class Attack(Job):
    """PGD on every image. With `ensemble` it is Eq 6.

    "other class" aims at a random class that is not the prediction, "any class" at any, and "next class" at the
    true label plus one. "untargeted" moves away from the true label. With `changing`, the attack is scaled down
    until about that share of the predictions change.
    """

    model: Fit
    data: Data
    goal: Goal
    eps: float
    steps: int
    step_size: float
    seed: int
    norm: str = "linf"
    ensemble: tuple[Fit, ...] = ()
    changing: float | None = None

    def compute(self, work: Work) -> Result:
        if self.changing is None:
            return self._scaled(work, 1)
        goal, attack = self.changing, lru_cache(2)(partial(self._scaled, work))

        def excess(scale: float) -> float:
            share = (attack(scale)["prediction"] != attack(scale)["source"]).double().mean().item() if scale else 0
            return 0 if abs(share - goal) < 0.015 else share - goal

        scale = brentq(excess, 0, 1, rtol=0.005) if excess(1) > 0 else 1
        return attack(scale) | {"budget": torch.full_like(attack(scale)["label"], scale * self.eps, dtype=torch.double)}

    def _scaled(self, work: Work, scale: float) -> Result:
        model, (images, labels, classes) = work.get(self.model), work.get(self.data)
        members = [work.get(member) for member in self.ensemble] or None
        sources, count = logits(model, images).argmax(1), len(classes)
        targets = {
            "other class": random_other_classes(sources, count, self.seed),
            "any class": torch.randint(count, labels.shape, generator=generator(self.seed)),
            "next class": (labels + 1) % count,
        }.get(self.goal)

        def attack(span: slice) -> Result:
            result = pgd(
                model,
                images[span],
                labels[span] if targets is None else None,
                eps=scale * self.eps,
                steps=self.steps,
                step_size=scale * self.step_size,
                norm=self.norm,
                targets=None if targets is None else targets[span],
                seed=mix_seeds(self.seed, span.start),
                ensemble=members,
            )
            # Untargeted attacks only score accuracy, so their images are not kept.
            return {"prediction": result.predictions} | ({} if targets is None else {"images": result.images})

        aims = {} if targets is None else {"target": targets}
        return {"label": labels, "source": sources.cpu(), **aims, **work.in_chunks(len(images), attack, f"{scale!r}")}


@dataclass(frozen=True)
class Outcome(Table):
    """An attack's labels and predictions, without its images."""

    attack: Attack

    def compute(self, work: Work) -> Result:
        return {name: column for name, column in work.get(self.attack).items() if name != "images"}


@dataclass(frozen=True)
class Calibration(Job):
    """The temperature that calibrates an ensemble on held-out images, and its mean confidence without and with it."""

    ensemble: tuple[Fit, ...]
    data: Data

    def compute(self, work: Work) -> Result:
        images, labels, _ = work.get(self.data)
        outputs, labels = [logits(work.get(member), images).cpu().double() for member in self.ensemble], labels.cpu()
        temperature = fit_temperature(outputs, labels)
        before, after = (log_mean_softmax([each / t for each in outputs]).exp().max(1) for t in (1, temperature))
        shares = {
            "accuracy": before.indices == labels,
            "confidence_before": before.values,
            "confidence_after": after.values,
        }
        return {"temperature": temperature} | {name: 100 * each.double().mean().item() for name, each in shares.items()}


@dataclass(frozen=True)
class Composition(Table):
    """An attack's outcome with JS_Δ, which is missing where the prediction did not change."""

    attack: Attack
    ensemble: tuple[Fit, ...]
    reference: Data
    calibration: Calibration | None = None

    def compute(self, work: Work) -> Result:
        columns, clean = work.get(self.attack), work.get(self.attack.data).images.cpu()
        adversarial, before, after = columns.pop("images"), columns["source"], columns["prediction"]
        members = [work.get(member) for member in self.ensemble]
        temperature = work.get(self.calibration)["temperature"] if self.calibration else 1
        metric = JSDelta(members, *work.get(self.reference)[:2], temperature=temperature)
        changed = before != after
        values = torch.full(changed.shape, torch.nan, dtype=torch.float64)
        values[changed] = metric(clean[changed], before[changed], adversarial[changed], after[changed])
        return {**columns, "js_delta": values, "ensemble_prediction": metric.probabilities(adversarial).argmax(1)}


@dataclass(frozen=True)
class Invariance(Table):
    """How often each adversarial sample, and its clean image, keeps its answer under augmentation (Table 1)."""

    attack: Attack
    augmentation: Augmentation
    draws: int

    def compute(self, work: Work) -> Result:
        model, attack = work.get(self.attack.model), work.get(self.attack)
        with seeded(self.attack.seed):
            adversarial, clean = (
                torch.stack([logits(model, augment(images, self.augmentation)).argmax(1) for _ in range(self.draws)])
                for images in (attack["images"], work.get(self.attack.data).images.cpu())
            )
        return {
            "target": (attack["prediction"] == attack["target"]).double(),
            "source": (attack["prediction"] == attack["source"]).double(),
            "augmented_target": (adversarial == attack["target"]).double().mean(0),
            "augmented_source": (adversarial == attack["source"]).double().mean(0),
            "clean_augmented_source": (clean == attack["source"]).double().mean(0),
        }


@dataclass(frozen=True)
class Sharpness(Table):
    """The loss around each adversarial sample (of its new class) and each clean image (of its true class)."""

    attack: Attack
    radius: float
    draws: int

    def compute(self, work: Work) -> Result:
        model, attack, clean = work.get(self.attack.model), work.get(self.attack), work.get(self.attack.data)
        settings = self.radius, self.draws, self.attack.seed
        around_clean = sharpness(model, clean.images, clean.labels, *settings)
        around_adversarial = sharpness(model, attack["images"], attack["prediction"], *settings)
        return around_adversarial | {f"clean_{name}": column for name, column in around_clean.items()}


@dataclass(frozen=True)
class FeatureDistance(Table):
    """ε_f: the smallest perturbation that fools the model along its ensemble's gradients (Table 5)."""

    model: Fit
    ensemble: tuple[Fit, ...]
    data: Data
    norm: str
    steps: int

    def compute(self, work: Work) -> Result:
        model, (images, labels, _) = work.get(self.model), work.get(self.data)
        members = [work.get(member) for member in self.ensemble]

        def attack(span: slice) -> Result:
            result = fmn(model, images[span], labels[span], norm=self.norm, steps=self.steps, gradients_from=members)
            return {"distance": result.distance}

        return {"correct": logits(model, images).argmax(1) == labels, **work.in_chunks(len(images), attack)}


@dataclass(frozen=True)
class Relabelled(Data):
    """Every sample of an attack, fooled or not, under its target's label: D_rand, D_det and their ⊥ forms."""

    attack: Attack

    def compute(self, work: Work) -> Result:
        classes, attack = work.get(self.attack.data).classes, work.get(self.attack)
        return {"images": attack["images"], "labels": attack["target"], "classes": classes}


@dataclass(frozen=True)
class Matched(Data):
    """Eq 3 for the first `limit` images as targets: D_NR, D_R or D_R′, depending on the model."""

    model: Fit
    data: Data
    steps: int
    step_size: float
    seed: int
    limit: int | None = None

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


@dataclass(frozen=True)
class Resemblance(Table):
    """How far the first matched images lie from their sources and targets, in pixels and in features (Figure 6)."""

    matched: Matched
    limit: int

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
