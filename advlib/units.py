"""Single quantities as people read them."""

import math
from typing import Any

from tqdm import tqdm


def in_255ths(eps: float) -> str:
    return f"{eps * 255:.3g}/255"


def as_budget(eps: float, norm: str) -> str:
    return in_255ths(eps) if norm == "linf" else f"{eps:.3g} in L2"


def number(value: Any, decimals: int = 3) -> str:
    if not isinstance(value, float):
        return str(value)
    return "–" if math.isnan(value) else f"{value:.{decimals}f}"


def with_interval(value: float, low: float, high: float, decimals: int) -> str:
    bounds = "" if math.isnan(low) else f" [{number(low, decimals)}, {number(high, decimals)}]"
    return number(value, decimals) + bounds


def in_bytes(size: float) -> str:
    return tqdm.format_sizeof(size, "B")


def duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"
