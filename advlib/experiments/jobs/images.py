"""The jobs that give the built-in data sets' images."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from advlib._engine.seeds import seeded_order
from advlib.data import SOURCES, Split, check_dataset, locate, mended_names, read_split
from advlib.experiments.jobs.common import Data
from advlib.experiments.jobs.costs import SIZES, TRIFLE, Shape
from advlib.settings import Count
from advlib.store import Choice, Cost, Result, Work

Part = Literal["train", "train from the end", "fit", "validation", "test", "first half", "second half"]


def split_of(part: str) -> str:
    return "test" if part in ("test", "first half", "second half") else "train"


def rows_of(part: str, count: int, limit: int | None) -> torch.Tensor:
    """Which of a split's `count` images make up a `part`, in a fixed random order."""
    order, fifth, half = seeded_order(count, 0), count // 5, count // 2
    parts = {"fit": order[fifth:], "validation": order[:fifth], "first half": order[:half], "second half": order[half:]}
    parts["train from the end"] = order.flip(0)
    return parts.get(part, order)[:limit]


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
