"""A digest of a value and of all the code that it can reach: functions, classes, and the globals that they read.

advlib's code and the user's are followed. Installed libraries count by name alone.
"""

import copyreg
import hashlib
import inspect
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from functools import cache, cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeVar, get_origin

import numpy as np
from pydantic import BaseModel
from torch import Tensor

from advlib.errors import InputError
from advlib.store.entries import tensor_bytes
from advlib.store.syntax import body_digest, digest, imports_made, names_read

# What cannot change a result: these parts of advlib, and these methods of a job.
BYSTANDERS = ("advlib.errors", "advlib.settings", "advlib.store", "advlib.units", "advlib._engine.progress")
ABOUT_A_JOB = ("in_words", "estimate_cost", "estimate_shape", "estimate_step", "key_fields", "key_choices")
ADDED_TO_CLASSES = ("_abc_impl", "_backward_cls", "__annotate__", "__annotate_func__")


def fingerprint(value: Any) -> str:
    return digest(_Walk().describe(value))


def methods_fingerprint(kind: type, constants: Sequence[Any] = (), without: Iterable[Any] = ()) -> str:
    """Of a class without its fields' defaults, which a key holds as settings. What is in `without` is not followed."""
    walk = _Walk(without)
    return digest([walk.methods(kind), walk.describe(constants)])


def is_installed(path: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)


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


def _by_name(value: Any) -> str:
    """With its package but not its module, since libraries move things between their releases."""
    package = (getattr(value, "__module__", None) or "").partition(".")[0].strip("_")
    return f"{package}.{getattr(value, '__name__', type(value).__name__)}"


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


class _Walk:
    """Turns values into nested lists of text. A function or class that comes up again is given by its number."""

    def __init__(self, without: Iterable[Any] = ()) -> None:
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
                return value.__name__
            self.numbers[value] = len(self.numbers)
            return [self.methods(value), self.describe(_defaults(value))]
        if not is_followed(value.__globals__.get("__name__")):
            return self._library_function(value)
        self.numbers[value] = len(self.numbers)
        return self._function(value)

    def _library_function(self, function: Any) -> Any:
        """It may be a decorator's wrapper around a function that counts."""
        inner = inspect.unwrap(function)
        if inner is not function and is_followed(getattr(inner, "__module__", "builtins")):
            return ["wrapped", self.describe(inner)]
        return _by_name(inner)

    def _function(self, function: FunctionType) -> Any:
        code, outside = function.__code__, dict(function.__globals__)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                outside[name] = cell.cell_contents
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
                except TypeError:
                    raise InputError(
                        f"{code.co_qualname} uses {name}, a {type(value).__name__} whose changes cannot be followed; "
                        "give the job what it needs as fields, or make it inside the function."
                    ) from None
        return [body_digest(code), self.describe([function.__defaults__, function.__kwdefaults__]), described]

    def methods(self, kind: type) -> Any:
        """The members of the class and of its bases."""
        is_job = any(base.__module__ == "advlib.store.job" for base in kind.__mro__)
        left_out = {*_defaults(kind), *(ABOUT_A_JOB if is_job else ())}
        described: list[Any] = []
        for base in kind.__mro__:
            if is_followed(base.__module__):
                members = {name: member for name, member in sorted(vars(base).items()) if name not in left_out}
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
        if type(value) is dict:
            return [[self.describe(name), self.describe(each)] for name, each in value.items()]
        if type(value) in (set, frozenset):
            return sorted(map(fingerprint, value))
        if hasattr(value, "__wrapped__"):  # a static or class method, or a cached function
            return self._library_function(value)
        return self._as_pickled(value)

    def _as_pickled(self, value: Any) -> Any:
        """Any other object counts by what pickle would keep of it. It is a TypeError if pickle would refuse."""
        reducer: Any = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return reduced
        return self.describe([*reduced[:3], *(list(items or ()) for items in reduced[3:5])])
