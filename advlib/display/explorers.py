"""Interactive figures for JupyterLab. In a batch run each one draws its first view, as a plain picture."""

import base64
import math
from collections.abc import Callable
from html import escape
from typing import Any

import ipywidgets as widgets
import numpy as np
import pandas as pd
import torch
from IPython.display import display
from matplotlib.axes import Axes
from torch import Tensor, nn

from advlib._engine.inference import logits
from advlib._engine.progress import in_batch_notebook
from advlib.attackability import KINDS, SETTINGS, precision_recall
from advlib.attacks.fixed_budget import bim, fgsm, pgd
from advlib.data import Split
from advlib.display import plots
from advlib.display.saving import EXPLORER
from advlib.js_delta import JSDelta
from advlib.sharpness import loss_surface
from advlib.tables import detection_labels
from advlib.units import in_255ths

DPI = 80
SLIDER: dict[str, Any] = {"continuous_update": False, "style": {"description_width": "initial"}}


class Explorer:
    """Controls above a picture. `draw` takes their values by name and makes one figure."""

    def __init__(self, draw: Callable[..., None], **controls: Any) -> None:
        self.draw, self.controls = draw, controls
        self.status = widgets.HTML()
        self.picture = widgets.Image(format="png", layout={"max_width": "100%", "align_self": "flex-start"})
        self.refresh()  # called directly, so that an error fails the cell
        for control in controls.values():
            control.observe(lambda _: self.refresh(), "value")

    def refresh(self) -> None:
        try:
            self.draw(**{name: control.value for name, control in self.controls.items()})
        except Exception as error:  # JupyterLab would show it only in its log, beside a stale picture
            self.status.value = f'<b style="color:#fff;background:#b2182b">{escape(repr(error))}</b>'
            raise
        self.picture.value, self.status.value = plots.to_png(DPI), ""

    def _ipython_display_(self) -> None:
        """The first view goes with the widgets, and is what a saved notebook keeps: see `saving`."""
        shown: dict[str, Any] = {
            "image/png": base64.b64encode(self.picture.value).decode(),
            "text/plain": "An explorer",
        }
        if not in_batch_notebook():
            row = widgets.HBox(list(self.controls.values()), layout={"flex_flow": "row wrap"})
            shown = widgets.VBox([row, self.status, self.picture])._repr_mimebundle_() | shown
        display(shown, raw=True, metadata={EXPLORER: True})


def _index_slider(description: str, count: int) -> widgets.IntSlider:
    return widgets.IntSlider(0, 0, count - 1, description=description, **SLIDER)


def _budget_slider(description: str, eps: float, top: float) -> widgets.FloatSlider:
    return widgets.FloatSlider(
        round(eps * 255, 2),
        min=0,
        max=math.ceil(min(top, 1) * 255),
        step=0.1 if top > 0.04 else 0.02,
        description=f"{description} × 255",
        **SLIDER,
    )


