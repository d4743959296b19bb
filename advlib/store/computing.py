"""Serving a job's result from the store, and computing it first if there is none."""

import copy
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import chdir
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

import torch
from filelock import Timeout

from advlib._engine.devices import pick_device
from advlib._engine.progress import progress
from advlib.errors import InputError
from advlib.store import keys
from advlib.store.entries import Entry, Result, file_digest, read_entry, storable, write_entry
from advlib.store.job import Job
from advlib.store.keys import Node, in_order, resolve
from advlib.store.location import lock_for, store_folder

CHECKPOINT_SECONDS = 20
PATIENCE_SECONDS = 1  # before saying that another run holds a lock


class Store:
    """Results by their jobs.

    Args:
        root: The store's folder; by default, ADVLIB_CACHE.
        device: Where jobs compute and results open; by default, the best that there is.
    """

    def __init__(self, root: str | Path | None = None, device: str | torch.device | None = None) -> None:
        self.folder = store_folder(root)
        self.device = pick_device(device)
        self.digests: dict[str, str] = {}  # of the entries that are known to be whole and current
        self._files: dict[str, dict[str, str]] = {}  # the digests of the files that those were checked against

    def __reduce__(self) -> NoReturn:
        raise TypeError("a job cannot take a store along")

    def path(self, node: Node) -> Path:
        """The file of the `node`'s entry."""
        return self.folder / f"{node.key}.safetensors"

    def get(self, job: Job) -> Any:
        """The `job`'s result, computed first if the store has none for the present settings, data and code."""
        return self.get_all([job])[0]

    def get_all(self, jobs: Iterable[Job]) -> list[Any]:
        """The same for several `jobs`."""
        nodes = resolve(jobs)
        files = {node.key: _file_digests(node) | _mentioned_digests(node) for node in in_order(nodes)}
        if any(self._files.get(key, digests) != digests for key, digests in files.items()):
            self.digests.clear()
        self._files |= files
        return [self.open(node) for node in nodes]

    def open(self, node: Node) -> Any:
        """The same for a `node`, whose key is settled."""
        return node.job.open(self._entry(node).result, Work(self, node))

    def ensure(self, node: Node) -> str:
        """Make sure that the `node`'s result is stored, and return the digest of its content."""
        if node.key not in self.digests:
            self._entry(node)
        return self.digests[node.key]

    def missing(self, nodes: Sequence[Node]) -> list[Node]:
        """The `nodes`, given in order, that have no whole and current entry or rest on one that has none."""
        todo = []
        for node in nodes:
            entry = None
            if self.path(node).exists() and all(each.key in self.digests for each in node.inputs):
                entry = self._read(node, self._input_digests(node))
            if entry:
                self.digests[node.key] = entry.record["digest"]
            else:
                todo.append(node)
        return todo

    def _input_digests(self, node: Node) -> dict[str, str]:
        return _file_digests(node) | {each.key: self.ensure(each) for each in node.inputs}

    def _read(self, node: Node, inputs: dict[str, str]) -> Entry | None:
        entry = read_entry(self.path(node), inputs)
        return entry if entry and entry.record.get("read", {}).items() <= _mentioned_digests(node).items() else None

    def _entry(self, node: Node) -> Entry:
        inputs = self._input_digests(node)
        while not (entry := self._read(node, inputs)):
            lock = lock_for(self.folder, node.key)
            try:
                held = lock.acquire(timeout=PATIENCE_SECONDS)
            except Timeout:
                print(f"advlib: waiting for another run to finish {node.job.in_words()}.", file=sys.stderr, flush=True)
                held = lock.acquire()
            with held:
                if not self._read(node, inputs):  # another process may have made it while this one waited
                    self._compute(node, inputs)
        self.digests[node.key] = entry.record["digest"]
        return entry

    def _compute(self, node: Node, inputs: dict[str, str]) -> None:
        started, work = time.perf_counter(), Work(self, node)
        record: dict[str, Any] = {
            "words": node.job.in_words(),
            "spec": node.spec,
            "code": node.code,
            "inputs": inputs,
            "versions": {name: version(name) for name in ("advlib", "torch")},
            "device": str(self.device),
        }
        _check_unchanged(node)
        before = _mentioned_digests(node)
        with chdir(node.folder):
            result = storable(node.job.compute(work), f"{type(node.job).__name__}.compute")
        _check_unchanged(node)
        record["read"] = dict(before.items() & _mentioned_digests(node).items())  # it wrote to the others, as to a log
        record["created"] = datetime.now(UTC).isoformat(timespec="seconds")
        record["seconds"] = time.perf_counter() - started
        write_entry(self.path(node), result, record)
        shutil.rmtree(work.folder, ignore_errors=True)


