"""A folder of results. It holds one set of settings, never loses a finished result, and touches no one else's file."""

import base64
import copy
import json
import posixpath
import shutil
from collections.abc import Iterable
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path
from typing import Any

import nbformat
import yaml
from filelock import FileLock
from nbformat import NotebookNode

from advlib.errors import InputError
from advlib.experiments.project import numbered
from advlib.running import report
from advlib.running.parameters import Origin
from advlib.running.report import Record

RUNS = "papermill_runs"  # where folders go by default
MANIFEST = "advlib-run.json"
EARLIER = "earlier"


def page_of(path: Path) -> Path:
    return path.with_name("index-notebook.html") if path.stem.lower() == "index" else path.with_suffix(".html")


def _differences(first: Any, second: Any, name: str = "") -> list[str]:
    """Each setting in which `second` departs from `first`."""
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return [] if first == second else [f"{name.lstrip('.')} is {second} in place of {first}"]
    found = []
    for key in first | second:
        found += _differences(first.get(key), second.get(key), f"{name}.{key}")
    return found


class ResultFolder:
    """Its manifest has the `settings`, a record of each finished notebook, and a digest of each file written here."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._read()

    def _read(self) -> None:
        try:
            manifest = json.loads((self.path / MANIFEST).read_bytes())
            self.settings, self.records, self.digests = manifest["settings"], manifest["notebooks"], manifest["files"]
        except (OSError, ValueError, KeyError, TypeError):
            self.settings, self.records, self.digests = None, {}, {}

    def _is_ours(self, name: str) -> bool:
        """Whether the file is absent, or as it was written here."""
        path = self.path / name
        return not path.exists() or (path.is_file() and sha256(path.read_bytes()).hexdigest() == self.digests.get(name))

    def objection(self, origin: Origin | None, notebooks: Iterable[Path]) -> str | None:
        """Why these notebooks' results may not go here, if there is a reason."""
        if self.path.is_file():
            return "is a file"
        if not self.digests:
            theirs = sorted(path.name for path in self.path.glob("[!.]*"))
            return f"holds {theirs[0]}, which no run of this advlib wrote" if theirs else None
        if origin and self.settings and origin.settings != self.settings:
            if list(origin.settings) != list(self.settings):
                return f"holds results on {' and '.join(self.settings)}"
            differences = [_differences(origin.settings[name], self.settings[name]) for name in self.settings]
            return f"holds results with other settings ({next(filter(None, differences))[0]})"
        wanted = [each.as_posix() for path in notebooks for each in (path, page_of(path))]
        for name in (*self.digests, *wanted):
            if not self._is_ours(name):
                return f"holds {name}, which was made or changed by hand"
        return None

    def lock(self) -> FileLock:
        """Held while deciding on the folder and adding to it, since runs may go side by side."""
        self.path.mkdir(parents=True, exist_ok=True)
        return FileLock(self.path / ".lock")

    def add(
        self, path: Path, notebook: NotebookNode, origin: Origin | None, about: dict[str, str], source: Path
    ) -> None:
        """Put in an executed notebook with all that it reported. An earlier result that differs moves to earlier/."""
        earlier = self.records.pop(path.as_posix(), None)
        record, files = self._record(path, notebook, about, source)
        if earlier and (earlier["digest"], earlier["settings"]) != (record["digest"], record["settings"]):
            self._keep_copies([*_files_of(earlier), "claims.csv"])
        self.records[record["path"]] = record
        if origin:
            self.settings = origin.settings
        outdated = [failure_of(path).as_posix(), *(_files_of(earlier) if earlier else [])]
        files |= report.shared_files(list(self.records.values()), tables=[*_files_of(record), *outdated])
        self._write(files | self._relinked(files, outdated), outdated)

    def _relinked(self, files: dict[str, bytes], outdated: list[str]) -> dict[str, bytes]:
        """The notebooks' pages whose links change, since a link is on only while its file is in the folder."""
        from advlib.display.notebook_page import with_live_links

        present, pages = self.digests.keys() - outdated | files.keys(), {}
        for name in (record["page"] for record in self.records.values()):
            if name in files or (self.path / name).exists():
                before, folder = files.get(name) or (self.path / name).read_bytes(), posixpath.dirname(name)
                after = with_live_links(before.decode(), folder, present).encode()
                if after != before:
                    pages[name] = after
        return pages

    def add_failure(self, path: Path, notebook: NotebookNode) -> None:
        """Put in a notebook that stopped half-way, beside the last good one."""
        self._write({failure_of(path).as_posix(): nbformat.writes(notebook).encode()})

    def _record(
        self, path: Path, notebook: NotebookNode, about: dict[str, str], source: Path
    ) -> tuple[Record, dict[str, bytes]]:
        from advlib.display.notebook_page import as_page  # slow to import

        items, files = report.reported(notebook), {}
        outputs: list[dict[str, Any]] = []
        used = [json.loads(text) for text in dict.fromkeys(item["settings"] for item in items)]
        for item in items:
            output = {
                name: copy.deepcopy(value)
                for name, value in item.items()
                if name not in ("name", "changes", "settings")
            }
            settings = json.loads(item["settings"])
            if settings != used[0]:  # from a second `advlib.start`
                output["other_settings"] = _differences(used[0], settings)
                for row in output.get("claims", ()):
                    row["claim"] += f" ({', '.join(output['other_settings'])})"
            if "table" in output:
                output["file"] = self._free_name(Path("tables", output["table"]), ".csv", path, outputs)
                output["export"] = output["file"].removesuffix(".csv") + ".tex"
            elif "figure" in output:
                output["file"] = self._free_name(path.parent / "figures" / output["figure"], ".png", path, outputs)
                files[output["file"]] = base64.b64decode(output.pop("image/png"))
                if "pdf" in output:
                    output["export"] = output["file"].removesuffix(".png") + ".pdf"
                    files[output["export"]] = base64.b64decode(output.pop("pdf"))
            if output.keys() & {"table", "figure", "claims"}:
                outputs.append(output)

        for cell in notebook.cells:
            for shown in cell.get("outputs", ()):
                shown.get("metadata", {}).get("advlib", {}).pop("pdf", None)
        cells = [(cell.source, cell.get("outputs")) for cell in notebook.cells]
        record = Record(
            name=path.stem,
            path=path.as_posix(),
            page=page_of(path).as_posix(),
            title=report.title_of(notebook, path.stem),
            dataset=items[0]["dataset"] if items else "",
            about=about,
            settings=yaml.safe_dump_all(used, sort_keys=False, default_flow_style=None),
            digest=sha256(json.dumps(cells).encode()).hexdigest(),
            outputs=outputs,
        )
        notebook.metadata.advlib = {"dataset": record["dataset"], "about": about, "settings": record["settings"]}
        files[record["path"]] = nbformat.writes(notebook).encode()
        index = "../" * len(path.parent.parts) + "index.html"
        files[record["page"]] = as_page(notebook, record["title"], about.get("profile"), index, source.parent).encode()
        return record, files

    def _free_name(self, wanted: Path, suffix: str, notebook: Path, own: list[dict[str, Any]]) -> str:
        """The name that was asked for, unless another notebook has it. One notebook's data sets share a table."""
        others = [record for record in self.records.values() if record["name"] != notebook.stem]
        outputs = [*own, *(output for record in others for output in record["outputs"])]
        taken = {output["file"].lower() for output in outputs if "file" in output}
        name, spare_names = wanted, numbered(wanted.with_name(f"{wanted.name}-{notebook.stem}"))
        while f"{name.as_posix()}{suffix}".lower() in taken or not self._is_ours(f"{name.as_posix()}{suffix}"):
            name = next(spare_names)
        return f"{name.as_posix()}{suffix}"

    def _keep_copies(self, names: Iterable[str]) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%d_%H%M%S")
        archive = next(folder for folder in numbered(self.path / EARLIER / now) if not folder.exists())
        for name in names:
            if (self.path / name).exists():
                (archive / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.path / name, archive / name)

    def _write(self, files: dict[str, bytes], outdated: Iterable[str] = ()) -> None:
        """Everything is written under temporary names first, so a full disk leaves the folder as it was."""
        removed = [name for name in dict.fromkeys(outdated) if name not in files and name in self.digests]
        self._keep_copies(name for name in (*files, *removed) if not self._is_ours(name))
        self.digests = {name: digest for name, digest in self.digests.items() if name not in removed}
        self.digests |= {name: sha256(content).hexdigest() for name, content in files.items()}
        manifest = {"settings": self.settings, "notebooks": self.records, "files": self.digests}
        staging = self.path / ".staging"
        staging.mkdir(exist_ok=True)
        files = files | {MANIFEST: json.dumps(manifest, indent=1).encode()}
        for number, (name, content) in enumerate(files.items()):
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / str(number)).write_bytes(content)
        for number, name in enumerate(files):
            (staging / str(number)).replace(self.path / name)
        for name in removed:
            (self.path / name).unlink(missing_ok=True)
        shutil.rmtree(staging)


def failure_of(path: Path) -> Path:
    return path.with_suffix(".failed.ipynb")


def _files_of(record: Record) -> list[str]:
    return [
        record["path"],
        record["page"],
        *(output[kind] for output in record["outputs"] for kind in ("file", "export") if kind in output),
    ]


def choose_folder(out: Path | None, name: str, origin: Origin | None, notebooks: list[Path]) -> ResultFolder:
    """`out` if that is given and suits, and otherwise the first of papermill_runs/<name>, <name>-2... that does."""
    if out:
        folder = ResultFolder(out)
        objection = folder.objection(origin, notebooks)
        if objection:
            raise InputError(f"--out {out} {objection}; choose a new folder, or leave --out out.")
        return folder
    folders = map(ResultFolder, numbered(Path(RUNS, name).absolute()))
    return next(folder for folder in folders if not folder.objection(origin, notebooks))
