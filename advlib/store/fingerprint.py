"""A digest of a value and of all the code that it can reach: functions, classes, and the globals that they read.

advlib's code and the user's are followed. Installed libraries count by name alone.
"""

import copyreg
import hashlib
import inspect
import pickle
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import MISSING, fields, is_dataclass
from functools import cache, cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from types import FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, TypeVar, get_origin
from weakref import WeakKeyDictionary

import numpy as np
from pydantic import BaseModel
from torch import Tensor

from advlib._engine.user_code import UserFunction
from advlib.errors import InputError
from advlib.store.entries import tensor_bytes
from advlib.store.syntax import body_digest, digest, imports_made, names_read

# What cannot change a result: these parts of advlib, and these methods of a job.
BYSTANDERS = ("advlib.errors", "advlib.settings", "advlib.store", "advlib.units", "advlib._engine.progress")
ABOUT_A_JOB = (
    "in_words",
    "estimate_cost",
    "estimate_shape",
    "estimate_step",
    "key_fields",
    "key_choices",
    "rehearse",
    "runs_first",
    "stand_in",
    "design_key",
)
UNPICKLABLE = (TypeError, RuntimeError, pickle.PickleError)
ADDED_TO_CLASSES = ("_abc_impl", "_backward_cls", "__annotate__", "__annotate_func__")


def fingerprint(value: Any, paths: list[Path] | None = None) -> str:
    """The paths that it comes across count by name, and are added to `paths`."""
    return digest(_Walk(paths=paths).describe(value))


def methods_fingerprint(
    kind: type, constants: Sequence[Any] = (), without: Iterable[Any] = (), paths: list[Path] | None = None
) -> str:
    """Of a class without its fields' defaults, which a key holds as settings. What is in `without` is not followed."""
    walk = _Walk(without, paths)
    return digest([walk.methods(kind), walk.describe(constants)])


def is_installed(path: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts) or _came_from_a_wheel(Path(path))


def _came_from_a_wheel(file: Path) -> bool:
    """In any folder, as with `pip install --target`. An editable install's record does not list its sources."""
    folder = file.parent.parent if file.stem == "__init__" else file.parent
    entry = f"\n{file.relative_to(folder).as_posix()},"
    return any(entry in "\n" + record.read_text("utf-8") for record in folder.glob("*.dist-info/RECORD"))


@cache
def _is_library(package: str) -> bool:
    if package in ("advlib", "__main__"):
        return False
    if package in sys.modules:
        places = [getattr(sys.modules[package], "__file__", None), *getattr(sys.modules[package], "__path__", [])]
    else:
        spec = find_spec(package) if package.isidentifier() else None
        places = [spec.origin, *(spec.submodule_search_locations or [])] if spec else []
    return package in sys.stdlib_module_names or any(place and is_installed(place) for place in places)


def is_followed(module: str | None) -> bool:
    module = module or "__main__"
    return not module.startswith(BYSTANDERS) and not _is_library(module.partition(".")[0])


def _defaults(kind: type) -> dict[str, Any]:
    """Every field, with its default where it has one."""
    if issubclass(kind, BaseModel):
        return {name: None if field.is_required() else field.default for name, field in kind.model_fields.items()}
    if is_dataclass(kind):
        given = {field.name: (field.default, field.default_factory) for field in fields(kind)}
        return {name: [each for each in pair if each is not MISSING] for name, pair in given.items()}
    return {name: getattr(kind, "_field_defaults", {}).get(name) for name in getattr(kind, "_fields", ())}


def _is_written(kind: type, name: str, member: Any) -> bool:
    """Whether someone typed this member, unlike those that Python, dataclasses, pydantic and torch add to a class."""
    if name in ADDED_TO_CLASSES or (name.startswith("model_") and issubclass(kind, BaseModel)):
        return False
    if not (name.startswith("__") and name.endswith("__")):
        return True
    function = inspect.unwrap(getattr(member, "__func__", member))
    if not isinstance(function, FunctionType) or not is_followed(function.__globals__.get("__name__")):
        return False
    return not function.__code__.co_qualname.startswith(("__create_fn__", "<lambda>"))


def _closure(function: Any) -> dict[str, Any]:
    values = {}
    for index, cell in enumerate(getattr(function, "__closure__", None) or ()):
        with suppress(ValueError):  # not assigned yet
            values[function.__code__.co_freevars[index]] = cell.cell_contents
    return values


def _attributes(function: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(function).items() if not name.startswith("_")}


