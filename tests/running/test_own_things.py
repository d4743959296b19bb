"""Profiles that name the user's images, networks, attacks and recipes."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY, random_pixels, write_class_folders
from PIL import Image

import advlib
from advlib.experiments import SetupA, SetupB, jobs
from advlib.experiments.profile_files import load_profiles
from advlib.running.batch import Batch
from advlib.running.cli import main
from advlib.store import Store

CODE = """
import torch, advlib
from torch import nn

def build(channels, classes, width=4):
    layers = nn.Conv2d(channels, width, 3, 2), nn.BatchNorm2d(width), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(4 * width, classes))

def wide(channels, classes):
    return build(channels, classes, 6)

def ten():
    return build(3, 10)

def iterated(model, images, labels, *, eps, steps, targets=None):
    return advlib.bim(model, images, labels, eps=eps, steps=steps, targets=targets)  # a remark

def greedy(model, images, labels, *, eps, targets=None):
    return (images + 2 * eps).clamp(0, 1)

def unclipped(model, images, labels, *, eps=0.01, targets=None):
    return images + eps

def smallest(model, images, labels):
    return advlib.min_perturbation(model, images, labels).images

def doubled(model, images, labels):
    return 2 * nn.functional.cross_entropy(model(images), labels)

def per_image(model, images, labels):
    return nn.functional.cross_entropy(model(images), labels, reduction="none")
"""
TRAINED = """
extends: demo
dataset: ./photos
a:
  architecture: code.py:build
  attack: code.py:iterated
  ensemble_size: 2
  bug_below: 0.3
  recipes:
    twice: {loss: code.py:doubled}
b:
  seen: code.py:wide, tiny_plain
  target: code.py:build
  attacks: [code.py:smallest]
