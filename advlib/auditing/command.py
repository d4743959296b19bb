"""`advlib audit`: from names and paths to a saved report."""

import os
from argparse import Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from scipy.stats import binomtest
from torch import Tensor, nn

from advlib._engine.devices import pick_device
from advlib._engine.inference import logits
from advlib._engine.seeds import seeded_order
from advlib.auditing.measure import audit
from advlib.auditing.results import check_free
from advlib.auditing.search import ImageSource
from advlib.data import DATASETS, as_floats, read_split
from advlib.data.arrays import class_names_in, has_splits, open_npz
from advlib.data.image_files import ImageFiles, find_images
from advlib.data.text_files import read_labels
from advlib.errors import InputError
from advlib.experiments.project import numbered
from advlib.models.class_names import match_classes, read_class_names, short_name
from advlib.models.loading import Loaded, load_model
from advlib.settings import Count, Natural, NonNegative, Settings

ORDER_SAMPLE = 100  # images on which two orders of numbered folders are compared


class Numbers(Settings):
    eps: NonNegative | None
    attackable: NonNegative | None
    robust: NonNegative | None
    limit: Count | None
    size: Count | None
    batch_size: Count | None
    seed: Natural


class Dataset(NamedTuple):
    images: ImageSource
    labels: Tensor | None
    names: list[str] | None
    class_names: list[str] | None
    notes: list[str]


def run(arguments: Namespace) -> None:
    numbers = Numbers.parse({name: getattr(arguments, name) for name in Numbers.model_fields})
    device = pick_device(arguments.device)
    out = arguments.out or next(folder for folder in numbered(Path("audit")) if not folder.exists())
    out = out.expanduser()
    check_free(out)
    loaded = load_model(arguments.model, arguments.weights)
    loaded.model.to(device)
    if numbers.size and numbers.size != loaded.side:
        loaded = loaded._replace(side=numbers.size, resize=None)
    if arguments.labels and arguments.no_labels:
        raise InputError("--labels and --no-labels contradict each other; give one of them.")
    siblings = [_another(name, arguments.model, loaded) for name in arguments.sibling]
    compared = [_another(name, arguments.model, loaded) for name in arguments.compare]
    read = partial(_read, loaded=loaded, classes_file=arguments.classes, labelled=not arguments.no_labels)
    data = read(arguments.data, limit=numbers.limit, seed=numbers.seed, labels_file=arguments.labels)
    reference: ImageSource | tuple[ImageSource, Tensor] | None = None
    if arguments.reference:
        clean = read(arguments.reference, limit=None, seed=numbers.seed)
        reference = clean.images if clean.labels is None else (clean.images, clean.labels)
    out.mkdir(parents=True, exist_ok=True)  # a bad folder fails now, not after the work

    model: Any = loaded.model
    ensemble: Any = [sibling.model.to(device) for sibling in siblings] or None
    if compared:
        names = _titles([arguments.weights or arguments.model, *arguments.compare])
        model = {name: each.model.to(device) for name, each in zip(names, (loaded, *compared), strict=True)}
        ensemble = ensemble and {names[0]: ensemble}
    report = audit(
        model,
        data.images,
        data.labels,
        ensemble=ensemble,
        reference=reference,
        norm=arguments.norm,
        quantiles=arguments.quantiles,
        export=out / "adversarial" if arguments.export else None,
        class_names=data.class_names,
        image_names=data.names,
        **numbers.model_dump(exclude={"limit", "size"}),
    )
    weights = f" with {Path(arguments.weights).name}" if arguments.weights else ""
    report.notes += [f"Model: {Path(arguments.model).name}{weights}. Data: {Path(arguments.data).name}.", *data.notes]
    report.notes += [note for each in (loaded, *siblings, *compared) for note in each.notes]
    page = report.save(out)
    print(report, f"Report: {page.resolve()}", sep="\n")


def _titles(sources: list[str]) -> list[str]:
    """Short names, with their folders if that is what tells them apart."""
    if len(set(sources)) < len(sources):
        raise InputError("--compare names one model twice; give each once.")
    short = [Path(source).name for source in sources]
    return short if len(set(short)) == len(short) else sources


