import pytest
from helpers import TINY

from advlib import InputError
from advlib.attackability import KINDS
from advlib.experiments.jobs.common import Fit, Images
from advlib.experiments.jobs.paper_a import Composition
from advlib.experiments.needs import NOTEBOOKS, paper_of
from advlib.experiments.plans import PlanB
from advlib.experiments.profile_files import load_profiles
from advlib.experiments.project import HOME
from advlib.store import Store, in_order

PROFILES = [path.stem for path in (HOME / "papermill_runs").glob("*.yaml")]


def load(*changes, profile="demo"):
    return load_profiles(str(profile), changes)[0]


def test_every_notebook_declares_its_needs():
    assert sorted(path.stem for path in (HOME / "notebooks").glob("*.ipynb")) == list(NOTEBOOKS)


@pytest.mark.parametrize("name", PROFILES)
def test_an_ensemble_is_four_other_seeds_of_the_attacked_recipe(name):
    needs = [needs(profile) for book, needs in NOTEBOOKS.items() for profile in load_profiles(name, [], paper_of(book))]
    judged = [job for job in in_order(job for each in needs for job in each.values()) if isinstance(job, Composition)]
    assert judged
    for job in judged:
        models = [job.attack.model, *job.ensemble]
        assert len({model.seed for model in models}) == (len(models) if job.attack.changing else 5)
        assert len({(model.data, model.architecture, model.recipe) for model in models}) == 1


@pytest.mark.parametrize("name", PROFILES)
def test_nothing_of_the_target_or_the_test_set_is_upstream_of_a_detector_or_a_threshold(name):
    for profile in load_profiles(name, [], "b"):
        plan = PlanB(profile)
        thresholds = [plan.threshold(method, kind) for method in ("fgsm", "pgd", "auto") for kind in KINDS]
        detectors = [plan.detector(kind, method) for method in ("fgsm", "auto") for kind in KINDS]
        upstream = in_order([*thresholds, *detectors])
        assert {job.architecture for job in upstream if isinstance(job, Fit)} == set(profile.b.seen)
        assert {job.part for job in upstream if isinstance(job, Images)} == {"fit", "validation"}


def test_fitting_a_detector_reads_nothing_but_its_declared_inputs(tmp_path):
    detector = PlanB(load(*TINY)).detector("robust")
    Store(tmp_path).ensure(detector)
    assert {path.stem for path in tmp_path.glob("*/*.safetensors")} == {job.key for job in in_order([detector])}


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
    assert (training.learning_rate, training.augmentation.flip, training.epochs) == (0.001, False, 20)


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
    ],
)
def test_a_bad_file_is_named(text, message, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load(profile=tmp_path / "mine.yaml")
