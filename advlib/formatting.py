"""Numbers and tables as people read them."""

import math
from typing import Any

import jinja2
import pandas as pd

DATASET_TITLES = {"digits": "digits", "cifar10": "CIFAR-10", "cifar100": "CIFAR-100", "svhn": "SVHN"}


def render(template: str, **values: Any) -> str:
    """Fill one of the package's HTML templates. Text stays text."""
    pages = jinja2.Environment(loader=jinja2.PackageLoader("advlib"), autoescape=True, trim_blocks=True)
    return pages.get_template(template).render(**values)


def in_255ths(eps: float) -> str:
    return f"{eps * 255:.3g}/255"


def number(value: Any, decimals: int = 3) -> str:
    if not isinstance(value, float):
        return str(value)
    return "–" if math.isnan(value) else f"{value:.{decimals}f}"


def with_interval(value: float, low: float, high: float, decimals: int) -> str:
    bounds = "" if math.isnan(low) else f" [{number(low, decimals)}, {number(high, decimals)}]"
    return number(value, decimals) + bounds


def readable(table: pd.DataFrame) -> pd.DataFrame:
    """Budgets as n/255, and each `x_low` and `x_high` folded into its `x`. Percentages get one decimal."""
    columns = {}
    for name, column in table.items():
        if name.endswith(("_low", "_high")):
            continue
        is_percent = name.startswith("below_") or (column.dtype.kind == "f" and column.abs().max() > 5)
        decimals = 1 if is_percent or name.endswith(("accuracy", "prevalence", "%")) else 3
        if name == "eps":
            columns[name] = [in_255ths(value) for value in column]
        elif f"{name}_low" in table:
            rows = zip(column, table[f"{name}_low"], table[f"{name}_high"], strict=True)
            columns[name] = [with_interval(value, low, high, decimals) for value, low, high in rows]
        else:
            columns[name] = [number(value, decimals) for value in column]
    return pd.DataFrame(columns)
