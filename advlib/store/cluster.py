"""Running the job graph on Dask. Workers write to the shared store, and only digests travel."""

import logging
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from advlib.errors import InputError
from advlib.store import Job, Store

try:
    import dask
    import distributed
except ImportError as error:
    raise InputError("Workers need Dask; in advlib's folder run pip install '.[cluster]'.") from error

CONNECT_SECONDS = 10


@contextmanager
def connect(workers: int | None, scheduler: str | None, slurm: bool) -> Iterator[distributed.Client]:
    """Join a scheduler, start SLURM jobs, or start workers on this machine that listen on loopback only."""
    if scheduler:
        try:
            client = distributed.Client(scheduler, timeout=CONNECT_SECONDS)
        except (OSError, ValueError) as error:
            raise InputError(f"No Dask scheduler answers at {scheduler}; start one, or check the address.") from error
        with client:
            yield client
        return
    with (_slurm if slurm else _local)(workers or 1) as cluster, distributed.Client(cluster) as client:
        yield client


@contextmanager
def _local(workers: int) -> Iterator[Any]:
    threads = max(torch.get_num_threads() // workers, 1)
    # Dask's defaults give a worker one thread and an allocator setting that slows torch, and leak into this process.
    environment = {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads, "PYTHONHASHSEED": 0}
    before = dict(os.environ)
    try:
        with (
            dask.config.set({"distributed.nanny.pre-spawn-environ": environment}),
            distributed.LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                memory_limit=0,
                silence_logs=logging.ERROR,
            ) as cluster,
        ):
            yield cluster
    finally:
        for name in environment:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def _slurm(workers: int) -> Iterator[Any]:
    """One worker per SLURM job. The queue, memory and GPUs come from dask-jobqueue's own configuration."""
    from dask_jobqueue import SLURMCluster

    if not shutil.which("sbatch") or not dask.config.get("jobqueue.slurm.memory", None):
        raise InputError("--slurm needs sbatch, and jobqueue.slurm.memory in Dask's settings; see docs/profiles.md.")
    with SLURMCluster(cores=1, processes=1, scheduler_options={"dashboard_address": "127.0.0.1:0"}) as cluster:
        cluster.scale(jobs=workers)
        yield cluster


def _work(job: Job, root: Path, device: str, data: str | None, *upstream: dict[str, str]) -> dict[str, str]:
    """Returns the digests of the job and all that it rests on, which saves later jobs from reading those again."""
    if not root.is_dir():
        raise InputError(f"A worker cannot see the store {root}; set ADVLIB_CACHE to a folder that all machines share.")
    if data:
        os.environ["ADVLIB_DATA"] = data
    name, gpus = distributed.get_worker().name, torch.cuda.device_count()
    if device in ("auto", "cuda") and gpus > 1 and isinstance(name, int):  # local workers are numbered
        device = f"cuda:{name % gpus}"
    store = Store(root, device)
    store.digests = {key: digest for digests in upstream for key, digest in digests.items()}
    store.ensure(job)
    return store.digests


def compute(client: distributed.Client, jobs: Sequence[Job], store: Store, device: str) -> Iterator[Job]:
    """Submit `jobs`, which are in dependency order, and yield each as it finishes."""
    store.folder.mkdir(parents=True, exist_ok=True)
    data = os.environ.get("ADVLIB_DATA") and str(Path(os.environ["ADVLIB_DATA"]).expanduser().absolute())
    futures: dict[Job, distributed.Future] = {}
    run = uuid.uuid4().hex[:8]  # a scheduler may serve several stores
    for job in jobs:
        upstream = [futures[each] for each in job.inputs() if each in futures]
        futures[job] = client.submit(_work, job, store.folder.parent, device, data, *upstream, key=f"{job.key}{run}")
    jobs_by_future = {future: job for job, future in futures.items()}
    for future in distributed.as_completed(jobs_by_future):
        try:
            future.result()
        except distributed.KilledWorker as error:
            key = jobs_by_future[future].key
            raise InputError(f"Workers keep dying on {key}; give them more memory or time, and run again.") from error
        yield jobs_by_future[future]
