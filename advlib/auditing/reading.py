"""The images that `advlib audit` is pointed at, with their labels in the model's numbering."""

import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from scipy.stats import binomtest
from torch import Tensor, nn

from advlib._engine.inference import logits
from advlib._engine.seeds import seeded_order
from advlib.auditing.search import ImageSource
from advlib.data import DATASETS, as_floats, read_split
from advlib.data.arrays import class_names_in, has_splits, open_npz
from advlib.data.image_files import ImageFiles, find_images
from advlib.data.text_files import read_labels
from advlib.errors import InputError
from advlib.models.class_names import match_classes, read_class_names, short_name
from advlib.models.loading import Loaded

ORDER_SAMPLE = 100  # images on which two orders of numbered folders are compared


class Dataset(NamedTuple):
    images: ImageSource
    labels: Tensor | None
    names: list[str] | None
    class_names: list[str] | None
    notes: list[str]


def _printable(path: Path) -> str:
    return os.fsencode(path.as_posix()).decode(errors="replace")


def _takes(model: nn.Module, images: ImageSource) -> bool:
    try:
        logits(model, images[:1])
    except InputError:
        return False
    return True


def _check_folder_order(model: nn.Module, images: ImageFiles, files: list[Path], folders: list[str]) -> None:
    """Numbered folders are read as class indices, but torchvision's ImageFolder sorts them as text: 0, 1, 10, 11, 2."""
    as_text = {name: index for index, name in enumerate(sorted(set(folders)))}
    disputed = [row for row in seeded_order(len(files), 0).tolist() if as_text[folders[row]] != int(folders[row])]
    as_number_hits = as_text_hits = 0
    for row in disputed[:ORDER_SAMPLE]:
        prediction = int(logits(model, replace(images, paths=[files[row]])[:]).argmax())
        as_number_hits += prediction == int(folders[row])
        as_text_hits += prediction == as_text[folders[row]]
    if as_text_hits > 2 * as_number_hits and binomtest(as_text_hits, as_text_hits + as_number_hits).pvalue < 0.01:
        raise InputError(
            f"The model fits the folders sorted as text ({', '.join(list(as_text)[:4])}, …) on {as_text_hits} images, "
            f"and their numbers on {as_number_hits}; list the folders' names in the model's order with --classes FILE."
        )


def _takes_one_size(loaded: Loaded) -> bool:
    if not loaded.resize or not loaded.side:
        return False
    return not _takes(loaded.model, torch.zeros(1, len(loaded.resize.order), loaded.side + 32, loaded.side + 32))


def _sample(count: int, limit: int | None, seed: int) -> Tensor:
    return seeded_order(count, seed)[:limit].sort().values


def read_images(
    source: str,
    loaded: Loaded,
    classes_file: Path | None,
    labelled: bool,
    limit: int | None,
    seed: int,
    labels_file: Path | None = None,
) -> Dataset:
    """A named set's test split, a folder or an .npz file. With a limit, a seeded sample of it."""
    path = Path(source).expanduser()
    if source not in DATASETS and path.is_dir():
        return _from_folder(path, loaded, classes_file, labelled, limit, seed, labels_file)
    if labels_file:
        raise InputError(f"--labels goes with a folder of image files, and {source} is none; leave it out.")
    return _from_arrays(source, loaded, classes_file, labelled, limit, seed)


def _from_folder(
    path: Path,
    loaded: Loaded,
    classes_file: Path | None,
    labelled: bool,
    limit: int | None,
    seed: int,
    labels_file: Path | None,
) -> Dataset:
    files, folders, skipped = find_images(path, by_class=not labels_file)
    notes = []
    if labels_file:
        listed = read_labels(labels_file, [_printable(file.relative_to(path)) for file in files])
        notes.append(f"Images that {labels_file.name} does not list, and so were left out: {len(files) - len(listed)}.")
        files, folders = [files[row] for row in sorted(listed)], [listed[row] for row in sorted(listed)]
    resizing = "Any image of another size was scaled and centre-cropped."
    if loaded.resize:
        resizing = "Images were resized and cropped by the model's own preprocessing."
    notes.append(f"{resizing} Other files passed over: {skipped}.")

    rows = _sample(len(files), limit, seed).tolist()
    images = ImageFiles.of([files[row] for row in rows], loaded.side, loaded.resize)
    grey = replace(images, channels=1)
    if not _takes(loaded.model, images) and _takes(loaded.model, grey):
        images = grey

    classes, class_names = _classes(loaded, images, classes_file)
    labels = None
    if folders and labelled:
        labels = _as_labels([folders[row] for row in rows], class_names, classes)
        if all(map(str.isdecimal, folders)) and not any(map(str.isdecimal, class_names or [])):
            _check_folder_order(loaded.model, images, files, folders)
    names = [_printable(files[row].relative_to(path)) for row in rows]
    return Dataset(images, labels, names, _shown(class_names), notes)


def _from_arrays(
    source: str, loaded: Loaded, classes_file: Path | None, labelled: bool, limit: int | None, seed: int
) -> Dataset:
    path = Path(source).expanduser()
    labels: Tensor | None
    own_classes: list[str] | None
    if source in DATASETS:
        pixels, labels, own_classes = read_split(source, "test")
        rows = _sample(len(pixels), limit, seed)
        pixels = pixels[rows]
    elif path.is_file():
        array, labels = open_npz(path, "test" if has_splits(path) else "", labelled)
        own_classes, rows = class_names_in(path), _sample(len(array), limit, seed)
        pixels = array.read(rows)
    else:
        raise InputError(f"There is no data at {source}; give a folder, an .npz file, or one of {', '.join(DATASETS)}.")
    images, names = as_floats(pixels, torch.device("cpu")), [f"row {row}" for row in rows.tolist()]
    height, width = images.shape[2:]
    # If the model takes one size only, --size would not help, and its own error names what does.
    if loaded.side and (height, width) != (loaded.side, loaded.side) and not _takes_one_size(loaded):
        raise InputError(
            f"{source} has images of {height}×{width}, not {loaded.side} a side, and only image files are resized; "
            f"resize them, or pass --size {width}."
        )

    classes, class_names = _classes(loaded, images, classes_file)
    if not labelled:
        return Dataset(images, None, names, _shown(class_names), [])
    labels = None if labels is None else labels[rows]
    if own_classes and labels is not None:
        if class_names:
            labels = _as_labels([own_classes[label] for label in labels], class_names, classes)
        elif len(own_classes) != classes:
            raise InputError(f"The model has {classes} classes and {source} has {len(own_classes)}; pass --no-labels.")
    return Dataset(images, labels, names, _shown(class_names) or own_classes, [])


def _classes(loaded: Loaded, images: ImageSource, classes_file: Path | None) -> tuple[int, list[str] | None]:
    """How many the model has, and their names if it or the file gives them."""
    count = logits(loaded.model, images[:1]).shape[1]
    names = read_class_names(classes_file, count) if classes_file else loaded.class_names
    if names and len(names) != count:
        raise InputError(f"There are {len(names)} class names for a model of {count} classes; give one each.")
    return count, names


def _as_labels(texts: list[str], class_names: list[str] | None, classes: int) -> Tensor:
    indices = match_classes(sorted(set(texts)), class_names, classes)
    return torch.tensor([indices[text] for text in texts])


def _shown(class_names: list[str] | None) -> list[str] | None:
    return [short_name(name) for name in class_names] if class_names else None
