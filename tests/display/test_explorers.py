"""The explorers, called directly and driven in real JupyterLab."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

import ipywidgets as widgets
import matplotlib.pyplot as plt
import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import LOWEST_CONTRAST, PARAMETERS, START, TINY, write_notebook

import advlib
from advlib.data import Split
from advlib.display import explorers
from advlib.experiments.project import HOME


def test_an_error_in_a_callback_is_raised_and_shown():
    def draw(divisor):
        plt.plot([1 / divisor])

    with pytest.raises(ZeroDivisionError):
        explorers.Explorer(draw, divisor=widgets.IntSlider(0))
    explorer = explorers.Explorer(draw, divisor=widgets.IntSlider(1))
    with pytest.raises(ZeroDivisionError):
        explorer.controls["divisor"].value = 0
    assert "ZeroDivisionError" in explorer.status.value


def test_every_control_of_the_attack_explorer_changes_the_picture(digit_models, digits):
    data = Split(*digits, [f"${digit}_$" for digit in range(10)])
    explorer = explorers.attack(digit_models[0], advlib.JSDelta(digit_models[1:], *digits), data, eps=0.15)
    pictures = {bytes(explorer.picture.value)}
    for control, value in (("row", 3), ("target", int(digits[1][3])), ("name", "FGSM"), ("budget", 0)):
        explorer.controls[control].value = value
        pictures.add(bytes(explorer.picture.value))
    assert len(pictures) == 5


def all_explorers(channels):
    """On made-up images, with recipes that were measured at different budgets."""
    images, labels = torch.rand(40, channels, 8, 8), torch.arange(40) % 3
    model, *judges = (advlib.build_model("tiny_plain", channels=channels, classes=3, seed=k) for k in range(3))
    spread = np.linspace(0.01, 1.6, 40)
    rows = pd.DataFrame({"image": range(40), "seed": 0, "label": labels, "prediction": 1, "js_delta": spread})
    samples = pd.concat(
        rows.assign(recipe=recipe, eps=eps / 255)
        for recipe, budgets in {"standard": (4, 8), "adversarial": (8, 16, 32)}.items()
        for eps in budgets
    )
    distances = pd.DataFrame({"seen": spread / 20, "unseen": np.roll(spread, 5) / 20})
    scores = {"attackable": pd.DataFrame({"deep": 1 - spread}), "robust": pd.DataFrame({"deep": spread * 1e-9})}
    metric = advlib.JSDelta(judges, images[labels < 2], labels[labels < 2])  # without the last class
    return {
        "attack": lambda: explorers.attack(model, metric, Split(images, labels, ["$a", "b", "c"]), eps=0.3),
        "composition": lambda: explorers.composition(samples, lambda recipe, eps: images),
        "surface": lambda: explorers.surface(model, images, images.flip(0), rows, radius=0.05),
        "detection": lambda: explorers.detection(
            images, distances, "unseen", scores, {"attackable": 0.03, "robust": 0.06}
        ),
    }


@pytest.mark.parametrize("kind", ["attack", "composition", "surface", "detection"])
@pytest.mark.parametrize("channels", [1, 3])
def test_every_control_works_at_both_ends_of_its_range(kind, channels):
    torch.manual_seed(0)
    explorer = all_explorers(channels)[kind]()
    for name, control in explorer.controls.items():
        start, pictures = control.index if hasattr(control, "options") else control.value, set()
        if hasattr(control, "options"):
            field, ends = "index", (0, len(control.options) - 1)
        elif isinstance(start, tuple):
            field, ends = "value", ((control.min, control.min), (control.min, control.max))
        else:
            field, ends = "value", (control.min, control.max)
        for end in ends:
            setattr(control, field, end)
            pictures.add(bytes(explorer.picture.value))
        assert len(pictures) == 2 or name == "target", name  # which may be the class that is nearest anyway
        setattr(control, field, start)


def test_the_sliders_offer_what_there_is_for_each_recipe_and_kind():
    composition, detection = (all_explorers(1)[kind]() for kind in ("composition", "detection"))
    for recipe, budgets in (("standard", ["4/255", "8/255"]), ("adversarial", ["8/255", "16/255", "32/255"])):
        composition.controls["recipe"].value = recipe
        assert [label for label, _ in composition.controls["eps"].options] == budgets

    detection.controls["kind"].value, flagged = "robust", []
    assert detection.controls["budget"].value == pytest.approx(0.06 * 255)
    for count in (0, 1, 17, 40):  # although all the scores are near 0
        detection.draw("robust", "all", 15.3, count)
        flagged.append(sum(int(axis.get_title().split()[0]) for axis in plt.gcf().axes[1:]))
        plt.close()
    assert flagged == [0, 1, 17, 40]


@pytest.fixture(scope="module")
def lab(browser, tmp_path_factory):
    """A browser, a folder, and the address of a JupyterLab on loopback that serves it."""
    folder, token = tmp_path_factory.mktemp("lab"), secrets.token_hex()
    places = {f"JUPYTER_{name}_DIR": str(folder / ".jupyter") for name in ("RUNTIME", "CONFIG", "DATA")}
    places["JUPYTERLAB_SETTINGS_DIR"] = str(folder / ".jupyter/settings")
    options = [
        "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", f"--IdentityProvider.token={token}",
        "--LabApp.expose_app_in_browser=True", "--LabApp.news_url=None", "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]  # fmt: skip
    with subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *options], cwd=folder, env=os.environ | places
    ) as server:
        try:
            for _ in range(600):
                with contextlib.suppress(StopIteration, ValueError):
                    url = json.loads(next(folder.glob(".jupyter/jpserver-*.json")).read_text())["url"]
                    break
                time.sleep(0.1)
            yield browser, folder, f"{url}lab/tree/{{}}?reset&token={token}"
        finally:
            server.terminate()


def opened(browser, address):
    page = browser.new_page(viewport={"width": 1400, "height": 12_000})
    page.goto(address)
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus === 'idle'", timeout=60_000
    )
    return page


def command(page, name, **arguments):
    page.evaluate("([name, given]) => { jupyterapp.commands.execute(name, given) }", [name, arguments])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("10_js_delta", ["attack"]),
        ("12_sharpness_and_sam", ["surface", "composition"]),
        ("21_detectors", ["detection"]),
    ],
)
def test_moving_a_slider_in_jupyterlab_changes_the_picture(lab, name, kinds):
    from playwright.sync_api import expect

    browser, folder, address = lab
    notebook = nbformat.read(HOME / f"notebooks/{name}.ipynb", 4)
    sources = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    sources[0] += f"\nsettings = {[*TINY, 'a.fmn_images=10']}"
    last = max(index for index, source in enumerate(sources) if source.endswith("\nexplorer"))
    notebook.cells = [nbformat.v4.new_code_cell(source) for source in sources[: last + 1]]
    nbformat.write(notebook, folder / f"{name}.ipynb")

    page = opened(browser, address.format(f"{name}.ipynb"))
    command(page, "notebook:run-all-cells")
    boxes = page.locator(".widget-vbox:has(img.widget-image)")
    expect(boxes).to_have_count(len(kinds), timeout=240_000)
    for kind, box in zip(kinds, boxes.all(), strict=True):
        picture = box.locator("img.widget-image")
        before, pixels = picture.get_attribute("src"), picture.screenshot()
        box.locator(".noUi-handle").first.press("ArrowRight")
        expect(picture).not_to_have_attribute("src", before, timeout=30_000)
        assert picture.screenshot() != pixels
        if keep := os.environ.get("ADVLIB_TEST_SCREENSHOTS"):
            box.screenshot(path=Path(keep, f"explorer_{kind}.png"))
    page.close()


SHOWN = """
import time, ipywidgets, matplotlib.pyplot as plt
from advlib._engine.progress import progress
from advlib.display.explorers import Explorer
from advlib.experiments import Claim, Condition
from advlib.intervals import percent

