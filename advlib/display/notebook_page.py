"""An executed notebook as a page that needs no script and no network."""

import copy
import posixpath
import re
from collections.abc import Container
from functools import cache
from html import escape, unescape
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from jinja2 import pass_context
from latex2mathml.converter import convert
from nbconvert import HTMLExporter
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath
from nbformat import NotebookNode
from pygments.formatters import HtmlFormatter

from advlib.display.formatting import render

LOCAL_LINK = re.compile(r'<a (?:href|data-href)="(?![#/]|\w+:)([^"]+)"')


class _WithMathML(IPythonRenderer):
    """Browsers typeset MathML themselves."""

    def inline_math(self, body: str) -> str:
        return _typeset(body, "inline")

    def block_math(self, body: str) -> str:
        return _typeset(body, "block")

    def latex_environment(self, name: str, body: str) -> str:
        return _typeset(f"\\begin{{{name}}}{body}\\end{{{name}}}", "block")


def _typeset(formula: str, display: str) -> str:
    try:
        mathml = convert(re.sub(r"\\big(?=[(\[\])])", "", formula), display=display)
        return re.sub(r"(?<=<mtext>).*?(?=</mtext>)", lambda text: text[0].replace("<", "&lt;"), mathml)
    except Exception:  # a slip in the user's TeX, for which the library has a dozen errors
        return f"<code>{escape(formula)}</code>"


class _Exporter(HTMLExporter):
    @pass_context
    def markdown2html(self, context: Any, source: str) -> str:
        attachments = context.get("cell", {}).get("attachments", {})
        folder = context["resources"]["metadata"]["path"]
        renderer = _WithMathML(
            escape=False, attachments=attachments, embed_images=True, path=folder, exclude_anchor_links=True
        )
        return MarkdownWithMath(renderer=renderer).render(source)


@cache
def _exporter() -> HTMLExporter:
    return _Exporter(template_name="basic", exclude_input_prompt=True, exclude_output_prompt=True)


def as_page(notebook: NotebookNode, title: str, profile: str | None, index: str, folder: Path) -> str:
    """`index` is the address of the run's index page, and `profile` names the run's settings.

    Pictures that the notebook takes from its `folder` are embedded.
    """
    notebook = copy.deepcopy(notebook)
    notebook.metadata.pop("widgets", None)  # without their state, widgets are shown by their text or picture
    for cell in notebook.cells:
        if "injected-parameters" in cell.metadata.get("tags", ()) and profile:  # a screenful of settings
            cell.source = f"# This run used the profile {profile}. index.html and the .ipynb have every setting."
        for data in (output.get("data", {}) for output in cell.get("outputs", ())):
            if "text/latex" in data:
                data.setdefault("text/markdown", data.pop("text/latex"))
    cells, _ = _exporter().from_notebook_node(notebook, {"metadata": {"path": str(folder)}})
    cells = re.sub(r"<script\b.*?</script>", "", cells, flags=re.DOTALL | re.IGNORECASE)
    cells = re.sub(r'href="([^"/:]+)\.ipynb(#[^"]*)?"', r'href="\1.html\2"', cells)  # a browser would download it
    light, dark = (HtmlFormatter(style=name).get_token_style_defs(".highlight") for name in ("xcode", "github-dark"))
    return render("notebook.html", title=title, index=index, cells=cells, light="\n".join(light), dark="\n".join(dark))


def with_live_links(page: str, folder: str, files: Container[str]) -> str:
    """The `page` in this `folder`, with a relative link switched on only if it leads to one of the `files`."""

    def switched(link: re.Match[str]) -> str:
        file = posixpath.normpath(posixpath.join(folder, unquote(unescape(link[1]).partition("#")[0])))
        return f'<a {"href" if file in files else "data-href"}="{link[1]}"'

    return LOCAL_LINK.sub(switched, page)