class _Walk:
    """Turns values into nested lists of text. A function or class that comes up again is given by its number."""

    def __init__(self, without: Iterable[Any] = (), paths: list[Path] | None = None) -> None:
        self.paths = [] if paths is None else paths
        self.in_advlib = False  # whether advlib's own code leads here
        self.skipped = {id(each) for each in without}
        self.numbers: dict[Any, int] = {}
        self.open: set[int] = set()  # the values that are being described, in case one contains itself

    def describe(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            return ascii(value)
        if get_origin(value) or isinstance(value, TypeVar):
            return "annotation"
        if isinstance(value, FunctionType | type | ModuleType):
            return self._definition(value)
        if id(value) in self.skipped or id(value) in self.open:
            return "..."
        self.open.add(id(value))
        description = self._object(value)
        self.open.remove(id(value))
        return description

    def _definition(self, value: FunctionType | type | ModuleType) -> Any:
        if value in self.numbers:
            return self.numbers[value]
        if isinstance(value, ModuleType):
            if not is_followed(value.__name__):
                return value.__name__
            self.numbers[value] = len(self.numbers)
            members = {name: getattr(value, name) for name in dir(value) if not name.startswith("__")}
            return self.describe(members)
        if isinstance(value, type):
            if not is_followed(value.__module__) or issubclass(value, BaseException):
                return self._by_name(value)
            self.numbers[value] = len(self.numbers)
            return [self.methods(value), self.describe(_defaults(value))]
        if not is_followed(value.__globals__.get("__name__")):
            return self._library_function(value)
        self.numbers[value] = len(self.numbers)
        with self._within(value.__globals__.get("__name__")):
            return self._function(value)

    @contextmanager
    def _within(self, module: str | None) -> Iterator[None]:
        before = self.in_advlib
        self.in_advlib = str(module).partition(".")[0] == "advlib"
        yield
        self.in_advlib = before

    def _by_name(self, value: Any) -> str:
        """What advlib uses counts without its module, since libraries move things between their releases."""
        name = getattr(value, "__name__", type(value).__name__)
        module = getattr(value, "__module__", None) or ""
        return name if self.in_advlib or module.startswith("advlib.") else f"{module}.{name}"

    def _library_function(self, function: Any) -> Any:
        """It may be a wrapper around a function that counts, and then its settings are in its closure."""
        innermost = inspect.unwrap(function)
        is_named = inspect.isroutine(innermost) or isinstance(innermost, type)
        is_made_here = "<locals>" in getattr(innermost, "__qualname__", "") and not self.in_advlib
        if is_named and not is_followed(innermost.__module__ or "builtins") and not is_made_here:
            return self._by_name(innermost)
        self.numbers[function] = len(self.numbers)
        wrapped = self.describe(getattr(function, "__wrapped__", None))
        if self.in_advlib:  # its decorators are in its syntax tree
            return ["wrapped", wrapped]
        settings = [value for value in _closure(function).values() if not isinstance(value, WeakKeyDictionary)]
        return [getattr(getattr(function, "__code__", None), "co_qualname", ""), wrapped, self.describe(settings)]

    def _function(self, function: FunctionType) -> Any:
        code, outside = function.__code__, function.__globals__ | _closure(function)
        used = [(name, outside[name], rest) for name, *rest in names_read(code) if name in outside]
        for module, *rest in imports_made(code, outside.get("__package__")):
            if is_followed(module):
                with suppress(ImportError):  # the function will say so itself, or do without
                    used.append((module, __import__(module, fromlist=rest or ["__name__"]), rest))

        described = {}
        for name, value, attributes in used:
            while attributes and isinstance(value, ModuleType) and is_followed(value.__name__):
                name, value = f"{name}.{attributes[0]}", getattr(value, attributes[0], None)
                attributes = attributes[1:]
            if name not in described and not name.startswith("__"):
                try:
                    described[name] = self.describe(value)
                except UNPICKLABLE:
                    raise InputError(
                        f"{code.co_qualname} uses {name}, a {type(value).__name__} whose changes cannot be followed; "
                        "give the job what it needs as fields, or make it inside the function."
                    ) from None
        return [
            body_digest(code),
            self.describe([function.__defaults__, function.__kwdefaults__, _attributes(function)]),
            described,
        ]

    def methods(self, kind: type) -> Any:
        """The members of the class and of its bases."""
        is_job = any(base.__module__ == "advlib.store.job" for base in kind.__mro__)
        left_out = {*_defaults(kind), *(ABOUT_A_JOB if is_job else ())}
        described: list[Any] = []
        for base in kind.__mro__:
            if is_followed(base.__module__):
                members = {name: member for name, member in sorted(vars(base).items()) if name not in left_out}
                with self._within(base.__module__):
                    described.append(self.describe({n: m for n, m in members.items() if _is_written(base, n, m)}))
            elif base in kind.__bases__:
                described.append(base.__name__)
        return described

    def _object(self, value: Any) -> Any:
        match value:
            case Tensor():
                return [str(value.dtype), tuple(value.shape), hashlib.sha256(tensor_bytes(value)).hexdigest()]
            case np.ndarray() if not value.dtype.hasobject:
                return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
            case BaseModel():
                return [self.methods(type(value)), self.describe(dict(value))]
            case tuple() if hasattr(value, "_fields"):
                return [self.describe(type(value)), self.describe(list(value))]
            case Path():
                self.paths.append(value)
                return value.as_posix()
            case UserFunction():
                return self.describe(value.function)
            case staticmethod() | classmethod():
                return self.describe(value.__func__)
            case partial():
                return ["partial", self.describe([value.func, value.args, value.keywords])]
            case MethodType():
                return self.describe([value.__func__, value.__self__])
            case property():
                return self.describe([value.fget, value.fset])
            case cached_property():
                return self.describe(value.func)
        if type(value) in (list, tuple):
            return [self.describe(each) for each in value]
        if type(value) in (dict, MappingProxyType):
            return [[self.describe(name), self.describe(each)] for name, each in value.items()]
        if type(value) in (set, frozenset):
            return sorted(fingerprint(each, self.paths) for each in value)
        if hasattr(value, "__wrapped__") and not is_followed(type(value).__module__):  # such as a cached function
            return self._library_function(value)
        return self._as_pickled(value)

    def _as_pickled(self, value: Any) -> Any:
        """Any other object counts by what pickle would keep of it. It is one of UNPICKLABLE if pickle refuses."""
        reducer: Any = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return reduced
        return self.describe([*reduced[:3], *(list(items or ()) for items in reduced[3:5])])
