"""A notebook's handle on its run: the profile, the results of its jobs, and what it reports.

Tables, figures and verdicts travel in the metadata of the notebook's own outputs, where `advlib run` collects them.
"""

import base64
import json
import os
import re
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from IPython import get_ipython
from IPython.display import display

from advlib.display.formatting import DATASET_TITLES, as_html, readable, render
from advlib.display.plots import to_pdf, to_png, use_style
from advlib.errors import InputError
from advlib.experiments import Claim, Grid
from advlib.experiments.profiles import Profile
from advlib.experiments.published import paper_name, published_claim, published_estimates, published_table
from advlib.running.parameters import Changes, Origin, Parameters, reject_misspelt
from advlib.store import Job, Store, in_order, resolve

EXPORT = "ADVLIB_EXPORT"  # set in the kernels of `advlib run`, which wants each figure as a PDF too


class ComputesTooEarly(BaseException):
    """Stops a notebook that starts computing while `advlib run` is only listing its jobs."""


def start(
    profile: str | Path | dict[str, Any] = "demo",
    dataset: str | None = None,
    seed: int | None = None,
    settings: Changes = None,
    paper: str = "a",
) -> "Run":
    """Settle a notebook's settings, say what they are, and return its `Run`.

    Args:
        profile: The name of a profile, the path of a YAML file, or all the settings as a dict.
        dataset: By default, the first that the profile has for `paper`.
        seed: By default, the profile's.
        settings: Changes to the profile, as a list of KEY=VALUE or as a dict.
        paper: Whose data sets the notebook runs on: "a", "b", those of "both", or those of "either".
    """
    shell = get_ipython()
    if shell:
        reject_misspelt(shell.user_ns["In"])
    origin, profiles = Parameters(profile, dataset, seed, settings, paper).resolved()
    use_style()
    run = Run(profiles[0], origin)
    if shell:
        run._report({"text/plain": repr(run)})
    return run


