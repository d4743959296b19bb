"""Running a notebook's first cells in this process, to learn its parameters and its jobs.

A kernel for each notebook would spend far longer on importing libraries.
"""

import atexit
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from nbformat import NotebookNode
from traitlets.config import Config

from advlib.errors import InputError, in_brief
from advlib.experiments import Grid
from advlib.experiments.setups import NetworksLacking
from advlib.running.notebook import ComputesTooEarly
from advlib.store import Job
from advlib.store.fingerprint import is_followed


class _Shell(InteractiveShell):
    """Understands magics as a kernel does, and shows nothing."""

    only_lists_jobs = True

    def enable_matplotlib(self, gui: str | None = None) -> tuple[None, str]:
        return None, "agg"

    def showtraceback(self, *arguments: Any, **options: Any) -> None:
        pass


@contextmanager
def _shell(folder: Path) -> Iterator[InteractiveShell]:
    known = set(sys.modules)
    matplotlib.use("agg")  # or plt.show() would wait for someone to close a window
    shell = _Shell.instance(config=Config(HistoryManager=Config(enabled=False)))
    try:
        yield shell
    finally:
        shell.cleanup()
        atexit.unregister(shell.atexit_operations)  # which would collect all garbage again for every notebook
        _Shell.clear_instance()
        for name in set(sys.modules) - known:  # the next notebook may have other modules of these names beside it
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
            if Path(file).is_relative_to(folder) and is_followed(name) and name.partition(".")[0] != "advlib":
                del sys.modules[name]


def has_tag(cell: NotebookNode, *tags: str) -> bool:
    return cell.cell_type == "code" and any(tag in cell.metadata.get("tags", ()) for tag in tags)


def up_to(notebook: NotebookNode, *tags: str) -> list[NotebookNode]:
    """The cells up to the last one that has one of the `tags`, or none."""
    tagged = [index for index, cell in enumerate(notebook.cells) if has_tag(cell, *tags)]
    return notebook.cells[: tagged[-1] + 1] if tagged else []


def variables_after(cells: Sequence[NotebookNode], source: Path) -> dict[str, Any]:
    """Run the `cells` in the folder of their notebook, as JupyterLab would."""
    code = [cell for cell in cells if cell.cell_type == "code"]
    with chdir(source.parent), _shell(source.parent) as shell, capture_output():
        number = 0
        for cell in code:
            if not has_tag(cell, "injected-parameters"):
                number += 1
            outcome = shell.run_cell(cell.source, store_history=True)
            error = outcome.error_before_exec or outcome.error_in_exec
            if isinstance(error, KeyboardInterrupt | ComputesTooEarly | NetworksLacking):
                raise error
            if error:
                raise InputError(f"{source.stem} failed in cell [{number}] ({in_brief(type(error).__name__, error)}).")
        return {name: value for name, value in shell.user_ns.items() if name not in shell.user_ns_hidden}


def jobs_among(values: Iterable[Any], depth: int = 4) -> Iterator[Job]:
    """The jobs among the `values`, and in their grids, lists and dicts."""
    for value in values:
        if isinstance(value, Job):
            yield value
        elif isinstance(value, Grid):
            yield from value.jobs.values()
        elif depth and isinstance(value, list | tuple | set | dict):
            yield from jobs_among(value.values() if isinstance(value, dict) else value, depth - 1)
