"""Digits, CIFAR-10, CIFAR-100 and SVHN, from parquet, torchvision's files or Hugging Face."""

import io
import json
import os
import pickle
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet as pq
import scipy.io
import torch
import torch.nn.functional as F
from PIL import Image
from platformdirs import user_cache_path
from torch import Tensor

from advlib._engine.devices import pick_device
from advlib.data.own import open_dataset
from advlib.errors import InputError, unknown


class Split(NamedTuple):
    """`images`, their `labels`, and the names of the `classes`."""

    images: Tensor
    labels: Tensor
    classes: list[str]


class Source(NamedTuple):
    classes: int
    repository: str
    revision: str
    folder: str
    image_column: str
    label_column: str
    torchvision_files: dict[str, list[str]]


SOURCES = {
    "cifar10": Source(
        10, "uoft-cs/cifar10", "0b2714987fa478483af9968de7c934580d0bb9a2", "plain_text", "img", "label",
        {"train": [f"cifar-10-batches-py/data_batch_{n}" for n in range(1, 6)],
         "test": ["cifar-10-batches-py/test_batch"]},
    ),
    "cifar100": Source(
        100, "uoft-cs/cifar100", "aadb3af77e9048adbea6b47c21a81e47dd092ae5", "cifar100", "img", "fine_label",
        {"train": ["cifar-100-python/train"], "test": ["cifar-100-python/test"]},
    ),
    "svhn": Source(
        10, "ufldl-stanford/svhn", "f9e1717d73324ebbc1ece84267ccd80d0aca0690", "cropped_digits", "image", "label",
        {"train": ["train_32x32.mat"], "test": ["test_32x32.mat"]},
    ),
}  # fmt: skip
DATASETS = ["digits", *SOURCES]
DIGITS_TEST_SIZE = 500

Arrays = tuple[np.ndarray, np.ndarray, list[str] | None]  # NCHW bytes, labels, class names if the file has them


def load_dataset(
    name: str | Path, split: str, root: str | Path | None = None, *, device: str | torch.device | None = None
) -> tuple[Tensor, Tensor]:
    """Float NCHW images in [0, 1] and their labels, on `device`.

    Args:
        name: One of DATASETS, a folder of class folders with or without train/ and test/, or an .npz file.
        split: "train" or "test". Data that is not split has a fixed fifth of each class for testing.
        root: Where the built-in sets lie; by default, ADVLIB_DATA.
    """
    device, path = pick_device(device), Path(name).expanduser()
    if name not in DATASETS and (path.exists() or path.suffix or path.name != name):
        _check_split(split)
        own = getattr(open_dataset(path), split)
        return as_floats(own.read(torch.arange(len(own.labels))), device), own.labels.to(device)
    images, labels, _ = read_split(str(name), split, root)
    return as_floats(images, device), labels.to(device)


def as_floats(images: Tensor, device: torch.device) -> Tensor:
    return images.to(device) if images.is_floating_point() else images.to(device).float().div_(255)


def data_root(root: str | Path | None = None) -> Path:
    return Path(root or os.environ.get("ADVLIB_DATA") or user_cache_path("advlib") / "data").expanduser()


def _check_split(split: str) -> None:
    if split not in ("train", "test"):
        raise unknown("split", split, ["train", "test"])


def mended_names(dataset: str, classes: list[str]) -> list[str]:
    """Hugging Face's CIFAR-100 misspells one class."""
    return ["crab" if dataset == "cifar100" and name == "cra" else name for name in classes]


def read_split(name: str, split: str, root: str | Path | None = None) -> Split:
    """The split with its pixels still as bytes."""
    files = locate(name, split, root)
    parts = [_read_file(file, SOURCES[name]) for file in files] if files else [_digits(split)]
    pixel_parts, label_parts, name_parts = zip(*parts, strict=True)
    images = torch.from_numpy(np.concatenate(pixel_parts))
    labels = torch.from_numpy(np.concatenate(label_parts))
    numbers = [str(n) for n in range(SOURCES[name].classes if files else 10)]
    return Split(images.contiguous(), labels.long(), mended_names(name, name_parts[0] or numbers))


def check_dataset(name: str) -> None:
    # Not DATASETS: a key leaves out the other entries of SOURCES, but would hold that list.
    names = ["digits", *SOURCES]
    if name not in names:
        raise unknown("data set", name, names)


