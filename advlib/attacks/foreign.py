"""Running a user's attack, without taking its word for anything."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from advlib._engine.seeds import seeded
from advlib._engine.user_code import accepted, name_of
from advlib.attacks.descent import length
from advlib.attacks.task import AttackResult
from advlib.checks import check_images
from advlib.errors import InputError

ROUNDING = 1e-6  # by which a perturbation may exceed its budget


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def foreign_images(
    function: Callable[..., Any], model: nn.Module, images: Tensor, labels: Tensor | None, **options: Any
) -> Tensor:
    """The images that `function` makes, checked against the pixel range and, if `eps` is an option, the budget.

    It is given only those `options` that it takes, and the global generators are seeded for it.
    """
    name = name_of(function)
    given = {key: _copy(options[key]) for key in accepted(function, options)}
    with seeded(options["seed"], images.device):
        result = function(model, images.clone(), _copy(labels), **given)
    found = check_images(result.images if isinstance(result, AttackResult) else result, f"The images from {name}")
    if found.shape != images.shape:
        raise InputError(f"{name} returned shape {tuple(found.shape)}; return one image for each of {len(images)}.")
    found = found.to(images)
    eps, largest = options.get("eps"), length(found - images, options["norm"]).max().item()
    if eps is not None and largest > eps + ROUNDING * max(eps, 1):
        moved = f"{name} moved an image by {largest:.6g} in {options['norm']}"
        raise InputError(f"{moved}, beyond its budget of {eps:.6g}; project it back after each step.")
    return found
