"""Small models with known answers, and data files in their real formats."""

import io
import json
import re
from functools import partial

import nbformat
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from torch import nn

import advlib
from advlib._engine.seeds import generator

FIXED_BUDGET = {
    "fgsm": partial(advlib.fgsm, eps=0.1),
    "bim": partial(advlib.bim, eps=0.1, steps=5),
    "pgd": partial(advlib.pgd, eps=0.1, steps=5),
    "pgd_l2": partial(advlib.pgd, eps=1.0, steps=5, norm="l2"),
}
MINIMAL = {
    **{f"min_{m}": partial(advlib.min_perturbation, method=m, max_eps=0.3) for m in ("auto", "fgsm", "pgd", "bim")},
    "fmn": partial(advlib.fmn, steps=30),
    "carlini_wagner": partial(advlib.carlini_wagner, steps=30, searches=2),
    "lbfgs": partial(advlib.lbfgs, steps=8, searches=3),
    "jsma": partial(advlib.jsma, max_fraction=0.5),
}
ATTACKS = FIXED_BUDGET | MINIMAL


def grey_images(count=12, seed=0):
    """Far enough from black and white that the pixel limits play no part."""
    return 0.4 + 0.2 * torch.rand(count, 3, 6, 6, generator=generator(seed))


def linear(classes=2, seed=0):
    """Unequal weights, with the boundaries passing through mid-grey."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(108, classes))
    weight = torch.randn(classes, 108, generator=generator(seed)) * torch.linspace(0.5, 1.5, classes)[:, None]
    model[1].load_state_dict({"weight": weight, "bias": -weight.sum(1) / 2})
    return model


def linear_distance(model, images, norm):
    """The logit gap over the dual norm of the weight difference, for the nearest class."""
    weight, bias = model[1].weight.detach().double(), model[1].bias.detach().double()
    logits = images.flatten(1).double() @ weight.T + bias
    top, labels = logits.max(1, keepdim=True)
    slopes = (weight[labels] - weight).norm({"linf": 1, "l2": 2}[norm], dim=2)
    return ((top - logits) / slopes).nan_to_num(torch.inf).amin(1)


class Wrapped(nn.Module):
    def __init__(self, model, before=lambda x: x, after=lambda z: z):
        super().__init__()
        self.model, self.before, self.after = model, before, after

    def forward(self, x):
        return self.after(self.model(self.before(x)))


def random_pixels(count, classes=10, seed=0):
    """NHWC bytes and labels. Each class has a colour of its own, so that there is something to learn."""
    labels = np.arange(count) % classes
    colours = np.random.default_rng(0).integers(0, 200, (classes, 1, 1, 3))
    return (colours[labels] + np.random.default_rng(seed).integers(0, 56, (count, 32, 32, 3))).astype(np.uint8), labels


def write_parquet(path, pixels, labels, image_column="img", label_column="label", names=None):
    def png(image):
        Image.fromarray(image).save(buffer := io.BytesIO(), "png")
        return {"bytes": buffer.getvalue(), "path": ""}

    table = pa.table({image_column: [png(image) for image in pixels], label_column: labels})
    if names:
        about = {"info": {"features": {label_column: {"names": names}}}}
        table = table.replace_schema_metadata({"huggingface": json.dumps(about)})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def write_class_folders(folder, pixels, labels, names):
    for row, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        (folder / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / names[label] / f"{row}.png")


PARAMETERS = 'profile = "demo"\ndataset = None\nseed = None\nsettings = []'
START = "import advlib\nrun = advlib.start(profile, dataset, seed, settings)"


def write_notebook(path, *cells):
    """Each cell is its code, or a tag and its code."""
    notebook = nbformat.v4.new_notebook(metadata={"kernelspec": {"name": "python3", "display_name": "Python"}})
    for cell in cells:
        *tags, source = [cell] if isinstance(cell, str) else cell
        notebook.cells.append(nbformat.v4.new_code_cell(source, metadata={"tags": tags}))
    path.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(notebook, path)
    return path


# Changes that shrink any profile to seconds.
TINY = [
    "a={training: {epochs: 3}, steps: 5, relative_step: 0.5, untargeted_steps: 2, attacked_seeds: 1, test_images: 60}",
    "b={training: {epochs: 2}, detector: {epochs: 3}, test_images: 60, comparison_images: 12}",
]

# For a browser: the lowest contrast, by WCAG's formula, of any visible text within the elements that it is given.
LOWEST_CONTRAST = """elements => {
  const channels = colour => colour.match(/[\\d.]+/g).map(Number);
  const linear = value => (value /= 255) <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4;
  const brightness = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b) + 0.05;
  const behind = element => {
    const colour = channels(getComputedStyle(element).backgroundColor);
    return colour[3] === 0 ? behind(element.parentElement) : colour;
  };
  const isWords = node => node.nodeType === 3 && /\\w/.test(node.data);
  const hasText = element => element.offsetHeight && [...element.childNodes].some(isWords);
  return Math.min(...elements.flatMap(each => [each, ...each.querySelectorAll("*")]).filter(hasText).map(element => {
    const pair = [channels(getComputedStyle(element).color), behind(element)].map(brightness);
    return Math.max(...pair) / Math.min(...pair);
  }));
}"""
