"""Jobs for the user's own images, networks and attacks."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from advlib._engine.inference import logits
from advlib._engine.seeds import seeded
from advlib._engine.user_code import name_of
from advlib.attacks.descent import length
from advlib.attacks.foreign import foreign_images
from advlib.data.own import OwnDataset, open_dataset
from advlib.errors import InputError
from advlib.experiments.jobs.common import Data, Network, Table
from advlib.experiments.jobs.costs import TRIFLE, Shape
from advlib.experiments.jobs.images import Part, rows_of, split_of
from advlib.experiments.jobs.networks import Fit
from advlib.models.loading import Loaded, load_model
from advlib.models.own import (
    Design,
    Reordered,
    build_design,
    check_side,
    class_order,
    design_name,
    is_on_a_hub,
    replace_head,
)
from advlib.models.published import PUBLISHED, checkpoint_of
from advlib.models.weights import load_weights
from advlib.settings import Count
from advlib.store import Choice, Cost, Job, Result, Work
from advlib.store.entries import file_digest
from advlib.store.syntax import digest

CHECKED_IMAGES = 400  # on which a trained network's order of classes is checked


def open_for(path: Path, side: int | None, channels: int | None, hub_model: str | None) -> OwnDataset:
    resize = load_model(hub_model).resize if hub_model else None
    return open_dataset(path, side, len(resize.order) if resize else channels, resize)


def content_digest(dataset: OwnDataset, split: str) -> str:
    """Of one split alone, so that new test images do not train the networks again."""
    own = getattr(dataset, split)
    return digest([dataset.classes, own.image_shape, own.labels.tolist(), [file_digest(file) for file in own.files]])


@dataclass(frozen=True)
class OwnImages(Data):
    """As `Images`, with a `part` and a `limit`, from the folder or .npz file at `path`. `setup.images` makes it.

    Image files are converted to `side` and `channels`, or as the hub model `resized_for` would have them.
    `content` is a digest of that split's images and labels, and `whole` is its size.
    """

    path: Path
    part: Part
    limit: Count | None
    side: int | None
    channels: int | None
    resized_for: str | None
    content: str
    whole: Shape
    runs_first: ClassVar[bool] = True

    def compute(self, work: Work) -> Result:
        dataset, split = open_for(self.path, self.side, self.channels, self.resized_for), split_of(self.part)
        if content_digest(dataset, split) != self.content:
            raise InputError(
                f"The images in {self.path} have changed since the jobs were made; run the jobs cell again."
            )
        own = getattr(dataset, split)
        rows = rows_of(self.part, len(own.labels), self.limit)
        return {"images": own.read(rows), "labels": own.labels[rows], "classes": dataset.classes}

    def key_fields(self) -> dict[str, Any]:
        return {
            "content": self.content,
            "part": self.part,
            "limit": self.limit,
            "resized_for": _design_for_key(self.resized_for),
        }

    def in_words(self) -> str:
        return f"{self.limit or 'all'} {self.path.stem} {self.part} images"

    def estimate_shape(self) -> Shape:
        return self.whole._replace(images=len(rows_of(self.part, self.whole.images, self.limit)))

    def estimate_cost(self, device: torch.device) -> Cost:
        shape = self.estimate_shape()
        return Cost(3e-4 * shape.images + 2e-8 * shape.values, shape.values)


def _design_for_key(design: Design | None) -> Any:
    """A model that is saved in a folder counts by the folder's content."""
    return Path(design) if isinstance(design, str) and Path(design).is_absolute() else design


@dataclass(frozen=True)
class FitOwn(Fit):
    """As `Fit`, from `data`, `recipe` and `seed`, where the `architecture` is a factory or a hub model's name.

    A factory gets channels= and classes= if it takes them. A hub model starts from its weights, with a new head;
    `pretrained` has no effect.
    """

    architecture: Design  # type: ignore[assignment]

    def __post_init__(self) -> None:
        Job.__post_init__(self)

    def build(self, channels: int, classes: int, device: torch.device) -> nn.Module:
        with seeded(self.seed):
            model = build_design(self.architecture, channels, classes).model
            if isinstance(self.architecture, str):
                replace_head(model, classes)
        return model.to(device)

    def rehearse(self, device: torch.device, done: set[Any]) -> None:
        shape = self.data.estimate_shape()
        if shape and isinstance(self.architecture, str) and self.architecture not in done:
            done.add(self.architecture)
            check_side(build_design(self.architecture, shape.image[0], shape.classes), self.name, shape.example()[0])
        super().rehearse(device, done)

    @property
    def name(self) -> str:
        return design_name(self.architecture)

    def key_fields(self) -> dict[str, Any]:
        return super().key_fields() | {"architecture": _design_for_key(self.architecture)}

    def key_choices(self) -> list[Choice]:
        return []


