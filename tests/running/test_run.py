"""The command line and the notebooks, end to end."""

import re
import subprocess
import sys

import nbformat
import numpy as np
import pandas as pd
import papermill
import pytest
import scipy.io
from helpers import TINY, random_pixels, write_parquet

from advlib.experiments.project import HOME
from advlib.running.cli import main

NOTEBOOKS = sorted((HOME / "notebooks").glob("*.ipynb"))


def run(*arguments, changes=TINY):
    return main(["run", *map(str, arguments), *(f"--set={change}" for change in changes)])


@pytest.fixture(autouse=True)
def own_store(tmp_path, monkeypatch):
    monkeypatch.setenv("ADVLIB_CACHE", str(tmp_path / "store"))
    monkeypatch.setenv("ADVLIB_DATA", str(tmp_path / "data"))
    monkeypatch.chdir(tmp_path)


def test_runs_add_up_to_one_report_whose_links_work(tmp_path, capsys):
    (tmp_path / "<b>.yaml").write_text("extends: demo")
    for notebook in ("21", "20_attackability.ipynb"):
        assert run(notebook, "--profile", "<b>.yaml", "--out", "out") == 0
    assert "Table B2" in capsys.readouterr().out

    assert pd.read_csv("out/claims.csv").id.tolist() == ["B1", "B2"]
    assert pd.read_csv("out/tables/B2.csv").setting.tolist() == ["all", "uni", "spec", "vspec"]
    index = (tmp_path / "out/index.html").read_text()
    links = set(re.findall(r'(?:href|src)="([^#"]+)"', index))
    assert {"20_attackability.html", "21_detectors.ipynb", "figures/B1.png", "tables/B3.csv"} <= links
    assert all((tmp_path / "out" / link).exists() for link in links)
    assert "Profile &lt;b&gt;" in index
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


def test_a_failing_cell_is_named_and_the_partial_notebook_kept(tmp_path, monkeypatch, capsys):
    notebook = nbformat.read(NOTEBOOKS[0], 4)
    notebook.cells[2:] = [nbformat.v4.new_code_cell("1 / 0")]
    (tmp_path / "notebooks").mkdir()
    nbformat.write(notebook, tmp_path / "notebooks" / NOTEBOOKS[0].name)
    assert run("0", "--out", "out") == 1
    assert "00_start_here failed in cell [3] (ZeroDivisionError" in capsys.readouterr().err
    assert "ZeroDivisionError" in (tmp_path / "out/00_start_here.ipynb").read_text()


def test_plain_papermill_refuses_a_misspelt_parameter(tmp_path):
    with pytest.raises(papermill.PapermillExecutionError, match="did you mean 'profile'"):
        papermill.execute_notebook(NOTEBOOKS[0], "out.ipynb", {"proflie": "laptop"}, progress_bar=False)
    assert not (tmp_path / "store").exists()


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
    assert sum("parameters" in cell.metadata.get("tags", ()) for cell in code) == 1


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
    assert {path.stem for path in out.glob("tables/A*")} >= {"A2", "A3", "A10", "A11", "A12", "A13"}
    assert {path.stem for path in out.rglob("figures/A*")} >= {"A2", "A8", "A9", "A10", "A11", "A12"}
    assert pd.read_csv(out / "tables/A10.csv").dataset.tolist() == ["svhn"] * 4
    assert pd.read_csv(out / "claims.csv").query("id == 'A2'").dataset.tolist() == ["cifar10", "svhn"]
    assert "probably a misprint" in (out / "svhn/11_composition.html").read_text()
