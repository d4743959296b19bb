"""Every public function, the loaders, the store and the command line, at one size and at ten times it."""

import ctypes
import re
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torchvision.utils import save_image

import advlib
from advlib.data.arrays import open_npz
from advlib.data.image_files import ImageFiles, find_images
from advlib.experiments import SetupA
from advlib.experiments.profile_files import load_profiles
from advlib.store import resolve
from advlib.store.entries import read_entry, write_entry
from benchmarks.common import record, timed, watched

SMALL = 100
FACTORY = 'import advlib\nbuild = lambda: advlib.build_model("tiny_plain", channels=1)'


def cross_entropy(model: torch.nn.Module, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(model(images), labels)


def cases(count: int, scratch: Path) -> dict[str, Callable[[], object]]:
    images, labels = (each[:count] for each in advlib.load_dataset("digits", "train"))
    model, *members = (advlib.build_model("tiny_plain", channels=1, seed=seed) for seed in range(3))
    for each in (model, *members):
        advlib.train(each, *advlib.load_dataset("digits", "test"), epochs=3)
    given, distances = (model, images, labels), torch.rand(3, count)
    probabilities = torch.rand(1000 * count, 10).softmax(1)
    detector = advlib.Detector(members).fit(images, distances[:2] < 0.5, epochs=1)
    torch.save(model.state_dict(), weights := scratch / "weights.pt")
    entry, stored = scratch / "entry.safetensors", {"images": torch.rand(10 * count, 3, 32, 32)}
    write_entry(entry, stored, {"inputs": {}})
    (factory := scratch / "factory.py").write_text(FACTORY)
    (folder := scratch / "images").mkdir()
    for row, image in enumerate(images):
        save_image(image, folder / f"{row}.png")
    for row, image in enumerate(images.repeat(10, 1, 1, 1)):
        (scratch / f"classes/{row % 10}").mkdir(parents=True, exist_ok=True)
        save_image(image, scratch / f"classes/{row % 10}/{row}.png")
    np.savez(labelled := scratch / "labelled.npz", images=stored["images"], labels=np.arange(10 * count) % 10)
    (profile,) = load_profiles("demo", [f"dataset={scratch / 'classes'}", f"a.architecture={factory}:build"])
    np.savez(arrays := scratch / "images.npz", images=stored["images"])
    searches = {
        f"min_perturbation {m}": partial(advlib.min_perturbation, *given, method=m)
        for m in ("auto", "fgsm", "pgd", "bim")
    }
    return {
        **{name: partial(getattr(advlib, name), *given, eps=0.1) for name in ("fgsm", "bim", "pgd")},
        **searches,
        "robust_accuracy": partial(advlib.robust_accuracy, *given, eps=[0.05, 0.1]),
        **{name: partial(getattr(advlib, name), *given) for name in ("fmn", "carlini_wagner", "lbfgs", "jsma")},
        **{name: partial(getattr(advlib, name), model, images) for name in ("logits", "features")},
        "confidence": partial(advlib.confidence, members, images),
        "js_distance, ×1,000 rows": partial(advlib.js_distance, probabilities, probabilities.flip(0)),
        "JSDelta": lambda: advlib.JSDelta(members, images, labels)(images, labels, images.flip(0), labels.flip(0)),
        "setting_labels": partial(advlib.setting_labels, distances[:2], distances[2], kind="robust", threshold=0.5),
        "augment": partial(advlib.augment, images, advlib.Augmentation(shift=2, flip=True, degrees=8, jitter=0.2)),
        "build_model, train": lambda: advlib.train(advlib.build_model("tiny_plain", channels=1), images, labels),
        "match_features": partial(advlib.match_features, model, images, images.flip(0), steps=100),
        "Detector.fit": partial(advlib.Detector(members).fit, images, distances[:2] < 0.5),
        "Detector.score": partial(detector.score, images),
        "load_weights (one size)": partial(advlib.load_weights, model, weights),
        "load_model (one size)": partial(advlib.load_model, f"{factory}:build", weights),
        "start (one size)": advlib.start,
        "image folder": lambda: ImageFiles.of(find_images(folder)[0])[:],
        "npz file, ×10 images": lambda: open_npz(arrays)[0].read(torch.arange(10 * count)),
        "load_dataset, folder, ×10 images": partial(advlib.load_dataset, scratch / "classes", "train"),
        "load_dataset, npz, ×10 images": partial(advlib.load_dataset, labelled, "train"),
        "jobs and keys for a folder, ×10 images": lambda: resolve(SetupA(profile).networks()),
        "train with a loss": partial(advlib.train, members[0], images, labels, loss=cross_entropy),
        "audit, save": lambda: advlib.audit(*given, ensemble=members).save(tempfile.mkdtemp(dir=scratch)),
        "store write, ×10 images": partial(write_entry, entry, stored, {"inputs": {}}),
        "store read, ×10 images": partial(read_entry, entry, {}),
    }


def _memory_mb(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def in_this_process(work: Callable[[], object]) -> tuple[float, float]:
    """Seconds, and the peak memory above what the process held before. Linux only."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _memory_mb("VmRSS")
    return timed(work), _memory_mb("VmHWM") - before


def as_command(*arguments: str, store: Path) -> tuple[float, float]:
    return watched([str(Path(sys.executable).with_name("advlib")), *arguments], ADVLIB_CACHE=str(store))


if __name__ == "__main__":
    rows: dict[str, dict[str, float]] = {}
    for size, count in (("small", SMALL), ("large", 10 * SMALL)):
        with tempfile.TemporaryDirectory() as folder:
            scratch, small = Path(folder), size == "small"
            work = cases(count, scratch)
            split = "test" if small else "train"
            work["load_dataset, 10,000 and 50,000"] = partial(advlib.load_dataset, "cifar10", split)
            results = {name: in_this_process(each) for name, each in work.items()}
            sizes = [f"--set=b.train_images={count}", f"--set=b.test_images={count // 2}"]
            for state in ("cold", "cached"):
                results[f"advlib run 21, {state}"] = as_command(
                    "run", "21", *sizes, f"--out={folder}/run", store=scratch
                )
            audited = f"{folder}/factory.py:build", f"{folder}/images", f"--weights={folder}/weights.pt"
            results["advlib audit"] = as_command("audit", *audited, f"--out={folder}/audit", store=scratch)
            for arguments in ("--help", "cache"):
                results[f"advlib {arguments} (one size)"] = as_command(arguments, store=scratch)
        for name, (seconds, memory) in results.items():
            rows.setdefault(name, {}).update({f"{size}_seconds": seconds, f"{size}_mb": round(memory)})
    table = pd.DataFrame(rows).T.rename_axis("work").reset_index()
    record("breadth", table.assign(growth=table.large_seconds / table.small_seconds))
