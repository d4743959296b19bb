"""Timing, and the networks that the benchmarks attack."""

import contextlib
import math
import os
import runpy
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import psutil
import torch
from torch import nn

from advlib._engine.devices import pick_device
from advlib.experiments import SetupA
from advlib.experiments.jobs import Fit, FitOwn, Images
from advlib.experiments.profile_files import load_profiles
from advlib.models.loading import load_model
from advlib.models.preprocessing import Normalised
from advlib.store import Store
from advlib.training import Recipe

DEVICE = pick_device()
RESULTS = Path(__file__).parent / "results" / DEVICE.type


def race(contenders: dict[str, Callable[[], Any]], rounds: int = 3) -> dict[str, tuple[float, Any]]:
    """Each one's best time, and its result. They take turns, so that a slow spell of the machine hits them alike."""
    best: dict[str, tuple[float, Any]] = {}
    for name, work in [*contenders.items()] * rounds:
        started = time.perf_counter()
        result = work()
        if DEVICE.type != "cpu":
            torch.accelerator.synchronize()
        best[name] = min(time.perf_counter() - started, best.get(name, [math.inf])[0]), result
    return best


def timed(work: Callable[[], Any]) -> float:
    return race({"": lambda: work() is None})[""][0]  # drops each result, which would count towards peak memory


def watched(command: list[str], **environment: str) -> tuple[float, float]:
    """Seconds, and the peak MB of the command with all its processes. Pages that they share count once."""
    started, peak = time.perf_counter(), 0
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | environment)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            family = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
            peak = max(peak, sum(each.memory_full_info().pss for each in family))
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - started, peak / 2**20


def published_resnet32() -> nn.Module:
    return load_model("published/resnet32").model


def network(name: str) -> nn.Module:
    """Of these, only resnet20 served to choose the searches' settings."""
    if name in ("resnet20", "resnet32"):
        load = runpy.run_path(str(Path(os.environ["ADVLIB_TEST_REFERENCE"], "resnets.py")))["load"]
        return load(int(name[-2:])).to(DEVICE)
    if name == "imagenet":
        return load_model("timm/resnet18.a1_in1k").model.to(DEVICE)
    if name.endswith("_nchw"):  # the same weights in torch's default layout, as if advlib had not built the network
        tuned = network(name.removesuffix("_nchw")).to(memory_format=torch.contiguous_format)
        layers = nn.Sequential(tuned.body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), tuned.head)
        return Normalised(layers, tuned.mean.flatten().tolist(), tuned.std.flatten().tolist()).to(DEVICE).eval()
    hardened = Recipe(epochs=4, adversary={"eps": 4 / 255, "steps": 2, "relative_step": 0.625})  # type: ignore[arg-type]
    plain = Recipe(epochs=8, augmentation={"shift": 4, "flip": True})  # type: ignore[arg-type]
    tuning = hardened.changed(epochs=1, learning_rate=0.02)
    jobs = {
        "resnet32_adversarial": FitOwn(Images("cifar10", "train", 12_000), published_resnet32, tuning, seed=0),
        "standard": Fit(Images("cifar10", "fit"), "small_residual", plain, seed=0),
        "adversarial": Fit(Images("cifar10", "train", 20_000), "small_pooled", hardened, seed=0),
        "resnet18": SetupA(load_profiles("gpu")[0]).networks()[0],
    }
    return Store().get(jobs[name])


def record(name: str, table: pd.DataFrame) -> None:
    RESULTS.mkdir(parents=True, exist_ok=True)
    table.to_csv(RESULTS / f"{name}.csv", index=False, float_format="%.4g")
    print(table.to_string(index=False, float_format="{:.4g}".format))
