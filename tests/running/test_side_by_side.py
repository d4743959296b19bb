"""Workers and kernels on this machine."""

import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pandas as pd
import psutil
import pytest
import torch
from helpers import PARAMETERS, START, TINY, write_notebook

from advlib.experiments.jobs import Images, images
from advlib.running import kernels, processes, spread
from advlib.running.cli import main
from advlib.running.steps import plan_steps
from advlib.store import resolve

JOB = """
import os, signal, time, psutil, torch
from dataclasses import dataclass
from pathlib import Path
from advlib.store import Job

@dataclass(frozen=True)
class Probe(Job):
    number: int

    def compute(self, work):
        {}
        return {{"threads": torch.get_num_threads(), "sockets": len(psutil.Process().net_connections())}}
"""


def probing(body="pass", name="probe"):
    report = 'run.table("probes", [*run.get(probes), {"threads": torch.get_num_threads(), "sockets": 0}], "")'
    cells = START, JOB.format(body), ("jobs", "probes = [Probe(number) for number in range(3)]"), report
    return str(write_notebook(Path(f"{name}.ipynb"), ("parameters", PARAMETERS), *cells))


@pytest.mark.parametrize(("options", "threads"), [([], 1), (["--threads=3"], 3)])
@pytest.mark.parametrize("workers", [1, 2])
def test_jobs_and_notebooks_have_the_same_threads_for_any_number_of_workers(workers, options, threads):
    before = torch.get_num_threads()
    assert main(["run", probing(), f"--workers={workers}", "--out=out", *options]) == 0
    probes = pd.read_csv("out/tables/probes.csv")
    assert (probes.threads.tolist(), torch.get_num_threads()) == ([threads] * 4, before)
    assert workers == 1 or not probes.sockets.any()


def test_the_tables_are_the_same_for_any_number_of_workers(monkeypatch):
    for workers in ("1", "3"):
        monkeypatch.setenv("ADVLIB_CACHE", f"store{workers}")
        changes = [f"--set={change}" for change in (*TINY, "a={ensemble_size: 1, adversary: {steps: 1}}")]
        assert main(["run", "11", "21", *changes, "--workers", workers, "--out", workers]) == 0
    first, second = ({path.name: path.read_bytes() for path in Path(out).glob("tables/*.csv")} for out in "13")
    assert first == second
    assert {"A2.csv", "B2.csv", "B3.csv"} <= set(first)


def test_a_worker_that_dies_leaves_its_job_to_fewer(capsys):
    once = (
        'if self.number == 1 and not Path("died").exists(): Path("died").mkdir(); os.kill(os.getpid(), signal.SIGKILL)'
    )
    assert main(["run", probing(once), "--workers=2", "--out=out"]) == 0
    assert "a worker died, perhaps for lack of memory; going on with 1." in capsys.readouterr().err
    assert len(pd.read_csv("out/tables/probes.csv")) == 4


def test_no_work_starts_beside_a_job_that_checks_the_users_files(capsys):
    job = JOB.format('Path(f"started {self.number}").touch(); time.sleep(1); 1 / self.number')
    check = "class Check(Probe): runs_first = True"
    jobs = "jobs", "probes = [Probe(1), Probe(2), Check(0)]"
    notebook = write_notebook(Path("probe.ipynb"), ("parameters", PARAMETERS), START, job, check, jobs)
    assert main(["run", str(notebook), "--workers=3"]) == 1
    assert "ZeroDivisionError" in capsys.readouterr().err
    assert [path.name for path in Path().glob("started *")] == ["started 0"]


def test_a_failure_ends_the_other_workers_at_once(capsys):
    assert main(["run", probing("time.sleep(1 / self.number * 600)"), "--workers=2"]) == 1
    assert "ZeroDivisionError" in capsys.readouterr().err
    deadline = time.monotonic() + 60
    while multiprocessing.active_children():
        assert time.monotonic() < deadline


