"""One style for all figures, and the figures that several notebooks draw."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator
from mpl_toolkits.mplot3d import Axes3D
from scipy.special import expit, logit
from torch import Tensor

from advlib.attacks.descent import length, per_image
from advlib.display.formatting import DATASET_TITLES
from advlib.experiments.published import published_table
from advlib.units import as_budget

JS_DELTA = r"$JS_\Delta$"
BLUE, ORANGE, GREEN, RED, PURPLE, *_ = sns.color_palette("colorblind")
GREY = "0.45"
RECIPES = {  # each recipe's title, colour, and table in paper A
    "standard": ("standard", BLUE, "A2"),
    "adversarial": ("adversarial training", GREEN, "A3"),
    "sam": ("SAM", ORANGE, "A4"),
    "robust": ("trained on $D_R$", PURPLE, "A6"),
}


def use_style() -> None:
    rc = {"axes.spines.top": False, "axes.spines.right": False, "grid.color": "0.92", "legend.frameon": False}
    sns.set_theme("notebook", "whitegrid", "colorblind", "DejaVu Sans", 0.9, color_codes=False, rc=rc)


@contextmanager
def styled() -> Iterator[None]:
    """The style for one figure, leaving the caller's own as it was."""
    with plt.rc_context():
        use_style()
        yield


def to_png(dpi: int) -> bytes:
    """Render the current figure, and close it."""
    png = io.BytesIO()
    plt.savefig(png, format="png", dpi=dpi, bbox_inches="tight", metadata={"Software": None})
    plt.close()
    return png.getvalue()


def subplots(columns: int = 1, width: float = 4.6, height: float = 3.3, **options: object) -> np.ndarray:
    """A new figure's axes, in one row of `columns`, each `width` by `height` inches. `options` go to pyplot."""
    size = (columns * width, height)
    return plt.subplots(1, columns, figsize=size, layout="constrained", squeeze=False, **options)[1][0]  # type: ignore[call-overload]


def amplified(perturbations: Tensor) -> Tensor:
    """Perturbations as pictures: grey is no change, and each one's largest change is black or white."""
    return 0.5 + perturbations / per_image(2 * length(perturbations, "linf").clamp_min(1e-12))


def visible(images: Tensor) -> Tensor:
    """What a screen can show of `images` with any number of channels: the first three, or else the first."""
    return images[..., : 3 if images.shape[-3] >= 3 else 1, :, :]


def gallery(
    rows: Mapping[str, Tensor], captions: Mapping[str, Sequence[str]] | None = None, size: float = 1.15
) -> None:
    """One labelled row of pictures for each entry. `captions` go under the pictures of the rows that they name."""
    captions = captions or {}
    columns = max(1, *map(len, rows.values()))
    lines = sum(max((text.count("\n") + 1 for text in texts), default=0) for texts in captions.values())
    shape = (columns * size + 1.2, len(rows) * size + 0.16 * lines)
    _, grid = plt.subplots(len(rows), columns, figsize=shape, layout="constrained", squeeze=False)
    for axes, (name, images) in zip(grid, rows.items(), strict=True):
        for axis in axes:
            axis.set(xticks=[], yticks=[], frame_on=False)
        for axis, image in zip(axes, images, strict=False):
            axis.imshow(
                visible(image).permute(1, 2, 0).cpu().numpy(), cmap="gray", vmin=0, vmax=1, interpolation="nearest"
            )
        for axis, text in zip(axes, captions.get(name, ()), strict=False):
            axis.set_xlabel(text, fontsize=9, parse_math=False)
        axes[0].set_ylabel(name, rotation=0, ha="right", va="center")


def js_histogram(
    axis: Axes, values: pd.Series, colour: object = BLUE, top: float = 1.5, bug_below: float = 0.1
) -> None:
    """The bugs are shaded. The last bar also holds everything beyond `top`."""
    values = values.dropna().clip(upper=top - 1e-9)
    sns.histplot(x=values.to_numpy(), bins=round(top * 10), binrange=(0, top), stat="percent", color=colour, ax=axis)
    axis.axvspan(0, bug_below, color=RED, alpha=0.12, linewidth=0)
    axis.set(xlim=(0, top), xlabel=JS_DELTA, ylabel="% of changed samples")


