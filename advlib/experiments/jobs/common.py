"""Images and trained models, which both papers start from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pandas as pd
import torch
from torch import nn

from advlib._engine.inference import logits
from advlib._engine.seeds import seeded_order
from advlib.data import Split, as_floats, locate, read_split
from advlib.errors import InputError
from advlib.models import build_model
from advlib.models.full_size import load_imagenet_weights
from advlib.store import Job, Result, Store, Work
from advlib.training import Recipe, run_epochs


class Table(Job):
    """A job that opens as a DataFrame, with a column for each of its one-dimensional tensors."""

    def open(self, result: Result, store: Store) -> pd.DataFrame:
        return pd.DataFrame({name: column.numpy() for name, column in result.items()}).rename_axis("image")


class Data(Job):
    """A job that opens as images, labels and class names on the device."""

    def open(self, result: Result, store: Store) -> Split:
        images = result["images"]
        images = images.to(store.device) if images.is_floating_point() else as_floats(images, store.device)
        return Split(images, result["labels"].to(store.device), result["classes"])


@dataclass(frozen=True)
class Images(Data):
    """Part of a data set in a fixed random order. "fit" and "validation" split the training set 80 to 20."""

    dataset: str
    part: Literal["train", "fit", "validation", "test"]
    limit: int | None = None

    @property
    def split(self) -> str:
        return "test" if self.part == "test" else "train"

    def files(self) -> list[Path]:
        return locate(self.dataset, self.split)

    def compute(self, work: Work) -> Result:
        images, labels, classes = read_split(self.dataset, self.split)
        order, cut = seeded_order(len(images), 0), len(images) // 5
        rows = {"fit": order[cut:], "validation": order[:cut]}.get(self.part, order)[: self.limit]
        return {"images": images[rows], "labels": labels[rows], "classes": classes}


@dataclass(frozen=True)
class Moons(Data):
    """Two noisy half-moons in the unit square, as images of 1×2 pixels."""

    count: int
    seed: int

    def compute(self, work: Work) -> Result:
        from sklearn.datasets import make_moons

        points, labels = make_moons(self.count, noise=0.3, random_state=self.seed)
        scaled = (torch.from_numpy(points).float() - torch.tensor([0.5, 0.25])) / torch.tensor([4.4, 3.2]) + 0.5
        return {"images": scaled.clamp(0, 1).view(-1, 1, 1, 2), "labels": torch.tensor(labels), "classes": ["0", "1"]}


@dataclass(frozen=True)
class Fit(Job):
    """A trained classifier."""

    data: Data
    architecture: str
    recipe: Recipe
    seed: int
    pretrained: bool = False

    def compute(self, work: Work) -> Result:
        images, labels, classes = work.get(self.data)
        shape = {"channels": images.shape[1], "classes": len(classes)}
        model = build_model(self.architecture, **shape, seed=self.seed, device=work.device)
        if self.pretrained:
            try:
                load_imagenet_weights(model.body)
            except OSError as error:
                folder = Path(torch.hub.get_dir()) / "checkpoints"
                raise InputError(f"Could not fetch DenseNet-121's weights ({error}); put them in {folder}.") from error
        work.to_the_end(lambda state: run_epochs(model, images, labels, self.recipe, self.seed, state))
        return {**model.state_dict(), "shape": shape}

    def open(self, result: Result, store: Store) -> nn.Module:
        model = build_model(self.architecture, **result.pop("shape"), device=store.device)
        model.load_state_dict(result)
        return model.eval()


@dataclass(frozen=True)
class Predictions(Table):
    model: Fit
    data: Data

    def compute(self, work: Work) -> Result:
        images, labels, _ = work.get(self.data)
        probabilities = logits(work.get(self.model), images).cpu().double().softmax(1)
        sureness, predictions = probabilities.max(1)
        entropy = torch.special.entr(probabilities).sum(1)
        return {"label": labels, "prediction": predictions, "confidence": sureness, "entropy": entropy}
