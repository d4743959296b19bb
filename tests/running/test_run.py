"""The command line and the notebooks, end to end."""

import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import papermill
import pytest
import scipy.io
from helpers import PARAMETERS, START, TINY, random_pixels, write_notebook, write_parquet

from advlib.experiments.project import HOME
from advlib.running.cells import has_tag
from advlib.running.cli import main
from advlib.running.steps import plan_steps

NOTEBOOKS = sorted((HOME / "notebooks").glob("*.ipynb"))


def run(*arguments, changes=TINY):
    return main(["run", *map(str, arguments), *(f"--set={change}" for change in changes)])


def test_runs_add_up_to_one_report_whose_links_work(tmp_path, capsys):
    (tmp_path / "<b>.yaml").write_text("extends: demo")
    for notebooks in (["21"], ["90", "20_attackability.ipynb"]):
        assert run(*notebooks, "--profile", "<b>.yaml", "--out", "out") == 0
    assert "As paper B's Table 2" in capsys.readouterr().out

    assert pd.read_csv("out/claims.csv").id.tolist() == ["B1", "B2"]
    assert pd.read_csv("out/tables/B2.csv").setting.tolist() == ["all", "uni", "spec", "vspec"]
    index = (tmp_path / "out/index.html").read_text()
    links = set(re.findall(r'(?:href|src)="(?!data:)([^#"]+)"', index))
    assert {"20_attackability.html", "21_detectors.ipynb", "figures/B1.png", "tables/B3.csv"} <= links
    assert all((tmp_path / "out" / link).exists() for link in links)
    assert "Profile &lt;b&gt;" in index
    scoreboard = (tmp_path / "out/90_scoreboard.html").read_text()
    assert re.findall(r"Claim ([AB]\d),", scoreboard) == ["B1", "B2"]
    assert 'href="20_attackability.html"' in (tmp_path / "out/21_detectors.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["19"], "Unknown notebook '19'"),
        (["--profile", "labtop"], "did you mean 'laptop'"),
        (["--profile", "mine.yaml"], "no profile file"),
        (["--set", "seeed=1"], "did you mean 'seed'"),
        (["--set", "device=gpu"], "not available"),
        (["--profile", "laptop"], "put that file in"),
        (["--out", "/dev/null/out"], "Cannot use"),
    ],
)
def test_bad_input_is_one_sentence_before_any_work(arguments, message, tmp_path, capsys):
    assert run(*arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


OWN_JOB = """
from dataclasses import dataclass
from advlib.store import Job
from beside_the_notebook import OFFSET

@dataclass(frozen=True)
class Square(Job):
    side: int

    def compute(self, work):
        with open("calls.txt", "a") as calls:
            calls.write(f"{self.side} ")
        return {"area": self.side**2 + OFFSET}  # a remark
"""
OWN_NOTEBOOK = [
    ("parameters", PARAMETERS),
    "%matplotlib inline\n" + START,
    OWN_JOB,
    ("jobs", "squares = {side: Square(side) for side in (2, 3)}"),
    'run.table("areas", run.get([*squares.values(), Square(4)]), "The last was not declared.")',
]


def own_notebook(folder, old="", new="", offset=0):
    cells = [cell.replace(old, new) if isinstance(cell, str) else cell for cell in OWN_NOTEBOOK]
    path = write_notebook(folder / "any name {1}.ipynb", *cells)
    (folder / "beside_the_notebook.py").write_text(f"OFFSET = {offset}")
    return path


@pytest.mark.parametrize("options", [["--workers", "1"], ["--workers", "2"]])
def test_a_kind_of_job_from_a_notebook_is_listed_cached_and_never_stale(options, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("ADVLIB_CACHE", "a_relative_store")
    folder = tmp_path / "elsewhere"
    assert run(own_notebook(folder), "--dry-run") == 0
    first, _, total = capsys.readouterr().out.splitlines()
    assert first.split(maxsplit=2) == ["unknown", "Square", "Square (side 2)"]
    assert re.fullmatch("2 of 2 jobs to do: .* 2 of unknown cost.", total)
    assert not (folder / "calls.txt").exists()

    for _ in range(2):
        assert run(own_notebook(folder), "--out", "out", *options) == 0
        assert pd.read_csv("out/tables/areas.csv").area.tolist() == [4, 9, 16]
        assert sorted((folder / "calls.txt").read_text().split()) == ["2", "3", "4"]
    assert 'href="any%20name%20%7B1%7D.html"' in (tmp_path / "out/index.html").read_text()
    assert len(list(tmp_path.glob("a_relative_store/v1/Square*"))) == 3

    for edit, todo in [
        ({"old": "a remark", "new": "other words"}, 0),
        ({"old": "**2", "new": "**3"}, 2),
        ({"offset": 10}, 2),
    ]:
        capsys.readouterr()
        assert run(own_notebook(folder, **edit), "--dry-run") == 0
        assert f"{todo} of 2 jobs to do" in capsys.readouterr().out


@pytest.mark.parametrize("options", [["--workers", "1"], ["--workers", "2"]])
def test_an_error_in_a_users_job_is_one_sentence_with_their_line(options, tmp_path, capsys):
    assert run(own_notebook(tmp_path, "**2", "/ 0"), *options) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(r"A job failed in compute.* \(ZeroDivisionError", line)
    assert "self.side/ 0" in line or ("2" in options and re.search(r"at line 1[23] of its cell", line))


def test_the_dry_run_computes_nothing_even_if_the_notebook_would(tmp_path, capsys):
    early = "from advlib.experiments.jobs import Moons\nrun.get(Moons(10, 0))"
    path = write_notebook(tmp_path / "eager.ipynb", ("parameters", PARAMETERS), START, ("jobs", early))
    assert run(path, "--dry-run") == 0
    assert "Not listed: the work of eager" in capsys.readouterr().out
    assert not (tmp_path / "store").exists()


def test_a_notebook_that_knows_nothing_of_advlib_simply_runs(tmp_path):
    assert run(write_notebook(tmp_path / "index.ipynb", "print(6 * 7)"), "--out", "out") == 0
    assert "42" in (tmp_path / "out/index-notebook.html").read_text()
    assert 'href="index-notebook.html"' in (tmp_path / "out/index.html").read_text()


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["x = 1", "import os; os.kill(os.getpid(), 9)"], "The kernel of mine stopped"),
        (["x = 1", ("jobs", "x / 0")], r"mine failed in cell \[2\] \(ZeroDivisionError"),
        ([("parameters", "profile = 'dmeo'")], "did you mean 'demo'"),
        ([("parameters", "profile = ")], "SyntaxError"),
        (None, "is not a whole Jupyter notebook"),
    ],
)
def test_a_broken_notebook_is_one_sentence(cells, message, tmp_path, capsys):
    path = write_notebook(tmp_path / "mine.ipynb", *cells or [])
    if cells is None:
        path.write_text(path.read_text()[:-9])
    assert run(path) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(message, line)


