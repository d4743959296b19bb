"""The error for anything that the user can put right."""

from collections.abc import Collection
from difflib import get_close_matches


class InputError(ValueError):
    """One sentence with the cause and the fix. The command line prints it without a traceback."""


def unknown(kind: str, name: object, valid: Collection[str]) -> InputError:
    nearest = get_close_matches(str(name), valid, n=1)
    fix = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(valid)}."
    return InputError(f"Unknown {kind} {name!r}; {fix}")