class Run:
    """What `advlib.start` returns. `profile` has the settings, `origin` their source, and `store` the results."""

    def __init__(self, profile: Profile, origin: Origin) -> None:
        self.profile, self.origin = profile, origin
        self.store = Store(device=profile.device)
        self._shown: dict[str, set[str]] = {"figure": set(), "table": set()}  # by the names that they were given
        self._dataset_title = DATASET_TITLES.get(profile.dataset, profile.dataset_name)

    def __repr__(self) -> str:
        changes = [change for change in self.origin.changes if not change.startswith(("seed=", "dataset="))]
        text = f"Running on {self._dataset_title} with {', '.join([f'seed {self.profile.seed}', *changes])}."
        if self.profile.dataset == "digits":
            text += " Digits illustrate the methods; they do not test the papers."
        return text

    def get(self, job: Job | Sequence[Job] | Mapping[Any, Job]) -> Any:
        """The result of any `job`, from the store or computed now. A list or a dict of jobs gives one of results."""
        if isinstance(job, Mapping):
            return dict(zip(job, self._results(list(job.values())), strict=True))
        if isinstance(job, list | tuple):
            return self._results(job)
        if isinstance(job, Grid):
            raise InputError("That is a grid; use run.gather(grid) for all of it, or run.get(grid.at(...)) for a job.")
        return self._results([job])[0]

    def gather(self, grid: Grid) -> pd.DataFrame:
        """The tables of all the jobs in a `grid`, stacked, with a column for each label and one for the image."""
        if not isinstance(grid, Grid):
            raise InputError(f"run.gather takes a Grid, not a {type(grid).__name__}; for one job, use run.get.")
        grid.check_distinct()
        return grid.stacked(self._results(list(grid.jobs.values())))

    def _results(self, jobs: Sequence[Any]) -> list[Any]:
        if getattr(get_ipython(), "only_lists_jobs", False) and self.store.missing(in_order(resolve(jobs))):
            raise ComputesTooEarly
        return self.store.get_all(jobs)

    def _report(self, data: dict[str, str], metadata: dict[str, Any] | None = None, **record: Any) -> None:
        used = {"name": self.origin.name, "changes": self.origin.changes, "settings": self.profile.model_dump_json()}
        used["dataset"] = self.profile.dataset_name
        display(data, raw=True, metadata={**(metadata or {}), "advlib": {"used": json.dumps(used), **record}})

    def _titled(self, kind: str, name: str, caption: str) -> tuple[str, str]:
        if not re.fullmatch(r"\w[\w .-]{0,79}", name):
            raise InputError(f"The {kind} {name!r} cannot be a file's name; use up to 80 letters, digits, _ and -.")
        self._shown[kind].add(name)
        name = paper_name(kind, name, self.profile.dataset)
        if re.fullmatch(r"[AB]\d+", name):
            caption = f"As paper {name[0]}'s {kind.capitalize()} {name[1:]}. {caption}"
        return name, caption

    def table(self, name: str, table: pd.DataFrame, caption: str) -> None:
        """Show a measured `table` under its `caption`, beside the paper's table of that `name` if there is one.

        `advlib run` saves it as tables/<name>.csv and .tex. An index is kept if it has a name or holds text.
        """
        table = pd.DataFrame(table)
        if any(table.index.names) or table.index.dtype.kind == "O":
            table = table.reset_index(drop=set(table.index.names) <= set(table.columns))
        table = table.set_axis([" ".join(map(str, c)) if isinstance(c, tuple) else str(c) for c in table], axis=1)
        if table.columns.empty or table.columns.has_duplicates:
            raise InputError(f"The table {name} has the columns {list(table)}; give it some, each with its own name.")
        blocks = {f"Measured on {self._dataset_title}": readable(table)}
        published = published_table(name, self.profile.dataset)
        if published:
            heading = f"Published, on {DATASET_TITLES[published.dataset]} with the paper's networks. {published.note}"
            blocks[heading.rstrip(". ")] = readable(published.table)
        name, title = self._titled("table", name, caption)
        parts = "".join(f"<div><i>{escape(heading)}</i>{as_html(block)}</div>" for heading, block in blocks.items())
        style = "display:flex;flex-wrap:wrap;gap:0 2em;overflow-x:auto"
        html = f'<b>{escape(title)}</b><div class="tables" style="{style}">{parts}</div>'
        text = "\n".join([title, *(f"{heading}:\n{block.to_string(index=False)}" for heading, block in blocks.items())])
        csv = table.to_csv(index=False, float_format="%.6g", lineterminator="\n")
        words = [column for column in table if table[column].dtype.kind == "O"]
        self._report({"text/html": html, "text/plain": text}, table=name, title=title, csv=csv, text_columns=words)

    def figure(self, name: str, caption: str, data: str | None = None) -> None:
        """Show the current figure over its `caption`. `data` names its data set, if that is not the profile's.

        `advlib run` saves it as figures/<name>.png, at the profile's resolution, and as figures/<name>.pdf.
        """
        name, title = self._titled("figure", name, caption)
        width = round(plt.gcf().get_figwidth() * 105)
        export = {"pdf": base64.b64encode(to_pdf()).decode()} if os.environ.get(EXPORT) else {}
        picture = {"image/png": base64.b64encode(to_png(self.profile.dpi)).decode(), "text/plain": title}
        self._report(picture, {"image/png": {"width": width}}, figure=name, title=title, width=width, **export)
        display({"text/html": f"<i>{escape(title)} ({escape(data or self._dataset_title)})</i>"}, raw=True)

    def judge(self, *claims: Claim) -> None:
        """Show the `claims` with their published figures, intervals and verdicts. `advlib run` saves them too."""
        rows = [self._claim_row(claim) for claim in claims]
        text = "\n".join(f"Claim {claim.id} {claim.verdict}: {claim.statement}" for claim in claims)
        self._report({"text/html": render("claims.html", claims=rows), "text/plain": text}, claims=rows)

    def _claim_row(self, claim: Claim) -> dict[str, Any]:
        evidence = {"figure": claim.figures, "table": claim.tables}
        for kind, names in evidence.items() if claim.verdict != "not testable" else ():
            for name in set(names) - self._shown[kind]:
                raise InputError(f"The claim {claim.id} names the {kind} {name!r}, which this run has not shown yet.")
        published = published_claim(claim.id, claim.statement)
        conditions = [
            each.numbers() | {"published": published_estimates(claim.id, each.quantity) if published else []}
            for each in claim.conditions
        ]
        return claim.row() | {
            "dataset": self.profile.dataset_name,
            "published": published,
            "conditions": [] if claim.verdict == "not testable" else conditions,
            "evidence": {
                kind: [paper_name(kind, name, self.profile.dataset) for name in names]
                for kind, names in evidence.items()
            },
        }

    def scoreboard(self, folder: str | Path | None = None) -> pd.DataFrame:
        """Show and return the verdicts that `advlib run` has collected in a `folder` under this run's settings.

        By default, that is the folder in papermill_runs/ which has these settings.
        """
        from advlib.running.scoreboard import verdicts_for  # nbformat takes over a second to import

        verdicts = verdicts_for(self.profile, folder)
        if verdicts.empty:
            print("There are no verdicts for these settings yet. `advlib run` collects them from the other notebooks.")
        else:
            html = render("claims.html", claims=verdicts.to_dict("records"))
            display({"text/html": html, "text/plain": f"{len(verdicts)} verdicts"}, raw=True)
        return verdicts

    def compare(self, folders: Sequence[str | Path], own: pd.DataFrame | None = None) -> pd.DataFrame:
        """Show the verdicts of the runs in these `folders` side by side, after this run's `own` from `scoreboard`.

        A folder is a path, or a name within papermill_runs/ such as "results/laptop". The table that is returned has a
        row for each claim, run and data set.
        """
        from advlib.running.scoreboard import side_by_side, verdicts_of_runs

        verdicts = verdicts_of_runs(folders, own)
        display({"text/html": side_by_side(verdicts), "text/plain": f"{len(verdicts)} verdicts"}, raw=True)
        return verdicts