def locate(name: str, split: str, root: str | Path | None = None) -> list[Path]:
    """The files of a split, downloaded if there is no local copy. Digits ship with scikit-learn and have none."""
    check_dataset(name)
    _check_split(split)
    if name == "digits":
        return []
    root = data_root(root)
    if shards := sorted((root / name).glob(f"{split}-*.parquet")):
        totals = {int(found[1]) for shard in shards if (found := re.search(r"-of-(\d+)", shard.name))}
        if totals - {len(shards)}:
            raise InputError(
                f"{root / name} holds {len(shards)} {split} shards whose names promise {max(totals)}; "
                "put exactly one complete set there."
            )
        return shards
    for folder in (root, root / name):
        files = [folder / file for file in SOURCES[name].torchvision_files[split]]
        if any(file.exists() for file in files):
            return files
    return [_download(SOURCES[name], split, root / name)]


def _download(source: Source, split: str, local_folder: Path) -> Path:
    """Into Hugging Face's own cache, since the data root may be read-only. A pinned revision is fetched once."""
    from huggingface_hub import hf_hub_download

    file = f"{source.folder}/{split}-00000-of-00001.parquet"
    try:
        return Path(hf_hub_download(source.repository, file, repo_type="dataset", revision=source.revision))
    except Exception as error:  # the HTTP client's errors share no base class with the hub's
        raise InputError(
            f"Could not download {file} from huggingface.co/datasets/{source.repository} ({type(error).__name__}); "
            f"put that file in {local_folder}, or point ADVLIB_DATA at a folder that has {local_folder.name}/."
        ) from error


def _read_file(path: Path, source: Source) -> Arrays:
    read = {".parquet": _read_parquet, ".mat": _read_svhn_mat}.get(path.suffix, _read_cifar_pickle)
    try:
        images, labels, classes = read(path, source)
        if images.shape != (len(labels), 3, 32, 32) or not np.isin(labels, range(source.classes)).all():
            raise ValueError(f"expected 32×32 colour images with labels below {source.classes}")
    except Exception as error:  # each decoder has its own errors for a damaged file
        cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        raise InputError(f"Could not read {path} ({cause}); put a complete copy there, or delete it.") from error
    return images, labels, classes


def _read_parquet(path: Path, source: Source) -> Arrays:
    table = pq.read_table(path)
    encoded = table[source.image_column].combine_chunks().field("bytes").to_pylist()
    images = np.stack([np.asarray(Image.open(io.BytesIO(image)).convert("RGB")) for image in encoded])
    about = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    classes = about.get("info", {}).get("features", {}).get(source.label_column, {}).get("names")
    return images.transpose(0, 3, 1, 2), table[source.label_column].to_numpy(), classes


def _read_svhn_mat(path: Path, source: Source) -> Arrays:
    arrays = scipy.io.loadmat(path)
    labels = arrays["y"].ravel()
    return arrays["X"].transpose(3, 2, 0, 1), np.where(labels == 10, 0, labels), None


class _ArraysOnly(pickle.Unpickler):
    """CIFAR's files are pickles. Allow NumPy arrays in them and nothing that could run code."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {"numpy": ("ndarray", "dtype", "_reconstruct", "_frombuffer"), "_codecs": ("encode",)}
        if name not in allowed.get(module.partition(".")[0], ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not data")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


def _read_cifar_pickle(path: Path, source: Source) -> Arrays:
    batch, meta = (
        _ArraysOnly(io.BytesIO(file.read_bytes()), encoding="latin1").load()
        for file in (path, path.with_name("batches.meta" if source.classes == 10 else "meta"))
    )
    column = source.label_column
    return batch["data"].reshape(-1, 3, 32, 32), np.array(batch[f"{column}s"]), meta[f"{column}_names"]


def _digits(split: str) -> Arrays:
    """Enlarged to 16×16, because at their own 8×8 no adversarial bugs appear."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = F.interpolate(torch.from_numpy(digits.images)[:, None] / 16, size=16, mode="bicubic")
    order = np.random.RandomState(0).permutation(len(images))  # this generator's stream never changes
    rows = order[:DIGITS_TEST_SIZE] if split == "test" else order[DIGITS_TEST_SIZE:]
    return images.clamp(0, 1).mul(255).round().byte().numpy()[rows], digits.target[rows], None
