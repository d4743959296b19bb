"""A key changes with everything that can change a result, and with nothing else."""

import json
import shutil
import subprocess
import sys
import textwrap
import types
from dataclasses import dataclass, replace
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd
import pytest
import torch

import advlib
from advlib import InputError, Recipe
from advlib.experiments.jobs import Attack, Fit, Images
from advlib.store import Job, Store, resolve
from advlib.store.fingerprint import is_followed

FEW = Images("digits", "test", 25)
FIT = Fit(FEW, "tiny_plain", Recipe(epochs=3), seed=0)


def key(job):
    return resolve([job])[0].key


@dataclass(frozen=True)
class Holder(Job):
    value: Any


def test_keys_cover_every_setting():
    changed = [replace(FIT, seed=1), replace(FIT, data=replace(FEW, limit=26))]
    changed += [replace(FIT, recipe=Recipe(epochs=3, adversary={})), replace(FIT, recipe=Recipe())]
    assert len({key(job) for job in (FIT, *changed)}) == 5
    assert key(FIT) == key(replace(FIT, seed=np.int64(0), recipe={"epochs": "3", "learning_rate": "1/10"}))


def test_an_attack_with_its_images_is_not_the_one_without():
    attacks = [
        Attack(FIT, FEW, goal, 0.1, 1, 0.1, 0, keep_images=keep)
        for goal in ("untargeted", "other class")
        for keep in (True, False)
    ]
    assert len(set(map(key, attacks))) == 4


def helper(x):
    return x


class Scaled:
    def __init__(self, function, scale):
        update_wrapper(self, function)
        self.scale = scale


def with_attribute(function, value):
    function.value = value
    return function


VALUES = [
    lambda n: torch.full((3,), n, dtype=torch.bfloat16),
    lambda n: np.full(3, n),
    lambda n: np.float32(n),
    lambda n: pd.DataFrame({"a": [n], "b": ["text"]}),
    lambda n: {"a": [1, {n, 5}], 2: (3,)},
    lambda n: partial(advlib.pgd, restarts=n),
    lambda n: lambda x: x + n,
    lambda n: torch.nn.Sequential(torch.nn.Dropout(n / 10)),
    lambda n: advlib.build_model("tiny_plain", seed=n),
    lambda n: torch.Generator().manual_seed(n),
    lambda n: [advlib.bim, advlib.pgd][n - 1],
    lambda n: [torch.sin, torch.cos][n - 1],
    lambda n: [np.sin, np.cos][n - 1],
    lambda n: Scaled(helper, n),
    lambda n: torch.vmap(helper, in_dims=n),
    lambda n: torch.func.grad(helper, argnums=n),
    lambda n: torch.autocast("cpu", enabled=n == 1)(helper),
    lambda n: [torch.no_grad, torch.enable_grad][n - 1]()(helper),
    lambda n: with_attribute(lambda: 0, n),
    lambda n: [torch.nn.Linear, torch.ao.nn.quantized.Linear][n - 1],
    lambda n: [{"job": replace(FIT, seed=n)}],
]


@pytest.mark.parametrize("make", VALUES)
def test_any_value_counts_by_its_content_here_and_on_a_worker(make):
    assert key(Holder(make(1))) == key(Holder(make(1))) != key(Holder(make(2)))
    assert key(cloudpickle.loads(cloudpickle.dumps(Holder(make(1))))) == key(Holder(make(1)))


def test_a_path_counts_by_what_is_in_it(tmp_path):
    def key_for(folder, text):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "weights").write_text(text)
        return key(Holder(tmp_path / folder / "weights"))

    assert key_for("a", "1") == key_for("b", "1") != key_for("b", "2")
    whole = key(Holder(tmp_path))
    key_for("c", "1")
    assert key(Holder(tmp_path)) != whole
    with pytest.raises(InputError, match="which does not exist"):
        key(Holder(tmp_path / "absent"))


