"""Where a claim's estimates lie in the index page's forest plot, in percent of its width."""

from collections.abc import Sequence
from typing import Any

RULE_AT, MARGIN = 32, 2


def strips(conditions: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """One for each measured condition, on one scale, with its rule's line at RULE_AT and the claim to the right."""
    measured = [each for each in conditions if None not in (each["value"], each["low"], each["high"])]

    def past_the_line(condition: dict[str, Any], value: float) -> float:
        return condition["below"] - value if condition["above"] is None else value - condition["above"]

    offsets = [past_the_line(each, x) for each in measured for x in (each["low"], each["high"], *each["published"])]
    room = [(100 - RULE_AT - MARGIN if offset > 0 else RULE_AT - MARGIN) / abs(offset) for offset in offsets if offset]
    scale = min(room, default=1)

    def place(condition: dict[str, Any], value: float) -> float:
        return round(min(RULE_AT + scale * past_the_line(condition, value), 100), 2)

    return [
        {
            **{name: place(each, each[name]) for name in ("value", "low", "high")},
            "published": [place(each, value) for value in each["published"]],
            "far_bound": 100 if None in (each["above"], each["below"]) else place(each, each["below"]),
            "title": each["title"],
        }
        for each in measured
    ]
