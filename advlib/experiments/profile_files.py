"""Reading profiles: YAML files that can extend one another, and KEY=VALUE changes on top."""

from collections.abc import Iterable, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import yaml

from advlib.data import DATASETS
from advlib.errors import InputError, unknown
from advlib.experiments import project
from advlib.experiments.profiles import Profile
from advlib.settings import as_list

Layer = dict[str, Any]


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        """PyYAML would let the second of two equal keys replace the first, with all that is under it."""
        names = [key.value for key, _ in node.value]
        for index, (key, value) in enumerate(node.value):
            if value.value == "":  # a forgotten value would be null, which means all images
                raise yaml.MarkedYAMLError(problem=f"{key.value} has no value", problem_mark=key.start_mark)
            if key.value in names[:index]:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


# Whole numbers are left for pydantic to read, so that 010 is ten and not octal.
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: node.value)


def _parse_yaml(text: str | bytes, origin: object) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        where = f"line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else "its text"
        cause = getattr(error, "problem", "it is not UTF-8")
        raise InputError(f"{origin} is not valid YAML ({cause}); correct {where}, indenting with spaces.") from None


def find_profile(name: str, folder: Path = Path()) -> Path:
    named = project.files(project.PROFILE_FILES)
    if name in named:
        return named[name].resolve()
    if (path := folder / Path(name).expanduser()).is_file():
        return path.resolve()
    if path.suffix or path.parent != folder:
        raise InputError(f"There is no profile file {path}; check the path, or choose from {', '.join(named)}.")
    raise unknown("profile", name, named)


def _read_files(path: Path, children: tuple[Path, ...] = ()) -> list[Layer]:
    """The file and those that it extends, the furthest first."""
    if path in children:
        raise InputError(f"{path} extends itself; remove one of the 'extends' lines.")
    layer = _parse_yaml(path.read_bytes(), path)
    if not isinstance(layer, dict):
        raise InputError(f"{path} holds no 'name: value' lines; begin it with 'extends: demo'.")
    if (parent := layer.pop("extends", None)) is None:
        return [layer]
    return [*_read_files(find_profile(str(parent), path.parent), (*children, path)), layer]


def _parse_change(change: str) -> Layer:
    key, equals, value = change.partition("=")
    if not equals or not value.strip():
        raise InputError(f"The setting {change!r} has no value; write it as KEY=VALUE, such as seed=1.")
    return {key.strip(): _parse_yaml(value, f"The setting {change!r}")}


def _merge(base: Layer, layer: Mapping[Any, Any]) -> Layer:
    """Mappings merge and all else replaces. `a.steps: 5` is short for `a: {steps: 5}`."""
    merged = dict(base)
    for key, value in layer.items():
        name, dot, rest = str(key).partition(".")
        if dot:
            value = {rest: value}
        if isinstance(value, dict):
            value = _merge(merged[name] if isinstance(merged.get(name), dict) else {}, value)
        merged[name] = value
    return merged


def load_profiles(name: str, changes: Iterable[str] = (), paper: str = "a") -> list[Profile]:
    """One validated profile for each data set that `paper` runs on.

    `dataset` is a name, a list, or a list for each paper. A file's `when` section holds what changes for one data set.
    """
    layers = [_merge({}, layer) for layer in (*_read_files(find_profile(name)), *map(_parse_change, changes))]
    sections = [_named_mappings(layer.pop("when", {})) for layer in layers]
    common = reduce(_merge, layers)
    typed = common.get("dataset")
    if isinstance(typed, dict) and set(typed) != {"a", "b"}:
        raise InputError(f"dataset has the keys {', '.join(typed)}; give one list for a and one for b.")
    a, b = (_datasets(common, typed[key] if isinstance(typed, dict) else typed) for key in "ab")
    chosen = {"a": a, "b": b, "both": [each for each in a if each in b] or a[:1], "either": [*a, *b]}[paper]

    def on(dataset: str) -> Profile:
        pairs = zip(layers, sections, strict=True)
        merged = reduce(_merge, (each for layer, when in pairs for each in (layer, when.get(dataset, {}))))
        return Profile.parse(merged | {"dataset": dataset, "papers": ["a"] * (dataset in a) + ["b"] * (dataset in b)})

    for dataset in {name for when in sections for name in when}:
        on(dataset)  # a mistake is named even in a section that this run does not use
    return [on(dataset) for dataset in dict.fromkeys(chosen)]


def _datasets(settings: Layer, typed: Any) -> list[str]:
    names = as_list(typed) or [None]
    return [Profile.parse(settings | ({"dataset": name} if name else {})).dataset for name in names]


def _named_mappings(when: Any) -> dict[str, Layer]:
    if not isinstance(when, dict) or not all(isinstance(section, dict) for section in when.values()):
        raise InputError("when must hold settings under the name of a data set, as in when.svhn.a.steps.")
    for dataset in when:
        if dataset not in DATASETS:
            raise unknown("data set", dataset, DATASETS)
    return when