"""
GIVEN = """
extends: demo
dataset: photos
a.networks.standard: [code.py:build@0.pt, code.py:build@1.pt, code.py:build@2.pt]
b: {seen: [code.py:build@0.pt, code.py:build@1.pt], target: code.py:build@2.pt}
"""
NAMES = ["$a", "b, c", "dé"]
HOME = Path("a project")  # not the current folder, since paths start at the profile


@pytest.fixture(autouse=True)
def project(own_store):
    pixels, labels = random_pixels(90, classes=3)
    write_class_folders(HOME / "photos", pixels[:, :12, :10], labels, NAMES)
    for name, text in {"code.py": CODE, "trained.yaml": TRAINED, "given.yaml": GIVEN}.items():
        (HOME / name).write_text(text)
    build = runpy.run_path(str(HOME / "code.py"))["build"]
    for seed in range(3):
        torch.manual_seed(seed)
        model = advlib.train(build(3, 3), *advlib.load_dataset(HOME / "photos", "train"), epochs=40, learning_rate=0.3)
        torch.save(model.state_dict(), HOME / f"{seed}.pt")


def run(profile, *arguments):
    return main(["run", "--profile", f"{HOME / profile}.yaml", *(f"--set={change}" for change in TINY), *arguments])


def keys(profile, *notebooks):
    return {node.key: node.job for node in Batch(notebooks, f"{HOME / profile}.yaml", []).nodes}


@pytest.mark.parametrize("options", [["--workers=2"], pytest.param(["--workers=1"], marks=pytest.mark.slow)])
def test_own_images_networks_attacks_and_recipes_give_the_papers_tables(options):
    assert run("trained", "11", "22", "33", "--out=out", "--set=a.fmn_steps=5", *options) == 0
    a2, b8, recipes = (pd.read_csv(f"out/tables/{name}.csv") for name in ("A2", "B8", "recipes"))
    assert (set(a2.dataset), set(a2.n_images), "below_0.3" in a2) == ({"photos"}, {18}, True)
    assert (b8.attack.tolist(), {"wide", "tiny_plain"} <= set(b8)) == (["smallest"], True)
    assert recipes[["recipe", "n_seeds"]].to_numpy().tolist() == [["standard", 3], ["twice", 3]]
    assert set(pd.read_csv("out/tables/bugs_by_class.csv")["class"]) <= set(NAMES)
    made = keys("trained", "11").values()
    assert {len(job.ensemble) for job in made if isinstance(job, jobs.Composition)} == {2}
    assert {job.in_words().partition("-")[0] for job in made if isinstance(job, jobs.Attack)} == {"iterated"}


def test_given_networks_are_not_fitted_and_what_needs_others_is_skipped(capsys):
    assert run("given", "11", "12", "13", "21", "--out=out", "--set=a={fmn_steps: 5, sharpness_eps: 0.5}") == 0
    assert "Skipping 13_robust_datasets.ipynb: It needs networks under a.networks.adv" in capsys.readouterr().out
    assert not {path.name.partition("-")[0] for path in Path("store/v1").iterdir()} & {"Fit", "FitOwn"}
    reasons = pd.read_csv("out/claims.csv", index_col="id").query("verdict == 'not testable'").measured
    assert reasons.index.tolist() == ["A2", "A3", "A4", "A5", "A6", "A7", "A8", "B1", "B2"]
    assert reasons.index[reasons.str.startswith("It needs 30 ")].tolist() == ["A2", "A4", "B1", "B2"]  # of 9 images
    assert {"A2.csv", "B2.csv"} <= {path.name for path in Path("out/tables").iterdir()}

    setup = SetupB(load_profiles(HOME / "given.yaml")[0])
    assert list(setup.networks) == ["build@0", "build@1", "build@2"]
    learning, scoring = Store().get_all([setup.validation, setup.test])
    assert (len(learning.labels), len(scoring.labels), scoring.classes) == (9, 9, NAMES)
    assert len(torch.cat([learning.images, scoring.images]).unique(dim=0)) == 18


def edit(old, new):
    (HOME / "code.py").write_text(CODE.replace(old, new))


def repaint():
    Image.new("RGB", (10, 12)).save(next(HOME.glob("photos/*/*.png")))


@pytest.mark.parametrize(
    ("profile", "change", "renewed", "kept"),
    [
        ("trained", lambda: edit("a remark", "other words"), set(), {"FitOwn", "Attack", "OwnDistances"}),
        ("trained", lambda: (HOME / "photos/.DS_Store").write_text("x"), set(), {"OwnImages"}),
        ("trained", lambda: edit("advlib.bim", "advlib.pgd"), {"Attack"}, {"FitOwn", "OwnDistances"}),
        ("trained", lambda: edit("labels).images", "labels, steps=3).images"), {"OwnDistances"}, {"Attack"}),
        ("trained", lambda: edit("2 * nn", "3 * nn"), {"FitOwn"}, {"Distances"}),
        ("trained", lambda: edit("nn.ReLU", "nn.GELU"), {"FitOwn", "Attack"}, {"OwnImages", "Fit"}),
        ("trained", repaint, {"OwnImages", "Attack"}, set()),
        ("given", lambda: (HOME / "1.pt").write_bytes((HOME / "1.pt").read_bytes() + b" "), {"Given"}, {"OwnImages"}),
    ],
)
def test_an_edit_renews_the_results_that_rest_on_it(profile, change, renewed, kept):
    before = keys(profile, "11", "22", "33")
    change()
    new_kinds = {type(job).__name__ for key, job in keys(profile, "11", "22", "33").items() if key not in before}
    assert new_kinds >= renewed
    assert not new_kinds & kept


@pytest.mark.parametrize(
    ("profile", "change", "message"),
    [
        ("trained", "dataset=./fotos", "There is no data at"),
        ("trained", "a.architecture=nets.py:build", "There is no file"),
        ("trained", "a.architecture=a project/code.py:biuld", "has no biuld()"),
        ("trained", "a.architecture=a project/code.py:build@a project/0.pt", "has no siblings"),
        ("trained", "b.target=a project/code.py:ten", "ten has 10 classes, but the data has 3"),
        ("trained", "a.attack=a project/code.py:greedy", "beyond its budget"),
        ("trained", "a.attack=a project/code.py:unclipped", "not within [0, 1]"),
        ("trained", "a.attack=a project/code.py:smallest", "takes no eps="),
        ("trained", "b.attacks=a project/code.py:unclipped", "not within [0, 1]"),
        ("trained", "a.training.loss=a project/code.py:per_image", "per_image returned no loss"),
        ("trained", "a.recipes.twice.label_smoothing=0.1", "no effect on a loss"),
        ("given", "b.target=a project/code.py:build@3.pt", "There is no weights file"),
        ("given", "b.target=a project/code.py:wide@a project/2.pt", "does not fit the model"),
        ("given", "a.networks.standard=[tiny_plain, tiny_pooled]", "has no weights"),
        ("given", "a.ensemble_size=3", "has 3 networks"),
    ],
)
def test_a_mistake_is_one_sentence_before_any_long_work(profile, change, message, capsys):
    assert run(profile, "11", "22", f"--set={change}") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert {path.name.partition("-")[0] for path in Path().glob("store/v1/*-*")} <= {"OwnImages", "Given"}


def test_a_given_network_that_answers_in_another_order_is_refused(capsys):
    (HOME / "photos/$a").rename(HOME / "photos/z")
    assert run("given", "21") == 1
    assert "answers in another order of classes" in capsys.readouterr().err


@pytest.mark.slow
def test_every_notebook_runs_on_two_classes_of_five_channels():
    pixels, labels = random_pixels(100, classes=2)
    np.savez(HOME / "five.npz", images=np.concatenate([pixels, pixels[..., :2]], 3)[:, :9, :14], labels=labels)
    smaller = "a={fmn_steps: 5, matching.steps: 20, relabelling.steps: 2, sharpness_eps: 0.5, training.epochs: 20}"
    assert (
        run(
            "trained",
            "--out=out",
            f"--set=dataset={HOME}/five.npz",
            f"--set={smaller}",
            "--set=a.budgets.standard=32/255, 0.5",
        )
        == 0
    )
    assert len(pd.read_csv("out/claims.csv")) == 14


@pytest.mark.slow
def test_a_saved_hub_model_resizes_the_folder_and_is_used_or_fine_tuned():
    hub = pytest.importorskip("transformers")
    config = hub.ResNetConfig(
        embedding_size=4, hidden_sizes=[4], depths=[1], id2label=dict(enumerate([*NAMES, "x"][::-1]))
    )
    bare = hub.ResNetForImageClassification(config).eval()
    processor = hub.ConvNextImageProcessor(size={"shortest_edge": 8}, crop_pct=0.8)
    for each in (bare, processor):
        each.save_pretrained(HOME / "saved")
    (HOME / "hub.yaml").write_text(
        "extends: trained.yaml\na: {architecture: saved, training.epochs: 1}\nb.target: saved"
    )
    (profile,) = load_profiles(HOME / "hub.yaml")
    setup, store = SetupB(profile), Store()
    model, images = store.get(setup.networks["saved"]), store.get(setup.held_out).images
    files = [Image.open(path) for path in sorted(HOME.glob("photos/*/*.png"))]
    theirs = bare(**processor(images=files, return_tensors="pt")).logits[:, [3, 2, 1]]
    assert torch.cdist(advlib.logits(model, images), theirs, p=torch.inf).amin(1).max() < 1e-5
    assert advlib.logits(store.get(SetupA(profile).networks()[0]), images).shape == (18, 3)
