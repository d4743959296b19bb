"""Images and trained networks, which both papers start from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import nn

from advlib._engine.inference import logits
from advlib._engine.seeds import seeded, seeded_order
from advlib._engine.user_code import name_of
from advlib.data import SOURCES, Split, as_floats, check_dataset, locate, mended_names, read_split
from advlib.errors import InputError, unknown
from advlib.experiments.jobs.costs import FORWARD, GRADIENT, SIZES, TRIFLE, Shape, training_step
from advlib.models import ARCHITECTURES, build_model
from advlib.models.full_size import load_imagenet_weights
from advlib.settings import Count
from advlib.store import Choice, Cost, Job, Result, Work
from advlib.training import Recipe, run_epochs, train

Part = Literal["train", "train from the end", "fit", "validation", "test", "first half", "second half"]
_TIMED: dict[Any, Cost | None] = {}  # each design is timed once


class Table(Job):
    """The base of jobs that open as a DataFrame. `compute` returns columns with one value per image."""

    def open(self, result: Result, work: Work) -> pd.DataFrame:
        columns = {name: np.asarray(column) for name, column in result.items()}
        if len({column.shape for column in columns.values()}) > 1 or any(each.ndim != 1 for each in columns.values()):
            shapes = ", ".join(f"{name} {column.shape}" for name, column in columns.items())
            raise InputError(f"{type(self).__name__} returned {shapes}; give each column one value per image.")
        return pd.DataFrame(columns).rename_axis("image")


class Data(Job):
    """The base of jobs that open as a `Split`. `compute` returns "images", "labels" and the names of the "classes"."""

    def open(self, result: Result, work: Work) -> Split:
        for name in Split._fields:
            if name not in result:
                raise InputError(f"{type(self).__name__} returned no {name!r}; return images, labels and classes.")
        return Split(as_floats(result["images"], work.device), result["labels"].to(work.device), result["classes"])

    def estimate_shape(self) -> Shape | None:
        """How many images there will be, and how large, if that is known beforehand."""
        return None


class Network(Job):
    """The base of jobs that open as a model, from images in [0, 1] to logits."""

    def open(self, result: Result, work: Work) -> nn.Module:
        raise InputError(f"{type(self).__name__} has no open(self, result, work); write one that returns the model.")

    def stand_in(self, shape: Shape, device: torch.device) -> nn.Module | None:
        """An untrained model of the same design for images of this `shape`, if one can be made at once."""
        return None

    def design_key(self) -> Any:
        """What networks of one design, and so of one speed, have in common."""
        return type(self)

    def timed_batch_size(self) -> int:
        """The largest batch on which it may be timed."""
        return 32

    def estimate_step(self, shape: Shape, device: torch.device) -> Cost | None:
        """The time that training takes on one image of this `shape`, and the size of the weights, if known."""
        key = self.design_key(), shape.image, device, self.timed_batch_size()
        if key not in _TIMED:
            model = self.stand_in(shape, device)
            _TIMED[key] = training_step(model, shape, device, self.timed_batch_size()) if model else None
            del model
            if device.type != "cpu":  # the workers and the notebooks need that memory
                torch.get_device_module(device).empty_cache()
        return _TIMED[key]


def split_of(part: str) -> str:
    return "test" if part in ("test", "first half", "second half") else "train"


def rows_of(part: str, count: int, limit: int | None) -> torch.Tensor:
    """Which of a split's `count` images make up a `part`, in a fixed random order."""
    order, fifth, half = seeded_order(count, 0), count // 5, count // 2
    parts = {"fit": order[fifth:], "validation": order[:fifth], "first half": order[:half], "second half": order[half:]}
    parts["train from the end"] = order.flip(0)
    return parts.get(part, order)[:limit]


def passes(model: Network, data: Data, steps: float, device: torch.device, keeps_images: bool = False) -> Cost | None:
    """The cost of work that takes as long per image as so many training `steps`."""
    shape = data.estimate_shape()
    step = model.estimate_step(shape, device) if shape else None
    if shape is None or step is None:
        return None
    return Cost(shape.images * steps * step.seconds, 4 * shape.values if keeps_images else 50 * shape.images)


@dataclass(frozen=True)
class Images(Data):
    """The first `limit` images of a `part` of a `dataset`, in a fixed random order.

    "fit" and "validation" split the training set 80 to 20, and "first half" and "second half" split the test set.
    "train from the end" has the reverse order, so it starts with the images that a limit on "train" leaves out.
    """

    dataset: str
    part: Part
    limit: Count | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_dataset(self.dataset)

    def compute(self, work: Work) -> Result:
        images, labels, classes = read_split(self.dataset, split_of(self.part))
        rows = rows_of(self.part, len(images), self.limit)
        return {"images": images[rows], "labels": labels[rows], "classes": classes}

    def open(self, result: Result, work: Work) -> Split:
        return super().open(result, work)._replace(classes=mended_names(self.dataset, result["classes"]))

    def files(self) -> list[Path]:
        return locate(self.dataset, split_of(self.part))

    def key_choices(self) -> list[Choice]:
        return [Choice(SOURCES, self.dataset)]

    def in_words(self) -> str:
        return f"{self.limit or 'all'} {self.dataset} {self.part} images"

    def estimate_shape(self) -> Shape | None:
        if self.dataset not in SIZES:
            return None
        train_count, test_count = SIZES[self.dataset]
        count = len(rows_of(self.part, train_count if split_of(self.part) == "train" else test_count, self.limit))
        if self.dataset == "digits":
            return Shape(count, (1, 16, 16), classes=10)
        return Shape(count, (3, 32, 32), SOURCES[self.dataset].classes)

    def estimate_cost(self, device: torch.device) -> Cost | None:
        shape = self.estimate_shape()
        return Cost(0.5, shape.values) if shape else None


