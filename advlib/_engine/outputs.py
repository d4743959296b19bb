"""Reading logits and features from whatever a model returns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from advlib.errors import InputError


class WithFeatures(nn.Module):
    """A model that hands out its penultimate representation by itself."""

    def features(self, images: Tensor) -> Tensor:
        raise NotImplementedError


def call_for_logits(model: nn.Module, images: Tensor) -> Tensor:
    """Accepts logits bare, as the `logits` of a mapping or an object, or at the head of a tuple."""
    output = model(images)
    found = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    if isinstance(found, tuple | list) and found:
        _check_order(model, found)
        found = found[0]
    if not isinstance(found, Tensor):
        raise InputError(f"The model returned a {type(output).__name__} without logits; make it return them.")
    if found.shape in ((len(images),), (len(images), 1)):
        raise InputError(
            "The model returns one logit z per image, and at least two classes are needed; "
            "return torch.nn.functional.pad(z.view(-1, 1), (1, 0)), which gives the same probabilities."
        )
    if found.ndim != 2 or len(found) != len(images) or found.shape[1] < 2:
        raise InputError(
            f"The model returned shape {tuple(found.shape)} for {len(images)} images; "
            "it must return one row of logits per image, with at least two classes."
        )
    return found


def logit_scale(logits: Tensor) -> Tensor:
    """The size of each row's logits, which rounding errors follow. A class masked out by, say, -1e9 does not count."""
    sizes = logits.nan_to_num(neginf=0).abs()
    leading = sizes.gather(1, logits.topk(2).indices).amax(1)
    return sizes.amax(1).minimum(20 * leading)


def same_logits(first: Tensor, second: Tensor, tolerance: float) -> bool:
    """Whether they differ by at most this share of their size."""
    allowed = tolerance * logit_scale(first).max().item()
    return first.shape == second.shape and bool(first.isclose(second, tolerance / 100, allowed, equal_nan=True).all())


def _check_order(model: nn.Module, outputs: Sequence[Any]) -> None:
    """Refuses (features, logits), which would pass for the logits of many classes."""
    widths = [each.shape[1] if isinstance(each, Tensor) and each.ndim == 2 else 0 for each in outputs]
    for other in widths[1:]:
        if widths[0] and other not in (0, 1, widths[0]) and _looks_like_features(model, widths[0], other):
            raise InputError(
                f"The model returns {widths[0]} values per image and then {other}, and the first look like features; "
                'return the logits alone, or as {"logits": logits}.'
            )


def _looks_like_features(model: nn.Module, width: int, other: int) -> bool:
    """Judged by the weights' shapes: a layer turns features into logits, and no layer reads the logits."""
    layers = [(weight.shape[1], weight.shape[0]) for weight in model.parameters() if weight.ndim > 1]  # in, out
    if ((width, other) in layers) != ((other, width) in layers):
        return (width, other) in layers
    read = [inputs for inputs, _ in layers]
    if (width in read) != (other in read):
        return width in read
    return width > other


@contextmanager
def watching(model: nn.Module, kind: Any, see: Callable[[Any, Tensor], None]) -> Iterator[None]:
    """Inside the block, `see` gets the inputs and the output of each layer of that kind."""
    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, kind):
                hooks.enter_context(layer.register_forward_hook(lambda _, x, output: see(x, output)))
        yield


def call_for_features(model: nn.Module, images: Tensor) -> Tensor:
    """The penultimate representation: the input of the linear layer that makes the logits."""
    if isinstance(model, WithFeatures):  # needs no hooks, which would stop compilation
        return model.features(images)
    calls: list[tuple[Tensor, Tensor]] = []
    with watching(model, nn.Linear, lambda x, output: calls.append((x[0], output))):
        result = call_for_logits(model, images)
    # Failing the very tensor, the last of its shape: the logits may have been scaled since.
    heads = [x for x, output in calls if output is result] or [x for x, output in calls if output.shape == result.shape]
    if not heads:
        raise InputError(
            "No nn.Linear makes the model's logits; to read features, end it with one and do not script it."
        )
    return heads[-1].flatten(1)
