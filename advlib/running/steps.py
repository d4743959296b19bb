"""From the notebooks on a command line to the steps of a run, each with its settings and its jobs."""

import ast
import copy
import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import nbformat
from nbformat import NotebookNode
from papermill.translators import PythonTranslator

from advlib.errors import InputError, unknown
from advlib.experiments import project
from advlib.experiments.profile_files import find_profile
from advlib.experiments.profiles import Profile
from advlib.experiments.setups import NetworksLacking
from advlib.running.cells import has_tag, jobs_among, up_to, variables_after
from advlib.running.notebook import ComputesTooEarly, Run
from advlib.running.parameters import NAMES, Origin, Parameters, comparable
from advlib.running.report import title_of
from advlib.running.scoreboard import read_runs
from advlib.store import Job

COLLECTS = "collect_from"  # the parameter that makes a notebook a scoreboard


@dataclass
class Step:
    """One notebook on one data set."""

    source: Path
    notebook: NotebookNode  # as it was read, with its settings written into it
    origin: Origin | None = None  # None while nothing is known of its settings
    profile: Profile | None = None
    jobs: list[Job] | None = None  # None if they are not known beforehand
    is_scoreboard: bool = False
    skipped: str = ""  # the reason, if it is

    @property
    def path(self) -> Path:
        """Of the executed notebook, within its folder of results."""
        if self.origin and self.profile and len(self.origin.settings) > 1:
            return Path(self.profile.dataset_name, self.source.name)
        return Path(self.source.name)

    @property
    def is_independent(self) -> bool:
        """Whether it says what it needs, and so waits for no other notebook."""
        return self.jobs is not None and not self.is_scoreboard

    def note_use(self, name: str, changes: list[str], used: Profile) -> None:
        """A notebook may pass other settings to `advlib.start` than those it was handed. What it used counts."""
        values = comparable(used.model_dump(mode="json"))
        if not self.origin or self.origin.settings.get(used.dataset_name) != values:
            if self.origin and not name:
                name, changes = self.origin.name, [*self.origin.changes, *changes]
            self.origin = Origin(name, changes, {used.dataset_name: values})
        self.profile = used


def find_notebook(typed: str) -> Path:
    """By its path, its name, or the number that its name starts with."""
    path = Path(typed).expanduser()
    for candidate in (path, Path(f"{path}.ipynb")):
        if candidate.suffix == ".ipynb" and candidate.is_file():
            return candidate.absolute()
    if path.parent != Path():
        raise InputError(f"There is no notebook at {path}; check the path, or give just its number.")
    named = project.files(project.NOTEBOOK_FILES)
    name = typed.removesuffix(".ipynb")
    matching = [name] if name in named else [each for each in named if each.startswith(f"{name.zfill(2)}_")]
    if not matching:
        raise unknown("notebook", typed, named)
    if len(matching) > 1:
        raise InputError(f"{typed} could be {' or '.join(matching)}; give the whole name.")
    return named[matching[0]]


def read_notebook(path: Path) -> NotebookNode:
    try:
        with warnings.catch_warnings(action="ignore"):  # about cells without ids, which it mends
            notebook = nbformat.v4.upgrade(nbformat.reads(path.read_text("utf-8-sig"), 4))
            nbformat.validate(notebook)
    except (ValueError, AttributeError, TypeError, RecursionError, nbformat.ValidationError):
        raise InputError(f"{path} is not a whole Jupyter notebook; open it in JupyterLab and save it again.") from None
    return notebook


def plan_steps(typed: Sequence[str], profile: str | None, changes: Sequence[str]) -> list[Step]:
    """Every setting is validated here, before any work. Scoreboards come last, since they collect from the others."""
    chosen = find_profile(profile) if profile else None
    if chosen:
        Parameters(chosen).resolved(changes)
    sources = [find_notebook(each) for each in typed] or list(project.files(project.NOTEBOOK_FILES).values())
    by_name: dict[str, Path] = {}
    for source in sources:
        if not by_name.setdefault(source.name, source).samefile(source):
            raise InputError(f"Two of the notebooks are named {source.name}; rename one, or run them apart.")
    steps = [step for name in sorted(by_name) for step in _steps_of(by_name[name], chosen, changes)]

    if all(step.is_scoreboard for step in steps):  # alone, it would have nothing to collect
        for source in sorted(steps[0].source.parent.glob("*.ipynb")):
            if any(".judge(" in cell.source for cell in read_notebook(source).cells if cell.cell_type == "code"):
                steps += _steps_of(source, chosen, changes)
    return sorted(steps, key=lambda step: step.is_scoreboard)


