"""The error for anything that the user can put right."""

from collections.abc import Collection
from difflib import get_close_matches


class InputError(ValueError):
    """One sentence with the cause and the fix. The command line prints it without a traceback."""

    def _render_traceback_(self) -> list[str]:
        """And so does a notebook; `%debug` still finds where it came from."""
        return [f"{type(self).__name__}: {self}"]


def in_brief(kind: str, message: object) -> str:
    """An error's kind and the first line of its message."""
    first_line = str(message).partition("\n")[0].rstrip(".")
    return f"{kind}: {first_line}" if first_line else kind


def unknown(kind: str, name: object, valid: Collection[str]) -> InputError:
    nearest = get_close_matches(str(name), valid, n=1)
    fix = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(valid)}."
    return InputError(f"Unknown {kind} {name!r}; {fix}")
