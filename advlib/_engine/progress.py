"""Progress bars, for people who are watching."""

import multiprocessing
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def _kernel_shell() -> Any:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell if hasattr(shell, "kernel") else None


def in_batch_notebook() -> bool:
    """Under papermill or nbval, where nobody sees a widget. Only a person's front end accepts input."""
    shell = _kernel_shell()
    return bool(shell) and not shell.get_parent().get("content", {}).get("allow_stdin")


class _NotebookBar(tqdm):
    """A line of text that ends up empty. A widget would be saved with the notebook, and show an error on reopening."""

    _output: Any = None

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        from IPython.display import display

        shown = {"text/plain": str(self) if msg is None else msg}
        if self._output:
            self._output.update(shown, raw=True)
        elif shown["text/plain"]:
            self._output = display(shown, raw=True, display_id=True)
        return False  # or tqdm would write a carriage return


def progress(items: Iterable[Any] | None, description: str | None, **options: Any) -> Any:
    """A bar that appears only in a terminal or a live notebook, and only once the work has taken a second."""
    hidden = not description or in_batch_notebook() or multiprocessing.parent_process() is not None  # a worker
    bar, disable = (_NotebookBar, hidden) if _kernel_shell() else (tqdm, hidden or None)
    return bar(items, desc=description, leave=False, delay=1, disable=disable, **options)
