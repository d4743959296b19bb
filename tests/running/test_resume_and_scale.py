"""Real processes: killed runs, Dask workers, and the installed wheel."""

import http.client
import os
import signal
import site
import subprocess
import sys
import time
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import nbformat
import psutil
import pytest
from helpers import TINY, blocks, random_pixels, write_class_folders, write_notebook

from advlib import InputError
from advlib.experiments.jobs import Images
from advlib.experiments.project import HOME
from advlib.running.cli import main
from advlib.store import Job, Store, resolve
from advlib.store.workers import compute

pytestmark = pytest.mark.slow
CHANGES = [f"--set={change}" for change in TINY]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


def is_working(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def tables(out):
    return {path.name: path.read_text() for path in out.glob("tables/*.csv")}


def test_a_run_that_is_killed_again_and_again_ends_with_the_same_tables(tmp_path):
    notebook = nbformat.read(HOME / "notebooks/20_attackability.ipynb", 4)
    often = "from advlib.store import computing, keys\ncomputing.CHECKPOINT_SECONDS, keys.CHUNK = 0, 20"
    notebook.cells.insert(2, nbformat.v4.new_code_cell(often))
    nbformat.write(notebook, tmp_path / "mine.ipynb")

    def start(name):
        command = [Path(sys.executable).with_name("advlib"), "run", "mine", *CHANGES, "--set=b.training.epochs=6"]
        return subprocess.Popen(
            [*command, "--out", name, "--workers=1"], env=os.environ | {"ADVLIB_CACHE": f"{name}_store"}
        )

    assert start("unbroken").wait() == 0
    for moment in ("Fit*.partial/state.safetensors", "Distances*.partial/*.safetensors", "Predictions*"):
        process = start("killed")
        wait_for(lambda moment=moment: any((tmp_path / "killed_store/v1").glob(moment)))
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert start("killed").wait() == 0
    assert tables(tmp_path / "killed") == tables(tmp_path / "unbroken") != {}


WAITING = """
import subprocess, time
from dataclasses import dataclass
from advlib.store import Job

@dataclass(frozen=True)
class Slow(Job):
    number: int

    def compute(self, work):
        open("started", "w").close()
        time.sleep(600)
"""


@pytest.mark.parametrize(("stage", "sent"), [("jobs", signal.SIGKILL), ("notebook", signal.SIGINT)])
def test_no_process_outlives_a_run(stage, sent, tmp_path):
    last = (
        ("jobs", "slow = [Slow(1), Slow(2)]")
        if stage == "jobs"
        else "subprocess.run('touch started; sleep 600', shell=True)"
    )
    path = write_notebook(tmp_path / "slow.ipynb", WAITING, last)
    command = [Path(sys.executable).with_name("advlib"), "run", path, "--workers=2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=hear_interrupts) as process:
        wait_for((tmp_path / "started").exists)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(sent)
        assert "Traceback" not in process.communicate(timeout=120)[1]
    assert process.returncode == {signal.SIGKILL: -9, signal.SIGINT: 130}[sent]
    wait_for(lambda: not any(map(is_working, family)))


def hear_interrupts():
    """Tests that run in the background inherit deafness to them."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_joining_a_scheduler(tmp_path, monkeypatch, capsys):
    cluster = pytest.importorskip("advlib.store.cluster", exc_type=ValueError)
    monkeypatch.setattr(Store, "_compute", pytest.fail)  # in this process only
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 2)
    with cluster.distributed.LocalCluster(
        n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as theirs:
        arguments = ["run", "20", *CHANGES, "--scheduler", theirs.scheduler_address]
        assert main(arguments) == 0
    assert "B1.csv" in tables(tmp_path / "papermill_runs/demo")
    assert main([*arguments, "--set=seed=1"]) == 1
    assert "No Dask scheduler answers" in capsys.readouterr().err


def listening_ports():
    family = psutil.Process(), *psutil.Process().children(recursive=True)
    return {each.laddr.port for one in family for each in one.net_connections() if each.status == "LISTEN"}


@pytest.fixture
def pretend_slurm(tmp_path, monkeypatch):
    """sbatch runs the job's script on this machine, and the scheduler listens on loopback."""
    scripts = {
        "sbatch": f'cp "$1" {tmp_path}/job.sh; setsid bash {tmp_path}/job.sh >{tmp_path}/job.log 2>&1 & echo $!',
        "scancel": 'kill -- -"$1" || true',
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    pytest.importorskip("dask_jobqueue")
    settings = {"memory": "8GB", "scheduler-options": {"host": "127.0.0.1"}, "worker-extra-args": ["--host=127.0.0.1"]}
    with pytest.importorskip("dask").config.set({f"jobqueue.slurm.{name}": each for name, each in settings.items()}):
        yield


@dataclass(frozen=True)
class Outlasting(Job):
    """Its SLURM job reaches the walltime after each of its steps, which are checkpoints unless it `stalls`."""

    steps: int
    stalls: bool = False

    def compute(self, work):
        step = (work._load("state") or {"step": 0})["step"]
        if step < self.steps:
            if not self.stalls:
                work._save("state", {"step": step + 1})
            os.killpg(0, signal.SIGKILL)
        return {"steps": step}


def test_slurm_jobs_that_reach_their_walltime_are_replaced_for_as_long_as_the_work_goes_on(tmp_path, pretend_slurm):
    cluster = pytest.importorskip("advlib.store.cluster", exc_type=ValueError)
    store, impatient = Store(tmp_path / "store"), {"deploy.lost-worker-timeout": "1s", "scheduler.allowed-failures": 0}
    going_on, stalling = (resolve([job]) for job in (Outlasting(2), Outlasting(1, stalls=True)))
    with (
        cluster.dask.config.set({f"distributed.{name}": each for name, each in impatient.items()}),
        cluster.connect(1, None, store) as client,
    ):
        pool = client.get_executor(pure=False)
        assert list(compute(pool, going_on, store, "cpu", lost=cluster.LOST)) == going_on
        with pytest.raises(InputError, match="Workers keep dying on Outlasting"):
            list(compute(pool, stalling, store, "cpu", lost=cluster.LOST))
    assert store.open(going_on[0]) == {"steps": 2}


def test_a_cluster_that_advlib_starts_lets_no_one_else_in(tmp_path, pretend_slurm):
    cluster = pytest.importorskip("advlib.store.cluster", exc_type=ValueError)
    distributed, store, before = cluster.distributed, Store(tmp_path / "store"), listening_ports()
    with cluster.connect(1, None, store) as client:
        nodes = resolve([Images("digits", "test")])
        assert list(compute(client.get_executor(), nodes, store, "cpu")) == nodes
        (worker,) = client.scheduler_info()["workers"].items()
        assert {address[:6] for address in (client.scheduler.address, worker[0], worker[1]["nanny"])} == {"tls://"}

        another_runs = distributed.Security.temporary()
        for address, security in [
            ("tcp" + client.scheduler.address[3:], None),
            (client.scheduler.address, another_runs),
        ]:
            with pytest.raises(OSError):  # noqa: PT011
                distributed.Client(address, security=security, timeout=1, set_as_default=False)

        pages = {client.scheduler_info()["services"]["dashboard"], worker[1]["services"]["dashboard"]}
        assert len(listening_ports() - before - pages) <= 3  # the scheduler, the worker and its nanny
        for port, path in product(pages, ("/", "/health", "/metrics", "/info/main/workers.html", "/json/counts.json")):
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
            connection.request("GET", path)
            assert connection.getresponse().status == 404
        key_files = store.folder.glob(".dask-jobqueue.worker.key.*")
        assert [file.stat().st_mode & 0o777 for file in key_files] == [0o600]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_package_does_the_main_job(source, tmp_path):
    """In an environment of its own, which borrows this one's dependencies but not its advlib."""
    if source == "git" and not (HOME / ".git").exists():
        pytest.skip("needs a git checkout")

    def call(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    call(
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "-q",
        str(HOME) if source == "wheel" else f"git+{HOME.as_uri()}",
    )
    call(sys.executable, "-m", "venv", "--without-pip", "env")
    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/advlib"
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "-q", *tmp_path.glob("advlib-*.whl"))
    (packages := next(tmp_path.glob("env/lib/*/site-packages"))).joinpath("borrowed.pth").write_text(
        site.getsitepackages()[0]
    )
    (tmp_path / "env/share").symlink_to(Path(sys.prefix, "share"))  # Jupyter's templates
    assert Path(call(python, "-c", "import advlib.experiments.project as p; print(p.HOME)").strip()).is_relative_to(
        packages
    )

    page = HOME / "docs/experiment.md"  # its section "Your own images and networks"
    write_class_folders(tmp_path / "photos", *random_pixels(150, classes=3), ["red", "green", "blue"])
    (tmp_path / "nets.py").write_text(blocks(page, "python")[-1])
    (tmp_path / "mine.yaml").write_text(blocks(page, "yaml")[-1])
    printed = call(command, *blocks(page, "sh")[-1].split()[1:], *CHANGES)
    assert printed.count("Measured on photos") == 3
    assert {"A2.csv", "B2.csv"} <= set(tables(tmp_path / "papermill_runs/mine"))
    call(command, "init", "mine")
    for pattern in ("notebooks/*.ipynb", "papermill_runs/*.yaml"):
        assert {path.name for path in (tmp_path / "mine").glob(pattern)} == {path.name for path in HOME.glob(pattern)}
