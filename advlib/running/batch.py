"""`advlib run`: compute the notebooks' jobs, execute the notebooks with papermill, and collect what they report."""

import os
import sys
import time
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, closing, contextmanager
from datetime import UTC, datetime
from importlib import import_module
from itertools import repeat
from pathlib import Path
from typing import Any

from nbformat import NotebookNode

from advlib.errors import InputError
from advlib.experiments.profiles import Profile
from advlib.running import kernels, report
from advlib.running.folder import ResultFolder, choose_folder, failure_of
from advlib.running.outlook import follow, list_jobs, outlook
from advlib.running.processes import Parent, as_parent
from advlib.running.scoreboard import STARTED_IN
from advlib.running.spread import Spread
from advlib.running.steps import Step, plan_steps
from advlib.store import Node, Store, in_order, resolve
from advlib.store.fingerprint import is_installed
from advlib.store.syntax import PACKAGE
from advlib.store.workers import naming_users_errors, on_threads

Executed = tuple[Step, NotebookNode, str | None, float]  # with what went wrong if anything did, and the seconds


@contextmanager
def working_in_other_folders() -> Iterator[None]:
    """Each notebook runs in its own folder. It still gets this advlib, store and data, and the modules beside it."""
    environment, search_path = dict(os.environ), list(sys.path)
    os.environ[STARTED_IN] = str(Path.cwd())
    for name in ("ADVLIB_CACHE", "ADVLIB_DATA"):
        if os.environ.get(name):
            os.environ[name] = str(Path(os.environ[name]).expanduser().absolute())
    packages = [Path(each).absolute() for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    if not is_installed(str(PACKAGE)):
        packages.insert(0, PACKAGE.parent)
    if packages:
        os.environ["PYTHONPATH"] = os.pathsep.join(map(str, packages))
    sys.path.append("")  # whichever folder is current
    try:
        yield
    finally:
        sys.path[:] = search_path
        os.environ.clear()
        os.environ.update(environment)


class Batch:
    """The work of one command. Make it, and use it, while `working_in_other_folders`."""

    def __init__(
        self, notebooks: Sequence[str], profile: str | None, changes: Sequence[str], spread: Spread | None = None
    ) -> None:
        self.name, self.was_given_settings = Path(profile or "demo").stem, bool(profile or changes)
        self.steps = plan_steps(notebooks, profile, changes)
        self.device_name = next((step.profile.device for step in self.steps if step.profile), "auto")
        self.store = Store(device=self.device_name)
        declared = []
        for step in self.steps:
            with chdir(step.source.parent):
                declared += resolve(step.jobs or [])
        nodes = in_order(declared)
        self.nodes = in_order([*(node for node in nodes if node.job.runs_first), *nodes])
        self.spread = spread or Spread()
        self.processes = self.spread.processes(self.nodes, self.store.device)

    def _todo(self) -> list[Node]:
        """The jobs that have no result, each rehearsed."""
        todo: list[Node] = self.store.missing(self.nodes)
        done: set[Any] = set()
        with naming_users_errors():
            for node in todo:
                with chdir(node.folder):
                    node.job.rehearse(self.store.device, done)
        for step in self.steps:
            if step.skipped:
                print(f"Skipping {step.path}: {step.skipped}", flush=True)
        return todo

    def _outlook(self, todo: Sequence[Node]) -> str:
        return outlook(todo, len(self.nodes), self.store.device, 1 if self.spread.is_cluster else self.processes)

    def dry_run(self) -> None:
        with on_threads(self.spread.threads, self.store.device):
            todo = self._todo()
            list_jobs(self.nodes, self.store)
            unlisted = [step.source.stem for step in self.steps if step.jobs is None and not step.is_scoreboard]
            for name in dict.fromkeys(unlisted):
                print(f"Not listed: the work of {name}, which has no cell tagged jobs before it computes.")
            print(self._outlook(todo))

    def run(self, out: Path | None) -> None:
        for node in self.nodes:
            with chdir(node.folder):
                node.job.files()  # missing data stops the run now, not hours in
        with on_threads(self.spread.threads, self.store.device):
            todo = self._todo()
            self._check_folders(out)
            about = report.provenance(self.store.device)
            if todo:
                print(self._outlook(todo), flush=True)
                finished = self.spread.compute(todo, self.store, self.device_name, self.processes)
                with closing(finished):
                    follow(todo, finished, self.store.device)

        folders: dict[Path, ResultFolder] = {}
        for steps in self._rounds():
            failures = []
            with closing(self._execute(steps, out)) as executed:
                for step, notebook, failure, seconds in executed:
                    folder = self._keep(step, notebook, failure, out, about)
                    folders[folder.path] = folder
                    if failure:
                        failures.append(f"{step.source.stem} {failure}; see {folder.path / failure_of(step.path)}.")
                    else:
                        number = [each is step for each in self.steps].index(True) + 1
                        print(f"[{number}/{len(self.steps)}] {step.path} ({seconds:.0f} s)", flush=True)
            if failures:
                raise InputError(" ".join(failures))
        for path, folder in folders.items():
            ran = {step.path.as_posix() for step in self.steps}
            paragraphs = report.summary([record for name, record in folder.records.items() if name in ran])
            print("", *paragraphs, f"Report: {(path / 'index.html').resolve()}", sep="\n\n")

    def _folder(self, step: Step, out: Path | None) -> ResultFolder:
        name = step.origin.name if step.origin and step.origin.name else self.name
        together = [each.path for each in self.steps if _same_settings(each, step)]
        return choose_folder(out, name, step.origin, together)

    def _check_folders(self, out: Path | None) -> None:
        settled = [step for step in self.steps if step.origin]
        for step in settled:
            if out and not _same_settings(step, settled[0]):
                names = f"{settled[0].source.stem} and {step.source.stem}"
                raise InputError(f"{names} have different settings; run them apart, or leave --out out.")
        for step in self.steps:
            folder = self._folder(step, out)
            if (folder.path / step.path).resolve() == step.source.resolve():
                raise InputError(f"The result would replace the notebook {step.source}; choose another --out.")
        for step in settled or self.steps:
            self._folder(step, out).path.mkdir(parents=True, exist_ok=True)

    def _rounds(self) -> list[list[Step]]:
        """Notebooks that declare their jobs only read the store, so they share a round. Any other has its own."""
        rounds: list[list[Step]] = []
        for step in self.steps:
            if rounds and rounds[-1][-1].is_independent and step.is_independent:
                rounds[-1].append(step)
            else:
                rounds.append([step])
        return rounds

    def _execute(self, steps: list[Step], out: Path | None) -> Generator[Executed, None, None]:
        """Side by side. They are yielded in order, and closing this ends their kernels."""
        threads = self.spread.threads if self.store.device.type == "cpu" else None

        def execute(step: Step, place: Path, parent: Parent) -> Executed:
            started = time.perf_counter()
            place.mkdir(parents=True, exist_ok=True)
            return step, *kernels.execute(step, place, threads, parent), time.perf_counter() - started

        places = [self._folder(step, out).path if step.is_scoreboard else step.source.parent for step in steps]
        with ThreadPoolExecutor(self.processes) as pool, as_parent() as parent:
            executed = pool.map(execute, steps, places, repeat(parent))
            import_module("advlib.display.notebook_page")  # while the kernels work
            yield from executed

    def _keep(
        self, step: Step, notebook: NotebookNode, failure: str | None, out: Path | None, about: dict[str, str]
    ) -> ResultFolder:
        reported = report.reported(notebook)
        if reported:
            first = reported[0]
            step.note_use(first["name"], first["changes"], Profile.model_validate_json(first["settings"]))
            if first["name"] and self.was_given_settings:
                print(f"{step.source.stem} names its own profile in advlib.start, so --profile and --set miss it.")
        origin = step.origin if reported else None
        if origin and step.profile:
            about = {"profile": " ".join([origin.name, *origin.changes]), "seed": str(step.profile.seed)} | about
        about = about | {"finished": datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC")}

        while True:  # another run may take the folder between choosing it and locking it
            chosen = self._folder(step, out)
            with chosen.lock():
                folder = self._folder(step, out)
                if folder.path != chosen.path:
                    continue
                if failure:
                    folder.add_failure(step.path, notebook)
                else:
                    folder.add(step.path, notebook, origin, about, step.source)
                return folder


def _same_settings(first: Step, second: Step) -> bool:
    return (first.origin and first.origin.settings) == (second.origin and second.origin.settings)
