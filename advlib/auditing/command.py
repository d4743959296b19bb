"""`advlib audit`: from names and paths to a saved report."""

from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from advlib._engine.devices import pick_device
from advlib.auditing.measure import audit
from advlib.auditing.reading import read_images
from advlib.auditing.results import check_free
from advlib.auditing.search import ImageSource
from advlib.errors import InputError
from advlib.experiments.project import numbered
from advlib.models.loading import Loaded, load_model
from advlib.settings import Count, Natural, NonNegative, Settings


class Numbers(Settings):
    eps: NonNegative | None
    attackable: NonNegative | None
    robust: NonNegative | None
    limit: Count | None
    size: Count | None
    batch_size: Count | None
    seed: Natural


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
    read = partial(read_images, loaded=loaded, classes_file=arguments.classes, labelled=not arguments.no_labels)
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
