"""`advlib cache`, `advlib init`, the dry run, and stores that earlier releases wrote."""

import os
import shutil
import time
from pathlib import Path

import pytest
import torch
from helpers import TINY

import advlib
from advlib import Recipe
from advlib.experiments.jobs import Attack, Fit, Moons, Predictions
from advlib.experiments.profile_files import load_profiles
from advlib.running.batch import Batch
from advlib.running.cli import main
from advlib.running.steps import find_notebook
from advlib.store import Store, resolve
from advlib.store.location import lock_for

FIXTURES = Path(__file__).parent.parent / "fixtures"
MOONS = Moons(20, seed=0)
FIT = Fit(MOONS, "toy", Recipe(epochs=50), seed=0)
STORED = [MOONS, FIT, Predictions(FIT, MOONS), Attack(FIT, MOONS, "other class", 0.1, 5, 0.05, seed=0)]


@pytest.fixture
def store(tmp_path, monkeypatch):
    """A copy of the store that format 1 wrote. Never regenerate it: add a new one beside it."""
    shutil.copytree(FIXTURES / "store", tmp_path / "store")
    monkeypatch.setenv("ADVLIB_CACHE", str(tmp_path / "store"))
    monkeypatch.chdir(tmp_path)
    return Store()


def test_a_format_1_store_and_detector_open_whole(store, monkeypatch):
    monkeypatch.setattr(Store, "_compute", pytest.fail)
    (points, labels, _), model, predictions, attack = map(store.get, STORED)
    assert labels.tolist() == predictions.label.tolist()
    torch.testing.assert_close(
        advlib.confidence([model], points), torch.tensor(predictions.confidence.to_numpy()), atol=1e-5, rtol=0
    )
    assert torch.equal(model(attack["images"]).argmax(1), attack["prediction"])
    scores = advlib.Detector.load(FIXTURES / "detector.safetensors", [model]).score(points)
    assert scores[labels == 1].mean() > 0.6 > 0.4 > scores[labels == 0].mean()


def test_listing_and_pruning(store, capsys):
    week_ago = time.time() - 7 * 86_400
    moons, fit, *_ = nodes = resolve(STORED)
    os.utime(store.path(fit), (week_ago, week_ago))
    assert main(["cache"]) == 0
    first, *_, total = capsys.readouterr().out.splitlines()
    assert (first.split()[0], first.split()[2], total.split()[0]) == (fit.key, "7.0", "4")
    assert first.endswith("Fit (architecture toy, seed 0) from Moons (count 20, seed 0)")

    def kept(*arguments):
        main(["cache", "prune", *arguments])
        return [store.path(node).exists() for node in nodes]

    assert kept() == kept("Atack") == [True] * 4
    assert "did you mean 'Attack'" in capsys.readouterr().err
    assert kept("--older-than", "3") == [True, False, True, True]
    assert kept("Attack") == [True, False, True, False]
    with lock_for(store.folder, moons.key):
        assert kept("--all") == [True, False, False, False]


def test_the_dry_run_knows_what_is_cached_and_computes_nothing(store, capsys):
    store.ensure(next(node for node in Batch(["20"], "demo", TINY).nodes if isinstance(node.job, Fit)))
    assert main(["run", "20", "--dry-run", *(f"--set={change}" for change in TINY)]) == 0
    *lines, total = capsys.readouterr().out.splitlines()
    words = ["all digits fit images", "tiny_pooled (seed 0, 2 epochs on all digits fit images)"]
    assert [line.split(maxsplit=2)[2] for line in lines if "cached" in line] == words
    assert total.startswith(f"{len(lines) - 2} of {len(lines)} jobs to do: about")
    assert len(list(store.folder.glob("*.safetensors"))) == len(STORED) + 2
    assert main(["cache", "list", "Fit"]) == 0
    assert words[1] in capsys.readouterr().out


def test_init_gives_copies_that_are_used_and_never_overwritten(tmp_path, monkeypatch):
    assert main(["init", str(tmp_path)]) == 0
    with (tmp_path / "papermill_runs/demo.yaml").open("a") as profile:
        profile.write("seed: 7\n")
    assert main(["init", str(tmp_path)]) == 0
    for folder in (tmp_path, tmp_path / "notebooks"):
        monkeypatch.chdir(folder)
        assert load_profiles("demo")[0].seed == 7
        assert find_notebook("11") == tmp_path / "notebooks/11_composition.ipynb"
    assert main(["run", "11", "--out", "."]) == 1
