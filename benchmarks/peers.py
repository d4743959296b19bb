"""advlib's attacks beside foolbox's, torchattacks' and adversarial-library's, on the same model and images."""

import argparse
import math
import os
import sys
from collections.abc import Callable
from functools import partial
from unittest.mock import Mock

import pandas as pd
import seaborn as sns
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import advlib
from advlib.attacks.descent import length
from advlib.display import plots
from benchmarks.common import DEVICE, RESULTS, network, race, record

sys.modules["visdom"] = Mock()  # adversarial-library imports it for logging only
import foolbox  # noqa: E402
import torchattacks  # noqa: E402
from adv_lib import attacks as adv_lib  # noqa: E402

CEILING = 64 / 255
Contenders = dict[str, Callable[[], Tensor]]
# Each piece of work: its norm, and the share of the images that it gets, since some peers are slow.
WORK = {
    "minimum L∞": ("linf", 1), "minimum L2": ("l2", 1), "smallest FGSM": ("linf", 4), "FGSM": ("linf", 4),
    "BIM-10": ("linf", 1), "PGD-100": ("linf", 1), "C&W": ("l2", 1 / 4), "JSMA": ("l0", 1 / 8),
}  # fmt: skip
OURS = "advlib, by number of steps"
MARKERS = {OURS: "o", "adv-lib FMN-100": "s"}


