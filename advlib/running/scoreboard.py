"""Reading verdicts back from folders of results: one run's, and those of several runs side by side."""

import os
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from advlib.display.formatting import DATASET_TITLES, render
from advlib.errors import InputError
from advlib.experiments.profiles import Profile
from advlib.experiments.project import HOME, root_of
from advlib.running import report
from advlib.running.folder import MANIFEST, RUNS, ResultFolder
from advlib.running.parameters import Origin, comparable

COMPARED = ["id", "claim", "published", "dataset", "verdict", "rule", "measured"]
STARTED_IN = "ADVLIB_STARTED_IN"  # the folder of an `advlib run`, whose notebooks each run in another

Folders = str | Path | Sequence[str | Path]


def verdicts_for(profile: Profile, path: str | Path | None) -> pd.DataFrame:
    """Those for the profile, from the folder `path` or else the newest in papermill_runs/ with its settings."""
    if path is None:
        manifests = (root_of(Path.cwd()) / RUNS).glob(f"*/{MANIFEST}")
        paths = [manifest.parent for manifest in sorted(manifests, key=lambda each: -each.stat().st_mtime)]
    else:
        paths = [Path(path).expanduser()]
        if not paths[0].is_dir():
            raise InputError(f"There is no folder {path}; give one that advlib run wrote.")
    dataset, wanted = profile.dataset_name, comparable(profile.model_dump(mode="json"))
    for folder in map(ResultFolder, paths):
        if folder.settings and folder.settings.get(dataset) == wanted:
            return report.verdicts([each for each in folder.records.values() if each["dataset"] == dataset])
        if folder.settings and path is not None:
            raise InputError(f"{path} {folder.objection(Origin('', [], {dataset: wanted}), [])}; use the same.")
    return report.verdicts([])


def _read_claims(folder: str | Path) -> pd.DataFrame:
    """The `folder` is looked for in the project's, in its papermill_runs/, and among the recorded runs."""
    here = Path(os.environ.get(STARTED_IN) or Path.cwd())
    starts = [here, root_of(here), root_of(here) / RUNS]
    if Path(folder).parts[:1] == ("results",):
        starts.append(HOME / RUNS)
    paths = [start / Path(folder).expanduser() / "claims.csv" for start in starts]
    path = next(filter(Path.is_file, paths), None)
    if path is None:
        raise InputError(f"There is no claims.csv in {folder}; give a folder of results, or its name in {RUNS}.")
    try:
        claims = pd.read_csv(path, usecols=COMPARED, dtype=str, keep_default_na=False)
    except ValueError:  # other columns, separators or characters
        raise InputError(f"{path} is not as advlib run wrote it; run its notebooks again, into a new folder.") from None
    if claims.empty:
        raise InputError(f"{folder} has no verdicts to compare; run a notebook that judges claims into it, such as 11.")
    return claims


def read_runs(folders: Folders) -> dict[str, pd.DataFrame]:
    """The verdicts in one folder or in several, by the names that they were given."""
    listed = [folders] if isinstance(folders, str | Path) else folders
    return {str(folder): _read_claims(folder) for folder in listed}


def verdicts_of_runs(folders: Folders, own: pd.DataFrame | None) -> pd.DataFrame:
    """A row for each claim, run and data set. The `own` verdicts come first, as "this run"."""
    tables = {} if own is None else {"this run": own[COMPARED]}
    tables |= read_runs(folders)
    if not tables:
        raise InputError("There are no runs to compare; name their folders, such as results/laptop.")
    return pd.concat([table.assign(run=name) for name, table in tables.items()], ignore_index=True)


def side_by_side(verdicts: pd.DataFrame) -> str:
    """As an HTML table, with a column for each run and data set."""
    columns = list(dict.fromkeys(zip(verdicts.run, verdicts.dataset, strict=True)))
    claims = []
    for (name, statement), rows in verdicts.groupby(["id", "claim"]):
        cells = [rows[(rows.run == run) & (rows.dataset == dataset)].to_dict("records") for run, dataset in columns]
        claims.append({"id": name, "statement": statement, "published": rows.published.max(), "cells": cells})
    return render("runs.html", columns=columns, claims=claims, titles=DATASET_TITLES)
