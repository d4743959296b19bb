"""Progress bars, for people who are watching."""

import multiprocessing
import sys
from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm


def in_batch_notebook() -> bool:
    """Under papermill or nbval, where nobody sees a widget. Only a person's front end accepts input."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel") and not shell.get_parent().get("content", {}).get("allow_stdin")  # type: ignore[union-attr]


def progress(items: Iterable[Any] | None, description: str | None, **options: Any) -> Any:
    """A bar that appears only in a terminal or a live notebook, and only once the work has taken a second."""
    hidden = not description or in_batch_notebook() or multiprocessing.parent_process() is not None  # a worker
    return tqdm(items, desc=description, leave=False, delay=1, disable=hidden or None, **options)
