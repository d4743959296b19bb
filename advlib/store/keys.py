"""A job's key: a digest of its settings, its inputs and its code.

released.json lists what keys leave out, so that a release which changes no result keeps every key: the value that each
optional setting had when it was added, and the digest of each piece of advlib's code as it was released.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from advlib.errors import InputError
from advlib.settings import Settings
from advlib.store.entries import file_digest
from advlib.store.fingerprint import UNPICKLABLE, fingerprint, methods_fingerprint
from advlib.store.job import Job

RELEASED = Path(__file__).with_name("released.json")
CHUNK = 1000  # images between the checkpoints of an attack. Random starts follow the chunks, so it counts as code.


@cache
def released() -> dict[str, Any]:
    return json.loads(RELEASED.read_bytes())


@dataclass(eq=False)
class Node:
    """A job with its key, for the code as it was when the node was made."""

    job: Job
    folder: Path  # where the job's relative paths start
    key: str = ""
    spec: dict[str, Any] = field(default_factory=dict)
    code: dict[str, str] = field(default_factory=dict)  # the digest of each piece that the job rests on
    inputs: list["Node"] = field(default_factory=list)
    files: dict[Path, str] = field(default_factory=dict)  # the paths in its fields, with the digests in its key
    mentioned: list[Path] = field(default_factory=list)  # the paths that its code holds, to read or to write


def resolve(jobs: Iterable[Job]) -> list[Node]:
    """The `jobs` as nodes. Keys are worked out afresh at every call, since a notebook can change code at any time."""
    resolver = _Resolver()
    return [resolver.node(job) for job in jobs]


def in_order(nodes: Iterable[Node]) -> list[Node]:
    """The nodes and all that they depend on, once each, with inputs first."""
    ordered: dict[str, Node] = {}

    def visit(node: Node) -> None:
        if node.key not in ordered:
            for each in node.inputs:
                visit(each)
            ordered[node.key] = node

    for node in nodes:
        visit(node)
    return list(ordered.values())


class _Resolver:
    def __init__(self) -> None:
        self.paths: dict[type, list[Path]] = {}
        self.nodes: dict[int, Node] = {}
        self.digests: dict[Any, str] = {}  # of classes and of tables' entries, which many jobs share

    def node(self, job: Job) -> Node:
        if not isinstance(job, Job):
            raise InputError(f"{job!r:.60} is not a job; pass one that the notebook's jobs cell made.")
        if id(job) not in self.nodes:
            node = Node(job, folder=Path.cwd())
            self._add_code(job, node)
            node.spec = self._settings(type(job), job.key_fields(), node)
            changed = {name: digest for name, digest in node.code.items() if released()["code"].get(name) != digest}
            identity = {"spec": node.spec, "version": job.version, "precision": "float32"}
            text = json.dumps(identity | {"code": changed} if changed else identity, sort_keys=True)
            node.key = f"{type(job).__name__}-{sha256(text.encode()).hexdigest()[:20]}"
            self.nodes[id(job)] = node
        return self.nodes[id(job)]

    def _add_code(self, job: Job, node: Node) -> None:
        kind, choices = type(job), job.key_choices()
        if kind not in self.digests:
            self.paths[kind] = []
            self.digests[kind] = methods_fingerprint(kind, [CHUNK], [each.table for each in choices], self.paths[kind])
        node.mentioned += self.paths[kind]
        node.code[kind.__name__] = self.digests[kind]
        for table, name in choices:
            if (id(table), name) not in self.digests:
                self.digests[id(table), name] = fingerprint(table.get(name))
            node.code[name] = self.digests[id(table), name]

    def _settings(self, kind: type, values: Mapping[str, Any], node: Node) -> dict[str, Any]:
        left_out = released()["left out"].get(kind.__name__, {})
        plain = {name: self._plain(value, node) for name, value in values.items()}
        return {name: value for name, value in plain.items() if name not in left_out or left_out[name] != value}

    def _plain(self, value: Any, node: Node) -> Any:
        """A field's value as JSON. The jobs and the code that it holds are noted in `node`."""
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Job):
            node.inputs.append(self.node(value))
            return node.inputs[-1].key
        if isinstance(value, Settings):
            kind = type(value)
            if kind not in self.digests:
                self.digests[kind] = methods_fingerprint(kind)
            node.code[kind.__name__] = self.digests[kind]
            return self._settings(kind, dict(value), node)
        if type(value) in (list, tuple):
            return [self._plain(each, node) for each in value]
        if type(value) is dict:
            return {"items": self._plain(list(value.items()), node)}
        if isinstance(value, Path):
            node.files[value] = file_digest(value)
            return {"file": value.name, "sha256": node.files[value]}
        try:
            return {"fingerprint": fingerprint(value, node.mentioned)}
        except UNPICKLABLE:
            kinds = type(node.job).__name__, type(value).__name__
            raise InputError(
                f"A field of {kinds[0]} holds a {kinds[1]}, whose changes cannot be followed; "
                "give settings, functions, paths or other jobs."
            ) from None
