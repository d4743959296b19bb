"""Several models' audits on the same images, as one report."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
from torch import Tensor

from advlib.auditing.results import AuditReport, draw_curves, embedded_figure, embedded_picture, save_report
from advlib.display import plots
from advlib.display.formatting import as_html, readable, render
from advlib.intervals import paired_percent

SHOWN = 8


def most_different(reports: dict[str, AuditReport]) -> pd.DataFrame:
    """The distances of the images with the largest ratio between models, of those that all get right and fall on."""
    distances = pd.DataFrame({name: report.table.distance for name, report in reports.items()})
    usable = distances[((distances > 0) & np.isfinite(distances)).all(axis=1)]
    return usable.loc[(usable.max(axis=1) / usable.min(axis=1)).nlargest(SHOWN).index]


@dataclass
class AuditComparison:
    """What `audit` found for several models. `reports` has each one's own, by name, and `notes` join the summary.

    `pictures` are the images on which the models differ most.
    """

    reports: dict[str, AuditReport] = field(repr=False)
    pictures: Tensor = field(repr=False)
    notes: list[str] = field(default_factory=list)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each model and image."""
        return pd.concat({name: report.table for name, report in self.reports.items()}, names=["model"])

    def curves(self) -> pd.DataFrame:
        """Each model's accuracy at a few budgets, with 95% intervals."""
        tables = {name: report.curve() for name, report in self.reports.items()}
        return pd.concat(tables, names=["model"]).reset_index("model").reset_index(drop=True)

    def differences(self) -> pd.DataFrame:
        """Each other model's accuracy minus the first one's, in points, with 95% intervals that are paired by image."""
        (_, first), *others = self.reports.items()
        rows = []
        for name, report in others:
            for eps in first.settings["budgets"]:
                gap = paired_percent(report.table.distance > eps, first.table.distance > eps)
                rows.append({"model": name, "eps": eps, **gap.columns("difference %"), "n": gap.n})
        return pd.DataFrame(rows)

    def most_different(self) -> pd.DataFrame:
        """Each model's distance for the images on which they differ by the largest factor."""
        return most_different(self.reports)

    def _readable(self, table: pd.DataFrame) -> pd.DataFrame:
        norm = next(iter(self.reports.values())).settings["norm"]
        return readable(table.assign(norm=norm)).drop(columns="norm")

    def __str__(self) -> str:
        parts = ["Accuracy under attack, in percent:", self._readable(self.curves()).to_string(index=False)]
        parts += [f"Minus {next(iter(self.reports))}:", self._readable(self.differences()).to_string(index=False)]
        return "\n".join([*parts, *(f"\n{name}\n{report}" for name, report in self.reports.items()), *self.notes])

    def _render(self, template: str) -> str:
        with plots.styled():
            draw_curves(plots.subplots(width=7)[0], self.reports)
            chart = embedded_figure()
        return render(
            template,
            comparison=self,
            first=next(iter(self.reports.values())),
            chart=chart,
            curves=as_html(self._readable(self.curves())),
            differences=as_html(self._readable(self.differences())),
            different=zip(self.most_different().iterrows(), map(embedded_picture, self.pictures), strict=True),
        )

    def _repr_html_(self) -> str:
        return self._render("comparison_body.html")

    def save(self, folder: str | Path) -> Path:
        """Write samples.csv and index.html into `folder`, and return the page's path. Another report is kept."""
        return save_report(Path(folder), self.table.reset_index("model"), self._render("comparison.html"))
