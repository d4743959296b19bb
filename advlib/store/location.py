"""Where the store lies, and how its entries are named. This module needs no torch."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock
from platformdirs import user_cache_path

from advlib.errors import InputError

FORMAT = 1
KEY = re.compile(r"\w+-[0-9a-f]{20}")


def store_folder(root: str | Path | None = None) -> Path:
    root = root or os.environ.get("ADVLIB_CACHE") or user_cache_path("advlib") / "store"
    return Path(root).expanduser().absolute() / f"v{FORMAT}"


def lock_for(folder: Path, key: str) -> FileLock:
    try:
        (folder / "locks").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot use {folder} as the store ({error.strerror}); set ADVLIB_CACHE.") from error
    return FileLock(folder / "locks" / key)


def settings_in_words(kind: str, settings: Mapping[str, Any], sources: Sequence[str] = ()) -> str:
    """For a job that has no words of its own: its kind, those settings that fit on a line, and its inputs."""
    parts = []
    for name, value in settings.items():
        if isinstance(value, float):
            parts.append(f"{name} {value:.4g}")
        elif isinstance(value, Path):
            parts.append(f"{name} {value.name}")
        elif isinstance(value, int | str) and not KEY.fullmatch(str(value)):
            parts.append(f"{name} {value}")
    words = f"{kind} ({', '.join(parts)})" if parts else kind
    return f"{words} from {' and '.join(sources)}" if sources else words