def _show(axis: Axes, images: Tensor, title: str, columns: int = 1, rows: int = 1) -> None:
    """Images as one tiled picture, which draws much faster than an axis for each."""
    images = plots.visible(images)
    _, channels, height, width = images.shape
    tiles = torch.ones(rows * columns, channels, height + 1, width + 1)
    tiles[: len(images), :, :height, :width] = images[: len(tiles)].cpu()
    sheet = tiles.view(rows, columns, *tiles.shape[1:]).permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
    axis.imshow(sheet[:-1, :-1].numpy(), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    axis.set_axis_off()
    axis.set_title(title, parse_math=False)


def attack(model: nn.Module, metric: JSDelta, data: Split, eps: float) -> Explorer:
    """Pick an image, an attack, a target and a budget."""
    attacks: dict[str, Callable[..., Any]] = {
        "PGD": lambda *given, **options: pgd(*given, **options, steps=40),
        "BIM": lambda *given, **options: bim(*given, **options, steps=40),
        "FGSM": fgsm,
    }

    def draw(row: int, name: str, target: int, budget: float) -> None:
        source = data.images[row : row + 1]
        result = attacks[name](model, source, eps=budget / 255, targets=None if target < 0 else torch.tensor([target]))
        pair = torch.cat([source, result.images])
        own, theirs = logits(model, pair).softmax(1).cpu(), metric.probabilities(pair)
        before, after = own.argmax(1, keepdim=True)
        verdict = "unchanged"
        if before != after and not metric.scale(before, after) > 0:
            verdict = "no reference images"
        elif before != after:
            verdict = f"JS_Δ = {metric(source, before, result.images, after).item():.2f}"

        axes = plots.subplots(5, 2.3, 3, one_row=True, width_ratios=[1, 1, 1, 1.3, 1.3])
        _show(axes[0], source, data.classes[before])
        _show(axes[1], plots.amplified(result.images - source), "perturbation\n(amplified)")
        _show(axes[2], result.images, f"{data.classes[after]}\n{verdict}")
        shown = (own.amax(0) + theirs.amax(0)).argsort(descending=True)[:5].flip(0)
        for axis, title, values in ((axes[3], "attacked model", own), (axes[4], "ensemble", theirs)):
            for offset, label, colour, row_values in zip(
                (0.2, -0.2), ("before", "after"), ("0.75", plots.RED), values, strict=True
            ):
                axis.barh(np.arange(len(shown)) + offset, row_values[shown].numpy(), 0.4, color=colour, label=label)
            axis.set(title=title, xlim=(0, 1), xlabel="probability")
            axis.set_yticks(range(len(shown)), [data.classes[label] for label in shown], parse_math=False)
        axes[4].legend(loc="lower right")

    targets = [("any other class", -1), *((name, label) for label, name in enumerate(data.classes))]
    return Explorer(
        draw,
        row=_index_slider("image", len(data.images)),
        name=widgets.Dropdown(options=list(attacks), description="attack"),
        target=widgets.Dropdown(options=targets, description="target"),
        budget=_budget_slider("ε", eps, 3 * eps),
    )


def composition(samples: pd.DataFrame, adversarial: Callable[[str, float], Tensor]) -> Explorer:
    """Move ε and a range of JS_Δ across the recipes. `adversarial(recipe, eps)` gives the samples' images."""
    groups = dict(list(samples.query("seed == 0").dropna().groupby(["recipe", "eps"])))
    budgets = samples.groupby("recipe", sort=False).eps.unique()

    def draw(recipe: str, eps: float, beta: tuple[float, float]) -> None:
        rows = groups.get((recipe, eps), samples[:0])
        chosen = rows[rows.js_delta.clip(upper=1.5).between(*beta)].sort_values("js_delta")
        left, right = plots.subplots(2, 5, 3, one_row=True)
        plots.js_histogram(left, rows.js_delta, plots.style_of(recipe)[1], bug_below=0)
        left.axvspan(*beta, color=plots.RED, alpha=0.12, linewidth=0)
        left.set_title(f"{plots.style_of(recipe)[0]} at ε = {in_255ths(eps)}")
        images = adversarial(recipe, eps)[chosen.image[:18].tolist()]
        _show(right, images, f"{len(chosen)} of {len(rows)} changed samples are in the range", 6, 3)

    recipes = widgets.Dropdown(options=list(budgets.index), description="recipe")
    measured = widgets.SelectionSlider(options=[0], description="ε", **SLIDER)

    def offer_its_budgets(*_: object) -> None:
        own = sorted(budgets[recipes.value])
        nearest = min(own, key=lambda eps: abs(eps - (measured.value or own[len(own) // 3])))
        measured.options = [(in_255ths(eps), eps) for eps in own]
        measured.value = nearest

    offer_its_budgets()
    recipes.observe(offer_its_budgets, "value")
    beta = widgets.FloatRangeSlider(value=(0, 0.1), min=0, max=1.5, step=0.01, description="β", **SLIDER)
    return Explorer(draw, recipe=recipes, eps=measured, beta=beta)


def surface(model: nn.Module, clean: Tensor, adversarial: Tensor, ranked: pd.DataFrame, radius: float) -> Explorer:
    """The loss around a sample and around its source. `ranked` lists the samples in order of JS_Δ."""

    def draw(rank: int, reach: float, plane: int) -> None:
        row = next(ranked.iloc[[rank]].itertuples())
        cases = {
            "its source": (clean, row.label),
            f"sample with JS_Δ = {row.js_delta:.3f}": (adversarial, row.prediction),
        }
        losses = [loss_surface(model, images[row.image], y, reach / 255, 17, plane) for images, y in cases.values()]
        axes = plots.subplots(2, 4.2, 3.6, one_row=True, subplot_kw={"projection": "3d"})
        for axis, title, loss in zip(axes, cases, losses, strict=True):
            plots.loss_surface(axis, loss, top=max(each.max().item() for each in losses))
            axis.set_title(title)

    return Explorer(
        draw,
        rank=_index_slider("rank by JS_Δ", len(ranked)),
        reach=_budget_slider("radius", radius, 3 * radius),
        plane=_index_slider("random plane", 20),
    )


def detection(
    images: Tensor,
    distances: pd.DataFrame,
    target: str,
    scores: dict[str, pd.DataFrame],
    thresholds: dict[str, float],
) -> Explorer:
    """Move ε, and how many images the detector flags. The labels follow; the detectors stay as they were trained."""

    def draw(kind: str, setting: str, budget: float, count: int) -> None:
        eps = budget / 255
        truth = detection_labels(distances, target, kind, eps)[setting]
        deep = scores[kind].deep.to_numpy()
        flagged = np.argsort(-deep)[:count]
        hits = truth[flagged]

        left, middle, right = plots.subplots(3, 3.6, 3.2, one_row=True)
        if truth.any():
            precision, recall = precision_recall(truth, deep)
            left.step(recall, precision)
            if len(flagged):
                left.plot(hits.sum() / truth.sum(), hits.mean(), "o", color=plots.RED, markersize=9)
        left.set(xlim=(0, 1), ylim=(0, 1.03), xlabel="recall", ylabel="precision")
        left.set_title(f"{truth.sum()} images are {kind} at {in_255ths(eps)}")
        _show(middle, images[flagged[hits][:20]], f"{hits.sum()} flagged rightly", 5, 4)
        _show(right, images[flagged[~hits][:20]], f"{(~hits).sum()} flagged wrongly", 5, 4)

    kinds = widgets.Dropdown(options=KINDS, description="kind")
    budget = _budget_slider("ε", thresholds[kinds.value], 2 * thresholds["robust"])

    def go_to_its_threshold(*_: object) -> None:
        budget.value = round(255 * thresholds[kinds.value], 2)

    kinds.observe(go_to_its_threshold, "value")
    return Explorer(
        draw,
        kind=kinds,
        setting=widgets.Dropdown(options=SETTINGS, value="uni", description="setting"),
        budget=budget,
        count=widgets.IntSlider(len(images) // 5, 0, len(images), description="images flagged", **SLIDER),
    )
