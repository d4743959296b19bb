"""What each notebook needs, as a pure function from a profile to named jobs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from advlib.attackability import KINDS
from advlib.augmentation import Augmentation
from advlib.jobs import paper_a as a
from advlib.jobs import paper_b as b
from advlib.jobs.common import Data, Fit, Images, Moons, Predictions
from advlib.profiles import Profile
from advlib.runtime import mix_seeds
from advlib.store import Job
from advlib.training import Recipe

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
            "fgsm": {"max_eps": settings.ceiling},
            "bim": {"max_eps": settings.ceiling, "steps": settings.steps},
            "pgd": {"max_eps": settings.ceiling, "steps": settings.steps, "seed": self.seed},
            "carlini_wagner": settings.carlini_wagner.model_dump(),
            "lbfgs": settings.lbfgs.model_dump(),
            "jsma": {"max_fraction": settings.jsma_fraction},
        }
        return b.Distances(self.models[name], data, method, tuple(options[method].items()))

    def seen_distances(self, method: str) -> tuple[b.Distances, ...]:
        data = self.validation if method == "fgsm" else self.compared
        return tuple(self.distances(name, data, method) for name in self.settings.seen)

    def threshold(self, method: str, kind: str) -> b.Threshold:
        if fixed := getattr(self.settings, f"{method}_thresholds"):
            return b.Threshold(eps=getattr(fixed, kind))
        quantile = getattr(self.settings.quantiles, kind)
        return b.Threshold(quantile=quantile, distances=self.seen_distances(method), ceiling=self.settings.ceiling)

    def detector(self, kind: str) -> b.FitDetector:
        distances, threshold = self.seen_distances("fgsm"), self.threshold("fgsm", kind)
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


def start_here(profile: Profile) -> Needs:
    return PlanA(profile).basics()


def js_delta(profile: Profile) -> Needs:
    plan, settings = PlanA(profile), profile.a
    moons, recipe = Moons(150, profile.seed), Recipe(epochs=400, batch_size=75, weight_decay=0)
    needs = plan.basics() | {("moons",): moons}
    needs |= {("toy", index): Fit(moons, "toy", recipe, profile.seed * SEEDS + index) for index in range(SEEDS)}
    for index in plan.attacked:
        ordinary, ensemble = plan.attack("standard", settings.invariance_eps, index), plan.ensemble("standard", index)
        for name, attack in (("ordinary", ordinary), ("Eq 6", replace(ordinary, ensemble=ensemble))):
            needs["attack", name, index] = attack
            needs["samples", name, index] = a.Composition(attack, ensemble, plan.held_out)
            needs["invariance", name, index] = a.Invariance(attack, settings.training.augmentation, settings.draws)
    return needs


def composition(profile: Profile) -> Needs:
    plan = PlanA(profile)
    return plan.basics() | plan.compositions("standard", "adversarial")


def sharpness_and_sam(profile: Profile) -> Needs:
    plan, settings = PlanA(profile), profile.a
    eps = settings.sharpness_eps
    needs = plan.basics() | plan.compositions("standard", "sam") | {("sharpness_attack",): plan.attack("standard", eps)}
    for index in plan.attacked:
        attack = plan.attack("standard", eps, index)
        needs["sharpness_samples", index] = plan.composition("standard", eps, index)
        needs["sharpness", index] = a.Sharpness(attack, settings.sharpness_radius or eps, settings.draws)
    images = Images(profile.dataset, "test", settings.fmn_images or settings.test_images)
    for recipe in ("standard", "sam", "adversarial"):
        model, ensemble = plan.model(recipe), plan.ensemble(recipe)
        for norm in ("l2", "linf"):
            needs["eps_f", recipe, norm] = a.FeatureDistance(model, ensemble, images, norm, settings.fmn_steps)
    return needs


def robust_datasets(profile: Profile) -> Needs:
    plan, settings = PlanA(profile), profile.a
    needs = plan.compositions("robust") | {("originals",): plan.originals}
    needs["at_training_eps",] = plan.composition("robust", settings.adversary.eps)
    # No model trains on D_R′, so only as much of it is built as is measured.
    second_order = plan.matched("robust", settings.resemblance_images)
    sets = {"D_NR": plan.matched("standard"), "D_R": plan.matched("adversarial"), "D_R′": second_order}
    for name, matched in sets.items():
        needs["set", name] = matched
        needs["resemblance", name] = a.Resemblance(matched, settings.resemblance_images)
    for recipe in ("standard", "adversarial", "non-robust", "robust"):
        needs["predictions", recipe] = Predictions(plan.model(recipe), plan.held_out)
        for eps in settings.budgets.comparison:
            needs["compared", recipe, eps] = a.Outcome(plan.attack(recipe, eps))
            needs["compared_untargeted", recipe, eps] = plan.untargeted(recipe, eps)
    return needs


def non_robust_datasets(profile: Profile) -> Needs:
    plan, settings = PlanA(profile), profile.a.relabelling
    needs: Needs = {("originals",): plan.originals}
    needs["predictions", "D_NR"] = Predictions(plan.model("non-robust"), plan.held_out)
    kinds: list[tuple[str, a.Goal, dict[str, Any]]] = [
        ("D_rand", "any class", {"learning_rate": settings.rand_learning_rate}),
        ("D_det", "next class", {"learning_rate": settings.det_learning_rate, "augmentation": Augmentation()}),
    ]
    size = settings.eps, settings.steps, settings.step_size
    for kind, goal, changes in kinds:
        for name, ensemble in ((kind, ()), (f"{kind}⊥", plan.ensemble("standard"))):
            attack = a.Attack(plan.model("standard"), plan.originals, goal, *size, profile.seed, "l2", ensemble)
            needs["set", name] = a.Relabelled(attack)
            needs["outcome", name] = a.Outcome(attack)
            needs["predictions", name] = Predictions(plan.fit(a.Relabelled(attack), **changes), plan.held_out)
    return needs


def attackability(profile: Profile) -> Needs:
    plan, test = PlanB(profile), Images(profile.dataset, "test")
    return plan.basics() | {("predictions", name): Predictions(model, test) for name, model in plan.models.items()}


def detectors(profile: Profile) -> Needs:
    plan = PlanB(profile)
    fitted: Needs = {("detector", kind): plan.detector(kind) for kind in KINDS}
    return plan.basics() | plan.evaluation("fgsm") | fitted | {("test",): plan.test}


def unseen_attacks(profile: Profile) -> Needs:
    plan = PlanB(profile)
    needs = plan.evaluation("pgd") | {("validation",): plan.compared}
    for name in profile.b.seen:
        needs["model", name] = plan.models[name]
        for method in ("fgsm", "pgd", "bim", *b.OWN_NORM_ATTACKS):
            needs["sizes", name, method] = plan.distances(name, plan.compared, method)
    return needs


def active_training(profile: Profile) -> Needs:
    plan, settings = PlanB(profile), profile.b.active
    test = Images(profile.dataset, "test", settings.test_images or profile.b.test_images)
    predictions = Predictions(plan.target, plan.validation)
    needs: Needs = {("validation",): plan.validation}
    for index in range(settings.seeds):
        seed = mix_seeds(profile.seed, index)
        samples = b.AttackedOnce(plan.target, plan.validation, settings.eps, profile.b.steps, seed)
        for ranking in (
            b.Ranking("random", predictions, seed=seed),
            b.Ranking("entropy", predictions),
            b.Ranking("detector", predictions, plan.detector("attackable")),
        ):
            needs["ranking", ranking.by, index] = ranking
            for fraction in (0.0, *settings.fractions, 1.0):
                job = b.ActiveTraining(
                    samples, fraction, ranking if 0 < fraction < 1 else None, settings.training, test
                )
                needs["trials", ranking.by, fraction, index] = job
    return needs


NOTEBOOKS: dict[str, Callable[[Profile], Needs]] = {
    "00_start_here": start_here,
    "10_js_delta": js_delta,
    "11_composition": composition,
    "12_sharpness_and_sam": sharpness_and_sam,
    "13_robust_datasets": robust_datasets,
    "14_non_robust_datasets": non_robust_datasets,
    "20_attackability": attackability,
    "21_detectors": detectors,
    "22_unseen_attacks": unseen_attacks,
    "23_active_training": active_training,
}


def paper_of(notebook: str) -> str:
    return "b" if notebook.startswith("2") else "a"
