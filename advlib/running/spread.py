"""How a run spreads its jobs: over this machine's cores, or over a cluster."""

import os
import sys
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from itertools import groupby

import psutil
import torch
from joblib import cpu_count

from advlib.experiments.jobs import Data
from advlib.running.processes import local_pool
from advlib.store import Node, Store
from advlib.store.workers import OtherCode, compute, naming_users_errors

BYTES_OF_A_PROCESS = 2**30  # its libraries and a batch's activations
COPIES_OF_THE_DATA = 2  # in float32: a set and what is made from it


@dataclass
class Spread:
    """The command line's choices. Without a number of `workers`, they are fitted to the machine."""

    workers: int | None = None
    threads: int = 1
    scheduler: str | None = None
    slurm: bool = False

    @property
    def is_cluster(self) -> bool:
        return bool(self.scheduler or self.slurm)

    def processes(self, nodes: Sequence[Node], device: torch.device) -> int:
        """How many run side by side on this machine: one for each core, as far as the free memory goes."""
        if self.workers and not self.is_cluster:
            return self.workers
        if device.type != "cpu":
            return 1
        shapes = [node.job.estimate_shape() for node in nodes if isinstance(node.job, Data)]
        largest = max((4 * shape.values for shape in shapes if shape), default=0)
        fitting = psutil.virtual_memory().available // (BYTES_OF_A_PROCESS + COPIES_OF_THE_DATA * largest)
        return max(min(free_cores() // self.threads, fitting), 1)

    def compute(self, todo: Sequence[Node], store: Store, device: str, processes: int) -> Generator[Node, None, None]:
        """Yield each of the jobs `todo` as it finishes. Closing this ends the workers."""
        if self.is_cluster:
            from advlib.store.cluster import LOST, connect

            with connect(self.workers, self.scheduler, store) as client:
                yield from compute(client.get_executor(pure=False), todo, store, device, self.threads, LOST)
            return
        # Notebooks in different folders may have different modules of one name, so they share no worker.
        for _, nodes in groupby(todo, lambda node: node.folder):
            yield from self._compute_here(list(nodes), store, device, processes)

    def _compute_here(self, todo: list[Node], store: Store, device: str, processes: int) -> Iterator[Node]:
        named = (os.environ.get("ADVLIB_DEVICE") or "auto") if device == "auto" else device
        gpus = torch.cuda.device_count() if store.device.type == "cuda" and named in ("auto", "cuda") else 0
        device = "auto" if gpus > 1 else str(store.device)  # `local_pool` gives each worker its own "auto"
        while min(processes, len(todo)) > 1:
            try:
                with local_pool(min(processes, len(todo)), gpus) as pool:
                    for node in compute(pool, list(todo), store, device, self.threads):
                        todo.remove(node)
                        yield node
            except OtherCode:  # only this process has the code
                processes = 1
            except BrokenProcessPool:
                processes //= 2
                print(f"advlib: a worker died, perhaps for lack of memory; going on with {processes}.", file=sys.stderr)
        with naming_users_errors():
            for node in todo:
                store.ensure(node)
                yield node


def free_cores() -> int:
    """The cores that this process may use, or OMP_NUM_THREADS if that is fewer."""
    cores, limit = cpu_count(only_physical_cores=True), os.environ.get("OMP_NUM_THREADS", "")
    return min(cores, int(limit)) if limit.isdecimal() else cores