def test_notebooks_are_found_by_glob_and_an_ambiguous_number_is_refused(tmp_path, capsys):
    write_notebook(tmp_path / "notebooks/11_mine.ipynb", "pass")
    assert "11_mine" in [step.source.stem for step in plan_steps([], None, [])]
    assert run("11") == 1
    assert "11 could be 11_composition or 11_mine" in capsys.readouterr().err


def test_the_scoreboard_alone_brings_the_notebooks_that_judge():
    assert [step.source.stem[:2] for step in plan_steps(["90"], None, [])] == [
        "10", "11", "12", "13", "14", "21", "22", "23", "90"
    ]  # fmt: skip


def test_advlib_names_no_notebook():
    for path in (HOME / "advlib").rglob("*.py"):
        assert not [notebook.stem for notebook in NOTEBOOKS if notebook.stem in path.read_text(encoding="utf-8")]


def test_plain_papermill_refuses_a_misspelt_parameter(tmp_path):
    with pytest.raises(papermill.PapermillExecutionError, match="did you mean 'profile'"):
        papermill.execute_notebook(NOTEBOOKS[0], "out.ipynb", {"proflie": "laptop"}, progress_bar=False)
    assert not (tmp_path / "store").exists()


def test_the_version_and_the_help_print_in_a_windows_code_page():
    command, environment = Path(sys.executable).with_name("advlib"), os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert b"JS_" in subprocess.check_output([command, "audit", "--help"], env=environment)
    assert subprocess.check_output([command, "--version"], text=True) == f"advlib {version('advlib')}\n"


def test_help_does_not_import_torch():
    code = "import sys; from advlib.running import cli; cli._parser().format_help(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebooks_are_committed_small_and_run(path):
    notebook = nbformat.read(path, 4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert path.stat().st_size < 500_000
    assert "widgets" not in notebook.metadata
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert sum(has_tag(cell, "parameters") for cell in code) == 1
    assert sum(has_tag(cell, "jobs") for cell in code) == ("scoreboard" not in path.stem)
    assert any(has_tag(cell, "rule") for cell in code) == any("run.judge(" in cell.source for cell in code)
    unchecked = [cell.source for cell in code if has_tag(cell, "nbval-ignore-output") and "assert " not in cell.source]
    assert unchecked == []


@pytest.mark.slow
def test_the_paper_profile_on_small_files_in_the_real_formats(tmp_path):
    """SVHN from .mat files and CIFAR-10 from parquet, with the networks and schedules shrunk."""
    for split, count in (("train", 200), ("test", 60)):
        pixels, labels = random_pixels(count, seed=count)
        write_parquet(tmp_path / f"data/cifar10/{split}-00000-of-00001.parquet", pixels, labels)
        stored = {"X": pixels.transpose(1, 2, 3, 0), "y": np.where(labels == 0, 10, labels)[:, None]}
        scipy.io.savemat(tmp_path / f"data/{split}_32x32.mat", stored)
    smaller = [
        "a={architecture: tiny_plain, fmn_steps: 3, draws: 2, matching: {steps: 3}, relabelling: {steps: 2}}",
        "a={training: {batch_size: 20}, adversary: {steps: 1}, sharpness_eps: 32/255}",
    ]
    assert run("11", "--profile", "paper", changes=TINY + smaller) == 0
    assert run("10", "12", "13", "14", "--profile", "paper", changes=[*TINY, *smaller, "dataset=svhn"]) == 0

    out = tmp_path / "papermill_runs/paper"
    assert {path.stem for path in out.glob("tables/A*") if "controls" not in path.stem} == {"A2", "A3", "A10", "A11"}
    assert {path.stem for path in out.rglob("figures/A*")} == {"A2", "A3", "A8", "A9"}
    on_svhn_alone = tmp_path / "papermill_runs/paper-2"
    assert {path.stem for path in on_svhn_alone.glob("tables/A*")} >= {"A12", "A13"}
    assert {path.stem for path in on_svhn_alone.glob("figures/A*")} >= {"A10", "A11", "A12"}
    assert pd.read_csv(out / "tables/A10.csv").dataset.tolist() == ["svhn"] * 4
    assert pd.read_csv(out / "claims.csv").query("id == 'A2'").dataset.tolist() == ["cifar10", "svhn"]
    assert "probably a misprint" in (out / "svhn/11_composition.html").read_text()
