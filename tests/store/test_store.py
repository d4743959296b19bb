import errno
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch

from advlib import InputError
from advlib.experiments.jobs.common import Fit, Images
from advlib.experiments.jobs.paper_a import Attack, Matched, Relabelled
from advlib.store import Job, Store, Work
from advlib.training import Recipe

CALLS = []
FIT = Fit(Images("digits", "train", 100), "tiny_plain", Recipe(epochs=3), seed=0)
FEW = Images("digits", "test", 25)


@dataclass(frozen=True)
class Number(Job):
    file: str

    def files(self):
        return [Path(self.file)]

    def compute(self, work):
        CALLS.append("number")
        time.sleep(0.05)
        return {"value": torch.tensor([int(Path(self.file).read_text())]), "note": "text"}


@dataclass(frozen=True)
class Double(Job):
    number: Number

    def compute(self, work):
        CALLS.append("double")
        return {"value": work.get(self.number)["value"] * 2}


@pytest.fixture
def job(tmp_path):
    CALLS.clear()
    (tmp_path / "number").write_text("2")
    return Double(Number(str(tmp_path / "number")))


def test_a_result_is_computed_once_even_when_several_want_it(job, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: Store(tmp_path).get(job)["value"].item(), range(4)))
    assert (results, CALLS) == ([4] * 4, ["number", "double"])


def test_results_follow_the_content_of_their_inputs(job, tmp_path):
    Store(tmp_path).get(job)
    (tmp_path / "number").write_text("02")
    assert (Store(tmp_path).get(job)["value"], CALLS[2:]) == (4, ["number"])
    (tmp_path / "number").write_text("5")
    assert Store(tmp_path).get(job)["value"] == 10


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-3], lambda b: b[:-1] + b"\x01", lambda b: b"", lambda b: b"<html>" * 9]
)
def test_a_damaged_entry_is_named_and_recomputed(job, tmp_path, damage):
    Store(tmp_path).get(job)
    path = Store(tmp_path).path(job)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(UserWarning, match=f"{path.name} is damaged"):
        assert Store(tmp_path).get(job)["value"] == 4


def test_a_full_disk_leaves_no_entry_and_the_next_run_goes_on(job, tmp_path, monkeypatch):
    def half_write(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    Store(tmp_path).get(job.number)
    with monkeypatch.context() as patch:
        patch.setattr("advlib.store.store.save_file", half_write)
        with pytest.raises(InputError, match="free some space"):
            Store(tmp_path).get(job)
    assert not list(tmp_path.glob("*/Double*"))
    assert (Store(tmp_path).get(job)["value"], CALLS.count("number")) == (4, 1)


def test_keys_cover_every_setting():
    changed = [replace(FIT, seed=1), replace(FIT, data=FEW), replace(FIT, recipe=Recipe(epochs=3, adversary={}))]
    assert len({job.key for job in (FIT, *changed)}) == 4
    assert FIT.key == replace(FIT, recipe=Recipe(epochs="3", learning_rate="1/10")).key


def test_a_diverged_fit_stores_nothing(tmp_path):
    with pytest.raises(InputError, match="NaN"):
        Store(tmp_path).get(replace(FIT, recipe=Recipe(learning_rate=1e30)))
    assert not list(tmp_path.glob("*/Fit*"))


@pytest.mark.parametrize("job", [FIT, Matched(FIT, FEW, 3, 0.1, 0), Attack(FIT, FEW, "other class", 0.1, 3, 0.03, 0)])
def test_an_interrupted_job_resumes_to_the_same_bits(job, tmp_path, monkeypatch):
    monkeypatch.setattr("advlib.store.store.CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr("advlib.store.store.CHUNK", 10)
    unbroken, store = Store(tmp_path / "unbroken").ensure(job), Store(tmp_path / "broken")
    for each in job.inputs():
        store.ensure(each)

    def save_then_stop(self, name, result, save=Work._save):
        save(self, name, result)
        raise KeyboardInterrupt

    monkeypatch.setattr(Work, "_save", save_then_stop)
    for _ in range(3 if job is FIT else 2):  # each attempt gets one checkpoint further
        with pytest.raises(KeyboardInterrupt):
            store.ensure(job)
    assert store.ensure(job) == unbroken
    assert not list(tmp_path.glob("*/*/*.partial"))


def test_derived_sets_carry_their_targets_labels(tmp_path):
    store, matched = Store(tmp_path), Matched(FIT, FEW, 3, 0.1, 0)
    labels = store.get(FEW).labels
    assert torch.equal(store.get(matched).labels, labels)
    assert (matched.source_rows(25) != torch.arange(25)).all()
    relabelled = store.get(Relabelled(Attack(FIT, FEW, "next class", 0.5, 3, 0.1, 0, "l2")))
    assert torch.equal(relabelled.labels, (labels + 1) % 10)


def test_the_validation_images_are_kept_from_the_classifiers(tmp_path):
    fit, validation = (Store(tmp_path).get(Images("digits", part)).images for part in ("fit", "validation"))
    assert (len(fit), len(validation), len(torch.cat([fit, validation]).unique(dim=0))) == (1038, 259, 1297)


def test_an_attack_can_be_scaled_to_change_a_given_share(tmp_path):
    fit = Fit(Images("digits", "train"), "tiny_plain", Recipe(epochs=3), seed=0)
    result = Store(tmp_path).get(
        Attack(fit, Images("digits", "test", 200), "other class", 0.5, 5, 0.2, 0, changing=0.4)
    )
    assert (result["prediction"] != result["source"]).float().mean() == pytest.approx(0.4, abs=0.015)
    assert 0 < result["budget"][0] < 0.5


def test_the_defaults_that_keys_leave_out_do_not_change():
    """If one has to, raise the version of every job that trains."""
    assert Recipe(adversary={}).model_dump() == {
        "epochs": 10, "batch_size": 128, "learning_rate": 0.1, "momentum": 0.9, "weight_decay": 5e-4,
        "schedule": "cosine", "milestones": (), "decay": 0.1, "sam_radius": 0, "mixed_precision": True,
        "augmentation": {"shift": 0, "flip": False, "degrees": 0, "jitter": 0},
        "adversary": {"eps": 8 / 255, "steps": 7, "relative_step": 0.2},
    }  # fmt: skip
