"""Several runs' verdicts side by side."""

import re
from contextlib import nullcontext

import pandas as pd
import pytest

import advlib
from advlib import InputError
from advlib.experiments.project import HOME
from advlib.running.batch import working_in_other_folders
from advlib.running.cli import main
from advlib.running.report import CLAIM_COLUMNS
from advlib.running.scoreboard import side_by_side, verdicts_of_runs


def claims(*rows):
    names = ["id", "claim", "dataset", "verdict", "rule", "measured"]
    return pd.DataFrame(rows, columns=names).reindex(columns=CLAIM_COLUMNS, fill_value="")


def saved(folder, table):
    folder.mkdir(parents=True)
    table.to_csv(folder / "claims.csv", index=False, encoding="utf-8-sig")


def cells(html):
    rows = re.findall(r"<tr><td.*?</tr>", html, re.DOTALL)
    return [re.findall(r'class="verdict".*?>(.*?)<|(–)', row) for row in rows]


def test_each_verdict_stands_under_its_own_run_and_data_set(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(
        tmp_path / "papermill_runs/<two>",
        claims(
            ("B1", "Same.", "cifar10", "held", "x > 0; y > 0", "1; 2"),
            ("B1", "Same.", "cifar100", "not held", "x > 0", "-1"),
            ("007", "NA", "cifar100", "undecided", "x > 0", "0"),
        ),
    )
    own = claims(
        ("B1", "Same.", "digits", "not testable", "", "No networks."),
        ("B1", "<script>Another claim of that id.", "digits", "held", "x > 0", "3"),
    )
    html = side_by_side(verdicts_of_runs(["<two>"], own))
    assert [["".join(cell) for cell in row] for row in cells(html)] == [
        ["–", "–", "undecided"],
        ["held", "–", "–"],
        ["not testable", "held", "not held"],
    ]
    assert all(text in html for text in ("<b>007.</b> NA", "y &gt; 0:<br><b>2</b>", "No networks.", "&lt;two&gt;"))
    assert "<script>" not in html


@pytest.mark.parametrize("here", [".", "notebooks", "papermill_runs/demo", "far/out"])
def test_a_run_is_found_from_wherever_a_notebook_runs(tmp_path, monkeypatch, here):
    saved(tmp_path / "papermill_runs/demo-2", claims(("M1", "Mine.", "digits", "held", "x > 0", "1")))
    (tmp_path / here).mkdir(exist_ok=True, parents=True)
    monkeypatch.chdir(tmp_path)
    with working_in_other_folders() if "/" in here else nullcontext():  # under `advlib run`, or in JupyterLab
        monkeypatch.chdir(here)
        runs = advlib.start().compare(["demo-2", "papermill_runs/demo-2", "results/laptop"])
    recorded = pd.read_csv(HOME / "papermill_runs/results/laptop/claims.csv")
    assert runs.id.tolist() == ["M1", "M1", *recorded.id]
    assert runs.verdict[2:].tolist() == recorded.verdict.tolist()


def test_a_folder_without_whole_verdicts_is_named(tmp_path):
    with pytest.raises(InputError, match=r"no claims\.csv in nowhere"):
        advlib.start().compare("nowhere")
    with pytest.raises(InputError, match="no runs to compare"):
        advlib.start().compare([])
    saved(tmp_path / "empty", claims())
    with pytest.raises(InputError, match="empty has no verdicts"):
        advlib.start().compare([tmp_path / "empty"])
    for content in (b"", b"id;claim\nA1;x", "id,claim".encode("utf-16")):
        (tmp_path / "claims.csv").write_bytes(content)
        with pytest.raises(InputError, match="is not as advlib run wrote it"):
            advlib.start().compare([tmp_path])


def test_a_mistaken_folder_stops_a_run_before_any_work(tmp_path, capsys):
    notebook = (HOME / "notebooks/90_scoreboard.ipynb").read_text(encoding="utf-8")
    (tmp_path / "mine.ipynb").write_text(notebook.replace("results/laptop", "results/labtop"), encoding="utf-8")
    assert main(["run", "21", str(tmp_path / "mine.ipynb"), "--dry-run"]) == 1
    assert "no claims.csv in results/labtop" in capsys.readouterr().err


@pytest.mark.parametrize("typed", ["'nowhere'", "('results/laptop', 'nowhere')"])
def test_one_folder_or_a_tuple_of_them_is_checked_like_a_list(tmp_path, capsys, typed):
    notebook = (HOME / "notebooks/90_scoreboard.ipynb").read_text(encoding="utf-8")
    edited = re.sub(r"compare_with = \[.*?\]", f"compare_with = {typed}", notebook)
    (tmp_path / "mine.ipynb").write_text(edited, encoding="utf-8")
    assert main(["run", str(tmp_path / "mine.ipynb"), "--dry-run"]) == 1
    assert "no claims.csv in nowhere" in capsys.readouterr().err
