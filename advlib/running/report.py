"""What an executed notebook reported, and the tables, verdicts and index that several of them add up to."""

import csv
import io
import json
import os
import platform
import subprocess
from collections.abc import Container, Sequence
from importlib.metadata import version
from typing import Any, TypedDict

import pandas as pd
import torch
from nbformat import NotebookNode

from advlib.display.formatting import BOM, readable, spreadsheet_safe
from advlib.display.latex import as_latex
from advlib.experiments.project import HOME
from advlib.running.index_page import index_page

HEADLINES = ("A2", "A10", "B2", "B3")
CLAIM_COLUMNS = [
    "id",
    "dataset",
    "verdict",
    "claim",
    "published",
    "rule",
    "measured",
    "verdicts",
    "notebook",
    "precondition",
    "basis",
]


class Record(TypedDict):
    """One executed notebook, as its folder remembers it. Paths are within that folder."""

    name: str
    path: str
    page: str
    title: str
    dataset: str
    about: dict[str, str]
    settings: str  # as YAML
    digest: str  # of its cells and their outputs
    outputs: list[dict[str, Any]]  # its tables, figures and claims; the first two have a "file" and an "export"


def provenance(device: torch.device) -> dict[str, str]:
    commit = "none: installed package"
    if (HOME / ".git").exists():
        command = ["git", "-C", str(HOME), "describe", "--always", "--dirty"]
        commit = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    versions = [f"{name} {version(name)}" for name in ("advlib", "torch", "torchvision", "numpy")]
    return {
        "commit": commit,
        "versions": ", ".join([*versions, f"Python {platform.python_version()}"]),
        "hardware": f"{hardware}; {os.cpu_count()} cores, {platform.machine()}, {platform.system()}",
    }


def reported(notebook: NotebookNode) -> list[dict[str, Any]]:
    """What `run` displayed, in order. Each item has the profile's "name", its "changes", "dataset" and "settings"."""
    items = []
    for cell in notebook.cells:
        for output in cell.get("outputs", ()):
            if "advlib" in output.get("metadata", ()):
                record = dict(output.metadata.advlib)
                used = json.loads(record.pop("used"))
                items.append({**record, **used, **output.data})
    return items


def title_of(notebook: NotebookNode, name: str) -> str:
    headings = [cell.source for cell in notebook.cells if cell.cell_type == "markdown" and cell.source.startswith("#")]
    return headings[0].partition("\n")[0].lstrip("# ") if headings else name


def _in_order(records: Sequence[Record]) -> list[Record]:
    return sorted(records, key=lambda record: (record["name"], record["dataset"]))


def verdicts(records: Sequence[Record]) -> pd.DataFrame:
    rows = []
    for record in _in_order(records):
        for output in record["outputs"]:
            rows += [row | {"notebook": record["name"]} for row in output.get("claims", ())]
    return pd.DataFrame(sorted(rows, key=lambda row: (row["id"], row["dataset"])), columns=CLAIM_COLUMNS).fillna("")


def _table_of(output: dict[str, Any], with_dataset: bool = True) -> pd.DataFrame:
    text = output["csv"]
    options = {"names": next(csv.reader(io.StringIO(text))), "header": 0, "keep_default_na": False, "na_values": [""]}
    table = pd.read_csv(io.StringIO(text), converters=dict.fromkeys(output["text_columns"], str), **options)
    return table.assign(dataset=output["dataset"]) if with_dataset and "dataset" not in table else table


def shared_files(records: Sequence[Record], tables: Container[str]) -> dict[str, bytes]:
    """The files that are made from all of a folder's notebooks, by their paths. Of the tables, only these."""
    outputs: dict[str, list[dict[str, Any]]] = {}
    for record in _in_order(records):
        for output in record["outputs"]:
            if "table" in output and output["file"] in tables:
                outputs.setdefault(output["file"], []).append(output)
    files = {}
    for path, parts in outputs.items():
        table = pd.concat(map(_table_of, parts))
        files[path] = spreadsheet_safe(table).to_csv(index=False).encode()
        if "export" in parts[0]:
            caption = f"{parts[0]['title']} Measured on {' and '.join(part['dataset'] for part in parts)}."
            shown = table if len(parts) > 1 else _table_of(parts[0], with_dataset=False)
            files[parts[0]["export"]] = as_latex(readable(shown), caption).encode()
    claims = verdicts(records)
    # The measurements are advlib's own numbers, which may be negative.
    safe_claims = spreadsheet_safe(claims).assign(measured=claims.measured)
    files["claims.csv"] = (BOM + safe_claims.to_csv(index=False)).encode()
    files["index.html"] = index_page(_in_order(records)).encode()
    return files


def summary(records: Sequence[Record]) -> list[str]:
    """The `records`' headline tables and verdicts, as paragraphs of text."""
    paragraphs = []
    for record in _in_order(records):
        for output in record["outputs"]:
            if output.get("table") in HEADLINES:
                paragraphs.append(f"From {record['name']}, in {output['file']}:\n{output['text/plain']}")
    claims = verdicts(records)
    lines = [
        f"Claim {row.id}  {row.dataset}  {row.verdict:12}  {row.claim}  ({row.notebook})" for row in claims.itertuples()
    ]
    if lines:
        lines.insert(0, "Verdicts (the notebooks explain each term and rule):")
        if "digits" in set(claims.dataset):
            lines.append("Digits illustrate the methods; they do not test the papers.")
        paragraphs.append("\n".join(lines))
    return paragraphs