def _another(name: str, audited_name: str, audited: Loaded) -> Loaded:
    """A weights file for the audited architecture, another model, or MODEL@WEIGHTS."""
    if Path(name).is_file() or (
        Path(name).suffix in (".pt", ".pth", ".ckpt", ".bin", ".safetensors") and "@" not in name
    ):
        return load_model(audited_name, name)
    model, _, weights = name.partition("@")
    sibling = load_model(model, weights or None)
    ours, theirs = audited.class_names or [], sibling.class_names or []
    if ours != theirs and sorted(ours) == sorted(theirs):
        raise InputError(
            f"{name} has the model's classes in another order; pass one that was trained on the same task."
        )
    if sibling.resize:
        note = f"{Path(model).name} sees the audited model's images, without its own resizing and crop."
        sibling = sibling._replace(notes=(*sibling.notes, note))
    return sibling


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


def _read(
    source: str,
    loaded: Loaded,
    classes_file: Path | None,
    labelled: bool,
    limit: int | None,
    seed: int,
    labels_file: Path | None = None,
) -> Dataset:
    """A named set's test split, a folder or an .npz file. With a limit, a seeded sample of it."""

    def sample(count: int) -> Tensor:
        return seeded_order(count, seed)[:limit].sort().values

    path, notes = Path(source).expanduser(), []
    images: ImageSource
    texts = labels = own_classes = folders = None
    if (source in DATASETS or not path.is_dir()) and _takes_one_size(loaded):
        loaded = loaded._replace(side=None)  # --size would not help, and the model's own error names what does
    if source not in DATASETS and path.is_dir():
        files, folders, skipped = find_images(path, by_class=not labels_file)
        if labels_file:
            listed = read_labels(labels_file, [_printable(file.relative_to(path)) for file in files])
            notes.append(
                f"Images that {labels_file.name} does not list, and so were left out: {len(files) - len(listed)}."
            )
            files, folders = [files[row] for row in sorted(listed)], [listed[row] for row in sorted(listed)]
        rows = sample(len(files)).tolist()
        images = ImageFiles.of([files[row] for row in rows], loaded.side, loaded.resize)
        grey = replace(images, channels=1)
        images = grey if not _takes(loaded.model, images) and _takes(loaded.model, grey) else images
        names = [_printable(files[row].relative_to(path)) for row in rows]
        if folders:
            texts = [folders[row] for row in rows]
        resizing = "Any image of another size was scaled and centre-cropped."
        if loaded.resize:
            resizing = "Images were resized and cropped by the model's own preprocessing."
        notes.append(f"{resizing} Other files passed over: {skipped}.")
    elif labels_file:
        raise InputError(f"--labels goes with a folder of image files, and {source} is none; leave it out.")
    else:
        if source in DATASETS:
            pixels, labels, own_classes = read_split(source, "test")
            chosen = sample(len(pixels))
            pixels = pixels[chosen]
        elif path.is_file():
            array, labels = open_npz(path, "test" if has_splits(path) else "", labelled)
            own_classes, chosen = class_names_in(path), sample(len(array))
            pixels = array.read(chosen)
        else:
            raise InputError(
                f"There is no data at {source}; give a folder, an .npz file, or one of {', '.join(DATASETS)}."
            )
        labels = None if labels is None else labels[chosen]
        images, names = as_floats(pixels, torch.device("cpu")), [f"row {row}" for row in chosen.tolist()]
        if loaded.side and images.shape[2:] != (loaded.side,) * 2:
            height, width = images.shape[2:]
            raise InputError(
                f"{source} has images of {height}×{width}, not {loaded.side} a side, and only image files are resized; "
                f"resize them, or pass --size {width}."
            )

    classes, class_names = logits(loaded.model, images[:1]).shape[1], loaded.class_names
    if classes_file:
        class_names = read_class_names(classes_file, classes)
    if class_names and len(class_names) != classes:
        raise InputError(f"There are {len(class_names)} class names for a model of {classes} classes; give one each.")
    if own_classes and labels is not None and labelled:
        if class_names:
            texts = [own_classes[label] for label in labels]
        elif len(own_classes) != classes:
            raise InputError(f"The model has {classes} classes and {source} has {len(own_classes)}; pass --no-labels.")
    if texts and labelled:
        indices = match_classes(sorted(set(texts)), class_names, classes)
        labels = torch.tensor([indices[text] for text in texts])
        by_index = all(map(str.isdecimal, folders or [])) and not any(map(str.isdecimal, class_names or []))
        if folders and by_index and isinstance(images, ImageFiles):
            _check_folder_order(loaded.model, images, files, folders)
    shown = [short_name(name) for name in class_names] if class_names else own_classes if labelled else None
    return Dataset(images, labels if labelled else None, names, shown, notes)
