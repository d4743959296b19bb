"""The papers' claims, each with a rule that was fixed before any run.

A claim has held when all of its 95% intervals lie wholly on the rule's side, has not held when one lies wholly on
the other side, and is otherwise undecided.
"""

import math
from dataclasses import dataclass

from advlib.experiments.intervals import Estimate
from advlib.units import with_interval


@dataclass(frozen=True)
class Condition:
    quantity: str
    estimate: Estimate
    above: float = -math.inf
    below: float = math.inf

    @property
    def verdict(self) -> str:
        _, low, high, _ = self.estimate
        if low > self.above and high < self.below:
            return "held"
        return "not held" if high < self.above or low > self.below else "undecided"

    @property
    def requirement(self) -> str:
        bounds = {">": self.above, "<": self.below}
        return " and ".join(f"{sign} {bound:g}" for sign, bound in bounds.items() if math.isfinite(bound))

    @property
    def measured(self) -> str:
        value, low, high, n = self.estimate
        return f"{with_interval(value, low, high, decimals=1 if abs(value) > 2 else 3)}, n = {n}"


@dataclass(frozen=True)
class Claim:
    id: str
    statement: str
    conditions: list[Condition]

    @property
    def verdict(self) -> str:
        verdicts = {condition.verdict for condition in self.conditions}
        return "held" if verdicts == {"held"} else "not held" if "not held" in verdicts else "undecided"

    def row(self) -> dict[str, str]:
        """For claims.csv. `rule`, `measured` and `verdicts` list the conditions in the same order."""
        return {
            "id": self.id,
            "verdict": self.verdict,
            "claim": self.statement,
            "rule": "; ".join(f"{each.quantity} {each.requirement}" for each in self.conditions),
            "measured": "; ".join(each.measured for each in self.conditions),
            "verdicts": "; ".join(each.verdict for each in self.conditions),
        }
