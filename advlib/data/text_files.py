"""Text that people save: any file's characters, and a spreadsheet of file names and labels."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from charset_normalizer import from_path

from advlib.data.image_files import SUFFIXES
from advlib.errors import InputError

LABEL_HEADING = re.compile(r"(true[\W_]*)?(label|class|category|target|y)s?([\W_]*(name|id|index))?", re.IGNORECASE)


def read_text(path: Path) -> str:
    decoded = from_path(path.expanduser(), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
    if decoded is None:
        raise InputError(f"{path} is not text; save it as plain text or CSV, in UTF-8.")
    return unicodedata.normalize("NFC", str(decoded)).replace("\xa0", " ").replace("\ufeff", "").rstrip("\x1a")


def read_labels(path: Path, names: Sequence[str]) -> dict[int, str]:
    """The label that the CSV file at `path` gives each of the image files with these `names`, by its position.

    A file is named by its path within the folder or, where that is unambiguous, by its name with or without extension.
    """
    positions, text = _spellings(names), read_text(path)

    def file_columns(rows: list[list[str]]) -> Counter[int]:
        return Counter(column for row in rows for column, cell in enumerate(row) if _as_name(cell) in positions)

    tables = [_rows(text, separator, path) for separator in ",;\t|"]
    rows = max(tables, key=lambda rows: sum(file_columns([row for row in rows if len(row) > 1]).values()))
    if not file_columns(rows):
        raise InputError(f"{path} names none of the images, such as {names[0]}; give a column of their file names.")
    files = _file_column(rows, set(positions), path)
    first = next(line for line, row in enumerate(rows) if _as_name(row[files]) in positions or _is_image(row[files]))
    # A heading, unlike a title, has text over the file names too. Whatever follows it is data.
    headings = [line for line, row in enumerate(rows[:first]) if row[files] and _label_headings(row) - {files}]
    if headings:
        first = headings[-1] + 1
    column = _label_column(rows[first - 1] if headings else [], rows[first:], files, path)

    labels: dict[int, str] = {}
    for line, row in enumerate(rows[first:], first + 1):
        if not any(row):
            continue
        found, label = positions.get(_as_name(row[files]), []), re.sub(r"^(\d+)[.,]0+$", r"\1", row[column])
        if len(found) != 1:
            cause = f"fits {len(found)} images" if found else "is not among the images"
            raise InputError(f"In row {line} of {path}, {row[files]!r} {cause}; give its path within the folder.")
        if not label or labels.setdefault(found[0], label) != label:
            raise InputError(
                f"In row {line} of {path}, {row[files]} has {'a second' if label else 'no'} label; give one."
            )
    return labels


def _rows(text: str, separator: str, path: Path) -> list[list[str]]:
    """All of one length."""
    try:
        lines = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
        rows = [[cell.strip() for cell in row] for row in lines]
    except csv.Error as error:
        raise InputError(f"{path} is no table ({error}); save it as CSV.") from None
    width = max(map(len, rows), default=0)
    return [row + [""] * (width - len(row)) for row in rows]


def _as_name(cell: str) -> str:
    return cell.replace("\\", "/").removeprefix("./")


def _is_image(cell: str) -> bool:
    return PurePosixPath(cell).suffix.lower() in SUFFIXES


def _spellings(names: Sequence[str]) -> dict[str, list[int]]:
    positions: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        file = PurePosixPath(unicodedata.normalize("NFC", name))
        for spelling in {str(file), file.name, file.stem}:
            positions.setdefault(spelling, []).append(position)
    return positions


def _label_headings(row: list[str]) -> set[int]:
    return {column for column, cell in enumerate(row) if LABEL_HEADING.fullmatch(cell)}


def _file_column(rows: list[list[str]], spellings: set[str], path: Path) -> int:
    """Bare numbers can be file names, labels or row numbers, so names with an extension come first."""
    named = {column: set(map(_as_name, cells)) & spellings for column, cells in enumerate(zip(*rows, strict=True))}
    candidates = [column for column in named if any(map(_is_image, named[column]))]
    if not candidates:
        labels = {column for row in rows if sum(map(bool, row)) > 1 for column in _label_headings(row)}
        candidates = [column for column in named if named[column] and column not in labels]
    most = max((len(named[column]) for column in candidates), default=0)
    likely = [column for column in candidates if 2 * len(named[column]) > most]
    if len({tuple(row[column] for row in rows if _as_name(row[column]) in spellings) for column in likely}) != 1:
        raise InputError(
            f"{path} has {len(likely)} columns that could name the images; keep one, and give the names' extensions."
        )
    return likely[-1]


def _label_column(heading: list[str], rows: list[list[str]], files: int, path: Path) -> int:
    others = [column for column in range(len(rows[0])) if column != files and any(row[column] for row in rows)]
    headed = [column for column in others if column in _label_headings(heading)]
    if len(headed or others) != 1:
        raise InputError(f"{path} has {len(headed or others)} columns that could hold the labels; head one 'label'.")
    return (headed or others)[0]
