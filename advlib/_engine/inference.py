"""Running anyone's model: in eval mode, in batches, in at least float32, and leaving it as it was."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import chain

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from advlib._engine import acceleration
from advlib._engine.devices import default_batch_size, is_out_of_memory, keep_freed_memory, without_tf32
from advlib._engine.failures import ANY_BATCH, explained
from advlib._engine.folding import folded
from advlib._engine.outputs import call_for_features, call_for_logits, same_logits, watching
from advlib._engine.progress import progress
from advlib._engine.seeds import seeded
from advlib._engine.state import Snapshot, global_streams, holds_generator, left_as_it_was
from advlib.checks import check_images, check_whole
from advlib.errors import InputError

REPEATS = 100  # passes over which a model that draws random numbers must give the same logits


class Unchanging(nn.Module):
    """Marks a `model` that many calls will get while its weights stay the same, so that they share its fast copy."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.fast_copies: list[nn.Module] = []


class Prepared:
    """A model that is ready to run. Made by `prepared`."""

    def __init__(self, given: Unchanging, images: Tensor, batch_size: int | None, snapshot: Snapshot) -> None:
        model, self._fast_copies = acceleration.uncompiled(given.model), given.fast_copies
        tensors = chain(model.parameters(), model.buffers())
        weights = [tensor for tensor in tensors if not is_lazy(tensor) and tensor.is_floating_point()]
        like = weights[0] if weights else images
        self.device, self.dtype = like.device, torch.promote_types(like.dtype, torch.float32)
        if any(weight.itemsize < 4 or weight.is_inference() for weight in weights):
            model = copy.deepcopy(model).to(self.dtype)
        self.module, self._snapshot = model, snapshot
        self._probe, self._count = images[: min(2, batch_size or 2)], len(images)
        if batch_size:
            self.batch_size = batch_size

    @cached_property
    def batch_size(self) -> int:
        """On a CPU it follows the model's widest layer, where there are enough images to repay measuring that."""
        widths = [self._probe.shape[1:].numel()]
        if self.device.type == "cpu" and self._count > 32:
            widths[0] *= 2  # an attack keeps many tensors of the images' size
            hooks = watching(self.module, (nn.Conv2d, nn.Linear), lambda _, y: widths.append(y.numel() // 2))
            with suppress(Exception), torch.no_grad(), hooks:  # the model may not take a batch of two
                self.module(self.place(self._probe))
        return default_batch_size(max(widths), self.device)

    @property
    def fast(self) -> nn.Module:
        if not self._fast_copies:
            self._fast_copies.append(folded(self.module, self.place(self._probe)))
        return self._fast_copies[0]

    @cached_property
    def tuned(self) -> acceleration.TunedPath:
        return acceleration.TunedPath(self.fast, pad_to=self.batch_size)

    def place(self, images: Tensor) -> Tensor:
        """A copy, since a model may normalise its input in place, in the one layout that all code expects."""
        return images.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)

    def __call__(self, images: Tensor) -> Tensor:
        """Logits of one batch from the fast copy, which can be differentiated more than once."""
        with explained(images), acceleration.eagerly():
            return _without_subnormals(call_for_logits(self.fast, self.place(images))).to(images.device)

    def step(self, images: Tensor, call: acceleration.Call = call_for_logits, *, exact: bool = False) -> Tensor:
        """The same on the tuned path, for loops with one backward pass per step. `exact` keeps full precision."""
        mixed = acceleration.MIXED_PRECISION_ATTACKS and not exact
        result = self.tuned(call, self.place(images), mixed_precision=mixed)
        return _without_subnormals(result).to(images.device)

    def in_batches(self, count: int, work: Callable[[slice], None], description: str | None = None) -> None:
        """Do `work` on consecutive slices. When memory runs out, halve the batch size and try that slice again."""
        done = 0
        with progress(None, description, total=count) as bar:
            while done < count:
                size = min(self.batch_size, count - done)
                try:
                    work(slice(done, done + size))
                except RuntimeError as error:
                    if size == 1 or not is_out_of_memory(error):
                        raise
                    self.batch_size = size // 2
                    continue
                done += size
                bar.update(size)

    @torch.no_grad()
    def apply(self, call: acceleration.Call, images: Tensor) -> Tensor:
        """`call` on the model as given, in full precision, batch by batch."""
        parts: list[Tensor] = []
        with without_tf32(self.device), explained(images):
            self.in_batches(len(images), lambda span: parts.append(call(self.module, self.place(images[span]))))
            if parts:
                return torch.cat(parts)
            blank = images.new_zeros(1, *images.shape[1:])  # only the model knows the shape of an empty result
            return call(self.module, self.place(blank))[:0]

    def first_contact(self, call: acceleration.Call, images: Tensor) -> Tensor:
        """`apply`, for images that the model has not yet shown that it can take. A random model is refused."""
        before = global_streams(self.device)
        with explained(images, "check that they fit"):
            result = self.apply(call, images)
        if len(images) and (global_streams(self.device) != before or holds_generator(self.module)):
            with seeded(0, self.device):  # some models draw numbers that they use only in training
                self.check_repeatable(REPEATS)
        return result

    def check_repeatable(self, repeats: int = 1) -> None:
        """Other images come in between, which shows up a model that adapts to what it has seen."""
        with explained(self._probe, ANY_BATCH):
            first = self.apply(call_for_logits, self._probe)
            changed = self._snapshot.changed()
            if changed:
                self.apply(call_for_logits, torch.zeros_like(self._probe))
                self.apply(call_for_logits, torch.ones_like(self._probe))
            again = (self.apply(call_for_logits, self._probe) for _ in range(repeats))
            differs = not all(same_logits(first, each, 1e-4) for each in again)
        if differs and changed:
            raise InputError(
                f"The model changes its own {changed[0]} as it runs, so its answers drift; freeze it in eval mode, "
                "which for a quantisation-aware model is model.apply(torch.ao.quantization.disable_observer)."
            )
        if differs:
            raise InputError(
                "The model gives different logits for the same image, so no result could be repeated; "
                "switch its dropout, noise or random augmentation off in eval mode."
            )

    def checked_logits(self, images: Tensor) -> Tensor:
        result = self.first_contact(call_for_logits, images)
        if result.isnan().any() or result.isposinf().any():
            raise InputError("The model returned NaN or infinite logits; check its weights.")
        if len(result) and _are_probabilities(result):
            # Logits can sum to 1 by chance, but then not on extreme inputs too, unless they never change.
            extremes = self.apply(call_for_logits, torch.cat([images[:1] * k for k in (-50, 0, 50)]))
            if _are_probabilities(extremes) and (torch.cat([result, extremes]) != result[0]).any():
                raise InputError("The model returns probabilities; remove its final softmax so that it returns logits.")
        return result


def _without_subnormals(output: Tensor) -> Tensor:
    """Negligible terms of a loss would turn subnormal on the way back, which is many times slower on a CPU."""
    if output.requires_grad:
        output.register_hook(lambda gradient: gradient.masked_fill(gradient.abs() < 1e-18, 0))
    return output


def _are_probabilities(rows: Tensor) -> bool:
    return bool((rows >= 0).all() and ((rows.sum(1) - 1).abs() < 1e-4).all())


@contextmanager
def in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Afterwards every submodule is back in the mode that it had."""
    modes = [(module, module.training) for module in model.modules() if hasattr(module, "training")]
    before = getattr(model, "training", training)
    _switch(model, training)
    try:
        yield
    finally:
        if before != training:  # `train` may do more than set the flag, such as merging a LoRA layer
            _switch(model, before)
        for module, mode in modes:
            module.training = mode


def _switch(model: nn.Module, training: bool) -> None:
    with suppress(NotImplementedError):  # an exported model's mode is fixed, as is a frozen one's
        model.train(training)


@contextmanager
def prepared(model: nn.Module, images: Tensor, batch_size: int | None = None) -> Iterator[Prepared]:
    """Inside the block gradients work and autocast is off, whatever mode the caller is in."""
    if not isinstance(model, nn.Module):
        raise InputError(f"The model is a {type(model).__name__}; pass a torch.nn.Module from images to logits.")
    if batch_size is not None:
        check_whole(1, batch_size=batch_size)
    keep_freed_memory()
    given = model if isinstance(model, Unchanging) else Unchanging(model)
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        left_as_it_was(given.model) as snapshot,
        in_mode(given.model, training=False),
    ):
        ready = Prepared(given, images, batch_size, snapshot)
        with torch.autocast(ready.device.type, enabled=False):
            yield ready


def logits(model: nn.Module, images: Tensor, *, batch_size: int | None = None) -> Tensor:
    """The `model`'s logits in eval mode, on the device of the `images`. No forward pass exceeds `batch_size`."""
    images = check_images(images)
    with prepared(model, images, batch_size) as ready:
        return ready.checked_logits(images).to(images.device)


def features(model: nn.Module, images: Tensor, *, batch_size: int | None = None) -> Tensor:
    """The input of the linear layer that makes the `model`'s logits, with a row for each of the `images`.

    No forward pass exceeds `batch_size`.
    """
    images = check_images(images)
    with prepared(model, images, batch_size) as ready:
        return ready.first_contact(call_for_features, images).to(images.device)
