"""A user's own data set: class folders, with or without train/ and test/, or an .npz file."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from advlib._engine.progress import progress
from advlib._engine.seeds import seeded_order
from advlib.data.arrays import ImageArray, class_names_in, has_splits, open_npz
from advlib.data.image_files import ImageFiles, Resize, find_images
from advlib.errors import InputError

TEST_FOLDERS = ("test", "val", "valid", "validation")
FEWEST = 2  # images of each class, in each split
VALUES_AT_ONCE = 2**22  # pixel values that are decoded together


class OwnSplit(NamedTuple):
    """Some `rows` of a `source` of images, and their `labels`."""

    source: ImageFiles | ImageArray
    rows: Tensor
    labels: Tensor

    @property
    def files(self) -> list[Path]:
        if isinstance(self.source, ImageArray):
            return [self.source.path]
        return [self.source.paths[row] for row in self.rows.tolist()]

    @property
    def image_shape(self) -> tuple[int, ...]:
        if isinstance(self.source, ImageArray):
            return self.source.image_shape
        width, height = self.source.size
        return self.source.channels, height, width

    def read(self, chosen: Tensor) -> Tensor:
        """The `chosen` images of this split, as bytes unless they are stored as floats."""
        rows = self.rows[chosen]
        if isinstance(self.source, ImageArray):
            return self.source.read(rows)
        pixels = torch.empty(len(rows), *self.image_shape, dtype=torch.uint8)
        size = max(VALUES_AT_ONCE // pixels.shape[1:].numel(), 1)
        for first in progress(range(0, len(rows), size), "reading images"):
            pixels[first : first + size] = self.source[rows[first : first + size]].mul_(255).round_()
        return pixels


@dataclass(frozen=True)
class OwnDataset:
    classes: list[str]
    train: OwnSplit
    test: OwnSplit


def open_dataset(
    path: Path, side: int | None = None, channels: int | None = None, resize: Resize | None = None
) -> OwnDataset:
    """Lists and checks the images without decoding them. `side`, `channels` and `resize` apply to image files."""
    if path.is_dir():
        classes, train, test = _from_folder(path, side, channels, resize)
    elif path.is_file():
        classes, train, test = _from_npz(path)
        if side or channels:
            raise InputError(f"Only image files are resized, and {path} holds arrays; leave out the size and channels.")
    else:
        raise InputError(f"There is no data at {path}; give a folder of class folders, or an .npz file.")
    if len(classes) < 2:
        raise InputError(f"{path} has only the class {classes[0]}; give at least two, each in a folder of its own.")
    if test is None:
        _check_counts(path, "", train.labels, classes, 2 * FEWEST)
        train, test = _held_apart(train, len(classes))
    _check_counts(path, "training ", train.labels, classes, FEWEST)
    _check_counts(path, "test ", test.labels, classes, FEWEST)
    if train.image_shape != test.image_shape:
        raise InputError(f"{path} has images of {train.image_shape} and of {test.image_shape}; give both one shape.")
    return OwnDataset(classes, train, test)


def _check_counts(path: Path, split: str, labels: Tensor, classes: list[str], fewest: int) -> None:
    counts = torch.bincount(labels, minlength=len(classes))
    rarest = int(counts.argmin())
    if counts[rarest] < fewest:
        found = f"{counts[rarest]} {split}images of the class {classes[rarest]!r}"
        raise InputError(f"{path} has {found}, which is too few; give at least {fewest}, or leave the class out.")


def _held_apart(whole: OwnSplit, classes: int) -> tuple[OwnSplit, OwnSplit]:
    """A fixed random fifth of each class is for testing."""
    order = seeded_order(len(whole.labels), 0)
    is_test = torch.zeros(len(order), dtype=torch.bool)
    for label in range(classes):
        rows = order[whole.labels[order] == label]
        is_test[rows[: max(len(rows) // 5, FEWEST)]] = True
    train, test = (OwnSplit(whole.source, whole.rows[mask], whole.labels[mask]) for mask in (~is_test, is_test))
    return train, test


def _from_npz(path: Path) -> tuple[list[str], OwnSplit, OwnSplit | None]:
    splits = []
    for split in ("train", "test") if has_splits(path) else ("",):
        images, labels = open_npz(path, split)
        if labels is None or not len(labels) or (labels != labels.long()).any() or labels.min() < 0:
            raise InputError(f"{path} has no labels that are class indices; save whole numbers from 0 as labels.")
        splits.append(OwnSplit(images, torch.arange(len(images)), labels.long()))
    count = max(int(split.labels.max()) for split in splits) + 1
    classes = class_names_in(path)
    if count > (len(classes) if classes else sum(len(split.labels) for split in splits)):
        raise InputError(f"{path} has labels up to {count - 1}, but fewer classes; number the classes from 0.")
    return classes or [str(label) for label in range(count)], splits[0], splits[1] if len(splits) > 1 else None


def _split_folders(path: Path) -> list[Path]:
    """The folder that trains, and the one that tests if there is one. A class may be called "train" too."""
    inside = {each.name.lower(): each for each in path.iterdir() if each.is_dir()}
    if "train" not in inside or not any(each.is_dir() for each in inside["train"].glob("[!._]*")):
        return [path]
    return [inside["train"], *[inside[name] for name in TEST_FOLDERS if name in inside][:1]]


def _from_folder(
    path: Path, side: int | None, channels: int | None, resize: Resize | None
) -> tuple[list[str], OwnSplit, OwnSplit | None]:
    files: list[list[Path]] = []
    names: list[list[str]] = []
    for folder in _split_folders(path):
        found, folders, _ = find_images(folder)
        if folders is None:
            raise InputError(f"{folder} has no class folders; put its images into one folder for each class.")
        files.append(found)
        names.append([unicodedata.normalize("NFC", name) for name in folders])
    classes = sorted({name for split in names for name in split})
    if all(name.isdecimal() for name in classes):
        classes.sort(key=int)
    indices = {name: index for index, name in enumerate(classes)}

    sources = [ImageFiles.of(files[0], side, resize)]
    sources += [ImageFiles.of(found, side or min(sources[0].size), resize) for found in files[1:]]  # checks the headers
    channels = channels or (1 if _are_grey(files[0]) else 3)
    splits = []
    for source, split in zip(sources, names, strict=True):
        labels = torch.tensor([indices[name] for name in split])
        splits.append(
            OwnSplit(replace(source, size=sources[0].size, channels=channels), torch.arange(len(labels)), labels)
        )
    return classes, splits[0], splits[1] if len(splits) > 1 else None


def _are_grey(files: Sequence[Path]) -> bool:
    for file in files:
        with Image.open(file) as image:
            if image.mode == "P" or Image.getmodebase(image.mode) != "L":
                return False
    return True
