"""Jobs that differ in a few labels, and become one table."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from advlib.errors import InputError
from advlib.store import Job, resolve


class Grid:
    """Jobs under labels such as `recipe="standard", eps=0.03`. `run.gather` makes each label a column.

    Labels are always given by name, so that two cannot be swapped.
    """

    def __init__(self) -> None:
        self.names: tuple[str, ...] = ()
        self.jobs: dict[tuple[Any, ...], Job] = {}

    def __repr__(self) -> str:
        return f"Grid of {len(self.jobs)} jobs by {', '.join(self.names) or 'no label'}"

    def add(self, job: Job, /, **labels: Any) -> None:
        """Put the `job` under these `labels`. Every job of a grid has labels of the same names."""
        if not isinstance(job, Job) or not labels:
            raise InputError("A grid takes a job and its labels, as in grid.add(job, eps=eps).")
        self.names = self.names or tuple(labels)
        _check_truthful(job, labels)
        if self.jobs.setdefault(self._key(labels), job) != job:
            raise InputError(f"The grid has another job under {labels}; add a label that tells the two apart.")

    def at(self, **labels: Any) -> Any:
        """The job under these `labels`."""
        key = self._key(labels)
        if key not in self.jobs:
            raise InputError(f"The grid has no job under {labels}; add it in the jobs cell.")
        return self.jobs[key]

    def _key(self, labels: dict[str, Any]) -> tuple[Any, ...]:
        if set(labels) != set(self.names):
            raise InputError(f"This grid's labels are {', '.join(self.names)}, not {', '.join(labels)}; give those.")
        return tuple(labels[name] for name in self.names)

    def check_distinct(self) -> None:
        """Jobs that were meant to differ may come to the same work, as lambdas in a loop do."""
        first: dict[str, tuple[Any, ...]] = {}
        for labels, node in zip(self.jobs, resolve(self.jobs.values()), strict=True):
            other = first.setdefault(node.key, labels)
            if self.jobs[other] != node.job:
                raise InputError(
                    f"The jobs under {other} and {labels} do the same work; "
                    "if a function reads the loop's variable, bind its value with functools.partial."
                )

    def stacked(self, results: Sequence[Any]) -> pd.DataFrame:
        """The jobs' `results` as one table. A number, or a dict of numbers, is one row."""
        if not self.jobs:
            raise InputError("The grid is empty; add jobs to it in the jobs cell.")
        parts = []
        for key, result in zip(self.jobs, results, strict=True):
            rows = _as_rows(result)
            for position, (name, label) in enumerate(zip(self.names, key, strict=True)):
                if name in rows and (rows[name] != label).any():
                    raise InputError(f"The results have a column {name} of their own; give the label another name.")
                rows = rows.drop(columns=name, errors="ignore")
                rows.insert(position, name, label if pd.api.types.is_scalar(label) else [label] * len(rows))
            parts.append(rows)
        return pd.concat(parts, ignore_index=True)


def _as_rows(result: Any) -> pd.DataFrame:
    if isinstance(result, pd.DataFrame):
        return result.reset_index()
    values = result if isinstance(result, dict) else {"value": result}
    if not all(map(pd.api.types.is_scalar, values.values())):
        raise InputError("Only tables and numbers can be gathered; for other results use run.get(grid.at(...)).")
    return pd.DataFrame([values])


def _check_truthful(job: Job, labels: dict[str, Any]) -> None:
    """A label that is named like a setting of the job, or of its attack, must say what that setting is."""
    for owner in (job, getattr(job, "attack", None)):
        for name, label in labels.items():
            setting = getattr(owner, name, None)
            is_comparable = isinstance(setting, int | float | str) and name != "seed"  # labels only count the seeds
            if is_comparable and setting != label:
                kind = type(owner).__name__
                raise InputError(f"The label says {name}={label!r}, but the {kind} has {setting!r}; make them agree.")
