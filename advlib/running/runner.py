"""`advlib run`: compute what the notebooks need, execute them with papermill, and collect what they report."""

import logging
import time
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import papermill
from traitlets.config import Config

from advlib._engine.progress import progress
from advlib.errors import InputError, unknown
from advlib.experiments import project
from advlib.experiments.estimates import estimate
from advlib.experiments.needs import NOTEBOOKS, paper_of
from advlib.experiments.profile_files import load_profiles
from advlib.experiments.profiles import Profile
from advlib.running.report import finish_notebook, provenance, write_report
from advlib.store import Job, Store, in_order
from advlib.units import duration, in_bytes

QUIET_SECONDS = 60  # between lines of progress in a log file


class Step(NamedTuple):
    """One notebook on one data set."""

    source: Path
    profile: Profile
    path: Path  # of the executed notebook, within the output folder


def find_notebook(typed: str) -> Path:
    """By its number, its name, or the path of a copy."""
    path = Path(typed).expanduser()
    for name in NOTEBOOKS:
        if path.stem == name or name.startswith(f"{typed.zfill(2)}_"):
            if path.parent != Path() and not path.is_file():
                raise InputError(f"There is no notebook at {path}; check the path, or give just its number.")
            return path if path.is_file() else project.files(project.NOTEBOOK_FILES)[name]
    raise unknown("notebook", typed, NOTEBOOKS)


@dataclass
class Plan:
    profile: str
    changes: Sequence[str]
    steps: list[Step]
    store: Store

    @classmethod
    def of(cls, notebooks: Sequence[str], profile: str, changes: Sequence[str]) -> "Plan":
        """Every setting is validated here, before any work."""
        sources = sorted({find_notebook(typed) for typed in notebooks or NOTEBOOKS}, key=lambda path: path.name)
        profiles = {paper: load_profiles(profile, changes, paper) for paper in ("a", "b", "both", "either")}
        several = len(profiles["either"]) > 1
        steps = [
            Step(source, each, Path(each.dataset if several else "", source.name))
            for source in sources
            for each in profiles[paper_of(source.stem)]
        ]
        return cls(profile, changes, steps, Store(device=steps[0].profile.device))

    def jobs(self) -> list[Job]:
        return in_order(job for step in self.steps for job in NOTEBOOKS[step.source.stem](step.profile).values())

    def _outlook(self, todo: Sequence[Job]) -> str:
        costs = [estimate(job, self.store.device) for job in todo]
        seconds, size = sum(cost.seconds for cost in costs), sum(cost.bytes for cost in costs)
        needed = f"about {duration(seconds)} on {self.store.device}, and {in_bytes(size)} of disk"
        return f"{len(todo)} of {len(self.jobs())} jobs to do: {needed}."

    def dry_run(self) -> None:
        todo = self.store.missing(jobs := self.jobs())
        for job in jobs:
            cost = estimate(job, self.store.device) if job in todo else None
            print(f"{job.key:40}", f"{duration(cost.seconds):>10} {in_bytes(cost.bytes):>8}" if cost else "    cached")
        print(self._outlook(todo))

    def run(self, out: Path, cluster: AbstractContextManager[Any] | None = None) -> None:
        for job in (jobs := self.jobs()):
            job.files()  # missing data stops the run now, not hours in
        for step in self.steps:
            if (out / step.path).resolve() == step.source.resolve():
                raise InputError(f"--out {out} would overwrite the notebook {step.source}; choose another folder.")
            (out / step.path).parent.mkdir(parents=True, exist_ok=True)
        if todo := self.store.missing(jobs):
            print(self._outlook(todo), flush=True)
            if cluster:
                from advlib.store.cluster import compute

                with cluster as client:
                    self._follow(todo, compute(client, todo, self.store, self.steps[0].profile.device))
            else:
                self._follow(todo, (job for job in todo if self.store.ensure(job)))
        for number, step in enumerate(self.steps, 1):
            started = time.perf_counter()
            self._execute(step, out / step.path)
            print(f"[{number}/{len(self.steps)}] {step.path} ({time.perf_counter() - started:.0f} s)", flush=True)
        print(f"\n{write_report(out)}")

    def _follow(self, todo: Sequence[Job], finished: Iterable[Job]) -> None:
        """A bar in a terminal and a line a minute elsewhere, with the jobs weighed by their estimates."""
        weights = {job: estimate(job, self.store.device).seconds for job in todo}
        total, done, started = sum(weights.values()), 0.0, time.monotonic()
        spoke = started
        with progress(
            None, "jobs", total=total, bar_format="{l_bar}{bar}| {elapsed}, {remaining} left{postfix}"
        ) as bar:
            for count, job in enumerate(finished, 1):
                done, now = done + weights[job], time.monotonic()
                bar.set_postfix_str(f"{count} of {len(todo)}", refresh=False)
                bar.update(min(weights[job], total - bar.n))
                if bar.disable and now - spoke > QUIET_SECONDS:
                    spoke, left = now, (now - started) * (total - done) / done
                    print(f"{count} of {len(todo)} jobs done; about {duration(left)} left.", flush=True)

    def _execute(self, step: Step, path: Path) -> None:
        logging.getLogger("papermill").setLevel(logging.ERROR)
        parameters = {"profile": self.profile, "dataset": step.profile.dataset, "settings": list(self.changes)}
        encrypted = Config(KernelManager=Config(transport_encryption="auto"))
        try:
            papermill.execute_notebook(
                step.source, path, parameters, progress_bar=False, request_save_on_cell_execute=False, config=encrypted
            )
        except papermill.PapermillExecutionError as error:
            cause = f"{error.ename}: {error.evalue}".partition("\n")[0].rstrip(".")
            raise InputError(f"{path.stem} failed in cell [{error.exec_count}] ({cause}); see {path}.") from None
        finish_notebook(path, step.profile, provenance(self.profile, self.changes, self.store.device))
