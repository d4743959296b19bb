"""Real processes: killed runs, Dask workers, and the installed wheel."""

import os
import signal
import site
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from helpers import TINY

from advlib.experiments.jobs.common import Fit, Images
from advlib.experiments.project import HOME
from advlib.running.cli import main
from advlib.store import Store, in_order
from advlib.training import Recipe

pytestmark = pytest.mark.slow
CHANGES = [f"--set={change}" for change in TINY]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


def tables(out):
    return {path.name: path.read_text() for path in out.glob("tables/*.csv")}


def test_a_run_that_is_killed_again_and_again_ends_with_the_same_tables(tmp_path):
    def start(name):
        code = "from advlib.running import cli; from advlib.store import store;"
        code += "store.CHECKPOINT_SECONDS, store.CHUNK = 0, 20; exit(cli.main())"
        command = [sys.executable, "-c", code, "run", "20", *CHANGES, "--set=b.training.epochs=6", "--out", name]
        return subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"ADVLIB_CACHE": f"{name}_store"})

    assert start("unbroken").wait() == 0
    for moment in ("Fit*.partial/state.safetensors", "Distances*.partial/*.safetensors", "Predictions*"):
        process = start("killed")
        wait_for(lambda moment=moment: any((tmp_path / "killed_store/v1").glob(moment)))
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert start("killed").wait() == 0
    assert tables(tmp_path / "killed") == tables(tmp_path / "unbroken") != {}


def test_two_workers_on_loopback_finish_although_one_is_killed_mid_job(tmp_path):
    cluster = pytest.importorskip("advlib.store.cluster", exc_type=ValueError)
    fits = [Fit(Images("digits", "train"), "tiny_plain", Recipe(epochs=30), seed) for seed in range(3)]
    store, threads = Store(tmp_path), os.environ.get("MKL_NUM_THREADS")
    with cluster.connect(2, None, False) as client:
        family = psutil.Process(), *psutil.Process().children(recursive=True)
        assert {each.laddr.ip for one in family for each in one.net_connections() if each.status == "LISTEN"} == {
            "127.0.0.1"
        }
        pids, finished = client.run(os.getpid), cluster.compute(client, in_order(fits), store, "cpu")
        assert next(finished) == fits[0].data
        busy = wait_for(lambda: [worker for worker, keys in client.call_stack().items() if "Fit" in str(keys)])
        os.kill(pids[busy[0]], signal.SIGKILL)
        assert set(finished) == set(fits)
    assert store.missing(in_order(fits)) == []
    assert os.environ.get("MKL_NUM_THREADS") == threads  # the workers' setting does not reach the notebooks


def test_joining_a_scheduler(tmp_path, monkeypatch, capsys):
    cluster = pytest.importorskip("advlib.store.cluster", exc_type=ValueError)
    monkeypatch.setenv("ADVLIB_CACHE", str(tmp_path / "store"))
    monkeypatch.setattr(Store, "_compute", pytest.fail)  # in this process only
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 2)
    with cluster.connect(1, None, False) as client:
        arguments = ["run", "20", *CHANGES, "--out", str(tmp_path), "--scheduler", client.scheduler.address]
        assert main(arguments) == 0
    assert "B1.csv" in tables(tmp_path)
    assert main([*arguments, "--set=seed=1"]) == 1
    assert "No Dask scheduler answers" in capsys.readouterr().err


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

    assert "Table B2" in call(command, "run", "21", *CHANGES)
    call(command, "init", "mine")
    for pattern in ("notebooks/*.ipynb", "papermill_runs/*.yaml"):
        assert {path.name for path in (tmp_path / "mine").glob(pattern)} == {path.name for path in HOME.glob(pattern)}
