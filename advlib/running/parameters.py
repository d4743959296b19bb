"""From a notebook's parameters to its settings."""

import ast
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from advlib.errors import unknown
from advlib.experiments.profile_files import load_profiles, parse_change
from advlib.experiments.profiles import Profile

Changes = str | Sequence[str] | Mapping[str, Any] | None


class Origin(NamedTuple):
    """A profile with its changes. One folder of results has one origin."""

    name: str  # the profile's, or empty if it was given as a mapping
    changes: list[str]
    settings: dict[str, Any]  # by data set, as `comparable` gives them


def comparable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A profile's values without the device, which is recorded for each notebook as it is for each store entry."""
    return {name: value for name, value in settings.items() if name != "device"}


@dataclass(frozen=True)
class Parameters:
    """The variables of a parameters cell. `advlib.start` says what they mean."""

    profile: str | Path | dict[str, Any] = "demo"
    dataset: str | None = None
    seed: int | None = None
    settings: Changes = None
    paper: str = "a"

    def resolved(self, overrides: Sequence[str] = (), folder: Path = Path()) -> tuple[Origin, list[Profile]]:
        """The origin, and a profile for each data set that the notebook in `folder` runs on. `overrides` come last."""
        changes = _as_lines(self.settings)
        if self.seed is not None:
            changes.append(f"seed={self.seed}")
        layers = [parse_change(change, folder) for change in changes]
        dataset = self.dataset and str(self.dataset)
        if dataset and dataset not in [each.dataset for each in load_profiles(self.profile, layers, "either")]:
            changes.append(f"dataset={dataset}")
            layers.append(parse_change(f"dataset={json.dumps(dataset)}", folder))
        layers += [parse_change(change) for change in overrides]
        everything = load_profiles(self.profile, layers, "either")
        chosen = [each for each in everything if each.dataset == dataset]
        origin = Origin(
            name="" if isinstance(self.profile, dict) else Path(self.profile).stem,
            changes=[*changes, *overrides],
            settings={each.dataset_name: comparable(each.model_dump(mode="json")) for each in everything},
        )
        return origin, chosen or load_profiles(self.profile, layers, self.paper)


NAMES = [field.name for field in fields(Parameters)]


def _as_lines(settings: Changes) -> list[str]:
    if isinstance(settings, Mapping):
        return [f"{name}={json.dumps(value)}" for name, value in settings.items()]
    return [settings] if isinstance(settings, str) else list(settings or ())


def reject_misspelt(cells: Sequence[str]) -> None:
    """A misspelt parameter would leave the default in force. papermill only warns of one, and JupyterLab cannot."""
    known: set[str] = set()
    latest: set[str] = set()  # what the parameters cell assigned when it last ran
    for cell in cells:
        try:
            names = [node for node in ast.walk(ast.parse(cell)) if isinstance(node, ast.Name)]
        except SyntaxError:  # a typing slip earlier in the session
            continue
        assigned = {node.id for node in names if isinstance(node.ctx, ast.Store)}
        if cell.startswith("# Parameters\n"):
            if "profile" in known and not known >= assigned:
                raise unknown("parameter", min(assigned - known), sorted(known))
        elif len(assigned & set(NAMES)) >= 3:
            latest = assigned - {node.id for node in names if isinstance(node.ctx, ast.Load)}
        known |= assigned
    for name in sorted(latest - set(NAMES)):
        meant = get_close_matches(name.lower(), NAMES, n=1, cutoff=0.75)
        # Beside the parameter itself, `seeds` or `profile_b` may be the user's own variable.
        if meant and (meant[0] not in latest or meant[0] not in name):
            raise unknown("parameter", name, meant)