NOTEBOOK = """
from dataclasses import dataclass
import torch
import advlib
import helpers_beside
from advlib.store import Job

SCALE = 2
UNUSED = 3

class Net(torch.nn.Module):
    _gain = 4
    def __init__(self):
        super().__init__()
        self.width = 5
    def forward(self, x):
        return x * self._gain

@torch.no_grad()
def inner(x, power=6):
    '''Said in words.'''
    # a remark
    return sorted([x**power * SCALE for _ in range(2)], key=lambda v: v + 7)

@dataclass(frozen=True)
class Mine(Job):
    size: int = 8

    def compute(self, work):
        from helpers_beside import late
        start = slice(0, 1).start
        return {"value": Net()(inner(self.size)[0]) + helpers_beside.early() + late() + start, "f": advlib.pgd}

    def in_words(self):
        return "mine"
"""
HELPERS = "def early(): return 11\ndef late(): return 12\ndef idle(): return 13"


def defined(monkeypatch, old="", new=""):
    """The job, as a kernel would hold it after the edit."""
    assert old in NOTEBOOK + HELPERS
    helpers, notebook = types.ModuleType("helpers_beside"), {"__name__": "__main__"}
    monkeypatch.setitem(sys.modules, "helpers_beside", helpers)
    exec(HELPERS.replace(old, new), vars(helpers))
    exec(NOTEBOOK.replace(old, new), notebook)
    return notebook


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("SCALE = 2", "SCALE = 9"),
        ("_gain = 4", "_gain = 9"),
        ("width = 5", "width = 9"),
        ("x * self", "x / self"),
        ("power=6", "power=9"),
        ("v + 7", "v - 7"),
        ("int = 8", "int = 9"),
        ("return 11", "return 9"),
        ("return 12", "return 9"),
        ("advlib.pgd", "advlib.bim"),
        ("@torch.no_grad()", ""),
    ],
)
def test_a_change_to_a_users_code_gives_a_new_key(monkeypatch, old, new):
    assert key(defined(monkeypatch)["Mine"]()) != key(defined(monkeypatch, old, new)["Mine"]())


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# a remark", "# another\n\n    # and one more"),
        ("'''Said in words.'''", ""),
        ("SCALE = 2", "\n\n\nSCALE = 2  # moved down"),
        ("UNUSED = 3", "UNUSED = size = width = 9"),
        ("return 13", "return 9"),
        ('"mine"', '"my job"'),
    ],
)
def test_what_cannot_change_a_result_keeps_the_key(monkeypatch, old, new):
    assert key(defined(monkeypatch)["Mine"]()) == key(defined(monkeypatch, old, new)["Mine"]())


def test_a_helper_that_is_redefined_later_counts_for_a_job_that_exists_already(monkeypatch):
    notebook = defined(monkeypatch)
    job = notebook["Mine"]()
    before = key(job)
    exec("def inner(x): return [x]", notebook)
    assert key(job) != before


def test_advlib_changed_in_memory_counts_too(monkeypatch):
    attack = Attack(FIT, FEW, "other class", 0.1, 1, 0.1, 0)
    before = key(FIT), key(attack)
    monkeypatch.setattr("advlib._engine.acceleration.MIXED_PRECISION_ATTACKS", True)
    assert key(attack) != before[1]
    monkeypatch.setattr("advlib.training.recipe.WARM_UP", 0.5)
    assert key(FIT) != before[0]


def test_a_job_cannot_use_what_cannot_be_followed(monkeypatch, tmp_path):
    notebook = defined(monkeypatch)
    notebook["SCALE"] = types.SimpleNamespace(store=Store(tmp_path))
    with pytest.raises(InputError, match="inner uses SCALE"):
        key(notebook["Mine"]())