@dataclass(frozen=True)
class Moons(Data):
    """`count` points of two half-moons in the unit square, with noise from `seed`, as images of 1×2 pixels."""

    count: Count
    seed: int

    def compute(self, work: Work) -> Result:
        from sklearn.datasets import make_moons

        points, labels = make_moons(self.count, noise=0.3, random_state=self.seed)
        scaled = (torch.from_numpy(points).float() - torch.tensor([0.5, 0.25])) / torch.tensor([4.4, 3.2]) + 0.5
        return {"images": scaled.clamp(0, 1).view(-1, 1, 1, 2), "labels": torch.tensor(labels), "classes": ["0", "1"]}

    def in_words(self) -> str:
        return f"{self.count} points of two half-moons"

    def estimate_shape(self) -> Shape:
        return Shape(self.count, (1, 1, 2), classes=2)

    def estimate_cost(self, device: torch.device) -> Cost:
        return TRIFLE


@dataclass(frozen=True)
class Fit(Network):
    """A classifier of one `architecture`, trained on `data` by `recipe` from `seed`.

    A `pretrained` DenseNet-121 starts from its ImageNet weights.
    """

    data: Data
    architecture: str
    recipe: Recipe
    seed: int
    pretrained: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.architecture not in ARCHITECTURES:
            raise unknown("architecture", self.architecture, ARCHITECTURES)
        if self.pretrained and self.architecture != "densenet121":
            raise InputError(f"There are no pretrained weights for {self.architecture}; only densenet121 has them.")

    @property
    def name(self) -> str:
        return self.architecture

    def build(self, channels: int, classes: int, device: torch.device) -> nn.Module:
        """The untrained network on `device`, from images of `channels` channels to `classes` logits."""
        return build_model(self.architecture, channels=channels, classes=classes, seed=self.seed, device=device)

    def _checked(self, images: torch.Tensor, classes: int, device: torch.device) -> nn.Module:
        model = self.build(images.shape[1], classes, device)
        with seeded(self.seed, device):  # a lazy layer draws its weights now
            outputs = logits(model, images[:2]).shape[1]
        if outputs != classes:
            raise InputError(f"{self.name} has {outputs} classes, but the data has {classes}; let it take classes=.")
        return model

    def compute(self, work: Work) -> Result:
        images, labels, classes = work.get(self.data)
        shape = {"channels": images.shape[1], "classes": len(classes)}
        model = self._checked(images, len(classes), work.device)
        if self.pretrained:
            try:
                load_imagenet_weights(model.get_submodule("body"))
            except OSError as error:
                folder = Path(torch.hub.get_dir()) / "checkpoints"
                raise InputError(f"Could not fetch DenseNet-121's weights ({error}); put them in {folder}.") from error
        work.to_the_end(lambda state: run_epochs(model, images, labels, self.recipe, self.seed, state))
        return {**model.state_dict(), "shape": shape}

    def open(self, result: Result, work: Work) -> nn.Module:
        model = self.build(**result["shape"], device=work.device)
        model.load_state_dict({name: weight for name, weight in result.items() if name != "shape"})
        return model.eval()

    def key_choices(self) -> list[Choice]:
        return [Choice(ARCHITECTURES, self.architecture)]

    def in_words(self) -> str:
        how = [f"seed {self.seed}", f"{self.recipe.epochs} epochs"]
        if self.recipe.sam_radius:
            how.append("SAM")
        if self.recipe.adversary:
            how.append("adversarial")
        if self.recipe.label_smoothing:
            how.append(f"labels smoothed by {self.recipe.label_smoothing:g}")
        if self.recipe.loss:
            how.append(name_of(self.recipe.loss))
        return f"{self.name} ({', '.join(how)} on {self.data.in_words()})"

    def stand_in(self, shape: Shape, device: torch.device) -> nn.Module:
        return self._checked(shape.example()[0], shape.classes, device).eval()

    def design_key(self) -> Any:
        return self.architecture

    def timed_batch_size(self) -> int:
        return self.recipe.batch_size

    def rehearse(self, device: torch.device, done: set[Any]) -> None:
        shape, tried = self.data.estimate_shape(), (self.architecture, self.recipe.loss)
        if shape and tried not in done:
            done.add(tried)
            model = self.stand_in(shape, device)
            if self.recipe.loss:
                train(model, *shape.example(), epochs=1, learning_rate=1e-6, loss=self.recipe.loss)

    def estimate_cost(self, device: torch.device) -> Cost | None:
        shape = self.data.estimate_shape()
        step = self.estimate_step(shape, device) if shape else None
        if shape is None or step is None:
            return None
        per_epoch = 2.0 if self.recipe.sam_radius else 1.0
        if self.recipe.adversary:
            per_epoch += GRADIENT * self.recipe.adversary.steps
        return Cost(shape.images * self.recipe.epochs * per_epoch * step.seconds, step.bytes)


@dataclass(frozen=True)
class Predictions(Table):
    """The `model` on clean `data`: each image's label, prediction, confidence and entropy."""

    model: Network
    data: Data

    def compute(self, work: Work) -> Result:
        images, labels, _ = work.get(self.data)
        probabilities = logits(work.get(self.model), images).cpu().double().softmax(1)
        sureness, predictions = probabilities.max(1)
        entropy = torch.special.entr(probabilities).sum(1)
        return {"label": labels, "prediction": predictions, "confidence": sureness, "entropy": entropy}

    def in_words(self) -> str:
        return f"predictions for {self.data.in_words()} by {self.model.in_words()}"

    def estimate_cost(self, device: torch.device) -> Cost | None:
        return passes(self.model, self.data, FORWARD, device)
