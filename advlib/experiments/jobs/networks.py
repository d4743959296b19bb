"""Training a network, and asking it about clean images."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from advlib._engine.inference import logits
from advlib._engine.seeds import seeded
from advlib._engine.user_code import name_of
from advlib.errors import InputError, unknown
from advlib.experiments.jobs.common import Data, Network, Table, passes
from advlib.experiments.jobs.costs import FORWARD, GRADIENT, Shape
from advlib.models import ARCHITECTURES, build_model
from advlib.models.full_size import load_imagenet_weights
from advlib.store import Choice, Cost, Result, Work
from advlib.training import Recipe, run_epochs, train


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
