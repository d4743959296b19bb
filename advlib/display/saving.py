"""A Jupyter server extension, which pip installs with advlib: a saved explorer is a picture.

Widgets die with their kernel, and JupyterLab then shows an error in their place, even where the output has a picture
too. So the saved file leaves an explorer's widgets out. No other output is touched.
"""

from typing import Any

EXPLORER = "advlib_explorer"  # in the metadata of its output
WIDGET = "application/vnd.jupyter.widget-view+json"


def keep_first_views(model: dict[str, Any], **_: Any) -> None:
    if model.get("type") == "notebook" and model.get("content"):
        for cell in model["content"].get("cells", ()):
            for output in cell.get("outputs", ()):
                if output.get("metadata", {}).get(EXPLORER):
                    output["data"].pop(WIDGET, None)


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: Any) -> None:
    server.contents_manager.register_pre_save_hook(keep_first_views)
