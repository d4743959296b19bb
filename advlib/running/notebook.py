"""A notebook's handle on its run: the profile, the results that it needs, and what it reports.

Tables, figures and verdicts travel in the metadata of the notebook's own outputs, where `advlib run` collects them.
"""

import ast
import base64
from collections.abc import Sequence
from html import escape
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from IPython import get_ipython
from IPython.display import display

from advlib.display.formatting import DATASET_TITLES, readable, render
from advlib.display.plots import to_png, use_style
from advlib.errors import InputError, unknown
from advlib.experiments.claims import Claim
from advlib.experiments.needs import NOTEBOOKS, paper_of
from advlib.experiments.profile_files import load_profiles
from advlib.experiments.profiles import Profile
from advlib.experiments.published import paper_name, published_claim, published_table
from advlib.store import Store

PARAMETERS = ["profile", "dataset", "seed", "settings"]


def start(
    notebook: str,
    profile: str = "demo",
    dataset: str | None = None,
    seed: int | None = None,
    settings: str | Sequence[str] = (),
) -> "Run":
    """Validate a notebook's parameters. `settings` are KEY=VALUE changes to the profile."""
    _reject_unknown_parameters()
    if notebook not in NOTEBOOKS:
        raise unknown("notebook", notebook, NOTEBOOKS)
    changes = [settings] if isinstance(settings, str) else list(settings)
    changes += [] if seed is None else [f"seed={seed}"]
    listed = load_profiles(str(profile), changes, paper_of(notebook))
    matching = [each for each in listed if dataset in (None, each.dataset)]
    chosen = (matching or load_profiles(str(profile), [*changes, f"dataset={dataset}"]))[0]
    use_style()
    return Run(notebook, chosen, Store(device=chosen.device))


def _reject_unknown_parameters() -> None:
    """papermill only warns of a misspelt parameter, and then runs the defaults."""
    for cell in shell.user_ns["In"] if (shell := get_ipython()) else ():
        for node in ast.walk(ast.parse(cell)) if cell.startswith("# Parameters\n") else ():
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id not in PARAMETERS:
                raise unknown("parameter", node.id, PARAMETERS)


def _html(table: pd.DataFrame) -> str:
    cells = table.rename(columns=lambda name: name.replace("_", " ") if name.islower() else name)
    return cells.to_html(index=False, border=0).replace("<td>", '<td style="white-space:nowrap">')


class Run:
    def __init__(self, notebook: str, profile: Profile, store: Store) -> None:
        self.profile, self.store = profile, store
        self.needs = NOTEBOOKS[notebook](profile)
        self.dataset_title = DATASET_TITLES[profile.dataset]

    def __repr__(self) -> str:
        caveat = " Digits illustrate the methods; they do not test the papers." * (self.profile.dataset == "digits")
        return f"Running on {self.dataset_title} with seed {self.profile.seed}.{caveat}"

    def of(self, notebook: str) -> "Run":
        """Another notebook's results under the same profile."""
        return Run(notebook, self.profile, self.store)

    def get(self, *key: Any) -> Any:
        """One of the notebook's declared results, from the store or computed now."""
        if key not in self.needs:
            raise unknown("result", key, [str(each) for each in self.needs])
        return self.store.get(self.needs[key])

    def gather(self, name: str, *levels: str) -> pd.DataFrame:
        """All per-image tables declared under `name`, stacked, with a column for each further part of their keys."""
        tables = {key[1:]: self.get(*key) for key in self.needs if key[0] == name}
        if not tables:
            raise InputError(f"This notebook declares no result named {name!r}; see run.needs.")
        return pd.concat(tables, names=levels).reset_index()

    def _report(self, data: dict[str, str], metadata: dict[str, Any] | None = None, **record: Any) -> None:
        display(data, raw=True, metadata={**(metadata or {}), "advlib": {"dataset": self.profile.dataset, **record}})

    def _titled(self, kind: str, name: str, caption: str) -> tuple[str, str]:
        name = paper_name(kind, name, self.profile.dataset)
        return name, f"{kind.capitalize()} {name}. {caption}" if name[1:].isdigit() else caption

    def table(self, name: str, table: pd.DataFrame, caption: str) -> None:
        """Show a measured table with the paper's table of that name beside it."""
        blocks = {f"Measured on {self.dataset_title}": readable(table)}
        if published := published_table(name, self.profile.dataset):
            heading = f"Published, on {DATASET_TITLES[published.dataset]} with the paper's networks. {published.note}"
            blocks[heading.rstrip(". ")] = readable(published.table)
        name, title = self._titled("table", name, caption)
        parts = "".join(f"<div><i>{escape(heading)}</i>{_html(block)}</div>" for heading, block in blocks.items())
        html = f'<b>{escape(title)}</b><div style="display:flex;flex-wrap:wrap;gap:0 2em;overflow-x:auto">{parts}</div>'
        text = "\n".join([title, *(f"{heading}:\n{block.to_string(index=False)}" for heading, block in blocks.items())])
        csv = table.to_csv(index=False, float_format="%.6g", lineterminator="\n")
        self._report({"text/html": html, "text/plain": text}, table=name, title=title, csv=csv)

    def figure(self, name: str, caption: str, data: str | None = None) -> None:
        """Show the current figure, at the profile's resolution. `data` names its data, if not the profile's."""
        name, title = self._titled("figure", name, caption)
        width = round(plt.gcf().get_figwidth() * 80)
        picture = {"image/png": base64.b64encode(to_png(self.profile.dpi)).decode(), "text/plain": title}
        self._report(picture, {"image/png": {"width": width}}, figure=name, title=title, width=width)
        display({"text/html": f"<i>{escape(title)} ({escape(data or self.dataset_title)})</i>"}, raw=True)

    def judge(self, *claims: Claim) -> None:
        """Show each claim's published figure, the intervals measured here, and its verdict."""
        rows = [
            {**claim.row(), "dataset": self.profile.dataset, "published": published_claim(claim.id)} for claim in claims
        ]
        text = "\n".join(f"{claim.id} {claim.verdict}: {claim.statement}" for claim in claims)
        self._report({"text/html": render("claims.html", claims=rows), "text/plain": text}, claims=rows)
