"""Bugs, features and attackability of adversarial samples.

Names load on first use, so that the command line starts without importing torch.
"""

from importlib import import_module
from typing import Any

_MODULES = {
    "attackability": ["setting_labels"],
    "attacks.fixed_budget": ["bim", "fgsm", "pgd"],
    "attacks.minimum_budget": ["min_perturbation"],
    "attacks.minimum_norm": ["fmn"],
    "attacks.penalty": ["carlini_wagner", "lbfgs"],
    "attacks.saliency": ["jsma"],
    "attacks.task": ["AttackResult"],
    "auditing.measure": ["audit"],
    "augmentation": ["Augmentation", "augment"],
    "data": ["load_dataset"],
    "derived": ["match_features"],
    "detectors": ["Detector", "confidence"],
    "errors": ["InputError"],
    "inference": ["features", "logits"],
    "js_delta": ["JSDelta", "js_distance"],
    "models": ["build_model"],
    "models.loading": ["load_model", "load_weights"],
    "notebook": ["start"],
    "training": ["train"],
}
_HOME = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module 'advlib' has no attribute {name!r}")
    return getattr(import_module(f"advlib.{_HOME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
