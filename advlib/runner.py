"""`advlib run`: compute what the notebooks need, execute them with papermill, and collect what they report."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import papermill
from traitlets.config import Config

from advlib.errors import InputError, unknown
from advlib.needs import NOTEBOOKS, paper_of
from advlib.profile_files import HOME, load_profiles
from advlib.profiles import Profile
from advlib.report import finish_notebook, provenance, write_report
from advlib.runtime import progress
from advlib.store import Job, Store, in_order


class Step(NamedTuple):
    """One notebook on one data set."""

    notebook: str
    profile: Profile
    path: Path  # of the executed notebook, within the output folder

    def jobs(self) -> list[Job]:
        return in_order(NOTEBOOKS[self.notebook](self.profile).values())


def find_notebook(typed: str) -> str:
    """By its name, its file name or its number."""
    stem = Path(typed).stem
    for name in NOTEBOOKS:
        if stem == name or name.startswith(f"{stem.zfill(2)}_"):
            return name
    raise unknown("notebook", typed, NOTEBOOKS)


def plan(notebooks: Sequence[str], profile: str, changes: Sequence[str]) -> list[Step]:
    """Every setting is validated here, before any work."""
    names = sorted({find_notebook(typed) for typed in notebooks} or NOTEBOOKS)
    profiles = {paper: load_profiles(profile, changes, paper) for paper in "ab"}
    several = len({each.dataset for group in profiles.values() for each in group}) > 1
    return [
        Step(name, each, Path(each.dataset if several else "", f"{name}.ipynb"))
        for name in names
        for each in profiles[paper_of(name)]
    ]


def dry_run(steps: Sequence[Step]) -> None:
    store = Store(device=steps[0].profile.device)
    jobs = in_order(job for step in steps for job in step.jobs())
    for job in jobs:
        print(f"{'cached' if store.path(job).exists() else 'to do':6}  {job.key}")
    print(f"{sum(not store.path(job).exists() for job in jobs)} of {len(jobs)} jobs to do, on {store.device}.")


def run(steps: Sequence[Step], profile: str, changes: Sequence[str], out: Path) -> None:
    store = Store(device=steps[0].profile.device)
    for job in {job for step in steps for job in step.jobs()}:
        job.files()  # missing data stops the run now, not hours in
    for step in steps:
        (out / step.path).parent.mkdir(parents=True, exist_ok=True)
    for number, step in enumerate(steps, 1):
        started, name = time.perf_counter(), str(step.path.with_suffix(""))
        for job in progress(step.jobs(), name):
            store.ensure(job)
        _execute(step, profile, changes, out / step.path)
        finish_notebook(out / step.path, step.profile, provenance(profile, changes, store.device))
        print(f"[{number}/{len(steps)}] {name} ({time.perf_counter() - started:.0f} s)", flush=True)
    print(f"\n{write_report(out)}")


def _execute(step: Step, profile: str, changes: Sequence[str], path: Path) -> None:
    logging.getLogger("papermill").setLevel(logging.ERROR)
    source = HOME / "notebooks" / f"{step.notebook}.ipynb"
    parameters = {"profile": profile, "dataset": step.profile.dataset, "settings": list(changes)}
    encrypted = Config(KernelManager=Config(transport_encryption="auto"))
    try:
        papermill.execute_notebook(
            source, path, parameters, progress_bar=False, request_save_on_cell_execute=False, config=encrypted
        )
    except papermill.PapermillExecutionError as error:
        cause = f"{error.ename}: {error.evalue}".partition("\n")[0].rstrip(".")
        raise InputError(f"{step.notebook} failed in cell [{error.exec_count}] ({cause}); see {path}.") from None
