"""Running a user's attack, without taking its word for anything."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from advlib._engine.seeds import seeded
from advlib.attacks.descent import length
from advlib.attacks.task import AttackResult
from advlib.checks import check_images
from advlib.errors import InputError

ROUNDING = 1e-6  # by which a perturbation may exceed its budget


def name_of(function: Callable[..., Any]) -> str:
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)


def accepted(function: Callable[..., Any], options: Iterable[str]) -> list[str]:
    """Those of the keywords `options` that the function takes."""
    parameters = inspect.signature(function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return [name for name in options if takes_any or name in parameters]


def foreign_attack(
    function: Callable[..., Any], model: nn.Module, images: Tensor, labels: Tensor | None, **options: Any
) -> Tensor:
    """The images that `function` makes when called like `pgd`, checked against the pixel range and the budget.

    It is given only those `options` that it takes, and torch's global generator is seeded for it.
    """
    name, eps, norm = name_of(function), options["eps"], options["norm"]
    given = {key: options[key] for key in accepted(function, options)}
    with seeded(options["seed"], images.device):
        result = function(model, images.clone(), labels, **given)
    found = check_images(result.images if isinstance(result, AttackResult) else result, f"The images from {name}")
    if found.shape != images.shape:
        raise InputError(f"{name} returned shape {tuple(found.shape)}; return one image for each of {len(images)}.")
    found = found.to(images)
    largest = length(found - images, norm).max().item()
    if largest > eps + ROUNDING * max(eps, 1):
        raise InputError(
            f"{name} moved an image by {largest:.6g} in {norm}, beyond its budget of {eps:.6g}; project it."
        )
    return found
