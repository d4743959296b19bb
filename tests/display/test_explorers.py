"""The explorers, called directly and driven in real JupyterLab."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import ipywidgets as widgets
import matplotlib.pyplot as plt
import nbformat
import pytest
from helpers import TINY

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


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A browser page, and the address of a JupyterLab on loopback that serves `folder`."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    folder, token = tmp_path_factory.mktemp("lab"), secrets.token_hex()
    places = {f"JUPYTER_{name}_DIR": str(folder / ".jupyter") for name in ("RUNTIME", "CONFIG")}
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
            with playwright.sync_playwright() as driver:
                browser = driver.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
                yield browser, folder, f"{url}lab/tree/{{}}?reset&token={token}"
        finally:
            server.terminate()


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

    page = browser.new_page(viewport={"width": 1400, "height": 12_000})
    page.goto(address.format(f"{name}.ipynb"))
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus === 'idle'", timeout=60_000
    )
    page.evaluate("() => { jupyterapp.commands.execute('notebook:run-all-cells') }")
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
