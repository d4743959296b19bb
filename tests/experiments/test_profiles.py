import json
from functools import cache

import pytest
from helpers import TINY

from advlib import InputError
from advlib.detectors import PAPER_RECIPE
from advlib.experiments.jobs import (
    ChosenRecipe,
    Composition,
    Controls,
    Fit,
    FitDetector,
    Images,
    Network,
    Scores,
    Threshold,
)
from advlib.experiments.jobs.costs import SIZES
from advlib.experiments.jobs.images import rows_of, split_of
from advlib.experiments.profile_files import load_profiles
from advlib.experiments.project import HOME
from advlib.running.batch import Batch
from advlib.store import Store, in_order, resolve

PROFILES = [path.stem for path in (HOME / "papermill_runs").glob("*.yaml")]
DOUBLING = "k0: &k0 {x: 1}\n" + "".join(f"k{n + 1}: &k{n + 1} {{<<: [*k{n}, *k{n}]}}\n" for n in range(60))


def load(*changes, profile="demo"):
    return load_profiles(str(profile), changes)[0]


@cache
def all_nodes(profile):
    return Batch([], profile, []).nodes


@pytest.mark.parametrize("name", PROFILES)
def test_an_ensemble_is_four_other_seeds_of_the_attacked_recipe(name):
    judged = [node.job for node in all_nodes(name) if isinstance(node.job, Composition)]
    assert judged
    for job in judged:
        models = [job.attack.model, *job.ensemble]
        assert len(set(models)) == len(models)
        if name == "pretrained":
            continue
        assert len({model.seed for model in models}) == 5
        assert len({(model.data, model.architecture, model.recipe) for model in models}) == 1


@pytest.mark.parametrize("name", PROFILES)
def test_nothing_of_the_target_or_the_test_set_is_upstream_of_a_detector_or_a_threshold(name):
    upstream = [node.job for node in in_order(n for n in all_nodes(name) if isinstance(n.job, FitDetector | Threshold))]
    seen = {architecture for profile in load_profiles(name, [], "b") for architecture in profile.b.seen}
    assert {job.name if isinstance(job, Fit) else job.design for job in upstream if isinstance(job, Network)} == seen
    parts = {"train", "first half"} if name == "pretrained" else {"fit", "validation"}
    assert {job.part for job in upstream if isinstance(job, Images)} == parts
    scored = {node.job.data.part for node in all_nodes(name) if isinstance(node.job, Scores)}
    assert scored == {"second half" if name == "pretrained" else "test"}


@pytest.mark.parametrize("name", PROFILES)
def test_no_recipe_is_chosen_on_the_images_that_score(name):
    choices = [node for node in all_nodes(name) if isinstance(node.job, ChosenRecipe)]
    parts = {node.job.part for node in in_order(choices) if isinstance(node.job, Images)}
    assert parts
    assert not parts & {"test", "second half"}


def images_of(job):
    """Each as its split and its row in that."""
    split = split_of(job.part)
    count = SIZES[job.dataset][split == "test"]
    return {(split, row) for row in rows_of(job.part, count, job.limit).tolist()}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, []) for name in PROFILES),
        ("laptop", ["a.train_images=48000"]),
        ("laptop", ["a.train_images=48001"]),
        ("laptop", ["a.derived_images=49000"]),
        ("laptop", ["a.matching.images=49000"]),
        ("laptop", ["dataset=digits"]),
    ],
)
def test_a_temperature_is_fitted_on_images_that_are_neither_trained_on_nor_judged(name, changes):
    nodes = Batch(["31", "13"], name, changes).nodes if changes else all_nodes(name)
    controls = [node for node in nodes if isinstance(node.job, Controls)]
    assert controls
    for node in controls:
        fitted, judged = images_of(node.job.matched.data), images_of(node.job.composition.attack.data)
        if node.job.within:
            judged &= images_of(node.job.within)
        behind = [each.job for each in in_order(resolve(node.job.matched.ensemble))]
        trained_on = set().union(*(images_of(job) for job in set(behind) if isinstance(job, Images)))
        assert min(len(fitted), len(judged), len(trained_on)) >= 250
        assert not fitted & (judged | trained_on)


