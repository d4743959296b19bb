"""An audit's result, as a table and as a self-contained page."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from torch import Tensor

from advlib.auditing.export import as_picture
from advlib.display import plots
from advlib.display.formatting import BOM, as_html, readable, render, spreadsheet_safe
from advlib.errors import InputError
from advlib.intervals import percent
from advlib.robustness import accuracy_curve
from advlib.units import in_255ths, with_interval

SUSPICIOUS = 0.02  # the share of images on which a crude attack may beat the search before the report says so
CLASSES_SHOWN = 30
NORM_TITLES = {"linf": "L∞", "l2": "L2"}


class Sample(NamedTuple):
    distance: float
    row: int
    source: Tensor
    adversarial: Tensor
    prediction: int
    survives_rounding: bool  # judged again with 8 bits per value, as in the page's picture


def check_free(folder: Path) -> None:
    for name in ("index.html", "samples.csv"):
        if (folder / name).exists():
            raise InputError(f"{folder / name} exists, and an audit never overwrites; choose another folder.")


def save_report(folder: Path, table: pd.DataFrame, page: str) -> Path:
    folder = folder.expanduser()
    texts = {"samples.csv": BOM + spreadsheet_safe(table).to_csv(), "index.html": page}
    files = {folder / name: text.encode(errors="replace") for name, text in texts.items()}
    if any(path.exists() and path.read_bytes() != content for path, content in files.items()):
        check_free(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for path, content in files.items():
        path.write_bytes(content)
    return folder / "index.html"


def _embedded(data: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def embedded_picture(image: Tensor) -> str:
    png = io.BytesIO()
    as_picture(image).save(png, "png")
    return _embedded(png.getvalue())


def embedded_figure() -> str:
    return _embedded(plots.to_png(dpi=160))


def draw_curves(axis: Axes, reports: dict[str, "AuditReport"]) -> None:
    """Accuracy against the budget, with its 95% band, for `reports` on the same images."""
    first = next(iter(reports.values()))
    scale = 255 if first.settings["norm"] == "linf" else 1
    distances = pd.concat(report.table.distance for report in reports.values())
    furthest = max([*distances[np.isfinite(distances)], first.settings["robust"]])
    for (name, report), line in zip(reports.items(), plots.lines(), strict=False):
        curve = report.curve(np.linspace(0, 1.03 * furthest, 200).tolist())
        axis.plot(curve.eps * scale, curve.accuracy, label=name.replace("$", r"\$"), **line)
        axis.fill_between(curve.eps * scale, curve.accuracy_low, curve.accuracy_high, alpha=0.15, linewidth=0)
    for kind, dashes in (("attackable", ":"), ("robust", "--")):
        if len({report.settings[kind] for report in reports.values()}) == 1:
            axis.axvline(first.settings[kind] * scale, color=plots.GREY, linestyle=dashes, linewidth=1, label=kind)
    axis.set(xlabel="budget, in 255ths" if scale > 1 else "L2 budget", ylim=(0, 102), xlim=(0, None))
    axis.set_ylabel("accuracy, %" if first.table.label.notna().all() else "% of answers unchanged")
    axis.legend()


@dataclass
class AuditReport:
    """What `audit` found. A notebook shows it as a page, and `print` gives its summary.

    `table` has one row per image. `settings` holds every threshold, `checks` counts the signs of masked gradients,
    and `gallery` has the most fragile samples. `class_names` are as given, and `notes` join the summary.
    """

    table: pd.DataFrame = field(repr=False)
    settings: dict[str, Any]
    checks: dict[str, int]
    gallery: list[Sample] = field(repr=False)
    class_names: Sequence[str] | None = field(repr=False)
    notes: list[str] = field(default_factory=list)

    def size(self, distance: float) -> str:
        """A distance as people read it in the audit's norm."""
        if not np.isfinite(distance):
            return "none found" if distance > 0 else "–"
        return in_255ths(distance) if self.settings["norm"] == "linf" else f"{distance:.3g}"

    def class_name(self, label: int) -> str:
        """The name of the class, or else its number."""
        return str(label) if self.class_names is None else self.class_names[label]

    def curve(self, eps: Sequence[float] | None = None) -> pd.DataFrame:
        """The accuracy at each budget in `eps`, by default a few usual ones, as in `robust_accuracy`'s table."""
        distances = torch.tensor(self.table.distance.to_numpy())
        return accuracy_curve(distances, self.settings["budgets"] if eps is None else eps)

    @property
    def _failures(self) -> int:
        return int(np.isinf(self.table.distance).sum())

    def warnings(self) -> list[str]:
        """Signs that the gradients are masked, in which case the distances may overstate robustness."""
        total, failed = len(self.table), self._failures
        signs = [
            (self.checks["zero_gradient"], 0, "The gradient was zero for"),
            (self.checks["gradient_free"], 0, "The search went on without gradients for"),
            (failed, 0, "With no limit on the budget, the search still failed on"),
            (self.checks["one_step"], SUSPICIOUS * total, "One gradient step beat the search by a fifth on"),
            (self.checks["noise"], SUSPICIOUS * total, "Random noise beat the search by a fifth on"),
        ]
        return [f"{text} {count} of {total} images." for count, allowed, text in signs if count > allowed]

    def summary(self) -> list[str]:
        """The findings, with every threshold that they rest on."""
        table, settings, failed = self.table, self.settings, self._failures

        def share(hits: pd.Series) -> str:
            value, low, high, n = percent(hits)
            return f"{hits.sum()} of {n}, or {value:.1f}% [{low:.1f}, {high:.1f}]" if n else "no samples"

        def limit(name: str) -> str:
            quantile = settings["quantiles"].get(name)
            origin = f"the {quantile:.0%} point of the finite, positive distances" if quantile else "as given"
            if name in settings["defaults"]:
                origin = "paper B's" if settings["norm"] == "linf" else "from paper B's, for images of this size"
            return f"{self.size(settings[name])} ({origin})"

        shape = "×".join(map(str, settings["shape"]))
        lines = [f"{len(table)} images of {shape}, in the {NORM_TITLES[settings['norm']]} norm."]
        points = [
            f"{with_interval(accuracy, low, high, 1)} at {self.size(eps)}"
            for eps, accuracy, low, high, _ in self.curve()[1:].itertuples(index=False)
        ]
        lines.append(f"Percent that withstand the attack: {'; '.join(points)}.")
        if table.label.notna().all():
            correct = table.label == table.prediction
            line = f"Correct: {share(correct)}. The others have distance 0, and count as attackable."
            if correct.mean() < 1 / settings["classes"] + 0.05:
                line += " That is about chance or worse: are the weights loaded, and the classes in the model's order?"
            lines.append(line)
        else:
            lines.append("There are no labels, so distances are to a change of the model's own answer.")
        lines += [
            f"Median of the positive distances: {self.size(table.distance[table.distance > 0].median())}. "
            + (f"The search failed on {failed} images, which count as robust." if failed else "No search failed."),
            f"Attackable, below {limit('attackable')}: {share(table.attackable)}.",
            f"Robust, above {limit('robust')}: {share(table.robust)}.",
            f"Rounding to 8 bits undoes {self.checks['lost_by_rounding']} of the {table.falls_to.count()} samples.",
        ]
        if "file" in table:
            lines[-1] += (
                f" {table.file.count()} were exported, with a larger perturbation where needed;"
                f" {self.checks['lost_in_bytes']} could not be."
            )
        if settings["siblings"]:
            agreement = self.checks["sibling_agreement"]
            agreeing = f"Every sibling gives the model's answer on at least {agreement}% of the clean images."
            if agreement < 40:
                agreeing += " That is too few for JS_Δ to mean much: are they trained?"
            unchanged = (table.adversarial_prediction == table.prediction).sum()
            lines += [
                f"Attackable for every sibling too: {share(table.universally_attackable)}.",
                agreeing,
                f"JS_Δ is measured after untargeted PGD-100 at {limit('eps')}, "
                f"with ρ from the {'audited' if settings['own_reference'] else 'reference'} images.",
                f"Bugs, with JS_Δ below {settings['bug_below']:g}: {share(table.kind.dropna() == 'bug')}.",
                f"JS_Δ is missing for {unchanged} images whose prediction did not change, and for "
                f"{table.js_delta.isna().sum() - unchanged} where a class has no reference image.",
            ]
        return [*lines, *self.notes]

    def __str__(self) -> str:
        return "\n".join([*self.summary(), *(f"Warning: {each}" for each in self.warnings())])

    def by_class(self) -> pd.DataFrame:
        """By true class, or by predicted class without labels; the most fragile first."""
        table, rows = self.table, []
        for label, group in table.groupby(table.label.fillna(table.prediction)):
            row = {"class": self.class_name(label), "n": len(group), "median": group.distance.median()}
            if table.label.notna().all():
                row |= percent(group.label == group.prediction).columns("correct %")
            row |= percent(group.attackable).columns("attackable %") | percent(group.robust).columns("robust %")
            if "kind" in table:
                row |= {"n with JS_Δ": group.kind.count()} | percent(group.kind.dropna() == "bug").columns("bugs %")
            rows.append(row)
        return pd.DataFrame(rows).sort_values("median").rename(columns={"median": "median distance"})

    def _charts(self) -> str:
        with plots.styled():
            axes = plots.subplots(2 if "js_delta" in self.table and self.table.js_delta.count() else 1, 5.2)
            draw_curves(axes[0], {"": self})
            if len(axes) > 1:
                plots.js_histogram(axes[1], self.table.js_delta, bug_below=self.settings["bug_below"])
            return embedded_figure()

    def _render(self, template: str) -> str:
        classes = self.by_class()
        shown = readable(
            classes.head(CLASSES_SHOWN).assign(**{"median distance": classes["median distance"].map(self.size)})
        )
        pictures = [
            [
                embedded_picture(x)
                for x in (each.source, plots.amplified((each.adversarial - each.source)[None])[0], each.adversarial)
            ]
            for each in self.gallery
        ]
        return render(
            template,
            report=self,
            charts=self._charts(),
            typical=self.table.loc[self.table.distance > 0, ["margin", "gradient"]].median(),
            classes=as_html(shown),
            hidden_classes=len(classes) - len(shown),
            gallery=[
                (each, self.table.loc[each.row].to_dict(), three)
                for each, three in zip(self.gallery, pictures, strict=True)
            ],
        )

    def _repr_html_(self) -> str:
        return self._render("audit_body.html")

    def save(self, folder: str | Path) -> Path:
        """Write samples.csv and index.html into `folder`, and return the page's path. Another report is kept."""
        return save_report(Path(folder), self.table, self._render("audit.html"))
