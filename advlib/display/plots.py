"""One style for all figures, and the figures that several notebooks draw."""

import io
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.layout_engine import ConstrainedLayoutEngine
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
WIDTH = 5.6  # inches at most, so that 10-point text is still 6 points high in one column of a two-column paper
DASHES, MARKERS = ["-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1))], "os^Dv"  # for telling lines apart without colour
RECIPES = {  # each recipe's title, colour, and table in paper A
    "standard": ("standard", BLUE, "A2"),
    "adversarial": ("adversarial training", GREEN, "A3"),
    "sam": ("SAM", ORANGE, "A4"),
    "robust": ("trained on $D_R$", PURPLE, "A6"),
}


def use_style() -> None:
    rc = {"axes.spines.top": False, "axes.spines.right": False, "grid.color": "0.92", "legend.frameon": False}
    sizes = ["font.size", "axes.labelsize", "axes.titlesize", "legend.fontsize", "xtick.labelsize", "ytick.labelsize"]
    rc |= dict.fromkeys(sizes, 10)
    rc |= {"figure.constrained_layout.hspace": 0.08, "figure.constrained_layout.wspace": 0.05}
    rc["pdf.fonttype"] = 42  # publishers refuse the default, Type 3
    sns.set_theme("notebook", "whitegrid", "colorblind", "DejaVu Sans", color_codes=False, rc=rc)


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


def to_pdf() -> bytes:
    """Render the current figure, and leave it open."""
    pdf = io.BytesIO()
    plt.savefig(pdf, format="pdf", bbox_inches="tight", metadata={"CreationDate": None})
    return pdf.getvalue()


def subplots(count: int = 1, width: float = 4.6, height: float = 3.1, one_row: bool = False, **options: Any) -> Any:
    """A new figure's `count` axes, each `width` by `height` inches at most. `options` go to pyplot.

    They shrink and wrap to fit a column of a paper, unless they are to stay in `one_row`.
    """
    columns = count if one_row else min(count, 3 if width < WIDTH / 3 else 2)
    rows = math.ceil(count / columns)
    if not one_row and columns * width > WIDTH:
        width, height = WIDTH / columns, height if columns == 1 else min(height, 2.7 if rows == 1 else 2.2)
    size = (columns * width, rows * height)
    axes = plt.subplots(rows, columns, figsize=size, layout="constrained", squeeze=False, **options)[1].flatten()
    for spare in axes[count:]:
        spare.remove()
    return axes[:count]


def lines() -> Iterator[dict[str, Any]]:
    """Styles for one line after another, which differ in greyscale too."""
    for colour, dashes in zip(cycle(sns.color_palette("colorblind")), cycle(DASHES)):
        yield {"color": colour, "linestyle": dashes}


def legend_above(axis: Axes, columns: int = 3) -> None:
    """One legend for the whole figure, from this `axis`, in so many `columns`."""
    figure: Any = axis.figure
    handles, labels = axis.get_legend_handles_labels()
    figure.set_figheight(figure.get_figheight() + 0.25 * math.ceil(len(labels) / columns))
    figure.legend(handles, labels, loc="outside upper center", ncols=columns, columnspacing=1.2)
    for each in figure.axes:
        if each.get_legend():
            each.get_legend().remove()


def amplified(perturbations: Tensor) -> Tensor:
    """Perturbations as pictures: grey is no change, and each one's largest change is black or white."""
    return 0.5 + perturbations / per_image(2 * length(perturbations, "linf").clamp_min(1e-12))


def visible(images: Tensor) -> Tensor:
    """What a screen can show of `images` with any number of channels: the first three, or else the first."""
    return images[..., : 3 if images.shape[-3] >= 3 else 1, :, :]


def gallery(
    rows: Mapping[str, Tensor], captions: Mapping[str, Sequence[str]] | None = None, size: float = 1.15
) -> None:
    """One labelled row of pictures for each entry, each at most `size` inches wide.

    `captions` go under the pictures of the rows that they name. Rows of over six pictures go on below, in fours.
    """
    captions, count = captions or {}, max(1, *map(len, rows.values()))
    columns = count if count <= 6 else 4
    strips = [
        (name, images[first : first + columns], captions.get(name, ())[first : first + columns])
        for first in range(0, count, columns)
        for name, images in rows.items()
    ]
    size = min(size, (WIDTH - 0.45) / columns)
    text_lines = sum(max((text.count("\n") + 1 for text in texts), default=0) for *_, texts in strips)
    shape = (columns * size + 0.45, len(strips) * size + 0.17 * text_lines)
    _, grid = plt.subplots(
        len(strips), columns, figsize=shape, layout=ConstrainedLayoutEngine(hspace=0, wspace=0), squeeze=False
    )
    for axes, (name, images, texts) in zip(grid, strips, strict=True):
        for axis in axes:
            axis.set(xticks=[], yticks=[], frame_on=False)
        for axis, image in zip(axes, images, strict=False):
            pixels = visible(image).permute(1, 2, 0).cpu().numpy()
            axis.imshow(pixels, cmap="gray", vmin=0, vmax=1, interpolation="none")
        for axis, text in zip(axes, texts, strict=False):
            axis.set_xlabel(text, fontsize=9, parse_math=False)
        axes[0].set_ylabel(name, fontsize=9)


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
    width = 1.85 if len(budgets) % 3 == 0 else 2.7
    for axis, (eps, values) in zip(subplots(len(budgets), width, 2.5, sharey=True), budgets, strict=True):
        js_histogram(axis, values, style_of(recipe)[1], top, bug_below)
        axis.set_title(f"ε = {as_budget(eps, _norm_of(samples))}, n = {values.count()}", fontsize=9.5)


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
    ticks = [1, 10, 30, 50, 70, 90, 97, 99, 99.9, 99.99]
    axis.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axis.set_xlim(100 * expit(odds.min() - 0.2), 100 * expit(odds.max() + 0.2))


def bug_shares(by_seed: pd.DataFrame, dataset: str, bug_below: float = 0.1) -> None:
    """The share of bugs against the budget: a dot for each attacked seed, beside the paper's curves."""
    ours, theirs = subplots(2, sharey=True)
    budgets: list[float] = []
    spare_colours = cycle(sns.color_palette("colorblind")[5:])
    for (recipe, rows), marker in zip(by_seed.groupby("recipe", sort=False), cycle(MARKERS)):
        label, colour, table = style_of(recipe)
        if recipe not in RECIPES:
            colour = next(spare_colours)
        sns.lineplot(rows, x="eps", y=f"below_{bug_below}", errorbar=None, color=colour, ax=ours)
        sns.scatterplot(rows, x="eps", y=f"below_{bug_below}", color=colour, marker=marker, label=label, ax=ours)
        if published := published_table(table, dataset):
            theirs.plot(published.table.eps, published.table["below_0.1"], "--", marker=marker, color=colour)
            theirs.set_title(
                f"Published, {DATASET_TITLES[published.dataset]}" + ("" if bug_below == 0.1 else ", < 0.1")
            )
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
    legend_above(ours)


def loss_surface(axis: Axes3D, surface: Tensor, top: float) -> None:
    """Draw a `surface` from `sharpness.loss_surface` on a 3D `axis` that reaches up to `top`."""
    alphas = np.linspace(-1, 1, len(surface))
    grid = np.meshgrid(alphas, alphas, indexing="ij")
    axis.plot_surface(*grid, surface.numpy(), cmap="viridis", vmin=0, vmax=top, linewidth=0, antialiased=False)
    axis.set(xlabel="$α_1$", ylabel="$α_2$", zlim=(0, top or 1), xticks=[-1, 0, 1], yticks=[-1, 0, 1])
    for each in "xy":
        axis.tick_params(each, pad=-2)
    axis.set_box_aspect(None, zoom=0.85)