def bisected_fgsm(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Batched, and 15 rounds, which resolves a typical distance as finely as advlib does."""
    low, high, best = x.new_zeros(len(x), 1, 1, 1), x.new_full((len(x), 1, 1, 1), CEILING), x.clone()
    for _ in range(15):
        eps = (low + high) / 2
        candidate = torchattacks.FGSM(model, eps)(x, y)
        with torch.no_grad():
            fooled = (model(candidate).argmax(1) != y).view_as(eps)
        low, high, best = low.where(fooled, eps), eps.where(fooled, high), candidate.where(fooled, best)
    return best


def predicted(model: nn.Module, attack: Callable[[], Tensor]) -> Tensor:
    """Every advlib attack predicts on its result, which adds half to the cost of a single step."""
    found = attack()
    with torch.no_grad():
        model(found)
    return found


def contenders(work: str, model: nn.Module, x: Tensor, y: Tensor, eps: float) -> Contenders:
    """advlib with its default settings comes first."""

    def ours(attack: Callable[..., advlib.AttackResult], **options: object) -> Callable[[], Tensor]:
        return lambda: attack(model, x, y, **options).images

    def fool(attack: foolbox.Attack, budget: float | None = None) -> Callable[[], Tensor]:
        return lambda: attack(foolbox.PyTorchModel(model, (0, 1), DEVICE), x, y, epsilons=budget)[1]

    kinds = foolbox.attacks
    match work:
        case "minimum L∞" | "minimum L2":
            norm = WORK[work][0]
            field = {
                "advlib": ours(advlib.min_perturbation, norm=norm),
                **{f"advlib, {n} steps": ours(advlib.min_perturbation, norm=norm, steps=n) for n in (8, 18, 60)},
                "advlib FMN-100": ours(advlib.fmn, norm=norm),
                "adv-lib FMN-100": partial(adv_lib.fmn, model, x, y, 2 if norm == "l2" else math.inf, steps=100),
                "foolbox FMN-100": fool((kinds.L2FMNAttack if norm == "l2" else kinds.LInfFMNAttack)(steps=100)),
            }
            if norm == "l2":
                field["adv-lib DDN-100"] = partial(adv_lib.ddn, model, x, y, steps=100, levels=None)
                field["foolbox DDN-100"] = fool(kinds.DDNAttack(steps=100))
            return field
        case "smallest FGSM":
            first = ours(advlib.min_perturbation, method="fgsm", max_eps=CEILING)
            return {"advlib": first, "torchattacks, bisected": partial(bisected_fgsm, model, x, y)}
        case "FGSM":
            theirs = partial(torchattacks.FGSM(model, eps), x, y)
            judged = {"torchattacks, then predicting": partial(predicted, model, theirs)}
            return {"advlib": ours(advlib.fgsm, eps=eps), "torchattacks": theirs, **judged}
        case "BIM-10":
            theirs = partial(torchattacks.BIM(model, eps, eps / 4, 10), x, y)
            return {"advlib": ours(advlib.bim, eps=eps, steps=10), "torchattacks": theirs}
        case "PGD-100":
            return {
                "advlib": ours(advlib.pgd, eps=eps),
                "advlib, stop_early": ours(advlib.pgd, eps=eps, stop_early=True),
                "torchattacks": partial(torchattacks.PGD(model, eps, eps / 40, 100), x, y),
                "adv-lib": partial(adv_lib.pgd_linf, model, x, y, eps, steps=100, relative_step_size=1 / 40),
                "foolbox": fool(kinds.LinfPGD(rel_stepsize=1 / 40, steps=100), eps),
            }
        case "C&W":
            return {
                "advlib": ours(advlib.carlini_wagner),
                "advlib, 2×25 steps": ours(advlib.carlini_wagner, steps=25, searches=2),
                "advlib L-BFGS": ours(advlib.lbfgs),
                "foolbox, 9×200 steps": fool(kinds.L2CarliniWagnerAttack(steps=200)),
                "torchattacks, 500 steps": partial(torchattacks.CW(model, steps=500), x, y),
            }
    runner_up, jsma = advlib.logits(model, x).topk(2).indices[:, 1], torchattacks.JSMA(model)
    jsma.set_mode_targeted_by_label(quiet=True)
    return {"advlib": ours(advlib.jsma, targets=runner_up), "torchattacks": partial(jsma, x, runner_up)}


def compare(name: str, count: int, works: list[str], rounds: int) -> pd.DataFrame:
    model, rows = network(name), []
    images = advlib.load_dataset("cifar10", "test")[0][-4 * count :]  # the search was tuned on other images
    if name == "imagenet":
        images = F.interpolate(images, 224, mode="bilinear")
    eps = advlib.min_perturbation(model, images[:32]).distance.median().item()  # so that about half succeed
    for work in works:
        norm, share = WORK[work]
        x = images[: round(share * count)]
        y, own = advlib.logits(model, x).argmax(1), None
        field = contenders(work, model, x, y, eps)
        for contender, (seconds, found) in race(field, 1 if work in ("C&W", "JSMA") else rounds).items():
            # Peers stop at the very boundary, so they are judged a hair further out, and charged nothing for it.
            fooled = advlib.logits(model, (x + 1.001 * (found - x)).clamp(0, 1)).argmax(1) != y
            distance = length(found - x, norm).where(fooled, torch.nan)
            own = own or (seconds, distance)
            rows.append(
                {"network": name, "work": work, "attack": contender, "images": len(x), "seconds": seconds}
                | {"time_vs_advlib": seconds / own[0], "fooled": int(fooled.sum())}
                | {"mean_distance": distance.nanmean().item(), "advlib_ratio": (own[1] / distance).nanmean().item()}
            )
    return pd.DataFrame(rows)


def plot() -> None:
    table = pd.concat(pd.read_csv(path) for path in sorted(RESULTS.glob("peers_*.csv")))
    table["distance"] = 1 / table.advlib_ratio
    table["attack"] = table.attack.str.replace(r"^advlib(, .*)?$", OURS, regex=True)
    plots.use_style()
    for axis, work in zip(plots.subplots(2, 5.2, 3.6, one_row=True), ("minimum L∞", "minimum L2"), strict=True):
        rows = table[(table.work == work) & table.attack.isin(MARKERS)]
        style = {"x": "time_vs_advlib", "y": "distance", "hue": "network", "ax": axis}
        sns.lineplot(rows[rows.attack == OURS], legend=False, **style)
        sns.scatterplot(rows, style="attack", markers=MARKERS, s=60, legend=work == "minimum L2", **style)
        axis.set(xscale="log", title=work, xlabel="time / advlib's default", ylabel="distance / advlib's default")
        axis.set_xticks([0.5, 1, 2, 5, 10, 20], ["0.5", "1", "2", "5", "10", "20"])
        axis.minorticks_off()
    sns.move_legend(axis, "center left", bbox_to_anchor=(1, 0.5))
    (RESULTS / "distance_against_time.png").write_bytes(plots.to_png(110))


if __name__ == "__main__":
    published = ["resnet32"] if os.environ.get("ADVLIB_TEST_REFERENCE") else []
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", default=[*published, "standard", "adversarial"])
    parser.add_argument("--work", nargs="+", default=list(WORK), choices=WORK)
    parser.add_argument("--images", type=int, help="default: 64 for a ResNet on a CPU, and otherwise 256")
    parser.add_argument("--rounds", type=int, default=3, help="the best time counts; C&W and JSMA run once")
    arguments = parser.parse_args()
    for name in arguments.networks:
        count = arguments.images or (64 if "resnet" in name and DEVICE.type == "cpu" else 256)
        works = [work for work in arguments.work if work != "JSMA" or name == arguments.networks[0]]
        table = compare(name, count, works, arguments.rounds)
        if (earlier := RESULTS / f"peers_{name}.csv").exists():  # work that was not asked for keeps its rows
            table = pd.concat([table, pd.read_csv(earlier).query("work not in @works")])
        record(f"peers_{name}", table)
    if {"minimum L∞", "minimum L2"} <= set(arguments.work):
        plot()
