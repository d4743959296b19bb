"""The store: every costly result is computed once, from a frozen spec, and kept as one safetensors file."""

import hashlib
import json
import shutil
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from advlib._engine.devices import pick_device
from advlib._engine.progress import progress
from advlib.errors import InputError
from advlib.store.listing import lock_for, store_folder

CHECKPOINT_SECONDS = 20
CHUNK = 1000  # images between the checkpoints of an attack or a derived set

Result = dict[str, Any]  # tensors, and values that JSON can hold


@dataclass(frozen=True)
class Job:
    """A spec. Its fields are settings and other jobs, never computed values."""

    version: ClassVar[int] = 1  # raise it whenever the same spec would give another result, beyond tolerances

    def compute(self, work: "Work") -> Result:
        raise NotImplementedError

    def open(self, result: Result, store: "Store") -> Any:
        """What `Store.get` hands out."""
        return result

    def files(self) -> list[Path]:
        """Files outside the store that the result depends on."""
        return []

    def inputs(self) -> Iterator["Job"]:
        for field in fields(self):
            value = getattr(self, field.name)
            yield from (each for each in (value if isinstance(value, tuple) else [value]) if isinstance(each, Job))

    @cached_property
    def spec(self) -> dict[str, Any]:
        """Defaults are left out, so that a new optional field keeps stored entries valid."""
        given = {f.name: value for f in fields(self) if (value := getattr(self, f.name)) != f.default}
        return json.loads(json.dumps(given, default=_describe))

    @cached_property
    def key(self) -> str:
        text = json.dumps({"spec": self.spec, "version": self.version, "precision": "float32"}, sort_keys=True)
        return f"{type(self).__name__}-{hashlib.sha256(text.encode()).hexdigest()[:20]}"


def _describe(value: Job | BaseModel) -> Any:
    return value.key if isinstance(value, Job) else value.model_dump(exclude_defaults=True)


def in_order(jobs: Iterable[Job]) -> list[Job]:
    """The jobs and all that they depend on, once each, with inputs first."""
    ordered: dict[str, Job] = {}

    def visit(job: Job) -> None:
        if job.key not in ordered:
            for each in job.inputs():
                visit(each)
            ordered[job.key] = job

    for job in jobs:
        visit(job)
    return list(ordered.values())


class Entry(NamedTuple):
    result: Result
    record: dict[str, Any]


def _content_digest(result: Result) -> str:
    digest = hashlib.sha256()
    for name, value in sorted(result.items()):
        is_tensor = isinstance(value, Tensor)
        digest.update(json.dumps([name, [str(value.dtype), value.shape] if is_tensor else value]).encode())
        if is_tensor:
            digest.update(value.numpy().data)
    return digest.hexdigest()


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_entry(path: Path, result: Result, record: dict[str, Any]) -> str:
    """Write under a temporary name and rename, so that a half-written entry is never read. Returns the digest."""
    tensors = {name: value.detach().cpu().contiguous() for name, value in result.items() if isinstance(value, Tensor)}
    values = {name: value for name, value in result.items() if name not in tensors}
    record = {**record, "names": list(result), "values": values, "digest": _content_digest(tensors | values)}
    temporary = path.with_suffix(".tmp")  # the key's lock is held, so the name is free
    try:
        save_file(tensors, temporary, metadata={"advlib": json.dumps(record)})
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
        path.unlink(missing_ok=True)
        return None
    return Entry(result, record)


class Store:
    def __init__(self, root: str | Path | None = None, device: str | torch.device | None = None) -> None:
        self.folder = store_folder(root)
        self.device = pick_device(device)
        self._inputs: dict[str, dict[str, str]] = {}
        self.digests: dict[str, str] = {}  # of the entries that are known to be whole and current

    def path(self, job: Job) -> Path:
        return self.folder / f"{job.key}.safetensors"

    def get(self, job: Job) -> Any:
        """The job's result, computed first if the store has none for the present inputs."""
        return job.open(self._entry(job).result, self)

    def ensure(self, job: Job) -> str:
        """Make sure that the result is stored, and return the digest of its content."""
        if job.key not in self.digests:
            self._entry(job)
        return self.digests[job.key]

    def missing(self, jobs: Iterable[Job]) -> list[Job]:
        """The jobs, given in order, that have no whole and current entry or rest on one that has none."""
        todo = []
        for job in jobs:
            ready = self.path(job).exists() and all(each.key in self.digests for each in job.inputs())
            if ready and (entry := read_entry(self.path(job), self._input_digests(job))):
                self.digests[job.key] = entry.record["digest"]
            else:
                todo.append(job)
        return todo

    def _input_digests(self, job: Job) -> dict[str, str]:
        if job.key not in self._inputs:
            files = {file.name: _file_digest(file) for file in job.files()}
            self._inputs[job.key] = files | {each.key: self.ensure(each) for each in job.inputs()}
        return self._inputs[job.key]

    def _entry(self, job: Job) -> Entry:
        path, inputs = self.path(job), self._input_digests(job)
        while not (entry := read_entry(path, inputs)):
            with lock_for(self.folder, job.key):
                if not read_entry(path, inputs):  # another process may have made it while this one waited
                    self._compute(job, inputs)
        self.digests[job.key] = entry.record["digest"]
        return entry

    def _compute(self, job: Job, inputs: dict[str, str]) -> None:
        started, work = time.perf_counter(), Work(self, self.path(job).with_suffix(".partial"), inputs)
        result = job.compute(work)
        record = {
            "spec": job.spec,
            "inputs": inputs,
            "versions": {name: version(name) for name in ("advlib", "torch")},
            "device": str(self.device),
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "seconds": time.perf_counter() - started,
        }
        write_entry(self.path(job), result, record)
        shutil.rmtree(work.folder, ignore_errors=True)


class Work:
    """What a running job has of the store: its inputs, and checkpoints that outlive the process."""

    def __init__(self, store: Store, folder: Path, inputs: dict[str, str]) -> None:
        self.get, self.device, self.folder, self._inputs = store.get, store.device, folder, inputs

    def _load(self, name: str) -> Result | None:
        entry = read_entry(self.folder / f"{name}.safetensors", self._inputs)
        return entry.result if entry else None

    def _save(self, name: str, result: Result) -> None:
        self.folder.mkdir(exist_ok=True)
        write_entry(self.folder / f"{name}.safetensors", result, {"inputs": self._inputs})

    def to_the_end(self, loop: Callable[[Result | None], Iterable[Result]]) -> None:
        """Run a loop that yields its state and can start from one."""
        saved = time.monotonic()
        for state in loop(self._load("state")):
            if time.monotonic() - saved >= CHECKPOINT_SECONDS:
                self._save("state", state)
                saved = time.monotonic()

    def in_chunks(self, count: int, compute: Callable[[slice], Result], stage: str = "") -> Result:
        """Tensors with `count` rows, computed and checkpointed a slice at a time. `stage` names one of many calls."""
        whole: Result = {}
        for first in progress(range(0, count, CHUNK), "chunks"):
            span = slice(first, min(first + CHUNK, count))
            if not (part := self._load(name := f"{stage}-{first}-{span.stop}")):
                part = compute(span)
                if span.stop < count:
                    self._save(name, part)
            for column, values in part.items():
                if column not in whole:
                    whole[column] = torch.empty(count, *values.shape[1:], dtype=values.dtype)
                whole[column][span] = values
        return whole
