"""A folder of results never mixes settings, loses a result, or touches someone else's file."""

from pathlib import Path

import nbformat
import pandas as pd
import pytest
from helpers import PARAMETERS, START, write_notebook

from advlib.running import kernels
from advlib.running.cli import main

REPORT = """
from advlib.experiments import Claim, Condition
from advlib.intervals import percent
run.table("mine", {"seed": [run.profile.seed], "steps": [run.profile.a.steps], "note": ["=1+1"], "code": ["007"]}, "")
run.judge(Claim("C1", "Mostly true.", [Condition("share; of all", percent([1] * 50), above=50)]))
"""


def notebook(name="mine", parameters="", start=START, report=REPORT):
    return write_notebook(Path(f"{name}.ipynb"), ("parameters", f"{PARAMETERS}\n{parameters}"), start, report)


def run(*arguments):
    return main(["run", *map(str, arguments)])


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["index.html", "claims.csv", "mine.ipynb", "notes.txt", "advlib-run.json"])
def test_someone_elses_folder_is_refused_before_any_work(name, capsys, monkeypatch):
    monkeypatch.setattr(kernels, "execute", pytest.fail)
    Path("out").mkdir()
    Path("out", name).write_text("theirs")
    assert run(notebook(), "20", "--out", "out") == 1
    assert f"holds {name}, which no run" in capsys.readouterr().err
    assert (contents("out"), Path("store").exists()) == ({Path("out", name): b"theirs"}, False)


def test_other_settings_get_their_own_folder_or_are_refused(capsys):
    assert run(notebook()) == 0
    first = contents("papermill_runs/demo")
    assert first[Path("papermill_runs/demo/tables/mine.csv")].splitlines()[1] == b"0,20,'=1+1,007,digits"

    assert run(notebook("other"), "--set=a.steps=7", "--out", "papermill_runs/demo") == 1
    assert "a.steps is 20 in place of 7" in capsys.readouterr().err
    assert run(notebook(), "--set=dataset=svhn", "--out", "papermill_runs/demo") == 1
    assert "holds results on digits" in capsys.readouterr().err
    assert run(notebook(), notebook("other", "seed = 3"), "--out", "new") == 1
    assert "have different settings" in capsys.readouterr().err
    assert main(["audit", "torch.nn:Flatten", "digits", "--out", "papermill_runs/demo"]) == 1
    assert "an audit never overwrites" in capsys.readouterr().err

    assert run(notebook(), "--set=a.steps=7") == 0
    assert pd.read_csv("papermill_runs/demo-2/tables/mine.csv").steps.tolist() == [7]
    assert contents("papermill_runs/demo") == first

    Path("papermill_runs/demo/claims.csv").write_text("my remarks")
    assert run(notebook(), "--out", "papermill_runs/demo") == 1
    assert "claims.csv, which was made or changed by hand" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("parameters", "start", "options", "seed", "steps"),
    [
        ('seed = 3\nsettings = ["a.steps=5"]', START, [], 3, 5),
        ('seed = 3\nsettings = {"a.steps": 5}', START, ["--set=seed=4"], 4, 5),
        ("", "seed = 5\n" + START, ["--set=a.steps=6"], 5, 6),
        ("", 'import advlib\nrun = advlib.start("demo", seed=6)', ["--set=a.steps=6"], 6, 20),
    ],
)
def test_the_report_says_what_the_notebook_used(parameters, start, options, seed, steps):
    assert run(notebook(parameters=parameters, start=start), *options, "--out", "out") == 0
    assert pd.read_csv("out/tables/mine.csv")[["seed", "steps"]].to_numpy().tolist() == [[seed, steps]]
    index = Path("out/index.html").read_text()
    assert f", seed {seed}," in index
    assert f"\nseed: {seed}\n" in index
    assert f"\n  steps: {steps}\n" in index


def test_a_run_keeps_its_starting_settings_and_cells(monkeypatch):
    def edit_then_execute(*arguments, execute=kernels.execute):
        Path("mine.yaml").write_text("extends: demo\nseed: 2")
        notebook(report="1 / 0")
        return execute(*arguments)

    Path("mine.yaml").write_text("extends: demo\nseed: 1")
    monkeypatch.setattr(kernels, "execute", edit_then_execute)
    assert run(notebook(parameters='profile = "mine.yaml"')) == 0
    assert pd.read_csv("papermill_runs/mine/tables/mine.csv").seed.tolist() == [1]


def test_no_rerun_loses_a_finished_result(capsys):
    assert run(notebook(), "--out", "out") == 0
    good = contents("out")

    assert run(notebook(report=REPORT + "1 / 0"), "--out", "out") == 1
    assert "mine failed in cell [4] (ZeroDivisionError" in capsys.readouterr().err
    assert "ZeroDivisionError" in Path("out/mine.failed.ipynb").read_text()
    assert [path.name for path in good if path.read_bytes() != good[path]] == ["advlib-run.json"]

    assert run(notebook("copy", report=REPORT.replace("[1] * 50", "[0] * 50")), "--out", "out") == 0
    verdicts = pd.read_csv("out/claims.csv")[["notebook", "verdict"]].to_numpy().tolist()
    assert verdicts == [["copy", "not held"], ["mine", "held"]]
    assert sorted(path.name for path in Path("out/tables").glob("*.csv")) == ["mine-copy.csv", "mine.csv"]

    assert run(notebook(), "--out", "out") == 0
    assert not Path("out/earlier").exists()  # nothing differed
    assert not Path("out/mine.failed.ipynb").exists()

    assert run(notebook(report=REPORT.replace('"mine"', '"renamed"')), "--out", "out") == 0
    (earlier,) = Path("out/earlier").iterdir()
    assert (earlier / "tables/mine.csv").read_bytes() == good[Path("out/tables/mine.csv")]
    assert '"mine"' in nbformat.read(earlier / "mine.ipynb", 4).cells[-1].source
    assert sorted(path.name for path in Path("out/tables").glob("*.csv")) == ["mine-copy.csv", "renamed.csv"]
