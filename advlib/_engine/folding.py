"""A faster private copy of a model in eval mode: BatchNorm folded into convolutions, and channels-last."""

import copy
from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils import fuse_conv_bn_eval

from advlib._engine.agreement import agree, answer_of
from advlib._engine.devices import without_tf32
from advlib._engine.outputs import call_for_logits
from advlib._engine.state import has_hooks
from advlib._engine.stem import Stem, is_stem


def folded(model: nn.Module, probe: Tensor) -> nn.Module:
    """The copy where it gives the `probe` the same logits and gradients, and otherwise the model itself."""
    if has_hooks(model) or not any(type(module) is nn.BatchNorm2d for module in model.modules()):
        return model
    try:
        twin = copy.deepcopy(model)
        if _parts(twin) & _parts(model):  # its own __deepcopy__ shares them, and they must not change
            return model
        layers: dict[str, Any] = dict(twin.named_modules())
        for convolution, norm in _convolutions(twin).items():
            layer = layers[convolution]
            if norm:
                layer = fuse_conv_bn_eval(layer, layers[norm])
                twin.set_submodule(norm, nn.Identity())
            layer.requires_grad_(False)
            twin.set_submodule(convolution, Stem(layer) if is_stem(layer) else layer)
        twin.requires_grad_(False).to(memory_format=torch.channels_last)
        with torch.enable_grad(), without_tf32(probe.device):
            x = probe.detach().requires_grad_()
            expected, actual = (answer_of(partial(call_for_logits, each), x) for each in (model, twin))
    except Exception:  # the user's code cannot be copied, traced, or run channels-last
        return model
    return twin if agree(expected, actual) else model


def _parts(model: nn.Module) -> set[int]:
    return {id(part) for part in (*model.modules(), *model.parameters(), *model.buffers())}


def _convolutions(model: nn.Module) -> dict[str, str | None]:
    """Each convolution that is used once, with its BatchNorm if it feeds nothing else and that too is used once.

    The trace only finds them. The model's own `forward` still runs, so custom gradients survive.
    """
    nodes = list(fx.Tracer().trace(model).nodes)
    uses = Counter(node.target for node in nodes if node.op == "call_module")
    uses.update(str(node.target).rpartition(".")[0] for node in nodes if node.op == "get_attr")
    names = Counter(module for _, module in model.named_modules(remove_duplicate=False))

    def lone(node: fx.Node, kind: type[nn.Module]) -> bool:
        if node.op != "call_module":
            return False
        module = model.get_submodule(str(node.target))
        return type(module) is kind and uses[node.target] == names[module] == 1 and not module.training

    found: dict[str, str | None] = {}
    for node in nodes:
        if lone(node, nn.Conv2d):
            is_paired = len(node.users) == 1 and lone(next(iter(node.users)), nn.BatchNorm2d)
            found[str(node.target)] = str(next(iter(node.users)).target) if is_paired else None
    return found
