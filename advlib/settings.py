"""The base of every group of settings: frozen, validated, and read as people type it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from advlib.errors import InputError, unknown


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("write a number")
    return value


def _number(value: Any) -> Any:
    if not isinstance(value, str):
        return _not_boolean(value)
    try:
        numerator, slash, denominator = value.partition("/")
        return float(numerator) / float(denominator if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise ValueError("write a number such as 0.03, 1e-3 or 8/255") from None


def _pixel_units(value: Any) -> Any:
    value = _number(value)
    if isinstance(value, int | float) and value > 1:
        raise ValueError(f"pixels run from 0 to 1, so write {value:g}/255")
    return value


def as_list(value: Any) -> Any:
    """A list may be typed without brackets, as in `1/255, 3/255`."""
    if isinstance(value, str) and not Path(value).is_absolute():  # a path may have a comma in it
        return [part.strip() for part in value.split(",")]
    return value if isinstance(value, list | tuple) else [value]


LIST = BeforeValidator(as_list)
Natural = Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(_not_boolean)]
Count = Annotated[int, Field(ge=1, le=1_000_000), BeforeValidator(_not_boolean)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_number)]
Proportion = Annotated[float, Field(ge=0, le=1), BeforeValidator(_number)]
Budget = Annotated[float, Field(gt=0, le=1), BeforeValidator(_pixel_units)]


def surviving(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """The `settings` that `changes` leave in force. A change to a smooth schedule ends the old one's steps."""
    ended = set(changes)
    if changes.get("schedule") in ("cosine", "linear"):
        ended |= {"milestones", "decay"}
    return {name: value for name, value in settings.items() if name not in ended}


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _known_names(cls, values: Any) -> Any:
        for name in values if isinstance(values, Mapping) else ():
            if name not in cls.model_fields:
                raise unknown("setting", name, list(cls.model_fields))
        return values

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate, and report the first problem in one sentence."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
        path = ".".join(map(str, problem["loc"]))
        cause = problem.get("ctx", {}).get("error", problem["msg"][0].lower() + problem["msg"][1:])
        if isinstance(cause, InputError):
            raise InputError(f"In {path}: {cause}" if path else str(cause))
        if problem["type"] == "missing":
            raise InputError(f"Setting {path} is missing; give it, or begin the profile with 'extends: demo'.")
        raise InputError(f"Setting {path} cannot be {problem['input']!r}: {cause}.")

    def changed(self, **values: Any) -> Self:
        """A validated copy with these values replaced."""
        return self.parse(surviving(dict(self), values) | values)
