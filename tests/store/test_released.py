"""A release that changes no result keeps every key."""

from released import KINDS, code_digests, optional_settings

from advlib import Recipe
from advlib.experiments import jobs
from advlib.store import in_order, keys, resolve


def test_the_code_is_as_released():
    """If this fails, results of the named pieces are being computed again. docs/architecture.md says what to do."""
    assert code_digests() == keys.released()["code"]


def test_every_optional_setting_has_a_value_that_keys_leave_out():
    """A new one would change every key. List the value under which the job works as it did without it."""
    wanted = {kind: set(names) - {"keep_images"} for kind, names in optional_settings().items() if names}
    assert wanted == {kind: set(values) for kind, values in keys.released()["left out"].items()}


def test_every_kind_of_job_has_the_key_that_it_had_in_the_first_release():
    """A key holds those of its inputs. One of these may change only together with a job's version."""
    images = jobs.Images("digits", "test", 30)
    recipe = Recipe(epochs=3, sam_radius=0.3, adversary={"steps": 2}, augmentation={"shift": 1})
    model, *judges = (jobs.Fit(images, "tiny_plain", recipe, seed) for seed in range(3))
    attack = jobs.Attack(model, images, "other class", 0.1, 5, 0.05, 0)
    distances = [jobs.Distances(model, images, "pgd", {"max_eps": 0.25, "steps": 8})]
    threshold = jobs.Threshold(quantile=0.9, distances=distances, ceiling=0.25)
    detector = jobs.FitDetector(distances, "robust", threshold, Recipe(schedule="steps", milestones=[1]), 0, tune=False)
    ranking = jobs.Ranking("detector", jobs.Predictions(model, images), detector)
    nodes = resolve(
        [
            jobs.Moons(20, 0),
            jobs.Composition(attack, judges, images, jobs.Calibration(judges, images)),
            jobs.Outcome(jobs.Attack(model, images, "untargeted", 1, 5, 0.05, 0, "l2", keep_images=False)),
            jobs.Sharpness(attack, 0.1, 2),
            jobs.FeatureDistance(model, judges, images, "l2", 5),
            jobs.Relabelled(attack),
            jobs.Resemblance(jobs.Matched(model, images, 3, 0.1, 0), 5),
            jobs.ActiveTraining(jobs.AttackedOnce(model, images, 0.1, 3, 0), 0.5, ranking, Recipe(), images),
            jobs.Threshold(eps=0.1),
        ]
    )
    newer = {kind for kind in KINDS if kind.version > 1 or kind.__module__ == jobs.Given.__module__}
    newer |= {jobs.Controls, jobs.ChosenRecipe, jobs.Robustness}
    assert {type(node.job) for node in in_order(nodes)} == set(KINDS) - newer
    assert [node.key for node in nodes] == [
        "Moons-2a09b61443bcb585f953",
        "Composition-d9c9cec7aaad5b29af15",
        "Outcome-a02ef1c7f30334f5c9f5",
        "Sharpness-543f96d1cc7fa50c3b93",
        "FeatureDistance-f7d010f362da1feedc21",
        "Relabelled-676266a72a082f5d776e",
        "Resemblance-505ceb4fe01eff26dccb",
        "ActiveTraining-9bab1ea2a6a3a9ea083b",
        "Threshold-5f81917a51cd31a7bdb2",
    ]
