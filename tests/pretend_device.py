"""An accelerator that is not there: the values stay on the CPU, while placement follows the rules of Apple's GPU.

It notes every operation that a real one would refuse. It knows nothing of kernels, compilation or speed.
"""

import traceback
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE, CPU = torch.device("mps", 0), torch.device("cpu")
# These take tensors from anywhere, and what they return lies with the first.
ACROSS_DEVICES = {"copy_", "view_as", "expand_as", "reshape_as", "_has_compatible_shallow_copy_type", "__set__"}


def is_there(tensor):
    """The mark is on the memory, so views share it."""
    return not torch.nn.parameter.is_lazy(tensor) and hasattr(tensor.untyped_storage(), "is_on_the_device")


def tensors_in(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class Rules(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.refused, self.operations = set(), 0

    def refuse(self, reason):
        frames = [each for each in traceback.extract_stack() if "site-packages" not in each.filename]
        place = next(each for each in reversed(frames) if each.filename != __file__)
        self.refused.add(f"{place.filename}:{place.lineno}: {reason}: {place.line}")

    def put_there(self, result, but=()):
        self.operations += 1
        for tensor in tensors_in(result):
            if not any(tensor is each for each in but):
                tensor.untyped_storage().is_on_the_device = True
                if tensor.dtype == torch.float64:
                    self.refuse("float64")
        return result

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = getattr(function, "__name__", ""), dict(options or {})
        if name == "__get__":
            return self.attribute(function, arguments[0])
        if name in ("to", "cpu"):
            return self.move(*arguments, **options) if name == "to" else self.move(arguments[0], CPU)
        if name == "_parse_to":
            return function(*arguments, **options)

        given = tensors_in((arguments, options))
        is_on_device = self.check(name, arguments, given)
        if options.get("device") is not None and torch.device(options["device"]).type != "meta":
            is_on_device, options["device"] = torch.device(options["device"]).type == DEVICE.type, CPU
            result = function(*arguments, **options)
            if tensors_in(result) and given and result is given[0] and is_there(result) != is_on_device:
                result = result.clone()  # as_tensor
        else:
            result = function(*arguments, **options)
        if is_on_device and options.get("generator"):
            self.refuse("a generator of the CPU")
        return self.put_there(result, but=given) if is_on_device else result

    def attribute(self, getter, tensor):
        name, value = getter.__self__.__name__, getter(tensor)
        if name not in ("device", "is_cpu", "is_mps", "grad") or not is_there(tensor):
            return value
        return self.put_there(value) if name == "grad" else {"device": DEVICE, "is_cpu": False, "is_mps": True}[name]

    def move(self, tensor, *where, copy=False, **options):
        device, dtype, _, layout = torch._C._nn._parse_to(*where, **options)
        if where and isinstance(where[0], Tensor):
            goes_there = is_there(where[0])
        else:
            goes_there = is_there(tensor) if device is None else device.type == DEVICE.type
        copy = copy or goes_there != is_there(tensor)
        moved = tensor.to(dtype or tensor.dtype, copy=copy, memory_format=layout or torch.preserve_format)
        return self.put_there(moved) if goes_there else moved

    def check(self, name, arguments, given):
        """Whether the result lies on the device. A tensor without axes counts as a number."""
        if not given:
            return False
        if name in ACROSS_DEVICES:
            return is_there(given[0])
        if name in ("numpy", "__array__") and is_there(given[0]):
            self.refuse("NumPy cannot read it")
        if name in ("__getitem__", "__setitem__"):  # indices may come from the CPU, and so may a slice's new values
            indices = tensors_in(arguments[1])
            if not is_there(given[0]) and any(is_there(each) and each.ndim for each in indices):
                self.refuse("indices on the device, for a tensor on the CPU")
            if indices and any(
                each.ndim and is_there(each) != is_there(given[0]) for each in tensors_in(arguments[2:])
            ):
                self.refuse("two devices")
            return is_there(given[0])
        is_on_device = any(map(is_there, given))
        if is_on_device and any(each.ndim and not is_there(each) for each in given):
            self.refuse(f"two devices in {name}")
        return is_on_device


class Generator(torch.Generator):
    def __new__(cls, device=CPU):
        return super().__new__(cls)

    def __init__(self, device=CPU):
        pass


@contextmanager
def pretend_device():
    """Inside the block "mps" is the default device. The device's random numbers are the CPU's."""
    stand_ins = {
        "torch.Generator": Generator,
        "torch.mps.is_available": lambda: True,
        "torch.mps.get_rng_state": lambda device=None: torch.get_rng_state(),
        "torch.mps.set_rng_state": lambda state, device=None: torch.set_rng_state(state),
        "torch.mps.empty_cache": lambda: None,
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict("os.environ", ADVLIB_DEVICE="mps"))
        for name, stand_in in stand_ins.items():
            stack.enter_context(mock.patch(name, stand_in))
        yield stack.enter_context(Rules())
