"""From a profile to the jobs of each paper."""

from dataclasses import replace
from typing import Any

from advlib._engine.seeds import mix_seeds
from advlib.attackability import KINDS
from advlib.experiments.jobs import paper_a as a
from advlib.experiments.jobs import paper_b as b
from advlib.experiments.jobs.common import Data, Fit, Images, Predictions
from advlib.experiments.profiles import Profile
from advlib.store import Job

SEEDS = 5  # the attacked model and its ensemble of four

Needs = dict[tuple[Any, ...], Job]


class PlanA:
    """Paper A's jobs. A recipe is "standard", "sam", "adversarial", or "robust" / "non-robust" for M_R / M_NR."""

    def __init__(self, profile: Profile) -> None:
        self.settings, self.seed = profile.a, profile.seed
        self.train = Images(profile.dataset, "train", profile.a.train_images)
        self.originals = Images(profile.dataset, "train", profile.a.derived_images or profile.a.train_images)
        self.test = Images(profile.dataset, "test", profile.a.test_images)
        self.held_out = Images(profile.dataset, "test")
        self.attacked = range(profile.a.attacked_seeds)

    def fit(self, data: Data, index: int = 0, **changes: Any) -> Fit:
        if not isinstance(data, Images) and self.settings.derived_epochs:
            changes["epochs"] = self.settings.derived_epochs
        recipe = self.settings.training.changed(**changes)
        return Fit(data, self.settings.architecture, recipe, self.seed * SEEDS + index)

    def model(self, recipe: str, index: int = 0) -> Fit:
        if recipe in ("robust", "non-robust"):
            return self.fit(self.matched("adversarial" if recipe == "robust" else "standard"), index)
        changes: dict[str, dict[str, Any]] = {
            "standard": {},
            "sam": {"sam_radius": self.settings.sam_radius},
            "adversarial": {"adversary": self.settings.adversary},
        }
        return self.fit(self.train, index, **changes[recipe])

    def ensemble(self, recipe: str, index: int = 0) -> tuple[Fit, ...]:
        return tuple(self.model(recipe, other) for other in range(SEEDS) if other != index)

    def matched(self, recipe: str, limit: int | None = None) -> a.Matched:
        matching = self.settings.matching
        return a.Matched(self.model(recipe), self.originals, matching.steps, matching.step_size, self.seed, limit)

    def attack(self, recipe: str, eps: float, index: int = 0) -> a.Attack:
        size, seed = eps * self.settings.relative_step, mix_seeds(self.seed, index)
        return a.Attack(self.model(recipe, index), self.test, "other class", eps, self.settings.steps, size, seed)

    def untargeted(self, recipe: str, eps: float) -> a.Outcome:
        steps = self.settings.untargeted_steps
        size = eps * max(self.settings.relative_step, 2.5 / steps)
        return a.Outcome(replace(self.attack(recipe, eps), goal="untargeted", steps=steps, step_size=size))

    def composition(self, recipe: str, eps: float, index: int = 0) -> a.Composition:
        return a.Composition(self.attack(recipe, eps, index), self.ensemble(recipe, index), self.held_out)

    def basics(self) -> Needs:
        models: Needs = {("model", index): self.model("standard", index) for index in range(SEEDS)}
        return {("test",): self.test, ("held_out",): self.held_out, **models}

    def compositions(self, *recipes: str) -> Needs:
        needs: Needs = {}
        for recipe in recipes:
            needs["predictions", recipe] = Predictions(self.model(recipe), self.held_out)
            for eps in getattr(self.settings.budgets, recipe):
                needs["attack", recipe, eps] = self.attack(recipe, eps)
                needs["untargeted", recipe, eps] = self.untargeted(recipe, eps)
                needs |= {("samples", recipe, eps, seed): self.composition(recipe, eps, seed) for seed in self.attacked}
        return needs


class PlanB:
    """Paper B's jobs. Models go by their architecture's name."""

    def __init__(self, profile: Profile) -> None:
        self.settings, self.seed = settings, seed = profile.b, profile.seed
        training = Images(profile.dataset, "fit", settings.train_images)
        self.validation = Images(profile.dataset, "validation", settings.validation_images)
        self.compared = Images(profile.dataset, "validation", settings.comparison_images or settings.validation_images)
        self.test = Images(profile.dataset, "test", settings.test_images)
        self.models = {
            name: Fit(training, name, settings.recipe(name), seed, name in settings.pretrained)
            for name in (*settings.seen, settings.target)
        }
        self.target = self.models[settings.target]

    def distances(self, name: str, data: Data, method: str) -> b.Distances:
        settings = self.settings
        options: dict[str, dict[str, float]] = {
            "auto": {"max_eps": settings.ceiling},
            "fgsm": {"max_eps": settings.ceiling},
            "bim": {"max_eps": settings.ceiling, "steps": settings.steps},
            "pgd": {"max_eps": settings.ceiling, "steps": settings.steps, "seed": self.seed},
            "carlini_wagner": settings.carlini_wagner.model_dump(),
            "lbfgs": settings.lbfgs.model_dump(),
            "jsma": {"max_fraction": settings.jsma_fraction},
        }
        return b.Distances(self.models[name], data, method, tuple(options[method].items()))

    def seen_distances(self, method: str) -> tuple[b.Distances, ...]:
        data = self.compared if method == "pgd" else self.validation
        return tuple(self.distances(name, data, method) for name in self.settings.seen)

    def threshold(self, method: str, kind: str) -> b.Threshold:
        if fixed := getattr(self.settings, f"{method}_thresholds", None):
            return b.Threshold(eps=getattr(fixed, kind))
        quantile = getattr(self.settings.quantiles, kind)
        return b.Threshold(quantile=quantile, distances=self.seen_distances(method), ceiling=self.settings.ceiling)

    def detector(self, kind: str, method: str = "fgsm") -> b.FitDetector:
        distances, threshold = self.seen_distances(method), self.threshold(method, kind)
        return b.FitDetector(distances, kind, threshold, self.settings.detector, self.seed)

    def basics(self) -> Needs:
        return {
            ("validation",): self.validation,
            **{("model", name): model for name, model in self.models.items()},
            **{("seen", each.model.architecture): each for each in self.seen_distances("fgsm")},
            **{("threshold", kind): self.threshold("fgsm", kind) for kind in KINDS},
        }

    def evaluation(self, method: str) -> Needs:
        """The FGSM-trained detectors' scores, and the test distances and thresholds under `method` to judge them by."""
        return {
            **{("distances", name): self.distances(name, self.test, method) for name in self.models},
            **{("threshold", kind): self.threshold(method, kind) for kind in KINDS},
            **{("scores", kind): b.Scores(self.detector(kind), self.target, self.test) for kind in KINDS},
        }