KEYS = """
import json
from advlib import Recipe
from advlib.experiments import jobs
from advlib.store import resolve
images = jobs.Images("digits", "test")
fit, wide = (jobs.Fit(images, name, Recipe(), 0) for name in ("tiny_plain", "tiny_pooled"))
named = {
    "images": images, "fit": fit, "wide": wide,
    "explicit": jobs.Fit(images, "tiny_plain", Recipe(learning_rate=0.1), 0),
    "attack": jobs.Attack(fit, images, "other class", 0.1, 1, 0.1, 0),
    "distances": jobs.Distances(fit, images, "fgsm", {}),
}
def show():
    print(json.dumps({name: node.key for name, node in zip(named, resolve(named.values()))}))
"""
TRAINED = {"fit", "wide", "explicit", "attack", "distances"}


@pytest.fixture
def edited(tmp_path):
    """Runs a script on a copy of advlib with some edits, and says which keys differ from the unedited ones."""
    package = Path(advlib.__file__).parent
    shutil.copytree(package, tmp_path / "advlib", ignore=shutil.ignore_patterns("__pycache__"))
    exec(KEYS, names := {})
    before = {name: key(job) for name, job in names["named"].items()}

    def changed_keys(*edits, then="show()"):
        for file, old, new in edits:
            text = (tmp_path / "advlib" / file).read_text()
            assert old in text
            (tmp_path / "advlib" / file).write_text(text.replace(old, new))
        command = [sys.executable, "-c", KEYS + textwrap.dedent(then)]
        after = json.loads(subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout)
        return {name for name in before if before[name] != after[name]}

    return changed_keys


@pytest.mark.parametrize(
    ("edit", "changed"),
    [
        (("training/recipe.py", "Positive = 0.1", "Positive = 0.2"), TRAINED - {"explicit"}),
        (("experiments/jobs/attack.py", '"eps": scale * self.eps', '"eps": scale * self.eps / 2'), {"attack"}),
        (("attacks/bracket.py", "TOLERANCE = 0.004", "TOLERANCE = 0.04"), {"distances"}),
        (("attacks/descent.py", "gradient.sign()", "-gradient.sign()"), TRAINED),
        (("models/small.py", "nn.MaxPool2d", "nn.AvgPool2d"), {"wide"}),
    ],
)
def test_an_edit_to_advlib_changes_the_keys_that_rest_on_it_and_no_others(edited, edit, changed):
    assert edited(edit) == changed


def test_comments_messages_plots_and_new_entries_in_advlib_cost_nothing(edited):
    assert not edited(
        ("training/loop.py", "    optimiser = ", "    # a remark\n\n    optimiser = "),
        ("training/loop.py", "bit for bit.", "exactly."),
        ("training/loop.py", "lower learning_rate.", "try a lower learning_rate."),
        ("display/plots.py", 'GREY = "0.45"', 'GREY = "0.5"'),
        ("models/__init__.py", '    "toy": small.toy,', '    "toy": small.toy,\n    "mine": small.toy,'),
        ("data/datasets.py", "SOURCES = {", 'SOURCES = {"mine": None,'),
        ("experiments/jobs/costs.py", "0.7, 0.35", "0.8, 0.4"),
    )


def test_a_file_edited_under_a_running_kernel_never_lends_its_key_to_the_old_code(edited):
    """The kernel still runs a halved budget, although the file is back to what was released."""
    undo = """
    import pathlib
    file = pathlib.Path("advlib/experiments/jobs/attack.py")
    file.write_text(file.read_text().replace("self.eps / 2", "self.eps"))
    show()
    """
    edit = "experiments/jobs/attack.py", '"eps": scale * self.eps', '"eps": scale * self.eps / 2'
    assert edited(edit, then=undo) == {"attack"}


def test_a_library_is_one_wherever_pip_has_put_it(tmp_path, monkeypatch):
    files = {
        "targeted/__init__.py": "",
        "targeted_module.py": "",
        "targeted-1.dist-info/RECORD": "targeted/__init__.py,,\ntargeted_module.py,,\n",
        "module.py": "",
        "developed/__init__.py": "",
        "developed.egg-info/SOURCES.txt": "developed/__init__.py\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    names = "targeted", "targeted_module", "module", "developed"
    assert [is_followed(name) for name in names] == [False, False, True, True]
