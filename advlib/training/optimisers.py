"""The optimiser behind a recipe: SGD, with Muon for the convolutions where the recipe asks for it."""

import torch
from torch import Tensor, nn

from advlib.errors import InputError
from advlib.training.recipe import Recipe

MUON_MOMENTUM, NEWTON_SCHULZ_STEPS = 0.6, 3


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
        self._matrices = [_as_matrix(filters) for filters in self._filters]

        nesterov = bool(recipe.muon_rate and recipe.momentum)
        self._sgd = torch.optim.SGD(
            [{"params": rest}], momentum=recipe.momentum, weight_decay=recipe.weight_decay, nesterov=nesterov
        )
        self._muon = torch.optim.Muon(
            [{"params": self._matrices}], weight_decay=0, momentum=MUON_MOMENTUM, ns_steps=NEWTON_SCHULZ_STEPS
        )
        self.momenta = []
        for optimiser, weights in ((self._sgd, rest), (self._muon, self._matrices)):
            for weight in weights:
                self.momenta.append(torch.zeros_like(weight))
                optimiser.state[weight]["momentum_buffer"] = self.momenta[-1]

    def step(self, epoch: float) -> None:
        """One step along the weights' gradients, at the rate of a fractional `epoch`."""
        rate = self._recipe.rate(epoch)
        self._sgd.param_groups[0]["lr"] = rate
        self._sgd.step()
        if not self._filters:
            return
        for filters, matrix in zip(self._filters, self._matrices, strict=True):
            matrix *= len(matrix) ** 0.5 / matrix.norm().clamp_min(1e-12)
            matrix.grad = None if filters.grad is None else _as_matrix(filters.grad)
        self._muon.param_groups[0]["lr"] = rate * self._recipe.muon_rate / self._recipe.learning_rate
        self._muon.step()


def _trainable_filters(model: nn.Module) -> list[Tensor]:
    """A grouped convolution is left to SGD, since its filters read different channels and form no matrix."""
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d) and layer.groups == 1]
    weights = {layer.weight for layer in layers}
    filters: list[Tensor] = [weight for weight in model.parameters() if weight in weights and weight.requires_grad]
    if not filters:
        raise InputError("muon_rate is for convolutions, and the model has none to train; set muon_rate to 0.")
    return filters