def _check_unchanged(node: Node) -> None:
    for path, digest in node.files.items():
        if file_digest(path) != digest:
            raise InputError(f"{path} has changed since this run began; run again, on a copy if it keeps changing.")


def _mentioned_digests(node: Node) -> dict[str, str]:
    files = {path.as_posix(): node.folder / path.expanduser() for path in node.mentioned}
    return {name: file_digest(file) for name, file in files.items() if file.is_file()}


def _file_digests(node: Node) -> dict[str, str]:
    """By name, so that data can move. Files of one name share an item."""
    digests: dict[str, str] = {}
    with chdir(node.folder):
        for file in map(Path, node.job.files()):
            digests[file.name] = digests.get(file.name, "") + file_digest(file)
    return digests


class Work:
    """What the job of a `node` has of the `store`: its inputs, the `device`, and checkpoints to resume from."""

    def __init__(self, store: Store, node: Node) -> None:
        self.device = store.device
        self.folder = store.path(node).with_suffix(".partial")
        self._store, self._node = store, node
        self._stages: list[str] = []

    def get(self, job: Job) -> Any:
        """The result of a `job` that is one of this job's fields, or of theirs."""
        nodes = list(self._node.inputs)
        for node in nodes:
            if node.job is job:
                return self._store.open(node)
            nodes += node.inputs
        kinds = type(self._node.job).__name__, type(job).__name__
        raise InputError(f"{kinds[0]} asks for a {kinds[1]} that is not among its inputs; give it that job as a field.")

    def _load(self, name: str) -> Result | None:
        entry = read_entry(self.folder / f"{name}.safetensors", self._store._input_digests(self._node))
        return copy.deepcopy(entry.result) if entry else None  # Windows cannot replace a file that is still mapped

    def _save(self, name: str, result: Result) -> None:
        self.folder.mkdir(exist_ok=True)
        record = {"words": self._node.job.in_words(), "inputs": self._store._input_digests(self._node)}
        write_entry(self.folder / f"{name}.safetensors", storable(result, "A checkpoint"), record)

    def _next_stage(self, name: str) -> str:
        """So that two loops of one job never read each other's checkpoints."""
        earlier = self._stages.count(name)
        self._stages.append(name)
        return f"{name}#{earlier}" if earlier else name

    def to_the_end(self, loop: Callable[[Result | None], Iterable[Result]]) -> None:
        """Run a `loop` that yields its state and can start from one. It is given None at first."""
        saved, name = time.monotonic(), self._next_stage("state")
        for state in loop(self._load(name)):
            if time.monotonic() - saved >= CHECKPOINT_SECONDS:
                self._save(name, state)
                saved = time.monotonic()

    def in_chunks(self, count: int, compute: Callable[[slice], Result], stage: str = "") -> Result:
        """Tensors with `count` rows, which `compute` makes a slice at a time. A stopped job keeps its finished slices.

        A job that calls this more than once may name each call with a `stage`. Otherwise they count by their order.
        """
        stage = stage or self._next_stage("")
        whole: Result = {}
        for first in progress(range(0, count, keys.CHUNK), "chunks"):
            span = slice(first, min(first + keys.CHUNK, count))
            name = f"{stage}-{first}-{span.stop}"
            part = self._load(name)
            if not part:
                part = storable(compute(span), "A chunk")
                if span.stop < count:
                    self._save(name, part)
            for column, listed in part.items():
                values = torch.as_tensor(listed)
                if column not in whole:
                    whole[column] = torch.empty(count, *values.shape[1:], dtype=values.dtype)
                whole[column][span] = values
        return whole
