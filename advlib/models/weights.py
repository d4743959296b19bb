"""Weights from a safetensors file or a training checkpoint, read without running pickled code."""

import pickle
import re
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path, PosixPath, WindowsPath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from advlib.errors import InputError

WRAPPERS = ("state_dict", "model_state_dict", "model_state", "model", "net", "module")
# Keys that a training wrapper keeps beside the network's, and that play no part in its answers.
TRAINING_ONLY = re.compile(r"(criterion|loss\w*)\.|(.*\.)?n_averaged$")


def load_weights(model: nn.Module, path: str | Path) -> nn.Module:
    """Load the safetensors file or checkpoint at `path` into `model`, without running pickled code.

    Averaged (EMA) weights are taken where the checkpoint has them. A mismatch leaves the model as it was.
    """
    load_and_describe(model, path)
    return model


def load_and_describe(model: nn.Module, path: str | Path) -> list[str]:
    """`load_weights`, returning what a report should say of it."""
    path = Path(path).expanduser()
    state, entry = _unwrapped(_read(path))
    if not isinstance(state, Mapping):
        raise InputError(f"{path} holds a {type(state).__name__}, not named weights; save model.state_dict().")
    own = model.state_dict()
    names = {_bare(name): name for name in own}
    found, prefix = _without_prefix({_bare(str(name)): value for name, value in state.items()}, list(names), path)
    averaged = entry or (prefix if _is_averaged(prefix) else None)

    given = {name: tensor for name, tensor in own.items() if name.endswith("num_batches_tracked")}
    for name, value in found.items():
        if name in names or not TRAINING_ONLY.match(name):
            given[names.get(name, name)] = value
    problems = [
        *(f"it lacks {name}" for name in own if name not in given),
        *(f"the model has no {name}" for name in given if name not in own),
        *(f"{name} has another shape" for name in own if name in given and not _fits(given[name], own[name])),
    ]
    if problems:
        more = f", and {len(problems) - 1} more" if len(problems) > 1 else ""
        keys = f"its first key is {next(iter(state), None)}"
        part = f"The averaged entry {averaged} of {path}" if averaged else path
        raise InputError(f"{part} does not fit the model ({problems[0]}{more}; {keys}); pass this model's state dict.")
    model.load_state_dict(given)
    return [f"The weights of {path.name} are its averaged ones, {averaged.rstrip('.')}."] if averaged else []


def _plain_data() -> list[Any]:
    """What checkpoints keep their options and scores in. Building these runs no code from the file."""
    scalar = np.float64(0).__reduce__()[0]
    numbers = [type(np.dtype(kind)) for kind in ("float32", "float64", "int32", "int64", "bool")]
    numpy_1 = (scalar, "numpy.core.multiarray.scalar")
    return [Namespace, SimpleNamespace, PosixPath, WindowsPath, np.dtype, scalar, numpy_1, *numbers]


def _read(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"There is no weights file {path}; check the path.")
    allowed = torch.serialization.get_safe_globals()  # the block would take the caller's own off the list
    try:
        with torch.serialization.safe_globals([each for each in _plain_data() if each not in allowed]):
            return load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # a wrong file fails wherever its first odd byte leads
        with path.open("rb") as file:
            head = file.read(100).lstrip()
        cause = (
            "it is damaged, or is not a state dict from torch.save with its default settings; fetch or save it again"
        )
        if head.startswith((b"<", b"version https://git-lfs")):
            cause = "it is a web page or a Git LFS pointer; download the file itself"
        elif isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            cause = "it holds pickled code, which is never run; save model.state_dict() instead"
        raise InputError(f"Could not load {path}: {cause}.") from error


def _is_averaged(name: Any) -> bool:
    return "ema" in re.split(r"[\W_\d]", str(name).lower())


def _holds_weights(value: Any, depth: int = 3) -> bool:
    if isinstance(value, Mapping | list) and depth:
        parts = value.values() if isinstance(value, Mapping) else value
        return any(_holds_weights(part, depth - 1) for part in parts)
    return isinstance(value, Tensor) and value.ndim > 0


def _unwrapped(state: Any) -> tuple[Any, str | None]:
    """The weights within a checkpoint, and the name of their entry if they are averaged ones."""
    averaged = None
    for _ in WRAPPERS:  # they may be nested
        if not isinstance(state, Mapping):
            break
        entries = [name for name, value in state.items() if isinstance(value, Mapping) and _holds_weights(value)]
        preferred = [name for name in entries if _is_averaged(name)] + [name for name in WRAPPERS if name in entries]
        if not preferred:
            break
        if _is_averaged(preferred[0]):
            averaged = preferred[0]
        state = state[preferred[0]]
    return state, averaged


def _bare(name: str) -> str:
    """A key without what DataParallel and torch.compile put before it."""
    while name.startswith(("module.", "_orig_mod.")):
        name = name.partition(".")[2]
    return name.replace("._orig_mod.", ".")


def _without_prefix(state: dict[str, Any], names: list[str], path: Path) -> tuple[dict[str, Any], str]:
    """Lightning and its like put the attribute that holds the network, such as `model.`, before each key."""
    needed = [name for name in names if not name.endswith("num_batches_tracked")]
    if not needed:
        return state, ""
    starts = [key.removesuffix(needed[0]) for key in state if f".{key}".endswith(f".{needed[0]}")]
    prefixes = [start for start in starts if all(start + name in state for name in needed)]
    if not prefixes:
        return state, ""
    chosen = [prefix for prefix in prefixes if _is_averaged(prefix)] or prefixes
    if len(chosen) > 1:
        raise InputError(f"{path} holds several networks ({', '.join(map(repr, chosen))}); save the one to use alone.")
    networks = {prefix + name for prefix in prefixes for name in names}
    rest = {key: value for key, value in state.items() if key not in networks}  # kept, so that it is reported
    return rest | {name: state[chosen[0] + name] for name in names if chosen[0] + name in state}, chosen[0]


def _fits(value: Any, own: Tensor) -> bool:
    return isinstance(value, Tensor) and (is_lazy(own) or value.shape == own.shape)
