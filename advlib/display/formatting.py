"""Numbers and tables as people read them."""

import math
from functools import cache
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from advlib.units import as_budget, number, with_interval

DATASET_TITLES = {"digits": "digits", "cifar10": "CIFAR-10", "cifar100": "CIFAR-100", "svhn": "SVHN"}
BOM = "\ufeff"  # at the start of a CSV file, it tells a spreadsheet that the text is UTF-8


def render(template: str, **values: Any) -> str:
    """Fill one of the package's HTML templates. Text stays text."""
    return _templates().get_template(template).render(**values)


@cache
def _templates() -> jinja2.Environment:
    return jinja2.Environment(loader=jinja2.PackageLoader("advlib.display"), autoescape=True, trim_blocks=True)


def heading(column: str) -> str:
    """A column's name in words. Symbols such as ε_f and D_R keep their underscore."""
    return column.replace("_", " ") if column.islower() and column.isascii() else column


def as_html(table: pd.DataFrame) -> str:
    """A `readable` table, which a page can rearrange to fit a phone or a sheet of paper."""
    return render("table.html", table=table.map(str), headings=[heading(name) for name in table])


def spreadsheet_safe(table: pd.DataFrame) -> pd.DataFrame:
    """A spreadsheet would run a cell such as =1+1, so such text gets a leading apostrophe."""

    def as_text(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value

    safe = table.rename(columns=as_text)
    for name, column in safe.items():
        if column.dtype.kind == "O":
            safe[name] = column.map(as_text)
    return safe


def readable(table: pd.DataFrame) -> pd.DataFrame:
    """Budgets as n/255, and each `x_low` and `x_high` folded into its `x`. Percentages get one decimal."""
    numeric = {name for name, column in table.items() if column.dtype.kind in "iuf"}
    estimates = {name for name in numeric if {f"{name}_low", f"{name}_high"} <= numeric}
    bounds = {f"{name}_{end}" for name in estimates for end in ("low", "high")}
    columns = {}
    for name, column in table.items():
        if name in bounds:
            continue
        decimals = _decimals(name, column)
        if name in estimates:
            rows = zip(column, table[f"{name}_low"], table[f"{name}_high"], strict=True)
            columns[name] = [with_interval(value, low, high, decimals) for value, low, high in rows]
        elif name == "eps" and name in numeric:
            norms = table.get("norm", ["linf"] * len(table))
            columns[name] = [_budget(eps, norm) for eps, norm in zip(column, norms, strict=True)]
        else:
            columns[name] = [number(value, decimals) for value in column]
    return pd.DataFrame(columns)


def _budget(eps: float, norm: object) -> str:
    return number(eps, 0) if pd.isna(eps) else as_budget(eps, "l2" if norm == "l2" else "linf")


def _decimals(name: str, column: pd.Series) -> int:
    """Enough that the largest value of a column of small ones has two digits."""
    largest = column[np.isfinite(column)].abs().max() if column.dtype.kind == "f" else 0
    if name.startswith("below_") or name.endswith(("accuracy", "prevalence", "%")) or largest > 5:
        return 1
    return max(3, 1 - math.floor(math.log10(largest))) if largest > 0 else 3
