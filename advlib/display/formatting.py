"""Numbers and tables as people read them."""

from functools import cache
from typing import Any

import jinja2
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
    columns = {}
    for name, column in table.items():
        if name.endswith(("_low", "_high")):
            continue
        is_percent = name.startswith("below_") or (column.dtype.kind == "f" and column.abs().max() > 5)
        decimals = 1 if is_percent or name.endswith(("accuracy", "prevalence", "%")) else 3
        if name == "eps":
            norms = table.get("norm", ["linf"] * len(table))
            columns[name] = [as_budget(value, norm) for value, norm in zip(column, norms, strict=True)]
        elif f"{name}_low" in table:
            rows = zip(column, table[f"{name}_low"], table[f"{name}_high"], strict=True)
            columns[name] = [with_interval(value, low, high, decimals) for value, low, high in rows]
        else:
            columns[name] = [number(value, decimals) for value in column]
    return pd.DataFrame(columns)
