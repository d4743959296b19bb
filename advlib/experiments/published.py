"""The papers' own numbers, to show beside the measured ones."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import yaml

# Paper A repeats its CIFAR-10 experiments on SVHN under other numbers.
SVHN_NAMES = {
    "table": {"A2": "A10", "A3": "A11", "A4": "A12", "A6": "A13"},
    "figure": {"A2": "A8", "A3": "A9", "A5": "A10", "A7": "A11", "A6": "A12"},
}


class Published(NamedTuple):
    table: pd.DataFrame
    dataset: str
    note: str


@cache
def _tables() -> dict[str, Any]:
    return yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())


def paper_name(kind: str, name: str, dataset: str) -> str:
    """What the paper calls this table or figure for the data set."""
    return SVHN_NAMES[kind].get(name, name) if dataset == "svhn" else name


def published_table(name: str, dataset: str) -> Published | None:
    """The table for the data set if the paper has one, and otherwise CIFAR-10's."""
    entry = _tables().get(paper_name("table", name, dataset), {})
    if "columns" not in entry:
        return None
    dataset = dataset if dataset in entry else "cifar10"
    table = pd.DataFrame(entry[dataset], columns=entry["columns"])
    return Published(table.assign(eps=table.eps / 255) if "eps" in table else table, dataset, entry.get("note", ""))


def published_claim(claim: str, statement: str) -> str:
    """What the paper reports for the claim, on CIFAR-10. A user's own has nothing, even under the same id."""
    known = _tables()["claims"].get(claim, {})
    return known["published"] if known.get("statement") == statement else ""


def published_estimates(claim: str, quantity: str) -> list[float]:
    """The paper's values of a `quantity` in the rule of the `claim`, on CIFAR-10."""
    known = _tables()["estimates"].get(claim, {})
    return next((values for name, values in known.items() if f"{quantity} ".startswith(f"{name} ")), [])
