"""What running a model can change: the model itself, and the random streams."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


@cache
def _known_to_keep_weights() -> WeakSet[nn.Module]:
    """Models that have run without writing to their parameters, which so need not be copied again."""
    return WeakSet()


class Snapshot:
    """A model's attributes and buffers and, until it is known to leave them alone, its parameters."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.tables: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self.copies: dict[str, tuple[Tensor, Tensor]] = {}
        self.lazy = any(is_lazy(tensor) for tensor in (*model.parameters(), *model.buffers()))
        if self.lazy:  # its first pass completes it, and that has to last
            return
        for module in model.modules():
            for table in (vars(module), module._parameters, module._buffers, module._modules):
                if isinstance(table, dict):  # a scripted module's are not
                    self.tables.append((table, table.copy()))
        tensors: dict[str, Tensor] = dict(model.named_buffers())
        if model not in _known_to_keep_weights():
            tensors.update(model.named_parameters())
        for name, tensor in tensors.items():
            if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta:
                self.copies[name] = tensor, tensor.detach().clone()

    def changed(self) -> list[str]:
        """The names of the tensors that have been written to or replaced."""
        now = dict(self.model.named_buffers()) | dict(self.model.named_parameters())
        return [name for name, (old, copy) in self.copies.items() if now.get(name) is not old or not _same(old, copy)]

    def restore(self) -> list[Tensor]:
        """Put everything back, and return the tensors that needed it."""
        for table, saved in self.tables:
            table.update(saved)
            for name in table.keys() - saved.keys():
                del table[name]
        written = [(tensor, copy) for tensor, copy in self.copies.values() if not _same(tensor, copy)]
        for tensor, copy in written:
            if tensor.shape == copy.shape and tensor.dtype == copy.dtype and not tensor.is_inference():
                tensor.data.copy_(copy)
            else:
                tensor.data = copy
        return [tensor for tensor, _ in written]


def _same(tensor: Tensor, copy: Tensor) -> bool:
    if (tensor.shape, tensor.dtype, tensor.device) != (copy.shape, copy.dtype, copy.device):
        return False
    return torch.equal(tensor, copy) or torch.allclose(tensor, copy, rtol=0, atol=0, equal_nan=True)


@contextmanager
def left_as_it_was(model: nn.Module) -> Iterator[Snapshot]:
    snapshot = Snapshot(model)
    try:
        yield snapshot
    finally:
        written = snapshot.restore()
    if not snapshot.lazy and not any(isinstance(tensor, nn.Parameter) for tensor in written):
        _known_to_keep_weights().add(model)


def global_streams(device: torch.device) -> list[Any]:
    """Where torch's, NumPy's and Python's global generators stand. It compares equal until one of them draws."""
    states = [torch.get_rng_state()]
    if device.type in ("cuda", "mps") and torch.get_device_module(device).is_available():
        states.append(torch.get_device_module(device).get_rng_state(device))
    return [*(state.numpy().tobytes() for state in states), pickle.dumps(np.random.get_state()), random.getstate()]


def has_hooks(model: nn.Module) -> bool:
    kinds = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    return any(getattr(module, kind, None) for module in model.modules() for kind in kinds)


def holds_generator(model: nn.Module) -> bool:
    kinds = {type(value) for module in model.modules() for value in vars(module).values()}
    return any(issubclass(kind, GENERATORS) for kind in kinds)