@pytest.mark.parametrize(
    ("dataset", "cores", "limit", "free_gb", "expected"),
    [
        ("digits", 8, "", 30, 8),
        ("digits", 8, "3", 30, 3),
        ("digits", 8, "", 4.5, 4),
        ("cifar10", 8, "", 4.5, 2),
        ("cifar10", 8, "", 0.5, 1),
    ],
)
def test_the_processes_fit_the_cores_and_the_memory(dataset, cores, limit, free_gb, expected, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", limit)
    monkeypatch.setattr(spread, "cpu_count", lambda only_physical_cores: cores)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=int(free_gb * 2**30)))
    nodes = resolve([Images(dataset, "train")])
    assert spread.Spread().processes(nodes, torch.device("cpu")) == expected
    assert spread.Spread().processes(nodes, torch.device("cuda")) == 1


LIKE_ANY_KERNEL = """
import multiprocessing, os, matplotlib.pyplot as plt, numpy as np, torch, beside
assert not hasattr(torch, "touched") and os.environ["A_SETTING"] == "now"
torch.touched = True
assert multiprocessing.get_start_method(allow_none=True) in (None, multiprocessing.get_all_start_methods()[0])
left_open = open("draws.txt", "a")
left_open.write(f"{np.random.rand()} {torch.rand(1).item()} ")
plt.plot([1, 2])
"""


@pytest.mark.parametrize("forks", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_each_notebook_gets_a_fresh_and_ordinary_kernel(forks, monkeypatch):
    """Where forking is unsafe, kernels and workers start anew."""
    processes.start_importing()
    if not forks:
        monkeypatch.setattr(kernels, "CAN_FORK", False)
        monkeypatch.setattr(processes, "CONTEXT", multiprocessing.get_context("spawn"))
        monkeypatch.setattr(processes, "CAN_FORK", False)
    monkeypatch.setenv("A_SETTING", "now")
    notebooks = [str(write_notebook(Path("mine", f"{name}.ipynb"), LIKE_ANY_KERNEL)) for name in "ab"]
    Path("mine/beside.py").touch()
    assert main(["run", *notebooks, probing(), "--out=out", "--workers=2"]) == 0
    assert len(set(Path("mine/draws.txt").read_text().split())) == 4
    assert "image/png" in nbformat.read("out/b.ipynb", 4).cells[0].outputs[-1].data


@pytest.mark.skipif(os.name != "posix", reason="file modes")
def test_a_group_can_share_a_store():
    before = os.umask(0o002)
    try:
        assert main(["run", probing(), "--workers=1"]) == 0
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o660 for path in Path("store").rglob("*")} == {0o660}


def test_a_failing_notebook_costs_the_others_nothing(capsys):
    failing = write_notebook(Path("a.ipynb"), ("jobs", "jobs = []"), "1 / 0")
    assert main(["run", str(failing), probing(), "--workers=2", "--out=out"]) == 1
    assert "a failed in cell" in capsys.readouterr().err
    assert {"a.failed.ipynb", "probe.html"} <= {path.name for path in Path("out").iterdir()}


@pytest.mark.parametrize("workers", [1, 2])
def test_a_job_that_exits_is_a_failure(workers, capsys):
    assert main(["run", probing("raise SystemExit(0)"), f"--workers={workers}"]) == 1
    assert "SystemExit" in capsys.readouterr().err


def test_jobs_of_a_notebook_that_patches_advlib_are_computed_with_the_patch(monkeypatch):
    monkeypatch.setattr(images, "rows_of", images.rows_of)  # to be put back
    patch = "from advlib.experiments.jobs import images\nimages.rows_of = lambda part, count, limit: range(3)"
    jobs = "sets = [images.Images('digits', part) for part in ('train', 'test')]"
    path = write_notebook(
        Path("p.ipynb"),
        START.partition("(")[0] + "()",
        patch,
        ("jobs", jobs),
        "assert len(run.get(sets[0]).images) == 3",
    )
    assert main(["run", str(path), "--workers=2"]) == 0


@pytest.mark.slow
def test_a_kernel_that_is_no_fork_ends_with_the_run_too(monkeypatch):
    monkeypatch.setattr(kernels, "CAN_FORK", False)
    (step,) = plan_steps(
        [str(write_notebook(Path("n.ipynb"), "import time; open('begun', 'w'); time.sleep(600)"))], None, []
    )
    with ThreadPoolExecutor() as pool, processes.as_parent() as parent:
        executed = pool.submit(kernels.execute, step, Path.cwd(), 1, parent)
        while not (Path("begun").exists() or executed.done()):
            time.sleep(0.05)
    assert "The kernel of n stopped" in str(executed.exception())
