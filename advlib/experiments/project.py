"""Where notebooks and profiles come from: the user's own folder if there is one, and otherwise the package."""

import shutil
from collections.abc import Iterator
from itertools import count
from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
HOME = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent  # a wheel, or a checkout
NOTEBOOK_FILES, PROFILE_FILES = "notebooks/*.ipynb", "papermill_runs/*.yaml"


def root_of(folder: Path) -> Path:
    """JupyterLab runs a notebook inside notebooks/, so from there the folder above counts."""
    folder = folder.absolute()
    return folder.parent if folder.name == "notebooks" else folder


def files(pattern: str, near: Path = Path()) -> dict[str, Path]:
    """By name: advlib's own, unless the current folder or the folder `near` has one of that name."""
    roots = dict.fromkeys([HOME, root_of(Path.cwd()), root_of(near)])
    return {path.stem: path for root in roots for path in sorted(root.glob(pattern)) if not path.name.startswith(".")}


def numbered(path: Path) -> Iterator[Path]:
    """`path`, and then path-2, path-3 and so on, for when a name is taken."""
    yield path
    for number in count(2):
        yield path.with_name(f"{path.name}-{number}")


def init(folder: Path) -> None:
    """Copy the notebooks and profiles for editing. Files that are there already are kept."""
    sources = [path for pattern in (NOTEBOOK_FILES, PROFILE_FILES) for path in HOME.glob(pattern)]
    new = [path for path in sources if not (folder / path.relative_to(HOME)).exists()]
    for path in new:
        copy = folder / path.relative_to(HOME)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    kept = f", and kept {len(sources) - len(new)} that were there" if len(new) < len(sources) else ""
    print(f"Copied {len(new)} files to {folder}{kept}. In that folder, advlib run uses your copies.")
