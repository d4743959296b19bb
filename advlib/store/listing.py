"""`advlib cache`. This module needs no torch, so the command answers at once."""

import json
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from filelock import Timeout
from safetensors import SafetensorError, safe_open

from advlib.errors import InputError, unknown
from advlib.store.location import KEY, lock_for, settings_in_words, store_folder
from advlib.units import in_bytes

DAY = 86_400


def in_words(path: Path, with_inputs: bool = True) -> str:
    """What the job said of itself. An entry without such words is described by its spec and its inputs'."""
    kind = path.stem.partition("-")[0]
    file = next(path.glob("*.safetensors"), path) if path.is_dir() else path
    try:
        with safe_open(file, "numpy") as entry:
            record = json.loads(entry.metadata()["advlib"])
    except (OSError, SafetensorError, ValueError, KeyError, TypeError):  # pruned, half written or damaged
        return kind
    if "words" in record:
        return record["words"]
    spec = record.get("spec", {})
    inputs = [value for value in spec.values() if with_inputs and KEY.fullmatch(str(value))]
    sources = [in_words(path.with_name(f"{key}.safetensors"), with_inputs=False) for key in inputs]
    return settings_in_words(kind, spec, sources)


class Item(NamedTuple):
    """An entry, or the checkpoints of one that is unfinished."""

    path: Path
    size: int
    days: float

    @property
    def kind(self) -> str:
        return self.path.stem.partition("-")[0]

    def __str__(self) -> str:
        unfinished = "" if self.path.suffix == ".safetensors" else " (unfinished)"
        return f"{self.path.stem:36} {in_bytes(self.size):>7} {self.days:5.1f} days  {in_words(self.path)}{unfinished}"


def items(folder: Path, names: Sequence[str] = (), older_than: float | None = None) -> list[Item]:
    """Those whose key or kind is among `names` (all by default), the oldest first."""
    found = []
    for path in folder.glob("*-*"):
        if path.suffix in (".safetensors", ".partial", ".tmp"):
            size = sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
            found.append(Item(path, size, (time.time() - path.stat().st_mtime) / DAY))
    kinds = sorted({item.kind for item in found})
    for name in set(names) - {*kinds, *(item.path.stem for item in found)}:
        raise unknown("entry", name, kinds) if kinds else InputError(f"The store {folder} is empty; leave out {name}.")
    named = [item for item in found if not names or item.kind in names or item.path.stem in names]
    return sorted((item for item in named if older_than is None or item.days > older_than), key=lambda item: -item.days)


def show(names: Sequence[str], older_than: float | None) -> None:
    folder = store_folder()
    listed = items(folder, names, older_than)
    print(*listed, f"{len(listed)} entries, {in_bytes(sum(item.size for item in listed))}, in {folder}", sep="\n")


def prune(names: Sequence[str], older_than: float | None, everything: bool) -> None:
    if not names and older_than is None and not everything:
        raise InputError("Say what to prune: keys or kinds such as Attack, --older-than DAYS, or --all.")
    folder, removed = store_folder(), []
    for item in items(folder, names, older_than):
        try:
            with lock_for(folder, item.path.stem).acquire(blocking=False):
                if item.path.is_dir():
                    shutil.rmtree(item.path)
                else:
                    item.path.unlink(missing_ok=True)
            removed.append(item)
        except Timeout:
            print(f"Kept {item.path.stem}, which a run is computing.")
    print(f"Removed {len(removed)} entries, {in_bytes(sum(item.size for item in removed))}.")
