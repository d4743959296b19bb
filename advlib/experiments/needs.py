"""What each notebook needs, as a pure function from a profile to named jobs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from advlib._engine.seeds import mix_seeds
from advlib.attackability import KINDS
from advlib.experiments.jobs import paper_a as a
from advlib.experiments.jobs import paper_b as b
from advlib.experiments.jobs.common import Fit, Images, Moons, Predictions
from advlib.experiments.plans import SEEDS, Needs, PlanA, PlanB
from advlib.experiments.profiles import Profile
from advlib.training import Recipe
from advlib.training.augmentation import Augmentation

MATCHED_SHARES = (0.25, 0.5)  # of changed predictions, at which notebook 31 compares the recipes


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
    needs = (
        plan.basics()
        | plan.compositions("standard", "sam", "adversarial")
        | {("sharpness_attack",): plan.attack("standard", eps)}
    )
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


def attackable_and_buggy(profile: Profile) -> Needs:
    first, second = PlanA(profile), PlanB(profile)
    first.test, model = Images(profile.dataset, "test", profile.b.test_images), first.model("standard")
    return {
        ("threshold",): second.threshold("auto", "attackable"),
        ("predictions",): Predictions(model, first.test),
        ("distance",): replace(second.distances(profile.b.target, first.test, "auto"), model=model),
        **{("seen", name): second.distances(name, first.test, "auto") for name in profile.b.seen},
        **{("samples", eps): first.composition("standard", eps) for eps in profile.a.budgets.standard},
    }


def sam_or_calibration(profile: Profile) -> Needs:
    plan, needs = PlanA(profile), Needs()
    for recipe in ("standard", "sam", "adversarial"):
        ensemble, budgets = plan.ensemble(recipe), getattr(profile.a.budgets, recipe)
        needs["calibration", recipe] = a.Calibration(ensemble, plan.held_out)
        for calibrated in (False, True):

            def judged(attack: a.Attack, members: tuple[Fit, ...], calibrated: bool = calibrated) -> a.Composition:
                calibration = a.Calibration(members, plan.held_out) if calibrated else None
                return a.Composition(attack, members, plan.held_out, calibration)

            for eps in budgets:
                needs["samples", recipe, calibrated, eps] = judged(plan.attack(recipe, eps), ensemble)
            for share in MATCHED_SHARES:
                attack = replace(plan.attack(recipe, min(2 * budgets[-1], 1)), changing=share)
                for size in range(1, SEEDS):
                    needs["matched", recipe, calibrated, share, size] = judged(attack, ensemble[:size])
    return needs


def beyond_fgsm(profile: Profile) -> Needs:
    plan = PlanB(profile)
    needs = plan.evaluation("auto") | {("test",): plan.test}
    for name in plan.models:
        needs["fgsm", name] = plan.distances(name, plan.test, "fgsm")
    for kind in KINDS:
        needs["fgsm_threshold", kind] = plan.threshold("fgsm", kind)
        needs["detector", kind] = plan.detector(kind, "auto")
        needs["retrained", kind] = b.Scores(plan.detector(kind, "auto"), plan.target, plan.test)
    return needs


def scoreboard(profile: Profile) -> Needs:
    """All that the notebooks with claims need, for the papers that run on this data set."""
    judged = [name for name in NOTEBOOKS if name[0] in "12" and paper_of(name) in profile.papers]
    return {(name, *key): job for name in judged for key, job in NOTEBOOKS[name](profile).items()}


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
    "30_attackable_and_buggy": attackable_and_buggy,
    "31_sam_or_calibration": sam_or_calibration,
    "32_beyond_fgsm": beyond_fgsm,
    "40_your_own_model": start_here,
    "90_scoreboard": scoreboard,
}


def paper_of(notebook: str) -> str:
    """Whose data sets a notebook runs on: one paper's, those of "both", or those of "either"."""
    special = {"30": "both", "32": "b", "90": "either"}
    return special.get(notebook[:2], "b" if notebook.startswith("2") else "a")
