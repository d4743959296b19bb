"""A faster private copy of a model in eval mode: BatchNorm folded into convolutions, and channels-last."""

import copy
from collections import Counter
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils import fuse_conv_bn_eval

from advlib._engine.outputs import call_for_logits
from advlib._engine.stem import Stem, is_stem


def folded(model: nn.Module, probe: Tensor) -> nn.Module:
    """The copy where it is the same function, and otherwise the model itself."""
    modules = list(model.modules())
    hooked = any(m._forward_hooks or m._forward_pre_hooks or m._backward_hooks for m in modules)
    if hooked or not any(type(module) is nn.BatchNorm2d for module in modules):
        return model
    try:
        twin = copy.deepcopy(model)
        layers: dict[str, Any] = dict(twin.named_modules())
        for convolution, norm in _foldable_pairs(twin):
            fused = fuse_conv_bn_eval(layers[convolution], layers[norm]).requires_grad_(False)
            twin.set_submodule(convolution, Stem(fused) if is_stem(fused) else fused)
            twin.set_submodule(norm, nn.Identity())
        twin.requires_grad_(False).to(memory_format=torch.channels_last)
        with torch.no_grad():
            expected, actual = call_for_logits(model, probe), call_for_logits(twin, probe)
    except Exception:  # the user's code cannot be copied, traced, or run channels-last
        return model
    return twin if (actual - expected).abs().max() <= 1e-4 * expected.abs().max() else model


def _foldable_pairs(model: nn.Module) -> list[tuple[str, str]]:
    """Convolutions that feed one BatchNorm and nothing else, where neither layer is used a second time.

    The trace only finds the pairs. The model's own `forward` still runs, so custom gradients survive.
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

    return [
        (str(node.target), str(user.target))
        for node in nodes
        for user in node.users
        if len(node.users) == 1 and lone(node, nn.Conv2d) and lone(user, nn.BatchNorm2d)
    ]
