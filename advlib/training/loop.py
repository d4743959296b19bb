"""One training loop, for plain SGD, SAM and adversarial training."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advlib._engine.acceleration import TunedPath
from advlib._engine.devices import keep_freed_memory
from advlib._engine.inference import in_mode, logits
from advlib._engine.outputs import call_for_logits
from advlib._engine.progress import progress
from advlib._engine.seeds import mix_seeds, seeded
from advlib._engine.user_code import name_of
from advlib.attacks.descent import TensorMap, ascend, projection
from advlib.attacks.losses import log_odds_against
from advlib.checks import check_images, check_labels, check_whole
from advlib.errors import InputError
from advlib.models.whitening import fit_whitening
from advlib.training.augmentation import augment
from advlib.training.optimisers import Optimiser
from advlib.training.recipe import Adversary, Recipe


class Diverged(InputError):
    """The weights turned NaN."""


@torch.inference_mode(False)
def train(model: nn.Module, images: Tensor, labels: Tensor, *, seed: int = 0, **recipe: Any) -> nn.Module:
    """Train `model` in place on `images` and their `labels`, and return it in eval mode.

    `seed` fixes the order of the images and their augmentation. The other keywords are the fields of `Recipe`.
    """
    settings = Recipe.parse(recipe)
    images = check_images(images)
    check_whole(0, seed=seed)
    if not len(images):
        raise InputError("images is empty; pass the images to train on.")
    labels = check_labels(labels, len(images), logits(model, images[:8]).shape[1])
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("The model has no parameter that can be trained; call model.requires_grad_(True) first.")
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    try:
        for _ in run_epochs(model, images, labels, settings, seed):
            pass
    except Exception:  # training diverged, or the user's loss failed: give the caller's weights back
        model.load_state_dict(before)
        raise
    return model.eval()


def run_epochs(
    model: nn.Module, inputs: Tensor, labels: Tensor, recipe: Recipe, seed: int, resume: dict[str, Tensor] | None = None
) -> Iterator[dict[str, Tensor]]:
    """Train, and after each epoch yield the state from which `resume` continues bit for bit."""
    keep_freed_memory()
    weight = next(parameter for parameter in model.parameters() if parameter.requires_grad)
    inputs, labels = inputs.to(weight), labels.to(weight.device)
    with in_mode(model, training=False):
        fit_whitening(model, inputs)
    optimiser = Optimiser(model, recipe)
    state = {
        "epochs": torch.tensor(0),
        **{f"model.{name}": tensor for name, tensor in model.state_dict().items()},
        **{f"momentum.{n}": momentum for n, momentum in enumerate(optimiser.momenta)},
    }
    for name, tensor in (resume or {}).items():
        state[name].copy_(tensor)

    finite = [tensor for tensor in state.values() if tensor.isfinite().all()]  # a mask may hold infinities
    batches = math.ceil(len(inputs) / recipe.batch_size)  # of nearly equal size: one lone image would break BatchNorm
    find_gradients = _gradient_step(model, inputs, labels, recipe)

    for epoch in progress(range(int(state["epochs"]), recipe.epochs), "training"):
        with seeded(mix_seeds(seed, epoch), inputs.device), _training(model, recipe):
            for index, rows in enumerate(torch.randperm(len(inputs), device=inputs.device).tensor_split(batches)):
                find_gradients(rows)
                optimiser.step(epoch + (index + 0.5) / batches)
        model.zero_grad()
        if not all(tensor.isfinite().all() for tensor in finite):
            raise Diverged(f"The training loss turned NaN in epoch {epoch + 1}; lower learning_rate.")
        state["epochs"] += 1
        yield state


def _gradient_step(model: nn.Module, inputs: Tensor, labels: Tensor, recipe: Recipe) -> Callable[[Tensor], None]:
    """The function that sets the weights' gradients for a batch, given its rows."""
    passes = (2 if recipe.sam_radius else 1) + (recipe.adversary.steps if recipe.adversary else 0)
    cpu_too = recipe.mixed_precision == "cpu too"
    tuned = TunedPath(model, passes_expected=passes * recipe.epochs * len(inputs), cpu_too=cpu_too)
    forward = partial(tuned, call_for_logits, mixed_precision=bool(recipe.mixed_precision))

    def loss(images: Tensor, truth: Tensor) -> Tensor:
        if recipe.loss is None:
            return F.cross_entropy(forward(images), truth, label_smoothing=recipe.label_smoothing)
        value = recipe.loss(model, images, truth)
        if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
            raise InputError(f"{name_of(recipe.loss)} returned no loss to train on; return one differentiable number.")
        return value

    def find_gradients(rows: Tensor) -> None:
        batch = augment(inputs[rows], recipe.augmentation)
        if recipe.adversary:
            with in_mode(model, training=False):
                batch = _attacked(forward, batch, labels[rows], recipe.adversary)
        model.zero_grad()
        loss(batch, labels[rows]).backward()
        if recipe.sam_radius:
            with _climbed(model, recipe.sam_radius):
                model.zero_grad()
                loss(batch, labels[rows]).backward()

    return find_gradients


@contextmanager
def _training(model: nn.Module, recipe: Recipe) -> Iterator[None]:
    """A caller's autocast is switched off, since it would keep using the first step's weights."""
    device = next(model.parameters()).device
    with in_mode(model, training=True), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        for layer in model.modules():
            if recipe.freeze_batchnorm and isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.eval()
        yield


def _attacked(forward: TensorMap, images: Tensor, labels: Tensor, adversary: Adversary) -> Tensor:
    eps = images.new_full((len(images),), adversary.eps)
    return ascend(
        lambda x: log_odds_against(forward(x), labels),
        images + torch.empty_like(images).uniform_(-adversary.eps, adversary.eps),
        projection(images, eps, "linf"),
        steps=adversary.steps,
        step_size=eps * adversary.relative_step,
        norm="linf",
    )


@contextmanager
def _climbed(model: nn.Module, radius: float) -> Iterator[None]:
    """SAM (paper A, Eq 5): inside the block the weights are `radius` further up their gradient.

    Buffers are put back with them, so BatchNorm's statistics come from the first pass alone.
    """
    weights: list[Tensor] = [weight for weight in model.parameters() if weight.grad is not None]
    slopes = [weight.grad for weight in weights if weight.grad is not None]
    tensors = [*weights, *model.buffers()]
    with torch.no_grad():
        saved = [tensor.clone() for tensor in tensors]
        torch._foreach_add_(weights, torch._foreach_mul(slopes, radius / (nn.utils.get_total_norm(slopes) + 1e-12)))
    yield
    with torch.no_grad():
        torch._foreach_copy_(tensors, saved)