def _steps_of(source: Path, profile: Path | None, changes: Sequence[str]) -> list[Step]:
    notebook = read_notebook(source)
    if any(has_tag(cell, "parameters") for cell in notebook.cells):  # in a result, an earlier run's settings follow it
        notebook.cells = [cell for cell in notebook.cells if not has_tag(cell, "injected-parameters")]
    head = up_to(notebook, "parameters", "injected-parameters")
    try:
        variables = variables_after(head, source) if head else {}
    except ComputesTooEarly:
        variables = {}
    if "profile" not in variables:
        return [_with_jobs(Step(source, notebook))]

    if COLLECTS in variables:
        read_runs(variables.get("compare_with", []))  # a mistake stops the run now, and not in its last notebook

    own = Parameters(**{name: variables[name] for name in NAMES if name in variables})
    if profile:
        own = replace(own, profile=profile)
    elif not isinstance(own.profile, dict):
        own = replace(own, profile=find_profile(str(own.profile), source.parent))
    origin, profiles = own.resolved(changes, source.parent)
    steps = []
    for each in profiles:
        # All the settings are handed over, so that an edit to the profile's file cannot reach a run that has begun.
        values = {"dataset": each.dataset, "seed": each.seed, "settings": [], COLLECTS: "."}
        values = {name: value for name, value in values.items() if name in variables}
        values["profile"] = json.loads(each.model_dump_json())
        parameterised = _with_parameters(notebook, len(head), values)
        step = Step(source, parameterised, origin=origin, profile=each, is_scoreboard=COLLECTS in variables)
        steps.append(_with_jobs(step))
    return steps


def _with_parameters(notebook: NotebookNode, position: int, values: dict[str, Any]) -> NotebookNode:
    cell = nbformat.v4.new_code_cell(PythonTranslator.codify(values), metadata={"tags": ["injected-parameters"]})
    notebook = copy.deepcopy(notebook)
    notebook.cells.insert(position, cell)
    return notebook


def _with_jobs(step: Step) -> Step:
    """Its jobs are all those that a variable holds once the cell tagged "jobs" has run."""
    cells = up_to(step.notebook, "jobs")
    if not cells:
        return step
    try:
        variables = variables_after(cells, step.source)
    except ComputesTooEarly:
        return step
    except NetworksLacking as error:
        if step.profile is None:
            raise
        return replace(step, notebook=_stand_in(step, str(error)), jobs=[], skipped=str(error))
    step.jobs = list(jobs_among(variables.values()))
    runs = [value for value in variables.values() if isinstance(value, Run)]
    if runs:
        step.note_use(runs[0].origin.name, runs[0].origin.changes, runs[0].profile)
    return step


def _stand_in(step: Step, reason: str) -> NotebookNode:
    """In place of a skipped notebook: one that gives the reason, and reports its claims as not testable."""
    lines = ["import advlib", "from advlib.experiments import Claim", "", "run = advlib.start(profile)"]
    lines += [f"reason = {reason!r}", "print(reason)"]
    claims = [f"Claim({name!r}, {text!r}, not_testable=reason)" for name, text in _claims_in(step.notebook).items()]
    if claims:
        lines.append(f"run.judge({', '.join(claims)})")
    notebook = copy.deepcopy(step.notebook)
    notebook.cells = [
        nbformat.v4.new_markdown_cell(f"# {title_of(step.notebook, step.source.stem)} (skipped)"),
        *(cell for cell in notebook.cells if has_tag(cell, "injected-parameters")),
        nbformat.v4.new_code_cell("\n".join(lines)),
    ]
    return notebook


def _claims_in(notebook: NotebookNode) -> dict[str, str]:
    """The id and the statement of each `Claim` that the cells tagged "rule" spell out."""
    claims = {}
    trees = [ast.parse(cell.source) for cell in notebook.cells if has_tag(cell, "rule")]
    for rule in (part for tree in trees for part in tree.body):
        texts = {}  # that the rule has put in variables
        for node in ast.walk(rule):
            match node:
                case ast.Assign(targets=[ast.Name(id=variable)], value=ast.Constant(value=text)):
                    texts[variable] = str(text)
                case ast.Call(func=ast.Name(id="Claim"), args=[ast.Constant(value=name), statement, *_]):
                    is_literal = isinstance(statement, ast.Constant)
                    claims[str(name)] = (
                        ast.literal_eval(statement) if is_literal else texts.get(ast.unparse(statement), "")
                    )
    return claims
