"""Paths in a profile start at the file that gives them. They are made absolute before files are merged."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from advlib._engine.user_code import anchored
from advlib.data import DATASETS
from advlib.experiments.profiles import built_in_spelling
from advlib.models.own import ModelName
from advlib.settings import as_list

LISTS = ("dataset", "networks", "seen", "attacks")  # which may be typed with commas


def _dataset(text: str, folder: Path) -> str:
    path = Path(text).expanduser()
    is_path = path.name != text or path.suffix or (folder / path).exists()
    return str((folder / path).resolve()) if is_path and built_in_spelling(text) not in DATASETS else text


def _network(text: str, folder: Path) -> str:
    return ModelName.parse(text).anchored(folder)


ANCHORS: dict[str, Callable[[str, Path], str]] = {
    "dataset": _dataset,
    **dict.fromkeys(("architecture", "networks", "seen", "target"), _network),
    **dict.fromkeys(("attack", "attacks", "loss"), anchored),
}


def with_paths_from(folder: Path, value: Any, setting: str = "") -> Any:
    """The `value` of a `setting`, or a whole layer of settings, with its paths starting at `folder`."""
    if isinstance(value, dict):
        inherited = setting if setting in ("dataset", "networks") else None  # their keys are papers and recipes
        return {name: with_paths_from(folder, each, inherited or name) for name, each in value.items()}
    if setting not in ANCHORS:
        return value
    if setting in LISTS and value is not None:
        return [ANCHORS[setting](each, folder) if isinstance(each, str) else each for each in as_list(value)]
    return ANCHORS[setting](value, folder) if isinstance(value, str) else value