@dataclass(frozen=True)
class Given(Network):
    """A network that is already trained: a `design` with its `weights`, or a hub model or published one by name.

    Its classes are matched to those of `data`, by name if it has `class_names`. The store keeps its weights.
    """

    design: Design
    weights: Path | None
    data: Data
    runs_first: ClassVar[bool] = True

    def _trained(self, channels: int, classes: int) -> Loaded:
        with seeded(0):
            loaded = build_design(self.design, channels, classes)
        if self.weights:
            load_weights(
                loaded.model.get_submodule("model") if is_on_a_hub(self.design) else loaded.model, self.weights
            )
        elif isinstance(self.design, str) and self.design in PUBLISHED:
            load_weights(loaded.model, checkpoint_of(self.design))
        return loaded

    def compute(self, work: Work) -> Result:
        images, labels, classes = work.get(self.data)
        shape = {"channels": images.shape[1], "classes": len(classes)}
        loaded = self._trained(**shape)
        loaded.model.to(work.device)
        order = class_order(loaded, self.in_words(), images[:CHECKED_IMAGES], labels[:CHECKED_IMAGES], classes)
        is_as_it_is = order == list(range(logits(loaded.model, images[:1]).shape[1]))
        return {**loaded.model.state_dict(), ".shape": shape, ".order": None if is_as_it_is else order}

    def open(self, result: Result, work: Work) -> nn.Module:
        with seeded(0):
            model = build_design(self.design, **result[".shape"]).model
        model.load_state_dict({name: weight for name, weight in result.items() if not name.startswith(".")})
        if result[".order"]:
            model = Reordered(model, result[".order"])
        return model.to(work.device).eval()

    def stand_in(self, shape: Shape, device: torch.device) -> nn.Module:
        with seeded(0):
            return build_design(self.design, shape.image[0], shape.classes).model.to(device).eval()

    def design_key(self) -> Any:
        return self.design

    def key_fields(self) -> dict[str, Any]:
        return super().key_fields() | {"design": _design_for_key(self.design)}

    def in_words(self) -> str:
        return f"{design_name(self.design)} with {self.weights.name}" if self.weights else design_name(self.design)

    def estimate_cost(self, device: torch.device) -> Cost:
        return TRIFLE._replace(bytes=self.weights.stat().st_size) if self.weights else TRIFLE


@dataclass(frozen=True)
class OwnDistances(Table):
    """As `Distances` for a `model` and `data`, by a `function` that is called like `advlib.fmn`.

    It may return just the images. Their range is checked, their success is judged afresh, and their size is measured
    in the norm that its `norm` keyword defaults to, or else in L∞.
    """

    model: Network
    data: Data
    function: Callable[..., Any]

    def _distances(self, model: nn.Module, images: torch.Tensor, seed: int) -> torch.Tensor:
        keyword = inspect.signature(self.function).parameters.get("norm")
        norm = keyword.default if keyword and keyword.default in ("l0", "l1", "l2") else "linf"
        before = logits(model, images).argmax(1)
        found = foreign_images(self.function, model, images, before, norm=norm, seed=seed)
        return length(found - images, norm).where(logits(model, found).argmax(1) != before, torch.inf)

    def compute(self, work: Work) -> Result:
        model, images = work.get(self.model), work.get(self.data).images
        return work.in_chunks(len(images), lambda span: {"distance": self._distances(model, images[span], span.start)})

    def rehearse(self, device: torch.device, done: set[Any]) -> None:
        shape = self.data.estimate_shape()
        model = self.model.stand_in(shape, device) if shape and self.function not in done else None
        if shape and model:
            done.add(self.function)
            self._distances(model, shape.example()[0].to(device), seed=0)

    def in_words(self) -> str:
        return f"{name_of(self.function)} distances of {self.data.in_words()} for {self.model.in_words()}"
