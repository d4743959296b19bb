"""A model's class names: read from a file, matched to folders, and shortened for a report."""

import csv
import json
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from advlib.data.text_files import read_text
from advlib.errors import InputError

SYNSET = r"n\d{8}"  # WordNet's name for an ImageNet class
NUMBERED = re.compile(r"(\d+)(?:\s*[,;:\t]\s*|[.)]?\s+)(\S.*)")
HEADER = re.compile(r"((class|label|category|name|index|id)(es|s)?[\W_]*)+", re.IGNORECASE)


def read_class_names(path: Path, classes: int) -> list[str]:
    """The names of a model's `classes` classes, one per line or as a JSON list."""
    text = read_text(path).strip()
    try:
        listed = json.loads(text)
    except ValueError:
        listed = None
    if isinstance(listed, list) and all(isinstance(name, str | int) for name in listed):
        names = [str(name) for name in listed]
    else:
        names = _in_lines(text, classes)
    if len(names) != classes:
        first = f", starting with {names[0][:40]!r}" if names else ""
        raise InputError(
            f"{path} has {len(names)} class names{first}, for a model of {classes} classes; "
            "give one per line and nothing else."
        )
    return [re.sub(rf"^({SYNSET})\s+(.+)", r"\2, \1", name) for name in names]  # as ImageNet's own list has them


def _in_lines(text: str, classes: int) -> list[str]:
    lines = [_cell(line) or line.strip() for line in text.splitlines() if line.strip()]
    if len(lines) > classes:  # only then, since "#", "," or "label" may be a class
        lines = [line for line in lines if _cell(line) and not line.startswith(("#", "```", "sep="))]
    if len(lines) == classes + 1 and HEADER.fullmatch(lines[0]):
        lines = lines[1:]
    if len(lines) == 1:
        return [_cell(name) for name in re.split(r"[,;\t]", lines[0])]
    numbered = [found for line in lines if (found := NUMBERED.fullmatch(line))]
    numbers = [int(found[1]) for found in numbered]
    if len(numbered) < len(lines):
        return lines
    names = [_cell(found[2]) for found in numbered]
    if len(set(names)) < len(names) / 2 + 1:  # the numbers are what tells the classes apart, as in "1 euro"
        return lines
    if sorted(numbers) == list(range(len(lines))):
        return [name for _, name in sorted(zip(numbers, names, strict=True))]
    return names if numbers == list(range(1, len(lines) + 1)) else lines


def _cell(line: str) -> str:
    """Without the spaces, the empty columns and the quotes that a spreadsheet or a typist leaves around a name."""
    line = re.sub(r"^[\s,;]+|[\s,;]+$", "", line.replace("\u200b", ""))
    if re.fullmatch(r'"([^"]|"")*"', line):
        return next(csv.reader([line]))[0].strip()
    return line


def short_name(name: str) -> str:
    """An ImageNet class goes by the first of its synonyms. Any other name stays as it was given."""
    return name.partition(",")[0] if re.search(rf", {SYNSET}$", name) else name


def _plain(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).replace("’", "'")
    return " ".join(text.replace("_", " ").replace("-", " ").casefold().split())


def match_classes(found: Sequence[str], class_names: Sequence[str] | None, classes: int) -> dict[str, int]:
    """Each folder name's class index, by one of the class's names or else as a number. It never guesses."""
    exact: dict[str, set[int]] = {}
    known: dict[str, set[int]] = {}
    for index, names in enumerate(class_names or ()):
        exact.setdefault(unicodedata.normalize("NFC", names), set()).add(index)
        for name in (names, *names.split(",")):
            known.setdefault(_plain(name), set()).add(index)
    numbered = any(name.isdecimal() for name in known)  # then a number is a name, and never an index
    matched = {}
    for name in found:
        indices = exact.get(unicodedata.normalize("NFC", name)) or known.get(_plain(name), set())
        if not indices and not numbered and name.isdecimal() and int(name) < classes:
            indices = {int(name)}
        if len(indices) != 1:
            cause = f"fits the model's classes {sorted(indices)}" if indices else "is none of the model's classes"
            raise InputError(
                f"The class {name!r} {cause}; name folders by class index (0 to {classes - 1}), "
                "list the model's class names in order with --classes FILE, or pass --no-labels."
            )
        matched[name] = min(indices)
    return matched
