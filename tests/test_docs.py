"""The manual's examples run, its commands parse, and what it names exists."""

import pkgutil
import re
import shlex

import pytest

from advlib.experiments.profile_files import load_profiles
from advlib.experiments.project import HOME
from advlib.running.cli import _parser
from advlib.running.runner import Plan

pytestmark = pytest.mark.parametrize(
    "page", [HOME / "README.md", *sorted(HOME.glob("docs/*.md"))], ids=lambda p: p.name
)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def test_examples(page, tmp_path, monkeypatch, digit_models, digits):
    monkeypatch.chdir(tmp_path)
    theirs = {
        "model": digit_models[0],
        "siblings": digit_models[1:],
        "images": digits[0][:40],
        "labels": digits[1][:40],
    }
    exec("\n".join(blocks(page, "python")), theirs)
    for text in blocks(page, "yaml"):
        if text.startswith("extends"):
            (tmp_path / "mine.yaml").write_text(text)
            assert load_profiles("mine.yaml")
    for line in re.findall(r"^(?:\.venv/bin/)?advlib (.*)", "".join(blocks(page, "sh")), re.M):
        arguments = _parser().parse_args(shlex.split(line, comments=True))
        if line.startswith("run"):
            assert Plan.of(arguments.notebooks, arguments.profile, arguments.set).jobs()


def test_links_and_names(page):
    text = page.read_text(encoding="utf-8")
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    for name in re.findall(r"`(advlib\.[\w.]+)", text):
        assert pkgutil.resolve_name(name)
