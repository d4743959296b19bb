"""The optimiser behind a recipe: SGD, with Muon for the convolutions where the recipe asks for it."""

import math

import torch
from torch import Tensor, nn

from advlib._engine.devices import has_bfloat16
from advlib.errors import InputError
from advlib.training.recipe import Recipe

MUON_MOMENTUM, NEWTON_SCHULZ_STEPS = 0.6, 3
QUINTIC = 3.4445, -4.775, 2.0315  # Keller Jordan's coefficients of s, s³ and s⁵


def _as_matrix(filters: Tensor) -> Tensor:
    """A view with a row for each filter, whether the tensor is channels-first or channels-last."""
    width = filters[0].numel()
    return filters.detach().as_strided((len(filters), width), (width, 1))


class Optimiser:
    """Steps the trainable weights of a `model`. `momenta` are all the state that it keeps.

    Muon (Keller Jordan) orthogonalises each convolution's update, and holds its filters at a mean square norm of 1.
    """

    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        self._recipe = recipe
        self._filters = _trainable_filters(model) if recipe.muon_rate else []
        taken = set(self._filters)
        rest = [weight for weight in model.parameters() if weight.requires_grad and weight not in taken]

        nesterov = bool(recipe.muon_rate and recipe.momentum)
        self._sgd = torch.optim.SGD(
            [{"params": rest}], momentum=recipe.momentum, weight_decay=recipe.weight_decay, nesterov=nesterov
        )
        for weight in rest:
            self._sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        self._muon_momenta = [torch.zeros_like(_as_matrix(filters)) for filters in self._filters]
        self.momenta = [self._sgd.state[weight]["momentum_buffer"] for weight in rest] + self._muon_momenta

    def step(self, epoch: float) -> None:
        """One step along the weights' gradients, at the rate of a fractional `epoch`."""
        rate = self._recipe.rate(epoch)
        self._sgd.param_groups[0]["lr"] = rate
        self._sgd.step()
        for filters, momentum in zip(self._filters, self._muon_momenta, strict=True):
            _muon_step(filters, momentum, rate * self._recipe.muon_rate / self._recipe.learning_rate)


def _muon_step(filters: Tensor, momentum: Tensor, rate: float) -> None:
    """Not torch.optim.Muon, which insists on bfloat16 and so can double the time of training on a CPU."""
    matrix = _as_matrix(filters)
    rows, columns = matrix.shape
    matrix *= rows**0.5 / matrix.norm().clamp_min(1e-12)
    if filters.grad is None:
        return
    gradient = _as_matrix(filters.grad)
    momentum.lerp_(gradient, 1 - MUON_MOMENTUM)
    update = gradient.lerp(momentum, MUON_MOMENTUM)  # Nesterov's look ahead
    if rows > columns:
        matrix.add_(_orthogonalised(update.T).T, alpha=-rate * math.sqrt(rows / columns))
    else:
        matrix.add_(_orthogonalised(update), alpha=-rate)


def _orthogonalised(wide: Tensor) -> Tensor:
    """Each Newton-Schulz step applies the quintic to the singular values, which brings them nearer to 1."""
    linear, cubic, quintic = QUINTIC
    x = wide.bfloat16() if has_bfloat16(wide.device) else wide.float()
    x = x / x.norm().clamp_min(1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        higher_terms = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        x = torch.addmm(x, higher_terms, x, beta=linear)
    return x


def _trainable_filters(model: nn.Module) -> list[Tensor]:
    """A grouped convolution is left to SGD, since its filters read different channels and form no matrix."""
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d) and layer.groups == 1]
    weights = {layer.weight for layer in layers}
    filters: list[Tensor] = [weight for weight in model.parameters() if weight in weights and weight.requires_grad]
    if not filters:
        raise InputError("muon_rate is for convolutions, and the model has none to train; set muon_rate to 0.")
    return filters
