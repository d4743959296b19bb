"""Several runs' verdicts side by side."""

import re

import pandas as pd
import pytest

import advlib
from advlib import InputError
from advlib.experiments.project import HOME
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


@pytest.mark.parametrize("here", [".", "notebooks", "papermill_runs/demo"])
def test_a_run_is_found_by_its_name_from_wherever_a_notebook_runs(tmp_path, monkeypatch, here):
    saved(tmp_path / "papermill_runs/demo-2", claims(("M1", "Mine.", "digits", "held", "x > 0", "1")))
    (tmp_path / here).mkdir(exist_ok=True)
    monkeypatch.chdir(tmp_path / here)
    runs = advlib.start().compare(["demo-2", tmp_path / "papermill_runs/demo-2", "results/laptop"])
    recorded = pd.read_csv(HOME / "papermill_runs/results/laptop/claims.csv")
    assert runs.id.tolist() == ["M1", "M1", *recorded.id]
    assert runs.verdict[2:].tolist() == recorded.verdict.tolist()


def test_a_folder_without_whole_verdicts_is_named(tmp_path):
    with pytest.raises(InputError, match=r"no claims\.csv in nowhere"):
        advlib.start().compare("nowhere")
    with pytest.raises(InputError, match="no runs to compare"):
        advlib.start().compare([])
    for content in (b"", b"id;claim\nA1;x", "id,claim".encode("utf-16")):
        (tmp_path / "claims.csv").write_bytes(content)
        with pytest.raises(InputError, match="is not as advlib run wrote it"):
            advlib.start().compare([tmp_path])
