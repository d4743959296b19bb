"""A job: the description of one costly result."""

import inspect
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self, get_args, get_origin, get_type_hints

import torch
from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_core import core_schema

from advlib.errors import InputError, unknown
from advlib.store.entries import Result
from advlib.store.location import settings_in_words

if TYPE_CHECKING:
    from advlib.store.computing import Work


class Cost(NamedTuple):
    """What a job should take: `seconds` of one process, and `bytes` of disk."""

    seconds: float
    bytes: float = 0


class Choice(NamedTuple):
    """A job uses only the entry `name` of a `table`, such as one architecture, so the others may change freely."""

    table: dict[str, Any]
    name: str


@dataclass(frozen=True)
class Job:
    """The base of every kind of job. A kind is a frozen dataclass with a `compute` method.

    Its fields are settings, functions, paths and other jobs, and are checked against their annotations. The store
    serves a result only while those, and all the code that the class reaches, are as they were.
    """

    version: ClassVar[int] = 1  # for advlib's own kinds: see docs/architecture.md
    runs_first: ClassVar[bool] = False  # for a short job that can find a mistake in the user's files

    def compute(self, work: "Work") -> Result:
        """The result: a dict of tensors, arrays, and values that JSON can hold. `work.get` opens an input."""
        raise InputError(f"{type(self).__name__} has no compute(self, work) method; write one that returns a dict.")

    def open(self, result: Result, work: "Work") -> Any:
        """What `run.get` hands out for the stored `result`."""
        return result

    def in_words(self) -> str:
        """One line for the dry run and `advlib cache`."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        sources = [value.in_words() for value in values.values() if isinstance(value, Job)]
        return settings_in_words(type(self).__name__, values, sources)

    def estimate_cost(self, device: torch.device) -> Cost | None:
        """A rough `Cost` on `device`, or None if it is unknown."""
        return None

    def rehearse(self, device: torch.device, done: set[Any]) -> None:
        """Try the job on a few made-up images on `device`, so that a mistake shows before any long work starts.

        All the jobs of a run share the set `done`, in which they note what they have tried.
        """

    def files(self) -> list[Path]:
        """Files that the result depends on, besides those in its fields."""
        return []

    def key_fields(self) -> dict[str, Any]:
        """The fields that tell this job from others of its kind."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def key_choices(self) -> list[Choice]:
        """The tables of which this job uses one entry."""
        return []

    def __new__(cls, *values: Any, **named: Any) -> Self:
        if (values or named) and inspect.get_annotations(cls) and "__dataclass_fields__" not in vars(cls):
            raise InputError(f"The job {cls.__name__} has new fields; put @dataclass(frozen=True) above its class.")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, annotation in _annotations(type(self)).items():  # type: ignore[arg-type]
            object.__setattr__(self, name, _checked(type(self).__name__, name, annotation, getattr(self, name)))

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        return core_schema.is_instance_schema(cls)


@cache
def _annotations(kind: type[Job]) -> dict[str, Any]:
    """Of its fields. They are text under `from __future__ import annotations`."""
    annotations = {field.name: field.type for field in fields(kind)}
    if any(isinstance(each, str) for each in annotations.values()):
        try:
            hints = get_type_hints(kind, include_extras=True)
        except NameError as error:
            raise InputError(f"An annotation of {kind.__name__} cannot be checked ({error}); import it.") from None
        return {name: hints[name] for name in annotations}
    return annotations


@cache
def _validator(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(tuple[annotation], config=ConfigDict(arbitrary_types_allowed=True))


def _checked(kind: str, name: str, annotation: Any, value: Any) -> Any:
    """The value as the annotation's type: a list becomes a tuple, and a mapping a recipe."""
    try:
        (converted,) = _validator(annotation).validate_python((value,))
    except ValidationError as error:
        if get_origin(annotation) is Literal:
            raise unknown(name, value, [str(each) for each in get_args(annotation)]) from None
        given = f"a {type(value).__name__}" if isinstance(value, Job) else f"{value!r:.60}"
        cause = error.errors()[0]["msg"].rstrip(".")
        raise InputError(f"{kind}'s {name} cannot be {given}: {cause[0].lower()}{cause[1:]}.") from None
    if isinstance(converted, Path):
        return converted.expanduser().absolute()
    return value if type(value) is int and converted == value else converted  # keys tell 1 from 1.0
