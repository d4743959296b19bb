"""The bases of the kinds of job: those that open as a table, as images, or as a network."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from advlib.data import Split, as_floats
from advlib.errors import InputError
from advlib.experiments.jobs.costs import Shape, training_step
from advlib.store import Cost, Job, Result, Work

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


def passes(model: Network, data: Data, steps: float, device: torch.device, keeps_images: bool = False) -> Cost | None:
    """The cost of work that takes as long per image as so many training `steps`."""
    shape = data.estimate_shape()
    step = model.estimate_step(shape, device) if shape else None
    if shape is None or step is None:
        return None
    return Cost(shape.images * steps * step.seconds, 4 * shape.values if keeps_images else 50 * shape.images)
