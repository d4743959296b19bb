"""The networks that a profile can name, and making them fit a data set."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from advlib._engine.inference import logits
from advlib._engine.outputs import WithFeatures, call_for_features, call_for_logits
from advlib._engine.user_code import anchored, load_function, name_of
from advlib.errors import InputError, unknown
from advlib.models import ARCHITECTURES, build_model
from advlib.models.class_names import match_classes
from advlib.models.loading import Loaded, from_factory, load_model
from advlib.models.published import PUBLISHED, PublishedResNet

Design = str | Callable[..., Any]  # an architecture's name, a hub model's name, or a factory
FAR_BETTER = 0.3  # in accuracy, for another order of the classes


class ModelName(NamedTuple):
    """`design@weights`, where the design is a name or `file.py:factory`."""

    design: str
    weights: Path | None

    @classmethod
    def parse(cls, text: str) -> "ModelName":
        match = re.fullmatch(r"(.+?:\w+|[^@]+)(?:@(.+))?", text)
        if not match or Path(text).is_dir():
            return cls(text, None)
        return cls(match[1], Path(match[2]).expanduser() if match[2] else None)

    @property
    def is_factory(self) -> bool:
        return bool(re.search(r".:\w+$", self.design))

    @property
    def is_trained(self) -> bool:
        return bool(self.weights) or not (self.is_factory or self.design in ARCHITECTURES)

    @property
    def is_on_a_hub(self) -> bool:
        return not self.is_factory and is_on_a_hub(self.design)

    @property
    def short(self) -> str:
        return self.design.rpartition(":")[2] if self.is_factory else Path(self.design).name

    def anchored(self, folder: Path) -> str:
        """As text that means the same from anywhere, if its paths start at `folder`."""
        design = self.design
        if self.is_factory:
            design = anchored(design, folder)
        elif design not in ARCHITECTURES and (folder / design / "config.json").is_file():
            design = str((folder / design).absolute())
        return f"{design}@{(folder / self.weights).absolute()}" if self.weights else design

    def loaded_design(self) -> Design:
        """Everything that can be checked without building the network is checked here."""
        if self.weights and not self.weights.is_file():
            raise InputError(f"There is no weights file {self.weights}; check the path.")
        if self.is_factory:
            return load_function(self.design)
        if self.design.endswith(".py"):
            raise InputError(f"{self.design} is a file; name the network as file.py:factory.")
        if self.design.startswith("published/") and self.design not in PUBLISHED:
            raise unknown("network", self.design, PUBLISHED)
        if "/" not in Path(self.design).as_posix() and self.design not in ARCHITECTURES:
            raise unknown("architecture", self.design, ARCHITECTURES)
        return self.design


def short_names(texts: Sequence[str]) -> list[str]:
    """What tables call the networks: their designs' names, with their weights' where that is needed."""
    parsed = [ModelName.parse(text) for text in texts]
    names = [each.short for each in parsed]
    for parts in (1, 2, 3):  # of the path that tells two of one design apart
        names = [
            f"{each.short}@{'/'.join((each.weights or Path(each.design)).with_suffix('').parts[-parts:])}"
            if names.count(name) > 1
            else name
            for each, name in zip(parsed, names, strict=True)
        ]
    return names


def is_on_a_hub(design: Design) -> bool:
    """Or saved from one, in a folder."""
    return isinstance(design, str) and design not in ARCHITECTURES and design not in PUBLISHED


def design_name(design: Design) -> str:
    return Path(design).name if isinstance(design, str) else name_of(design)


def build_design(design: Design, channels: int, classes: int) -> Loaded:
    """A hub model comes with its weights. All others are untrained, and use torch's global generator."""
    if not isinstance(design, str):
        return from_factory(design, channels=channels, classes=classes)
    if design in ARCHITECTURES:
        return Loaded(build_model(design, channels=channels, classes=classes, device="cpu"))
    return Loaded(PublishedResNet(design)) if design in PUBLISHED else load_model(design)


def replace_head(model: nn.Module, classes: int) -> None:
    """A fresh last linear layer, for a pretrained network that is to learn other classes."""
    heads = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    if not heads:
        raise InputError("The pretrained network has no linear head to replace; wrap it in a factory of your own.")
    name, head = heads[-1]
    model.set_submodule(name, nn.Linear(head.in_features, classes))


def check_side(loaded: Loaded, name: str, images: Tensor) -> None:
    if loaded.side and images.shape[2:] != (loaded.side, loaded.side):
        size = "×".join(map(str, images.shape[2:]))
        raise InputError(
            f"{name} takes images of {loaded.side} a side, not {size}; give a folder of images, and no image_size."
        )


def class_order(loaded: Loaded, name: str, images: Tensor, labels: Tensor, classes: Sequence[str]) -> list[int]:
    """Which of a trained network's outputs stands for each of the data set's `classes`."""
    check_side(loaded, name, images)
    outputs = logits(loaded.model, images)
    order = list(range(outputs.shape[1]))
    if loaded.class_names and (len(order) != len(classes) or not all(each.isdecimal() for each in classes)):
        try:
            order = list(match_classes(classes, loaded.class_names, len(order)).values())
        except InputError as error:
            cause = str(error).partition(";")[0]
            raise InputError(f"For {name}: {cause}; name the data's classes as its class_names does.") from None
    if len(order) != len(classes):
        raise InputError(f"{name} has {len(order)} classes, but the data has {len(classes)}; check both.")
    if _another_order_fits(outputs[:, order].argmax(1).cpu(), labels.cpu(), len(classes)):
        raise InputError(
            f"{name} answers in another order of classes than the data's ({', '.join(classes[:3])}, …); "
            "give the network a class_names attribute that lists them in its own order."
        )
    return order


def _another_order_fits(predictions: Tensor, labels: Tensor, classes: int) -> bool:
    """The best order is found on half of the images and scored on the others, so that chance cannot make it win."""
    counts = torch.bincount(predictions[::2] * classes + labels[::2], minlength=classes**2).view(classes, classes)
    meaning = torch.from_numpy(linear_sum_assignment(counts.numpy(), maximize=True)[1])
    predictions, labels = predictions[1::2], labels[1::2]
    gain = (meaning[predictions] == labels).double().mean() - (predictions == labels).double().mean()
    return len(labels) >= 10 and bool(gain > FAR_BETTER)


class Reordered(WithFeatures):
    """A `model` with only the outputs in `order`."""

    def __init__(self, model: nn.Module, order: list[int]) -> None:
        super().__init__()
        self.model, self.order = model, order

    def forward(self, images: Tensor) -> Tensor:
        return call_for_logits(self.model, images)[:, self.order]

    def features(self, images: Tensor) -> Tensor:
        return call_for_features(self.model, images)