for _ in progress(range(30), "waiting"):
    time.sleep(0.1)
rules = [[Condition("share", percent([1, 0] * 50), above=bound)] for bound in (10, 50, 90)]
run.judge(*(Claim("C1", "It is so.", conditions) for conditions in [*rules, []]))
run.table("mine", {"a": [1.5], "b": ["text"]}, "A table.")
Explorer(lambda top: plt.plot([0, top]), top=ipywidgets.IntSlider(3))
"""


@pytest.mark.slow
def test_a_slip_a_saved_notebook_and_the_dark_theme_in_jupyterlab(lab):
    from playwright.sync_api import expect

    browser, folder, address = lab
    path = write_notebook(folder / "saved.ipynb", ("parameters", PARAMETERS + "\nsead = 3"), START, SHOWN)
    page = opened(browser, address.format(path.name))
    outputs = page.locator(".jp-OutputArea-output")
    command(page, "notebook:run-all-cells")
    expect(outputs).to_have_text(["InputError: Unknown parameter 'sead'; did you mean 'seed'?"], timeout=120_000)

    corrected = PARAMETERS + "\nseed = 3\nsettings = {'a.steps': 7}"
    page.evaluate("text => jupyterapp.shell.currentWidget.model.cells.get(0).sharedModel.setSource(text)", corrected)
    command(page, "notebook:run-all-cells")
    expect(page.get_by_text("/30 [")).to_be_visible(timeout=60_000)
    expect(page.locator("img.widget-image")).to_be_visible(timeout=60_000)
    expect(outputs.first).to_contain_text("Running on digits with seed 3, a.steps=7.")
    page.evaluate("() => jupyterapp.shell.currentWidget.context.save()")
    page.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    page.close()

    assert "widget-view" not in path.read_text()
    page = opened(browser, address.format(path.name))
    expect(page.locator(".jp-RenderedImage img")).to_be_visible()
    expect(page.get_by_text("/30 [")).to_have_count(0)
    for theme, is_light in (("JupyterLab Dark", "false"), ("JupyterLab Light", "true")):
        command(page, "apputils:change-theme", theme=theme)
        expect(page.locator("body")).to_have_attribute("data-jp-theme-light", is_light, timeout=30_000)
        expect(page.locator(".claim b:first-child")).to_have_text(["held", "undecided", "not held", "not testable"])
        assert page.locator(".jp-RenderedHTML").evaluate_all(LOWEST_CONTRAST) >= 4.5
    page.close()
