"""Paper A's attack on every image, as a job."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Literal

import torch
from scipy.optimize import brentq

from advlib._engine.inference import logits
from advlib._engine.seeds import generator, mix_seeds
from advlib._engine.user_code import accepted, name_of
from advlib.attacks.fixed_budget import pgd
from advlib.attacks.foreign import foreign_images
from advlib.attacks.task import random_other_classes
from advlib.checks import check_sizes
from advlib.errors import InputError
from advlib.experiments.jobs.common import Data, Network, Table, passes
from advlib.experiments.jobs.costs import GRADIENT, TRIFLE
from advlib.settings import Count, NonNegative, Proportion
from advlib.store import Cost, Job, Result, Work
from advlib.units import as_budget

Goal = Literal["untargeted", "other class", "any class", "next class"]
Norm = Literal["linf", "l2"]


def check_apart(model: Network, ensemble: tuple[Network, ...]) -> None:
    if model in ensemble:
        raise InputError(f"The attacked network, {model.in_words()}, is in its own ensemble; give only the others.")


@dataclass(frozen=True)
class Attack(Job):
    """An attack on every image. It opens as a dict of "label", "source", "target", "prediction" and "images".

    Args:
        model: The attacked network. "source" and "prediction" are its answers before and after.
        data: The clean images.
        goal: "other class" aims at a random class that is not the prediction, "any class" at any, and "next class"
            at the true label plus one. "untargeted" moves away from the true label, and has no "target".
        eps: The budget, in pixel units.
        steps: How many steps the attack takes.
        step_size: The length of a step.
        seed: Fixes the targets and the random starts.
        norm: "linf" or "l2".
        ensemble: Networks that are to keep their answer, as in Eq 6.
        changing: Scale the attack down until about this share of the predictions change. The result has its "budget".
        function: An attack in place of `advlib.pgd`, called alike. It may return just the images, and may leave out
            the keywords `steps`, `step_size` and `seed`. Its budget is checked, and its success is judged afresh.
        keep_images: False saves the disk where only the accuracy matters.
    """

    model: Network
    data: Data
    goal: Goal
    eps: NonNegative
    steps: Count
    step_size: NonNegative
    seed: int
    norm: Norm = "linf"
    ensemble: tuple[Network, ...] = ()
    changing: Proportion | None = None
    function: Callable[..., Any] | None = None
    keep_images: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_sizes(self.eps, 1, "eps", per_pixel=self.norm == "linf")
        check_apart(self.model, self.ensemble)
        if self.ensemble and self.goal == "untargeted":
            raise InputError("The ensemble-adjusted attack is targeted; give it another goal than 'untargeted'.")
        if self.function:
            needed = {
                "eps": True,
                "targets": self.goal != "untargeted",
                "norm": self.norm != "linf",
                "ensemble": self.ensemble,
            }
            for keyword, is_needed in needed.items():
                if is_needed and not accepted(self.function, [keyword]):
                    raise InputError(f"{name_of(self.function)} takes no {keyword}=, which this attack needs; add it.")

    def compute(self, work: Work) -> Result:
        if self.changing is None:
            return self._scaled(work, 1)
        goal, attack = self.changing, lru_cache(2)(partial(self._scaled, work))

        def excess(scale: float) -> float:
            share = (attack(scale)["prediction"] != attack(scale)["source"]).double().mean().item() if scale else 0
            return 0 if abs(share - goal) < 0.015 else share - goal

        scale = brentq(excess, 0, 1, rtol=0.005) if excess(1) > 0 else 1
        budget = torch.full(attack(scale)["label"].shape, scale * self.eps, dtype=torch.double)
        return attack(scale) | {"budget": budget}

    def _scaled(self, work: Work, scale: float) -> Result:
        model, (images, labels, classes) = work.get(self.model), work.get(self.data)
        members = [work.get(member) for member in self.ensemble] or None
        sources, count = logits(model, images).argmax(1), len(classes)
        targets = None
        if self.goal == "other class":
            targets = random_other_classes(sources, count, self.seed)
        elif self.goal == "any class":
            targets = torch.randint(count, labels.shape, generator=generator(self.seed)).to(labels.device)
        elif self.goal == "next class":
            targets = (labels + 1) % count

        def attack(span: slice) -> Result:
            away_from = labels[span] if targets is None else None
            options: dict[str, Any] = {
                "eps": scale * self.eps,
                "steps": self.steps,
                "step_size": scale * self.step_size,
                "norm": self.norm,
                "targets": None if targets is None else targets[span],
                "seed": mix_seeds(self.seed, span.start),
                "ensemble": members,
            }
            if self.function:
                given = {"untargeted": labels, "other class": sources}.get(self.goal)  # else a target may equal it
                given = None if given is None else given[span]
                found = foreign_images(self.function, work.get(self.model), images[span], given, **options)
                predictions = logits(model, found).argmax(1)
            else:
                result = pgd(model, images[span], away_from, **options)
                found, predictions = result.images, result.predictions
            return {"prediction": predictions, "images": found} if self.keep_images else {"prediction": predictions}

        aims = {} if targets is None else {"target": targets}
        return {"label": labels, "source": sources.cpu(), **aims, **work.in_chunks(len(images), attack, f"{scale!r}")}

    def rehearse(self, device: torch.device, done: set[Any]) -> None:
        shape, tried = self.data.estimate_shape(), (self.function, self.goal == "untargeted", self.norm)
        model = self.model.stand_in(shape, device) if self.function and shape and tried not in done else None
        if self.function and shape and model and not self.ensemble:
            done.add(tried)
            images, labels = (each.to(device) for each in shape.example())
            targets = None if self.goal == "untargeted" else (labels + 1) % shape.classes
            sizes = {"eps": self.eps, "steps": self.steps, "step_size": self.step_size, "norm": self.norm}
            foreign_images(self.function, model, images, labels, **sizes, targets=targets, seed=0, ensemble=None)

    def key_fields(self) -> dict[str, Any]:
        """Stored attacks whose keys are silent on it have their images exactly if they were targeted."""
        values = super().key_fields()
        if self.keep_images == (self.goal != "untargeted"):
            del values["keep_images"]
        return values

    def in_words(self) -> str:
        how = [self.goal, f"ε = {as_budget(self.eps, self.norm)}"]
        if self.ensemble:
            how.append("Eq 6")
        if self.changing is not None:
            how.append(f"scaled to change {self.changing:.0%}")
        name = name_of(self.function) if self.function else "PGD"
        return f"{name}-{self.steps} ({', '.join(how)}) on {self.data.in_words()} against {self.model.in_words()}"

    def estimate_cost(self, device: torch.device) -> Cost | None:
        gradients = self.steps * (1 + len(self.ensemble)) * (5 if self.changing else 1)
        return passes(self.model, self.data, GRADIENT * gradients, device, self.keep_images)


def check_has_images(attack: Attack, user: Job) -> None:
    if not attack.keep_images:
        raise InputError(f"{type(user).__name__} needs the attack's images; leave keep_images at True.")


def check_targeted(attack: Attack, user: Job) -> None:
    if attack.goal == "untargeted":
        raise InputError(f"{type(user).__name__} needs the attack's targets; give it another goal than 'untargeted'.")


@dataclass(frozen=True)
class Outcome(Table):
    """An `attack`'s label, source, target and prediction for each image, without the images themselves."""

    attack: Attack

    def compute(self, work: Work) -> Result:
        return {name: column for name, column in work.get(self.attack).items() if name != "images"}

    def in_words(self) -> str:
        return f"outcome of {self.attack.in_words()}"

    def estimate_cost(self, device: torch.device) -> Cost | None:
        return TRIFLE
