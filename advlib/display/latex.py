"""Tables for a paper."""

import re
import unicodedata

import pandas as pd
from pylatexenc.latexencode import unicode_to_latex

from advlib.display.formatting import heading

# With these, the file is both a document of its own and something to \input.
OPENING = r"""\ifdefined\section\else\documentclass{article}\usepackage{booktabs}\usepackage[paperwidth=40cm]{geometry}
\def\endalone{\end{document}}\pagestyle{empty}\begin{document}\fi
"""
CLOSING = "\\csname endalone\\endcsname\n"
# What the usual replacements would get wrong, or need further packages for.
REPLACEMENTS = {
    "[": "{[}",
    "*": "{*}",
    "`": "{`}",
    "|": r"\textbar{}",
    "′": "$'$",
    "−": "$-$",
    "–": r"\textendash{}",
    "\n": " ",
    '"': "''",
}
SYMBOLS = "ßæÆøØłŁ×±∞⊥→≤≥°αβγδεζηθλμπρστφχψωΓΔΘΛΠΣΦΨΩ"


def as_text(text: str) -> str:
    """LaTeX that prints the `text`. A letter that pdflatex has no font for is given by its Unicode number."""
    letters = (REPLACEMENTS.get(letter) or _escaped(letter) for letter in unicodedata.normalize("NFC", text))
    return re.sub(r"(?<=-)(?=-)", "{}", "".join(letters))  # or two hyphens would be a dash


def _escaped(letter: str) -> str:
    name = unicodedata.name(letter, "")
    is_accented = letter.isalpha() and unicodedata.normalize("NFD", letter)[0].isascii() and "OGONEK" not in name
    if letter.isprintable() and (letter.isascii() or is_accented or letter in SYMBOLS):
        escaped = unicode_to_latex(letter, unknown_char_policy="ignore", unknown_char_warning=False)
        if escaped:
            return escaped
    return f"(U+{ord(letter):04X})"


def as_latex(table: pd.DataFrame, caption: str) -> str:
    """A `readable` table as a booktabs tabular, with its `caption` as a comment."""
    cells = table.map(lambda cell: as_text(str(cell))).set_axis([as_text(heading(name)) for name in table], axis=1)
    styler = cells.style.hide(axis="index")
    tabular = styler.to_latex(hrules=True, column_format="l" + "r" * (len(table.columns) - 1))
    return f"% {as_text(caption)}\n{OPENING}{tabular}{CLOSING}"
