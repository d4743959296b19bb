"""The demo from an empty store: this checkout, another commit, and this checkout beside a busy program."""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import pandas as pd

from benchmarks.common import record, watched

HOME = Path(__file__).parents[1]


def demo(checkout: Path) -> dict[str, float]:
    """Run by this environment's Python, with that `checkout`'s advlib."""
    entry = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["scripts"]["advlib"]
    script = f"import sys; from {entry.partition(':')[0]} import main; sys.exit(main())"
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(checkout):
        command = [sys.executable, "-c", script, "run", "--profile", "demo", "--out", f"{scratch}/out"]
        seconds, memory = watched(command, ADVLIB_CACHE=f"{scratch}/store", PYTHONPATH=str(checkout))
    return {"seconds": seconds, "peak_mb": memory}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", default="eaa7ffb", help="what to compare with")
    commit = parser.parse_args().commit
    rows = {"this checkout": demo(HOME)}
    with tempfile.TemporaryDirectory() as other:
        subprocess.run(["git", "clone", "--quiet", HOME, other], check=True)
        subprocess.run(["git", "-C", other, "checkout", "--quiet", commit], check=True)
        rows[commit] = demo(Path(other))
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            rows["this checkout, beside a busy program"] = demo(HOME)
        finally:
            busy.kill()
    record("demo", pd.DataFrame(rows).T.rename_axis("demo").reset_index())
