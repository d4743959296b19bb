"""Images that carry only what one model sees in a target (paper A, Eq 3)."""

import torch
from torch import Tensor, nn

from advlib._engine.inference import Prepared, prepared
from advlib._engine.outputs import call_for_features
from advlib.attacks.descent import ascend
from advlib.checks import check_images, check_sizes, check_whole
from advlib.errors import InputError


def match_features(
    model: nn.Module,
    sources: Tensor,
    targets: Tensor,
    *,
    steps: int = 1000,
    step_size: float = 0.1,
    batch_size: int | None = None,
) -> Tensor:
    """Move each of the `sources` until the `model`'s penultimate features are those of its image in `targets`.

    It takes `steps` steps of L2 length `step_size`, which only the pixel range limits. A result takes its target's
    label. No forward pass exceeds `batch_size`.
    """
    sources, targets = check_images(sources, "sources"), check_images(targets, "targets")
    if sources.shape != targets.shape:
        shapes = f"{tuple(sources.shape)} and {tuple(targets.shape)}"
        raise InputError(f"sources and targets have shapes {shapes}; pass one target image for each source.")
    check_whole(1, steps=steps)
    size = check_sizes(step_size, 1, "step_size")
    with prepared(model, sources, batch_size) as ready:
        result = torch.empty_like(sources, dtype=ready.dtype)
        if len(sources):
            ready.first_contact(call_for_features, sources[:2])
            ready.check_repeatable()

        def match(span: slice) -> None:
            ready.tuned.passes_expected = steps * len(sources)
            result[span] = _match(ready, ready.place(sources[span]), targets[span], steps, size)

        ready.in_batches(len(sources), match, "matching features")
    return result


def _match(model: Prepared, sources: Tensor, targets: Tensor, steps: int, size: Tensor) -> Tensor:
    goal = model.apply(call_for_features, targets)

    def closeness(x: Tensor) -> Tensor:
        return -(model.step(x, call_for_features) - goal).square().sum(1)

    return ascend(closeness, sources, lambda x: x.clamp(0, 1), steps=steps, step_size=size.to(sources), norm="l2")
