"""Reading profiles: YAML files that can extend one another, and KEY=VALUE changes on top."""

from collections.abc import Iterable, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from advlib.data import DATASETS
from advlib.errors import InputError, unknown
from advlib.experiments import project
from advlib.experiments.profile_paths import with_paths_from
from advlib.experiments.profile_yaml import MAX_BYTES, MAX_DEPTH, parse_yaml
from advlib.experiments.profiles import Profile
from advlib.models import ARCHITECTURES
from advlib.models.own import ModelName
from advlib.settings import as_list, surviving

PAPERS = ["a", "b", "both", "either"]
FINE_TUNING_RATE = 0.01
RATES = ["training.learning_rate", "relabelling.rand_learning_rate", "relabelling.det_learning_rate"]

Layer = dict[str, Any]


def find_profile(name: str, folder: Path = Path()) -> Path:
    """By its name, or by its path from `folder`."""
    named = project.files(project.PROFILE_FILES, near=folder)
    if name in named:
        return named[name].resolve()
    path = folder / Path(name).expanduser()
    if path.is_file():
        return path.resolve()
    if path.suffix or path.parent != folder:
        raise InputError(f"There is no profile file {path}; check the path, or choose from {', '.join(named)}.")
    raise unknown("profile", name, named)


def _read_files(path: Path, children: tuple[Path, ...] = ()) -> list[Layer]:
    """The file and those that it extends, the furthest first."""
    if path in children or len(children) > MAX_DEPTH:
        raise InputError(f"{path} extends itself, or over {MAX_DEPTH} others; remove one of the 'extends' lines.")
    with path.open("rb") as file:
        layer = parse_yaml(file.read(MAX_BYTES + 1), path)
    if not isinstance(layer, dict):
        raise InputError(f"{path} holds no 'name: value' lines; begin it with 'extends: demo'.")
    parent = layer.pop("extends", None)
    earlier = [] if parent is None else _read_files(find_profile(str(parent), path.parent), (*children, path))
    return [*earlier, with_paths_from(path.parent, _nested(layer))]


def parse_change(change: str, folder: Path = Path()) -> Layer:
    """A KEY=VALUE line, whose paths start at `folder`."""
    key, equals, value = str(change).partition("=")
    if not equals or not value.strip():
        raise InputError(f"The setting {change!r} has no value; write it as KEY=VALUE, such as seed=1.")
    return with_paths_from(folder, _nested({key.strip(): parse_yaml(value, f"The setting {change!r:.60}")}))


def _nested(layer: Mapping[Any, Any], above: tuple[str, ...] = (), into: Layer | None = None) -> Layer:
    """`a.steps: 5` is short for `a: {steps: 5}`. One layer may give a setting only once, however it is written."""
    nested = {} if into is None else into
    for key, value in layer.items():
        name, dot, rest = str(key).partition(".")
        if dot:
            value = {rest: value}
        path = (*above, name)
        if len(path) > MAX_DEPTH:
            raise InputError(f"The setting {'.'.join(path)} is nested more than {MAX_DEPTH} deep; check its name.")
        if isinstance(value, Mapping) and isinstance(nested.get(name, {}), dict):
            nested[name] = _nested(value, path, nested.get(name))
        elif name in nested:
            raise InputError(f"The setting {'.'.join(path)} is given twice, in two spellings; keep one.")
        else:
            nested[name] = value
    return nested


def _merge(base: Layer, layer: Layer) -> Layer:
    """Mappings merge and all else replaces. A change to `training` also replaces what `training_of` said before."""
    if _names_own_network(layer) and isinstance(base.get("training"), dict):
        # An inherited Muon would rescale pretrained filters, and needs convolutions with BatchNorm.
        base = base | {"training": base["training"] | {"muon_rate": 0}}
    merged = surviving(base, layer)
    for name, value in layer.items():
        is_mapping = isinstance(value, dict) and isinstance(base.get(name), dict)
        merged[name] = _merge(base[name], value) if is_mapping else value
    changes, exceptions = layer.get("training"), base.get("training_of")
    if isinstance(changes, dict) and isinstance(exceptions, dict):
        kept = {name: _not_changed(own, changes) for name, own in exceptions.items()}
        given = layer.get("training_of", {})
        merged["training_of"] = _merge(kept, given) if isinstance(given, dict) else given
    return merged


