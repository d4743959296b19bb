"""Functions that a user names in text, as `file.py:function` or `module:function`."""

import importlib
import inspect
import runpy
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from advlib.errors import InputError, in_brief


@dataclass(frozen=True)
class UserFunction:
    """A function that remembers the `reference` by which it was named. A job's key holds only the function."""

    function: Callable[..., Any]
    reference: str = field(compare=False)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.function

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.function(*arguments, **options)


def name_of(function: Callable[..., Any]) -> str:
    function = inspect.unwrap(function)
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)


def named_by(function: Callable[..., Any], keywords: Iterable[str]) -> list[str]:
    """Those of the `keywords` that are in the function's signature."""
    return [name for name in keywords if name in inspect.signature(function).parameters]


def accepted(function: Callable[..., Any], keywords: Iterable[str]) -> list[str]:
    """The same, or all of them if it takes **keywords."""
    takes_any = any(each.kind is each.VAR_KEYWORD for each in inspect.signature(function).parameters.values())
    return list(keywords) if takes_any else named_by(function, keywords)


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """An error in a user's code becomes one sentence about `what` was being done."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"Could not {what} ({in_brief(type(error).__name__, error)}); correct that code.") from error


def anchored(reference: str, folder: Path) -> str:
    """The reference as it reads from anywhere, if it means a file or a module in `folder`."""
    source, _, name = reference.rpartition(":")
    top = source.partition(".")[0]
    if source.endswith(".py") or (top and ((folder / top).is_dir() or (folder / f"{top}.py").is_file())):
        return f"{(folder / Path(source).expanduser()).absolute()}:{name}"
    return reference


def load_function(reference: str) -> UserFunction:
    """A file runs once for as long as it is unchanged. Its folder, or the current one, joins the search path."""
    source, _, name = reference.rpartition(":")
    if not source or not name.isidentifier():
        raise InputError(f"{reference} names no function; write it as file.py:function.")
    path = Path(source).expanduser().absolute()
    if source.endswith(".py") and not path.is_file():
        raise InputError(f"There is no file {path}; check the path.")
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    with blaming(f"load {source}"):
        names = _run(path, path.read_bytes()) if source.endswith(".py") else vars(importlib.import_module(path.name))
    if not callable(names.get(name)):
        raise InputError(f"{source} has no {name}(); check the name.")
    return UserFunction(names[name], reference)


@cache
def _run(path: Path, _content: bytes) -> dict[str, Any]:
    return runpy.run_path(str(path))
