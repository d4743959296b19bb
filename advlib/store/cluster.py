"""Running the job graph on Dask. Workers write to the shared store, and only digests travel."""

import logging
import os
import shutil
import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from advlib.errors import InputError
from advlib.store.computing import Store
from advlib.store.fingerprint import is_installed
from advlib.store.keys import Node, resolve

try:
    import cloudpickle
    import cryptography  # noqa: F401  (Dask makes its temporary certificates with it)
    import dask
    import distributed
except ImportError as error:
    raise InputError(f"Workers need {error.name}; in advlib's folder run pip install '.[cluster]'.") from error

# Dask's web pages take no certificate, and cannot be switched off. These settings leave them with nothing to serve.
NO_PAGES: dict[str, list[str]] = {"distributed.scheduler.http.routes": [], "distributed.worker.http.routes": []}
NO_DASHBOARD = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
CONNECT_SECONDS = 10


@contextmanager
def connect(workers: int | None, scheduler: str | None, slurm: bool, store: Store) -> Iterator[distributed.Client]:
    """Join a scheduler, start SLURM jobs, or start workers on this machine that listen on loopback only.

    A cluster that starts here admits only the holders of a TLS certificate that is made for this run.
    """
    if scheduler:
        try:
            client = distributed.Client(scheduler, timeout=CONNECT_SECONDS)
        except (OSError, ValueError) as error:
            raise InputError(f"No Dask scheduler answers at {scheduler}; start one, or check the address.") from error
        with client:
            yield client
        return
    starting = _slurm(workers or 1, store) if slurm else _local(workers or 1)
    with starting as cluster, distributed.Client(cluster) as client:
        yield client


@contextmanager
def _local(workers: int) -> Iterator[Any]:
    threads = max(torch.get_num_threads() // workers, 1)
    # Dask's defaults give a worker one thread and an allocator setting that slows torch, and leak into this process.
    environment = {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads, "PYTHONHASHSEED": 0}
    before = dict(os.environ)
    try:
        with (
            dask.config.set({"distributed.nanny.pre-spawn-environ": environment, **NO_PAGES}),
            distributed.LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                host="127.0.0.1",
                security=True,
                dashboard_address=None,
                scheduler_kwargs=NO_DASHBOARD,
                memory_limit=0,
                silence_logs=logging.CRITICAL,
            ) as cluster,
        ):
            yield cluster
    finally:
        for name in environment:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def _slurm(workers: int, store: Store) -> Iterator[Any]:
    """One worker per SLURM job. The queue, memory and GPUs come from dask-jobqueue's own configuration."""
    from dask_jobqueue import SLURMCluster

    if not shutil.which("sbatch") or not dask.config.get("jobqueue.slurm.memory", None):
        raise InputError("--slurm needs sbatch, and jobqueue.slurm.memory in Dask's settings; see docs/profiles.md.")
    options = {**(dask.config.get("jobqueue.slurm.scheduler-options", None) or {}), **NO_DASHBOARD}
    store.folder.mkdir(parents=True, exist_ok=True)
    with (
        dask.config.set(NO_PAGES),
        SLURMCluster(
            cores=1,
            processes=1,
            security=True,
            shared_temp_directory=str(store.folder),  # for the workers' key, which only this user can read
            scheduler_options=options,
            job_script_prologue=[
                *(dask.config.get("jobqueue.slurm.job-script-prologue", None) or []),
                "export DASK_DISTRIBUTED__WORKER__HTTP__ROUTES='[]'",
            ],
        ) as cluster,
    ):
        cluster.scale(jobs=workers)
        yield cluster


@dataclass(frozen=True)
class Order:
    """What a worker needs for one job."""

    pickled_job: bytes  # by value where a notebook defined it
    key: str
    folder: Path
    search_path: list[str]  # where the user's modules are
    root: Path
    data: str | None
    device: str


def _work(order: Order, *upstream: dict[str, str]) -> dict[str, str]:
    """Returns the digests of the job and all that it rests on, which saves later jobs from reading those again."""
    if not order.root.is_dir():
        raise InputError(f"A worker cannot see the store {order.root}; set ADVLIB_CACHE to a shared folder.")
    if order.data:
        os.environ["ADVLIB_DATA"] = order.data
    device, name, gpus = order.device, distributed.get_worker().name, torch.cuda.device_count()
    if device in ("auto", "cuda") and gpus > 1 and isinstance(name, int):  # local workers are numbered
        device = f"cuda:{name % gpus}"
    sys.path += [each for each in order.search_path if each not in sys.path]
    with chdir(order.folder if order.folder.is_dir() else "."):
        (node,) = resolve([cloudpickle.loads(order.pickled_job)])
    if node.key != order.key:
        raise InputError(
            f"A worker has other code for {node.job.in_words()}; give every machine the same advlib, Python and "
            "modules, or run without workers."
        )
    store = Store(order.root, device)
    store.digests = {key: digest for digests in upstream for key, digest in digests.items()}
    store.ensure(node)
    return store.digests


def compute(client: distributed.Client, nodes: Sequence[Node], store: Store, device: str) -> Iterator[Node]:
    """Submit `nodes`, which are in dependency order, and yield each as it finishes."""
    store.folder.mkdir(parents=True, exist_ok=True)
    data = os.environ.get("ADVLIB_DATA") and str(Path(os.environ["ADVLIB_DATA"]).expanduser().absolute())
    futures: dict[str, distributed.Future] = {}
    users_folders = [
        each for each in sys.path if each and not is_installed(each) and not each.startswith(sys.base_prefix)
    ]
    run = uuid.uuid4().hex[:8]  # a scheduler may serve several stores
    for node in nodes:
        order = Order(
            pickled_job=cloudpickle.dumps(node.job),
            key=node.key,
            folder=node.folder,
            search_path=[str(node.folder), *users_folders],
            root=store.folder.parent,
            data=data,
            device=device,
        )
        upstream = [futures[each.key] for each in node.inputs if each.key in futures]
        futures[node.key] = client.submit(_work, order, *upstream, key=f"{node.key}{run}")
    nodes_by_future = {futures[node.key]: node for node in nodes}
    for future in distributed.as_completed(nodes_by_future):
        node = nodes_by_future[future]
        try:
            future.result()
        except distributed.KilledWorker as error:
            words = node.job.in_words()
            raise InputError(f"Workers keep dying on {words}; give them more memory or time, and run again.") from error
        yield node
