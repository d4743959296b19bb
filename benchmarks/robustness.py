"""`robust_accuracy` beside AutoAttack's gradient attacks, and `min_perturbation` beside nine targeted searches."""

import argparse
from functools import partial

import pandas as pd
import torch
import torchattacks
from torch import Tensor, nn

import advlib
from advlib.attacks.descent import length
from benchmarks.common import DEVICE, RESULTS, network, race, record

CLASSES = 10


def apgd(model: nn.Module, images: Tensor, labels: Tensor, eps: float, norm: str) -> Tensor:
    """APGD-CE, then APGD-T on what is left, as torchattacks' standard AutoAttack runs them."""
    options = {"norm": {"linf": "Linf", "l2": "L2"}[norm], "eps": eps, "steps": 100, "n_restarts": 1, "seed": 0}
    attacks = [torchattacks.APGD(model, loss="ce", **options), torchattacks.APGDT(model, n_classes=CLASSES, **options)]
    both = torchattacks.MultiAttack(attacks)
    return torch.cat([both(*batch) for batch in zip(images.split(256), labels.split(256), strict=True)])


def ours(model: nn.Module, images: Tensor, labels: Tensor, eps: float, norm: str) -> Tensor:
    return advlib.robust_accuracy(model, images, labels, eps=eps, norm=norm).result.images


def compare(name: str, norm: str, count: int) -> dict[str, object]:
    """The budget is the median distance of the first 32 images, so about half of those that are right survive."""
    model = network(name)
    images, labels = (each[-count:].to(DEVICE) for each in advlib.load_dataset("cifar10", "test"))
    few, answers = images[:100], advlib.logits(model, images[:100]).argmax(1)
    nearest = partial(advlib.min_perturbation, model, few, answers, norm=norm)
    found = nearest().distance
    best = torch.stack([nearest(targets=(answers + step) % CLASSES).distance for step in range(1, CLASSES)]).amin(0)
    eps = found[:32].median().item()

    row: dict[str, object] = {"network": name, "norm": norm, "images": count, "eps": eps}
    field = {"advlib": ours, "apgd": apgd}
    for who, (seconds, points) in race(
        {k: partial(v, model, images, labels, eps, norm) for k, v in field.items()}, 1
    ).items():
        broken = (advlib.logits(model, points).argmax(1) != labels) & (length(points - images, norm) <= 1.0001 * eps)
        row |= {f"{who}_seconds": seconds, f"{who}_survivors": int((~broken).sum())}
    ratios = found / best
    return row | {"ratio_to_nine": ratios.mean().item(), "percent_over_5": 100 * (ratios > 1.05).float().mean().item()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", default=["standard", "adversarial"])
    parser.add_argument("--norms", nargs="+", default=["linf", "l2"], choices=["linf", "l2"])
    parser.add_argument("--images", type=int, default=1000)
    arguments = parser.parse_args()
    table = pd.DataFrame(
        compare(name, norm, arguments.images) for name in arguments.networks for norm in arguments.norms
    )
    if (earlier := RESULTS / "robustness.csv").exists():  # what was not asked for keeps its rows
        table = pd.concat([table, pd.read_csv(earlier)]).drop_duplicates(["network", "norm"])
    record("robustness", table)
