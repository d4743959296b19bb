"""`robust_accuracy` beside AutoAttack, and `min_perturbation` beside nine targeted searches."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial

import pandas as pd
import torch
import torchattacks
from torch import Tensor, nn

import advlib
from advlib.attacks.descent import length
from advlib.display import plots
from advlib.units import as_budget
from benchmarks.common import DEVICE, RESULTS, network, race, record

CLASSES = 10
KEY = ["network", "norm", "images"]

Attack = Callable[[Tensor, Tensor], Tensor]


def auto_attack(model: nn.Module, eps: float, norm: str, whole: bool) -> dict[str, Attack]:
    """Its stages with the 100 steps of Croce and Hein's standard version; torchattacks' default is 10."""
    options = {"norm": {"linf": "Linf", "l2": "L2"}[norm], "eps": eps, "n_restarts": 1, "seed": 0}
    stages = {
        "APGD-CE": torchattacks.APGD(model, loss="ce", steps=100, **options),
        "APGD-T": torchattacks.APGDT(model, n_classes=CLASSES, steps=100, **options),
    }
    if whole:
        stages["FAB-T"] = torchattacks.FAB(model, multi_targeted=True, n_classes=CLASSES, steps=100, **options)
        stages["Square"] = torchattacks.Square(model, n_queries=5000, **options)
    return {name: partial(in_batches, attack) for name, attack in stages.items()}


def in_batches(attack: Attack, images: Tensor, labels: Tensor) -> Tensor:
    return torch.cat([attack(*batch) for batch in zip(images.split(256), labels.split(256), strict=True)])


def in_turn(
    stages: dict[str, Attack], model: nn.Module, images: Tensor, labels: Tensor, eps: float, norm: str
) -> Iterator[dict[str, object]]:
    """Each stage attacks what the earlier ones left standing, and its seconds include theirs."""
    total = 0.0
    for name, attack in stages.items():
        seconds, points = race({name: partial(attack, images, labels)}, 1)[name]
        stands = (advlib.logits(model, points).argmax(1) == labels) | (length(points - images, norm) > 1.0001 * eps)
        images, labels, total = images[stands], labels[stands], total + seconds
        yield {"attack": name, "seconds": total, "survivors": len(images)}


def last_images(count: int) -> tuple[Tensor, Tensor]:
    images, labels = advlib.load_dataset("cifar10", "test")
    return images[-count:].to(DEVICE), labels[-count:].to(DEVICE)


def robust_accuracy(model: nn.Module, eps: float, norm: str) -> dict[str, Attack]:
    advlib.robust_accuracy(model, *last_images(2), eps=eps, norm=norm)  # for its imports
    return {"advlib": lambda x, y: advlib.robust_accuracy(model, x, y, eps=eps, norm=norm).result.images}


def compare(name: str, norm: str, count: int, whole: bool) -> pd.DataFrame:
    """The budget is the median distance of the last 32 images, so about half of those that are right survive."""
    model, (images, labels) = network(name), last_images(count)
    eps = advlib.min_perturbation(model, images[-32:], norm=norm).distance.quantile(0.5).item()
    pgd = {"PGD-100": lambda x, y: advlib.pgd(model, x, y, eps=eps, norm=norm).images}
    contenders = [robust_accuracy(model, eps, norm), pgd, auto_attack(model, eps, norm, whole)]
    rows = [row for stages in contenders for row in in_turn(stages, model, images, labels, eps, norm)]
    return pd.DataFrame({"network": name, "norm": norm, "images": count, "eps": eps} | row for row in rows)


def ours_again(name: str, norm: str) -> Iterator[pd.DataFrame]:
    """Each recorded run with advlib's row measured anew, at the same budget. The peers take 30 times as long."""
    table = pd.read_csv(RESULTS / "robustness.csv")
    for count, rows in table[(table.network == name) & (table.norm == norm)].groupby("images"):
        model, eps = network(name), rows.eps.iloc[0]
        (row,) = in_turn(robust_accuracy(model, eps, norm), model, *last_images(count), eps, norm)
        rows.loc[rows.attack == "advlib", ["seconds", "survivors"]] = row["seconds"], row["survivors"]
        yield rows


