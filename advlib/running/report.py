"""What a run leaves behind: tables, figures, claims.csv and index.html, collected from its executed notebooks."""

import base64
import io
import os
import platform
import re
import subprocess
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import nbformat
import pandas as pd
import torch
import yaml
from nbconvert import HTMLExporter

from advlib.data import DATASETS
from advlib.display.formatting import render
from advlib.experiments.needs import NOTEBOOKS
from advlib.experiments.profiles import Profile
from advlib.experiments.project import HOME

HEADLINES = ("A2", "A10", "B2", "B3")
CLAIM_COLUMNS = ["id", "dataset", "verdict", "claim", "published", "rule", "measured", "verdicts"]


class Executed(NamedTuple):
    path: Path  # within the output folder
    title: str
    dataset: str
    about: dict[str, str]
    settings: str
    outputs: list[dict[str, Any]]


def provenance(profile: str, changes: Sequence[str], device: torch.device) -> dict[str, str]:
    commit = "none: installed package"
    if (HOME / ".git").exists():
        command = ["git", "-C", str(HOME), "describe", "--always", "--dirty"]
        commit = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    versions = [f"{name} {version(name)}" for name in ("advlib", "torch", "torchvision", "numpy")]
    return {
        "profile": " ".join([Path(profile).stem, *changes]),
        "finished": datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
        "commit": commit,
        "versions": ", ".join([*versions, f"Python {platform.python_version()}"]),
        "hardware": f"{hardware}; {os.cpu_count()} cores, {platform.machine()}, {platform.system()}",
    }


def finish_notebook(path: Path, profile: Profile, about: dict[str, str]) -> None:
    """Stamp an executed notebook with its origin, and render it beside itself."""
    notebook = nbformat.read(path, 4)
    settings = yaml.safe_dump(profile.model_dump(mode="json"), sort_keys=False, default_flow_style=None)
    notebook.metadata.advlib = {"dataset": profile.dataset, "about": about, "settings": settings}
    nbformat.write(notebook, path)
    page, _ = HTMLExporter().from_notebook_node(notebook, {"metadata": {"name": path.stem}})
    page = re.sub(r'href="(\d\d_\w+)\.ipynb"', r'href="\1.html"', page)  # a browser would download the notebook
    page = page.replace("</head>", "<style>.jp-InputArea-editor pre { white-space: pre-wrap }</style></head>", 1)
    path.with_suffix(".html").write_text(page, encoding="utf-8")


def _read_executed(out: Path) -> list[Executed]:
    """The latest finished run of each notebook on each data set, whether from this command or an earlier one."""
    candidates = [Path(folder, f"{name}.ipynb") for folder in ("", *DATASETS) for name in NOTEBOOKS]
    latest = {}
    for path in sorted((p for p in candidates if (out / p).exists()), key=lambda p: (out / p).stat().st_mtime):
        try:
            notebook = nbformat.read(out / path, 4)
        except ValueError:  # cut short when its run was killed
            continue
        if stamp := notebook.metadata.get("advlib"):
            outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
            reported = [
                {**each.metadata.advlib, **each.data} for each in outputs if "advlib" in each.get("metadata", ())
            ]
            title = notebook.cells[0].source.partition("\n")[0].lstrip("# ")
            latest[path.stem, stamp.dataset] = Executed(
                path, title, stamp.dataset, stamp.about, stamp.settings, reported
            )
    return [latest[key] for key in sorted(latest)]


def write_report(out: Path) -> str:
    """Returns the headline results as text."""
    notebooks = _read_executed(out)
    tables: dict[str, list[pd.DataFrame]] = {}
    claims: dict[tuple[str, str], dict[str, str]] = {}
    headlines = []
    for notebook in sorted(notebooks, key=lambda each: each.about["finished"]):  # a later verdict replaces an earlier
        for output in notebook.outputs:
            if "figure" in output:
                path = out / notebook.path.parent / "figures" / f"{output['figure']}.png"
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(base64.b64decode(output["image/png"]))
            elif "table" in output:
                table = pd.read_csv(io.StringIO(output["csv"]))
                tables.setdefault(output["table"], []).append(table.assign(dataset=output["dataset"]))
                headlines += [output["text/plain"]] if output["table"] in HEADLINES else []
            else:
                claims |= {(row["id"], row["dataset"]): row for row in output["claims"]}

    (out / "tables").mkdir(exist_ok=True)
    for name, parts in tables.items():
        pd.concat(parts).to_csv(out / "tables" / f"{name}.csv", index=False)
    verdicts = pd.DataFrame([claims[key] for key in sorted(claims)], columns=CLAIM_COLUMNS)
    verdicts.to_csv(out / "claims.csv", index=False, encoding="utf-8-sig")  # so that spreadsheets read the Greek

    index = render("index.html", notebooks=notebooks, claims=verdicts.to_dict("records"))
    (out / "index.html").write_text(index, encoding="utf-8")

    lines = [f"{row.id}  {row.dataset}  {row.verdict:9}  {row.claim}" for row in verdicts.itertuples()]
    if lines:
        lines.insert(0, "Claims (numbered apart from the tables; the notebooks explain each term and rule):")
    if "digits" in set(verdicts.dataset):
        lines.append("Digits illustrate the methods; they do not test the papers.")
    return "\n\n".join(
        filter(None, [*sorted(headlines), "\n".join(lines), f"Report: {(out / 'index.html').resolve()}"])
    )