def style_of(recipe: str) -> tuple[str, object, str]:
    """A `recipe`'s title, colour, and table in paper A. A user's own recipe has no table."""
    return RECIPES.get(recipe, (recipe, GREY, ""))


def _norm_of(rows: pd.DataFrame) -> str:
    return next(iter(rows.get("norm", ())), "linf")


def js_histograms(samples: pd.DataFrame, recipe: str, bug_below: float = 0.1) -> None:
    """One histogram for each budget, from the gathered `samples` of one `recipe` and the first attacked seed."""
    budgets = samples[(samples.recipe == recipe) & (samples.seed == 0)].groupby("eps").js_delta
    top = max(1.5, np.ceil(2 * np.nan_to_num(budgets.quantile(0.95).max())) / 2)
    for axis, (eps, values) in zip(subplots(len(budgets), 2.7, 2.7, sharey=True), budgets, strict=True):
        js_histogram(axis, values, style_of(recipe)[1], top, bug_below)
        axis.set_title(f"ε = {as_budget(eps, _norm_of(samples))}, n = {values.count()}")


def budget_axis(axis: Axes, budgets: Sequence[float], norm: str = "linf") -> None:
    """Make the x `axis` logarithmic, with a tick at each of the `budgets` in this `norm`."""
    ticks = sorted(set(budgets))
    scale, unit = (255, "255ths") if norm == "linf" else (1, "L2")
    axis.set(xscale="log", xlabel=f"budget ε, in {unit}")
    axis.set_xticks(ticks, [f"{eps * scale:.3g}" for eps in ticks])
    axis.xaxis.set_minor_locator(NullLocator())


def confidence_axis(axis: Axes, percentages: pd.Series) -> None:
    """Make the x `axis` show these `percentages` by their odds, so that 99 and 99.9 lie as far apart as 50 and 90."""
    odds = logit(percentages.clip(0.01, 99.999) / 100)
    axis.set_xscale("function", functions=(lambda x: logit(np.clip(x / 100, 1e-9, 1 - 1e-9)), lambda x: 100 * expit(x)))
    ticks = [1, 10, 30, 50, 70, 80, 90, 95, 98, 99, 99.7, 99.9, 99.99]
    axis.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axis.set_xlim(100 * expit(odds.min() - 0.2), 100 * expit(odds.max() + 0.2))


def bug_shares(by_seed: pd.DataFrame, dataset: str, bug_below: float = 0.1) -> None:
    """The share of bugs against the budget: a dot for each attacked seed, beside the paper's curves."""
    ours, theirs = subplots(2, sharey=True)
    budgets: list[float] = []
    spare_colours = cycle(sns.color_palette("colorblind")[5:])
    for recipe, rows in by_seed.groupby("recipe", sort=False):
        label, colour, table = style_of(recipe)
        if recipe not in RECIPES:
            colour = next(spare_colours)
        sns.lineplot(rows, x="eps", y=f"below_{bug_below}", errorbar=None, color=colour, label=label, ax=ours)
        sns.scatterplot(rows, x="eps", y=f"below_{bug_below}", color=colour, alpha=0.7, ax=ours)
        if published := published_table(table, dataset):
            theirs.plot(published.table.eps, published.table["below_0.1"], "s--", color=colour)
            theirs.set_title(f"Published, {DATASET_TITLES[published.dataset]}, below 0.1")
            budgets += list(published.table.eps)
    budget_axis(ours, by_seed.eps, _norm_of(by_seed))
    if budgets:
        budget_axis(theirs, budgets)
    else:
        theirs.remove()
    ours.set(
        title=f"Measured, {DATASET_TITLES.get(dataset, dataset)}",
        ylabel=f"% with {JS_DELTA} < {bug_below}",
        ylim=(-2, None),
    )


def loss_surface(axis: Axes3D, surface: Tensor, top: float) -> None:
    """Draw a `surface` from `sharpness.loss_surface` on a 3D `axis` that reaches up to `top`."""
    alphas = np.linspace(-1, 1, len(surface))
    grid = np.meshgrid(alphas, alphas, indexing="ij")
    axis.plot_surface(*grid, surface.numpy(), cmap="viridis", vmin=0, vmax=top, linewidth=0, antialiased=False)
    axis.set(xlabel="$α_1$", ylabel="$α_2$", zlim=(0, top), xticks=[-1, 0, 1], yticks=[-1, 0, 1])
    axis.set_box_aspect(None, zoom=0.85)