def against_nine(name: str, norm: str, count: int) -> pd.DataFrame:
    model, images = network(name), last_images(count)[0]
    answers = advlib.logits(model, images).argmax(1)
    nearest = partial(advlib.min_perturbation, model, images, answers, norm=norm)
    best = torch.stack([nearest(targets=(answers + step) % CLASSES).distance for step in range(1, CLASSES)]).amin(0)
    ratios = nearest().distance / best
    shares = {"mean_ratio": ratios.mean().item(), "percent_over_5": 100 * (ratios > 1.05).float().mean().item()}
    return pd.DataFrame([{"network": name, "norm": norm, "images": count} | shares])


def add_rows(name: str, rows: pd.DataFrame) -> None:
    """What was not asked for keeps its rows."""
    if (path := RESULTS / f"{name}.csv").exists():
        earlier = pd.read_csv(path)
        rows = pd.concat([earlier[(earlier[KEY] != rows[KEY].iloc[0]).any(axis=1)], rows])
    record(name, rows.sort_values(KEY, kind="stable"))


def plot() -> None:
    """Each network's run with the most images."""
    table = pd.read_csv(RESULTS / "robustness.csv")
    table = table[table.images == table.groupby(KEY[:2]).images.transform("max")]
    plots.use_style()
    names = table.network.unique().tolist()
    _, axes = plots.plt.subplots(2, len(names), figsize=(3.1 * len(names), 5.4), squeeze=False, layout="constrained")
    for (name, norm, count), rows in table.groupby(KEY):
        axis, ours = axes[int(norm == "l2"), names.index(name)], rows[rows.attack == "advlib"]
        theirs, pgd = rows[rows.attack.str.startswith(("APGD", "FAB", "Square"))], rows[rows.attack == "PGD-100"]
        axis.axhline(ours.survivors.item(), color=plots.BLUE, linewidth=0.6)
        axis.plot(ours.seconds, ours.survivors, "o", color=plots.BLUE, label="robust_accuracy")
        axis.plot(pgd.seconds, pgd.survivors, "x", color=plots.GREY, label="PGD-100")
        axis.plot(theirs.seconds, theirs.survivors, "s-", color="C1", label="APGD-CE, then APGD-T")
        axis.set(xscale="log", xlabel="seconds", ylabel=f"survivors of {count:,}")
        axis.set(title=f"{name}, {as_budget(rows.eps.iloc[0], norm)}", ylim=(rows.survivors.min() - 2, None))
        axis.yaxis.get_major_locator().set_params(integer=True)
    axis.figure.legend(*axis.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    (RESULTS / "survivors_against_time.png").write_bytes(plots.to_png(100))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", default=["standard", "adversarial"])
    parser.add_argument("--norms", nargs="+", default=["linf", "l2"], choices=["linf", "l2"])
    parser.add_argument("--images", type=int, default=1000, help="for robust_accuracy, or 0")
    parser.add_argument("--nearest", type=int, default=200, help="images for min_perturbation, or 0")
    parser.add_argument("--whole", action="store_true", help="run AutoAttack's FAB-T and Square too")
    parser.add_argument("--ours-again", action="store_true", help="keep the recorded budgets and the peers' rows")
    arguments = parser.parse_args()
    for name in arguments.networks:
        for norm in arguments.norms:
            if arguments.ours_again:
                for rows in ours_again(name, norm):
                    add_rows("robustness", rows)
            elif arguments.images:
                add_rows("robustness", compare(name, norm, arguments.images, arguments.whole))
            if arguments.nearest:
                add_rows("nearest", against_nine(name, norm, arguments.nearest))
    plot()
