"""Workers on other machines, through Dask."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tornado.ioloop import PeriodicCallback

from advlib.errors import InputError
from advlib.store.computing import Store

try:
    import cryptography  # noqa: F401  (Dask makes its temporary certificates with it)
    import dask
    import distributed
except ImportError as error:
    raise InputError(f"A cluster needs {error.name}; in advlib's folder run pip install '.[cluster]'.") from error

# Dask's web pages take no certificate, and cannot be switched off. These settings leave them with nothing to serve.
NO_PAGES: dict[str, list[str]] = {"distributed.scheduler.http.routes": [], "distributed.worker.http.routes": []}
NO_DASHBOARD = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
CONNECT_SECONDS = 10
LOST = (distributed.KilledWorker,)


@contextmanager
def connect(workers: int | None, scheduler: str | None, store: Store) -> Iterator[distributed.Client]:
    """Join a `scheduler`, or else start SLURM jobs, which admit only the holders of a certificate made for this run."""
    if scheduler:
        try:
            client = distributed.Client(scheduler, timeout=CONNECT_SECONDS)
        except (OSError, ValueError) as error:
            raise InputError(f"No Dask scheduler answers at {scheduler}; start one, or check the address.") from error
        with client:
            yield client
        return
    with _slurm(workers or 1, store) as cluster, distributed.Client(cluster) as client:
        yield client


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
        # Dask forgets a job whose worker is gone, as at its walltime, and submits another when it is scaled again.
        cluster.periodic_callbacks["replace"] = replacing = PeriodicCallback(lambda: cluster.scale(jobs=workers), 2000)
        cluster.loop.add_callback(replacing.start)
        yield cluster
