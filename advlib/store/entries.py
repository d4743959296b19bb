"""An entry: one safetensors file, whose header records where its content came from."""

import hashlib
import json
import warnings
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from advlib.errors import InputError

Result = dict[str, Any]  # tensors, and values that JSON can hold


class Entry(NamedTuple):
    result: Result
    record: dict[str, Any]


def tensor_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def _content_digest(result: Result) -> str:
    digest = hashlib.sha256()
    for name, value in sorted(result.items()):
        is_tensor = isinstance(value, Tensor)
        digest.update(json.dumps([name, [str(value.dtype), value.shape] if is_tensor else value]).encode())
        if is_tensor:
            digest.update(tensor_bytes(value))
    return digest.hexdigest()


def file_digest(path: Path) -> str:
    """Of a file, or of all the files in a folder. A file is read again only once it has been written to."""
    if path.is_dir():
        inside = [[file.name, file_digest(file)] for file in sorted(path.iterdir())]
        return hashlib.sha256(json.dumps(inside).encode()).hexdigest()
    if not path.is_file():
        raise InputError(f"A job needs the file {path}, which does not exist; check the path.")
    status = path.stat()
    return _digest_of_version(path.absolute(), (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(200_000)
def _digest_of_version(path: Path, _version: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def storable(result: Any, maker: str) -> Result:
    """The result with arrays as tensors, or an error that names what `maker` should not have returned."""
    if not isinstance(result, dict) or not all(isinstance(name, str) for name in result):
        raise InputError(f"{maker} returned a {type(result).__name__}; return a dict from names to tensors or values.")
    converted = {}
    for name, value in result.items():
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            value = torch.from_numpy(value.copy())
        elif isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        try:
            converted[name] = value if isinstance(value, Tensor) else json.loads(json.dumps(value))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{maker} returned {name!r}, which cannot be stored ({error}); return tensors, arrays, numbers or text."
            ) from None
    return converted


def write_entry(path: Path, result: Result, record: dict[str, Any]) -> str:
    """Write under a temporary name and rename, so that a half-written entry is never read. Returns the digest."""
    tensors, values, memory_seen = {}, {}, set()
    for name, value in result.items():
        if isinstance(value, Tensor):
            tensor = value.detach().cpu().contiguous()
            memory = tensor.untyped_storage().data_ptr()
            tensors[name] = tensor.clone() if memory in memory_seen else tensor  # safetensors refuses shared memory
            memory_seen.add(memory)
        else:
            values[name] = value
    record = {**record, "names": list(result), "values": values, "digest": _content_digest(tensors | values)}
    temporary = path.with_suffix(".tmp")  # the key's lock is held, so the name is free
    try:
        temporary.unlink(missing_ok=True)
        temporary.touch()
        usual_mode = temporary.stat().st_mode  # safetensors would let only the owner read it
        save_file(tensors, temporary, metadata={"advlib": json.dumps(record)})
        temporary.chmod(usual_mode)
        temporary.replace(path)
    except (OSError, SafetensorError) as error:
        temporary.unlink(missing_ok=True)
        raise InputError(f"Could not write {path} ({error}); free some space, and the next run resumes.") from error
    return record["digest"]


def read_entry(path: Path, inputs: dict[str, str]) -> Entry | None:
    """None if the entry is absent, was made from other inputs, or is damaged. A damaged one is named and removed."""
    if not path.exists():
        return None
    try:
        with safe_open(path, "pt") as file:
            record = json.loads(file.metadata()["advlib"])
            if record["inputs"] != inputs:
                return None
            values = record["values"]
            result = {name: values[name] if name in values else file.get_tensor(name) for name in record["names"]}
        if _content_digest(result) != record["digest"]:
            raise ValueError("its content does not match its digest")
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        warnings.warn(f"The store entry {path} is damaged ({error}) and will be computed again.", stacklevel=2)
        result = {}  # Windows cannot remove a file that is still mapped
        path.unlink(missing_ok=True)
        return None
    return Entry(result, record)
