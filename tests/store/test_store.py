import errno
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch

from advlib import InputError, Recipe
from advlib.experiments.jobs import Attack, Fit, Images, Matched, Table
from advlib.store import Job, Store, Work, resolve
from advlib.store.location import lock_for

FIT = Fit(Images("digits", "train", 100), "tiny_plain", Recipe(epochs=3), seed=0)
FEW = Images("digits", "test", 25)


@dataclass(frozen=True)
class Number(Job):
    file: str

    def files(self):
        return [Path(self.file)]

    def compute(self, work):
        time.sleep(0.05)
        return {"value": torch.tensor([int(Path(self.file).read_text())]), "note": "text"}


@dataclass(frozen=True)
class Double(Job):
    number: Number

    def compute(self, work):
        return {"value": work.get(self.number)["value"] * 2}


@dataclass(frozen=True)
class Calling(Job):
    function: Callable

    def compute(self, work):
        return self.function(work)


@pytest.fixture
def calls(monkeypatch):
    """The kinds of job that have been computed."""
    calls, compute = [], Store._compute

    def noted(store, node, inputs):
        calls.append(type(node.job).__name__)
        compute(store, node, inputs)

    monkeypatch.setattr(Store, "_compute", noted)
    return calls


@pytest.fixture
def job(tmp_path):
    (tmp_path / "number").write_text("2")
    return Double(Number(str(tmp_path / "number")))


def test_a_result_is_computed_once_even_when_several_want_it(job, tmp_path, calls):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: Store(tmp_path).get(job)["value"].item(), range(4)))
    assert (results, calls) == ([4] * 4, ["Number", "Double"])


def test_results_follow_the_content_of_their_inputs_even_within_one_kernel(job, tmp_path, calls):
    store = Store(tmp_path)
    store.get(job)
    (tmp_path / "number").write_text("02")
    assert (store.get(job)["value"], calls[2:]) == (4, ["Number"])
    (tmp_path / "number").write_text("5")
    assert store.get(job)["value"] == 10


def test_waiting_for_another_run_is_announced(job, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("advlib.store.computing.PATIENCE_SECONDS", 0)
    store, said = Store(tmp_path), ""
    with ThreadPoolExecutor(1) as pool:
        with lock_for(store.folder, resolve([job.number])[0].key):
            waiting = pool.submit(store.get, job)
            while not said and not waiting.done():
                said = capsys.readouterr().err
        assert waiting.result()["value"] == 4
    assert "waiting for another run to finish Number" in said


def test_a_result_may_hold_arrays_numbers_text_and_one_tensor_twice(tmp_path):
    def varied(work):
        half = torch.ones(2, dtype=torch.bfloat16)
        return {"a": np.arange(3)[::-1], "b": np.float32(0.5), "c": np.array(["x"]), "d": half, "e": half, "f": (1, 2)}

    result = Store(tmp_path).get(Calling(varied))
    assert [result["a"].tolist(), result["b"], result["c"], result["e"].tolist(), result["f"]] == [
        [2, 1, 0], 0.5, ["x"], [1, 1], [1, 2]
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda work: torch.ones(2), "returned a Tensor; return a dict"),
        (lambda work: {"net": torch.nn.ReLU()}, "'net', which cannot be stored"),
        (lambda work: work.get(FEW), "asks for a Images that is not among its inputs"),
    ],
)
def test_a_slip_in_a_users_job_is_named(function, message, tmp_path):
    with pytest.raises(InputError, match=message):
        Store(tmp_path).get(Calling(function))


@dataclass(frozen=True)
class Text(Job):
    path: "Path"  # as under `from __future__ import annotations`

    def compute(self, work):
        return {"text": self.path.read_text()}


def test_a_file_in_a_field_is_never_stored_under_another_contents_key(tmp_path):
    store, file = Store(tmp_path), tmp_path / "text"
    file.write_text("one")
    (listed,) = resolve([Text(str(file))])
    file.write_text("two")
    with pytest.raises(InputError, match="has changed since this run began"):
        store.ensure(listed)
    assert store.get(Text(str(file)))["text"] == "two"
    file.write_text("one")
    assert store.get(Text(str(file)))["text"] == "one"


def test_a_file_that_a_jobs_code_holds_counts_unless_the_job_writes_to_it(tmp_path, calls):
    store, source, log = Store(tmp_path), tmp_path / "source", tmp_path / "log"

    def copy(work):
        log.write_text(log.read_text() + ".")
        return {"text": source.read_text()}

    log.write_text("")
    for text in ("one", "one", "two"):
        source.write_text(text)
        assert store.get(Calling(copy))["text"] == text
    assert log.read_text() == ".."


def test_a_forgotten_decorator_is_named():
    class Mine(Table):
        size: int

    with pytest.raises(InputError, match=r"put @dataclass\(frozen=True\) above"):
        Mine(3)


def test_two_loops_of_one_job_keep_their_checkpoints_apart(tmp_path, monkeypatch):
    def twice(work):
        first = work.in_chunks(4, lambda span: {"x": torch.arange(4)[span]})
        return {"sum": first["x"] + work.in_chunks(4, lambda span: {"x": 10 * torch.arange(4)[span]})["x"]}

    monkeypatch.setattr("advlib.store.keys.CHUNK", 2)
    assert Store(tmp_path).get(Calling(twice))["sum"].tolist() == [0, 11, 22, 33]


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-3], lambda b: b[:-1] + b"\x01", lambda b: b"", lambda b: b"<html>" * 9]
)
def test_a_damaged_entry_is_named_and_recomputed(job, tmp_path, damage):
    Store(tmp_path).get(job)
    path = Store(tmp_path).path(*resolve([job]))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(UserWarning, match=f"{path.name} is damaged"):
        assert Store(tmp_path).get(job)["value"] == 4


def test_a_full_disk_leaves_no_entry_and_the_next_run_goes_on(job, tmp_path, monkeypatch, calls):
    def half_write(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    Store(tmp_path).get(job.number)
    with monkeypatch.context() as patch:
        patch.setattr("advlib.store.entries.save_file", half_write)
        with pytest.raises(InputError, match="free some space"):
            Store(tmp_path).get(job)
    assert not list(tmp_path.glob("*/Double*"))
    assert (Store(tmp_path).get(job)["value"], calls.count("Number")) == (4, 1)


def test_a_diverged_fit_stores_nothing(tmp_path):
    with pytest.raises(InputError, match="NaN"):
        Store(tmp_path).get(replace(FIT, recipe=Recipe(learning_rate=1e30)))
    assert not list(tmp_path.glob("*/Fit*"))


@pytest.mark.parametrize("job", [FIT, Matched(FIT, FEW, 3, 0.1, 0), Attack(FIT, FEW, "other class", 0.1, 3, 0.03, 0)])
def test_an_interrupted_job_resumes_to_the_same_bits(job, tmp_path, monkeypatch):
    monkeypatch.setattr("advlib.store.computing.CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr("advlib.store.keys.CHUNK", 10)
    (node,) = resolve([job])
    unbroken, store = Store(tmp_path / "unbroken").ensure(node), Store(tmp_path / "broken")
    for each in node.inputs:
        store.ensure(each)

    def save_then_stop(self, name, result, save=Work._save):
        save(self, name, result)
        raise KeyboardInterrupt

    monkeypatch.setattr(Work, "_save", save_then_stop)
    for _ in range(3 if job is FIT else 2):  # each attempt gets one checkpoint further
        with pytest.raises(KeyboardInterrupt):
            store.ensure(node)
    assert store.ensure(node) == unbroken
    assert not list(tmp_path.glob("*/*/*.partial"))
