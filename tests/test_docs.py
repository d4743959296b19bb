"""The manual's examples run, its commands parse, and what it names exists."""

import inspect
import pkgutil
import re
import shlex
import shutil

import nbformat
import pandas as pd
import pytest
from helpers import TINY, blocks

import advlib
import advlib.experiments.jobs
import advlib.store
from advlib.experiments.profile_files import load_profiles
from advlib.experiments.project import HOME
from advlib.running.batch import Batch
from advlib.running.cells import has_tag
from advlib.running.cli import _parser, main

WALK_THROUGH = HOME / "docs/experiment.md"
PAGES = [HOME / "README.md", *sorted(HOME.glob("docs/*.md"))]


@pytest.mark.parametrize("page", [page for page in PAGES if page != WALK_THROUGH], ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch, digit_models, digits):
    monkeypatch.chdir(tmp_path)
    theirs = {
        "model": digit_models[0],
        "siblings": digit_models[1:],
        "images": digits[0][:40],
        "labels": digits[1][:40],
    }
    exec("\n".join(blocks(page, "python")), theirs)
    for text in blocks(page, "yaml"):
        if text.startswith("extends"):
            (tmp_path / "mine.yaml").write_text(text)
            assert load_profiles("mine.yaml")
    for line in re.findall(r"^(?:\.venv/bin/)?advlib (.*)", "".join(blocks(page, "sh")), re.M):
        arguments = _parser().parse_args(shlex.split(line, comments=True))
        if line.startswith("run"):
            assert Batch(arguments.notebooks, arguments.profile, arguments.set).nodes


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_names(page):
    text = page.read_text(encoding="utf-8")
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    for name in re.findall(r"`(advlib\.[\w.]+)", text):
        assert pkgutil.resolve_name(name) is not None


@pytest.mark.parametrize("page", ["README.md", "docs/findings.md"])
def test_the_verdicts_in_the_docs_are_the_recorded_ones(page):
    lines = (HOME / page).read_text(encoding="utf-8").splitlines()
    runs = re.findall(r"`(\w+)`", next(line for line in lines if line.startswith("| Claim")))
    written = {}
    for line in filter(re.compile(r"\| [AB]\d").match, lines):
        cells = [cell.strip() for cell in line.strip("|").split("|")]
        for name in cells[0].partition(".")[0].split(", "):
            written[name] = [cell.partition(":")[0] for cell in cells[-len(runs) :]]

    recorded = {}
    for position, run in enumerate(runs):
        claims = pd.read_csv(HOME / "papermill_runs/results" / run / "claims.csv")
        for claim in claims.query("dataset == 'cifar10' and verdict != 'not testable'").itertuples():
            recorded.setdefault(claim.id, ["–"] * len(runs))[position] = claim.verdict
    assert written == recorded
    assert sorted(runs) == sorted(folder.name for folder in HOME.glob("papermill_runs/results/*"))


def test_the_steps_of_your_own_experiment(tmp_path, monkeypatch, capsys):
    def command(line):
        assert main([*shlex.split(line)[1:], *(f"--set={change}" for change in TINY)]) == 0
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ADVLIB_CACHE", str(tmp_path / "store"))
    copy, dry_run, real_run, _ = "".join(blocks(WALK_THROUGH, "sh")).splitlines()
    attack, kind, report, _ = blocks(WALK_THROUGH, "python")
    removed, added = (line[1:] for line in blocks(WALK_THROUGH, "diff")[0].splitlines())
    _, source, name = copy.split()
    shutil.copyfile(HOME / source, name)
    command("advlib run 11 --out original")
    assert command(dry_run).splitlines()[-1].startswith("0 of ")

    notebook = nbformat.read(name, 4)
    position, jobs = next((index, cell) for index, cell in enumerate(notebook.cells) if has_tag(cell, "jobs"))
    assert jobs.source.startswith("setup, a =")
    assert removed in jobs.source
    jobs.source = jobs.source.replace(removed, added) + f"\n{kind}"
    notebook.cells.insert(position, nbformat.v4.new_code_cell(attack))
    notebook.cells.append(nbformat.v4.new_code_cell(report))
    nbformat.write(notebook, name)
    listed = [line for line in command(dry_run).splitlines()[:-1] if "cached" not in line]
    assert all("momentum-" in line for line in listed)  # the networks are not trained again
    command(real_run)

    ours, theirs = (pd.read_csv(f"{folder}/tables/A2.csv") for folder in ("momentum_results", "original"))
    assert ours.eps.equals(theirs.eps)
    assert not ours.equals(theirs)
    movement = pd.read_csv("momentum_results/tables/movement.csv")
    assert movement.l2.between(0, 16 * movement.eps, inclusive="right").all()  # 16 × 16 pixels
    assert pd.read_csv("momentum_results/claims.csv").id.tolist() == ["A2", "A3", "M1"]
    assert command(dry_run).splitlines()[-1].startswith("0 of ")


def public_names():
    for package in (advlib, advlib.experiments, advlib.experiments.jobs, advlib.store):
        yield from (getattr(package, name) for name in package.__all__ if name not in ("Result", "Node"))


@pytest.mark.parametrize("thing", list(public_names()), ids=lambda thing: thing.__name__)
def test_what_users_call_has_a_docstring_that_names_its_arguments(thing):
    assert thing.__doc__
    if not (isinstance(thing, type) and issubclass(thing, Exception)):
        named = [each.name for each in inspect.signature(thing).parameters.values() if "VAR" not in each.kind.name]
        assert [name for name in named if name not in thing.__doc__] == []
    for name, method in vars(thing).items() if isinstance(thing, type) else ():
        assert name.startswith("_") or not inspect.isfunction(method) or inspect.getdoc(getattr(thing, name)), name


def test_the_top_of_the_package_stays_small():
    assert len(list(HOME.glob("advlib/*.py"))) <= 12