def test_fitting_a_detector_reads_nothing_but_its_declared_inputs(tmp_path):
    detector = next(node for node in Batch(["21"], "demo", TINY).nodes if isinstance(node.job, FitDetector))
    Store(tmp_path).ensure(detector)
    assert {path.stem for path in tmp_path.glob("*/*.safetensors")} == {node.key for node in in_order([detector])}


@pytest.mark.parametrize("name", PROFILES)
def test_resolved_settings_resolve_to_themselves(name):
    for profile in load_profiles(name, [], "either"):
        assert load_profiles(json.loads(profile.model_dump_json())) == [profile]


def test_a_later_change_to_training_wins_over_an_earlier_exception(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: paper\nb: {training.epochs: 1, training_of.wrn28.epochs: 2}")
    b = load("b.training.epochs=1", profile="paper").b
    assert [b.recipe(name).epochs for name in (*b.seen, b.target)] == [1, 1, 1, 1]
    assert b.recipe("densenet121").learning_rate == 0.01
    b = load(profile=tmp_path / "mine.yaml").b
    assert [b.recipe(name).epochs for name in (*b.seen, b.target)] == [1, 1, 1, 2]


def test_a_change_to_the_cosine_schedule_ends_the_inherited_milestones():
    changes = [f"{recipe}.schedule=cosine" for recipe in ("a.training", "b.training", "b.detector")]
    profile = load(*changes, profile="paper")
    recipes = profile.a.training, profile.b.recipe("wrn28"), profile.b.detector, PAPER_RECIPE.changed(schedule="cosine")
    assert {(recipe.schedule, recipe.milestones, recipe.decay) for recipe in recipes} == {("cosine", (), 0.1)}


def test_a_network_of_the_users_does_not_inherit_muon(tmp_path):
    (tmp_path / "nets.py").write_text("from torch import nn\ndef net():\n    return nn.LazyLinear(10)\n")
    own = f"{tmp_path / 'nets.py'}:net"
    changed = load(f"a.architecture={own}", "b.target=small_residual", profile="laptop")
    assert (changed.a.training.muon_rate, changed.b.training.muon_rate) == (0, 0.08)
    assert load(f"b.seen=[small_plain, {own}]", profile="laptop").b.training.muon_rate == 0
    assert (
        load(f"a={{architecture: {own}, training: {{muon_rate: 0.1}}}}", profile="laptop").a.training.muon_rate == 0.1
    )


@pytest.mark.parametrize(
    ("changes", "rates"),
    [
        (["a.architecture=timm/resnet18.a1_in1k"], (0.01, 0.01, 0.01)),
        (["a.training.learning_rate=3e-3", "a.architecture=timm/resnet18.a1_in1k"], (0.003, 0.01, 0.01)),
        (["a={architecture: timm/resnet18.a1_in1k, training.learning_rate: 0.2}"], (0.2, 0.01, 0.01)),
        (["a.architecture=microsoft/resnet-50", "a.relabelling.det_learning_rate=0.2"], (0.01, 0.01, 0.2)),
        (["a.training.learning_rate=0.05", "a.architecture=timm/resnet18.a1_in1k"], (0.05, 0.01, 0.01)),
        (["a.architecture=timm/resnet18.a1_in1k", "a.architecture=resnet18"], (0.15, 0.15, 0.15)),
    ],
)
def test_a_hub_model_inherits_no_rate_for_training_from_scratch(changes, rates):
    a = load(*changes, profile="laptop").a
    assert (a.training.learning_rate, a.relabelling.rand_learning_rate, a.relabelling.det_learning_rate) == rates


def test_a_hub_model_is_fine_tuned_gently_in_a_profile_that_extends_nothing():
    b = {"seen": "tiny_plain", "target": "tiny_pooled", "active": {"fractions": 0.5}}
    (profile,) = load_profiles({"dataset": "digits", "a": {"architecture": "timm/resnet18.a1_in1k"}, "b": b})
    assert (profile.a.training.learning_rate, profile.b.training.learning_rate) == (0.01, 0.1)


def test_a_precision_that_does_not_exist_names_those_that_do():
    assert load("a.training.mixed_precision=no").a.training.mixed_precision is False
    with pytest.raises(InputError, match="mixed_precision cannot be 'cpu': write true, false or cpu too"):
        load("a.training.mixed_precision=cpu")


def test_the_paper_profile_follows_the_data_set():
    cifar, svhn = load_profiles("paper", [], "a")
    assert (cifar.a.architecture, cifar.a.training.epochs, cifar.a.sam_radius) == ("resnet50", 200, 0.3)
    assert (svhn.a.architecture, svhn.a.training.milestones, svhn.a.sam_radius) == ("resnet18", (10,), 0.1)
    assert [profile.b.seen[2] for profile in load_profiles("paper", [], "b")] == ["densenet121", "densenet190"]
    assert load("dataset=svhn", "a.training.epochs=1", profile="paper").a.training.epochs == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_type_it(encoding, tmp_path):
    (tmp_path / "base.yaml").write_text("extends: demo\nseed: 010\n")
    lines = [
        "extends: base.yaml  # ε",
        "dataset: CIFAR-10",
        "a.budgets.standard: 32 / 255, 8/255",
        "a:",
        "  training: {learning_rate: 1e-3, augmentation: {flip: 'false'}}",
    ]
    (tmp_path / "mine.yaml").write_bytes("\r\n".join(lines).encode(encoding))
    profile = load(profile=tmp_path / "mine.yaml")
    assert (profile.dataset, profile.seed, profile.a.budgets.standard) == ("cifar10", 10, (8 / 255, 32 / 255))
    training = profile.a.training
    assert (training.learning_rate, training.augmentation.flip, training.epochs) == (0.001, False, 10)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("sed=1", "did you mean 'seed'"),
        ("a.training.epoch=1", "In a.training: .* did you mean 'epochs'"),
        ("dataset=cifar1O", "did you mean 'cifar10'"),
        ("a.invariance_eps=8", "write 8/255"),
        ("a.steps=0", "a.steps cannot be"),
        ("a.steps=yes", "write a number"),
        ("a.steps=99999999999", "less than or equal to 1000000"),
        ("a.sam_radius=nan", "a.sam_radius cannot be"),
        ("a.budgets.sam=1/255", "share no budget"),
        ("b.target=tiny_plain", "must stay unseen"),
        ("b.training_of.tiny_plain.epoc=1", "did you mean 'epochs'"),
        ("when.cifar.seed=1", "Unknown data set"),
        ("when.svhn.sed=1", "did you mean 'seed'"),
        ("a.training.milestones=[5]", "no effect under the cosine schedule"),
        ("b.training.decay=0.5", "no effect under the cosine schedule"),
        ("a={steps: 1, training.epochs: 1, training: {epochs: 2}}", "a.training.epochs is given twice"),
        pytest.param("a" + ".a" * 2000 + "=1", "nested more than", id="dots"),
        ("seed", "KEY=VALUE"),
        ("seed=[1", "not valid YAML"),
    ],
)
def test_a_bad_setting_is_one_sentence(change, message):
    with pytest.raises(InputError, match=message) as error:
        load(change)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no 'name: value' lines"),
        ("extends: mine.yaml", "extends itself"),
        ("extends: dmeo", "did you mean 'demo'"),
        ("extends: demo\na: {steps: 1}\na: {draws: 1}", "a is given twice.*line 3"),
        ("extends: demo\na:\n\tsteps: 1", "line 3, indenting with spaces"),
        ("extends: demo\nb:\n  test_images:", "test_images has no value"),
        ("dataset: digits", "a is missing"),
        ("extends:\N{NO-BREAK SPACE}demo\nseed: 1", "no-break space"),
        ("extends: demo\na.steps: 5\na: {steps: 7}", "a.steps is given twice"),
        ("extends: demo\nseed: 2027-13-45", "seed cannot be"),
        ("extends: demo\na: &loop {training: *loop}", "loop contains itself"),
        pytest.param("extends: demo\na: " + "[" * 600 + "]" * 600, "nested more than", id="deep"),
        pytest.param(DOUBLING, "more than 10000 values or 20 levels", id="doubling"),
        pytest.param("#" * 200_000, "longer than", id="long"),
    ],
)
def test_a_bad_file_is_named(text, message, tmp_path):
    (tmp_path / "mine.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        load(profile=tmp_path / "mine.yaml")