def _names_own_network(layer: Layer) -> bool:
    names = [name for key in ("architecture", "seen", "target") for name in as_list(layer.get(key) or [])]
    return any(str(name) not in ARCHITECTURES for name in names)


def _with_fine_tuning_rates(layers: list[Layer]) -> list[Layer]:
    """A hub model does not inherit the rates that came with a network which is trained from scratch."""
    last_from_scratch, fine_tunes = -1, False
    for index, layer in enumerate(layers):
        architecture = layer["a"].get("architecture") if isinstance(layer.get("a"), dict) else None
        if architecture and isinstance(architecture, str):
            fine_tunes = ModelName.parse(architecture).is_on_a_hub
            last_from_scratch = last_from_scratch if fine_tunes else index
    if not fine_tunes:
        return layers
    rates = _nested({f"a.{name}": FINE_TUNING_RATE for name in RATES})
    return [*layers[: last_from_scratch + 1], rates, *layers[last_from_scratch + 1 :]]


def _not_changed(settings: Any, changes: Layer) -> Any:
    if not isinstance(settings, dict):
        return settings
    kept = surviving(settings, changes)
    for name, value in changes.items():
        if isinstance(value, dict) and name in settings:
            kept[name] = _not_changed(settings[name], value)
    return kept


def load_profiles(source: str | Path | Layer, changes: Iterable[str | Layer] = (), paper: str = "a") -> list[Profile]:
    """One validated profile for each data set that `paper` runs on: "a", "b", "both" or "either".

    `source` is a profile's name, its path, or its settings, and `changes` are KEY=VALUE lines, or parsed ones.
    `dataset` is a name, a list, or a list for each paper. A file's `when` section holds what changes for one data set.
    """
    if paper not in PAPERS:
        raise unknown("paper", paper, PAPERS)
    if isinstance(source, dict):
        layers = [with_paths_from(Path(), _nested(source))]
    else:
        layers = _read_files(find_profile(str(source)))
    layers += [_nested(change) if isinstance(change, dict) else parse_change(change) for change in changes]
    sections = [_checked_sections(layer.pop("when", {})) for layer in layers]
    common = reduce(_merge, layers)
    typed = common.get("dataset")
    if isinstance(typed, dict) and set(typed) != {"a", "b"}:
        raise InputError(f"dataset has the keys {', '.join(typed)}; give one list for a and one for b.")
    a, b = (_datasets(common, typed[key] if isinstance(typed, dict) else typed) for key in "ab")
    chosen = {"a": a, "b": b, "both": [each for each in a if each in b] or a[:1], "either": [*a, *b]}[paper]

    def on(dataset: str) -> Profile:
        in_force: list[Layer] = []
        for layer, when in zip(layers, sections, strict=True):
            in_force += [layer, when.get(Path(dataset).stem, {})]
        merged: Layer = reduce(_merge, _with_fine_tuning_rates(in_force), {})
        return Profile.parse(merged | {"dataset": dataset})

    known = {name: name for name in DATASETS} | {Path(dataset).stem: dataset for dataset in (*a, *b)}
    if len({Path(dataset).stem for dataset in (*a, *b)}) < len({*a, *b}):
        raise InputError("Two of the data sets have one name, so their results would mix; rename one.")
    for name in {name for when in sections for name in when}:
        if name not in known:
            raise unknown("data set", name, known)
        if known[name] in (*a, *b) or all(dataset in DATASETS for dataset in (*a, *b)):
            on(known[name])  # a mistake is named even in a section that this run does not use
    return [on(dataset) for dataset in dict.fromkeys(chosen)]


def _datasets(settings: Layer, typed: Any) -> list[str]:
    names = as_list(typed) or [None]
    return [Profile.parse(settings | ({"dataset": name} if name else {})).dataset for name in names]


def _checked_sections(when: Any) -> dict[str, Layer]:
    if not isinstance(when, dict) or not all(isinstance(section, dict) for section in when.values()):
        raise InputError("when must hold settings under the name of a data set, as in when.svhn.a.steps.")
    return when
