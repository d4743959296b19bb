"""Where the store lies, and `advlib cache`. This module needs no torch, so the command answers at once."""

import os
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from advlib.errors import InputError, unknown
from advlib.units import in_bytes

FORMAT = 1
DAY = 86_400


def store_folder(root: str | Path | None = None) -> Path:
    root = root or os.environ.get("ADVLIB_CACHE") or user_cache_path("advlib") / "store"
    return Path(root).expanduser().absolute() / f"v{FORMAT}"


def lock_for(folder: Path, key: str) -> FileLock:
    try:
        (folder / "locks").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot use {folder} as the store ({error.strerror}); set ADVLIB_CACHE.") from error
    return FileLock(folder / "locks" / key)


class Item(NamedTuple):
    """An entry, or the checkpoints of one that is unfinished."""

    path: Path
    size: int
    days: float

    @property
    def kind(self) -> str:
        return self.path.stem.partition("-")[0]

    def __str__(self) -> str:
        unfinished = "" if self.path.suffix == ".safetensors" else "  (unfinished)"
        return f"{self.path.stem:40} {in_bytes(self.size):>8} {self.days:7.1f} days{unfinished}"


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
    listed = items(folder := store_folder(), names, older_than)
    print(*listed, f"{len(listed)} entries, {in_bytes(sum(item.size for item in listed))}, in {folder}", sep="\n")


def prune(names: Sequence[str], older_than: float | None, everything: bool) -> None:
    if not names and older_than is None and not everything:
        raise InputError("Say what to prune: keys or kinds such as Attack, --older-than DAYS, or --all.")
    removed = []
    for item in items(folder := store_folder(), names, older_than):
        try:
            with lock_for(folder, item.path.stem).acquire(blocking=False):
                shutil.rmtree(item.path) if item.path.is_dir() else item.path.unlink(missing_ok=True)
            removed.append(item)
        except Timeout:
            print(f"Kept {item.path.stem}, which a run is computing.")
    print(f"Removed {len(removed)} entries, {in_bytes(sum(item.size for item in removed))}.")
