"""Sharing jobs out among other processes. They write to the shared store, and only digests travel."""

import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from advlib.errors import InputError, in_brief
from advlib.store.computing import Store, Work
from advlib.store.fingerprint import is_followed, is_installed
from advlib.store.keys import Node, in_order, resolve


class OtherCode(InputError):
    """A worker would not compute what was asked for, as when a notebook has patched advlib in memory."""


@dataclass(frozen=True)
class Order:
    """What a worker needs for one job."""

    pickled_job: bytes  # by value where a notebook defined it
    key: str
    digests: dict[str, str]  # of finished jobs, which saves reading those again
    folder: Path
    search_path: list[str]  # where the user's modules are
    root: Path
    data: str | None
    device: str
    threads: int


def _order_for(node: Node, store: Store, device: str, threads: int) -> Order:
    data = os.environ.get("ADVLIB_DATA")
    own_folders = [
        each for each in sys.path if each and not is_installed(each) and not each.startswith(sys.base_prefix)
    ]
    return Order(
        pickled_job=cloudpickle.dumps(node.job),
        key=node.key,
        digests=dict(store.digests),
        folder=node.folder,
        search_path=[str(node.folder), *own_folders],
        root=store.folder.parent,
        data=data and str(Path(data).expanduser().absolute()),
        device=device,
        threads=threads,
    )


def _work(order: Order) -> str:
    if not order.root.is_dir():
        raise InputError(f"A worker cannot see the store {order.root}; set ADVLIB_CACHE to a shared folder.")
    if order.data:
        os.environ["ADVLIB_DATA"] = order.data
    sys.path += [each for each in order.search_path if each not in sys.path]
    with chdir(order.folder if order.folder.is_dir() else "."):
        (node,) = resolve([cloudpickle.loads(order.pickled_job)])
    if node.key != order.key:
        raise OtherCode(
            f"A worker has other code for {node.job.in_words()}; give every machine the same advlib, Python and "
            "modules, or run without a cluster."
        )
    store = Store(order.root, order.device)
    store.digests = order.digests
    with on_threads(order.threads, store.device), naming_users_errors():
        return store.ensure(node)


def _waits_for(nodes: Sequence[Node]) -> dict[str, set[str]]:
    """The keys that each of the `nodes` waits for: its inputs, and the short jobs that may find a user's mistake."""
    keys = {node.key for node in nodes}
    checks = {each.key for each in in_order(node for node in nodes if node.job.runs_first)}
    waits = {}
    for node in nodes:
        inputs = {each.key for each in node.inputs}
        waits[node.key] = keys & (inputs if node.key in checks else inputs | checks)
    return waits


def compute(
    pool: Executor,
    nodes: Sequence[Node],
    store: Store,
    device: str,
    threads: int = 1,
    lost: tuple[type[Exception], ...] = (),
) -> Iterator[Node]:
    """Give the `pool` each of the `nodes` once its inputs are there, and yield each as it finishes.

    The errors `lost` mean that a job's workers died. It goes on for as long as it reaches new checkpoints.
    """
    store.folder.mkdir(parents=True, exist_ok=True)
    by_key, position = {node.key: node for node in nodes}, {node.key: index for index, node in enumerate(nodes)}
    graph = TopologicalSorter(_waits_for(nodes))
    graph.prepare()
    running: dict[Future[str], tuple[Node, float]] = {}

    def last_checkpoint(node: Node) -> float:
        return max((file.stat().st_mtime for file in Work(store, node).folder.glob("*.safetensors")), default=0)

    def submit(node: Node) -> None:
        checkpoint = last_checkpoint(node)
        running[pool.submit(_work, _order_for(node, store, device, threads))] = node, checkpoint

    while graph.is_active():
        for key in sorted(graph.get_ready(), key=position.__getitem__):
            submit(by_key[key])
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            node, checkpoint = running.pop(future)
            try:
                store.digests[node.key] = future.result()
            except lost as error:
                if last_checkpoint(node) == checkpoint:
                    words = node.job.in_words()
                    raise InputError(f"Workers keep dying on {words}; give them more memory or time.") from error
                submit(node)
            else:
                graph.done(node.key)
                yield node


@contextmanager
def on_threads(threads: int, device: torch.device) -> Iterator[None]:
    """A CPU's sums depend on the number of threads, so a result can be repeated only with the same number."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads if device.type == "cpu" else before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def naming_users_errors() -> Iterator[None]:
    """An error in a user's job is one sentence with their line. One in advlib keeps its traceback."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if _is_users(frame)]
        if not frames:
            raise
        place = traceback.StackSummary.extract(iter(frames))[-1]
        cause = in_brief(type(error).__name__, error)
        line = f", at `{place.line}`" if place.line else f", at line {place.lineno} of its cell"  # all a worker knows
        raise InputError(f"A job failed in {place.name}{line} ({cause}).") from error


def _is_users(frame: Any) -> bool:
    module = frame.f_globals.get("__name__") or ""
    return is_followed(module) and module.partition(".")[0] != "advlib"
