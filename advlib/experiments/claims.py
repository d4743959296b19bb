"""Claims and their verdicts. Each claim's rule stands in the notebook that judges it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from advlib.errors import InputError
from advlib.intervals import Estimate
from advlib.units import with_interval


@dataclass(frozen=True)
class Condition:
    """That a `quantity`, measured as an `estimate` with its 95% interval, lies `above` one bound or `below` another."""

    quantity: str
    estimate: Estimate
    above: float = -math.inf
    below: float = math.inf

    def __post_init__(self) -> None:
        if not isinstance(self.estimate, Estimate):
            raise InputError(f"{self.quantity!r} has no interval; measure it with percent, bootstrap or difference.")
        if self.above >= self.below or not self.requirement:
            raise InputError(f"{self.quantity!r} has no range to lie in; give above=, below= or both, in that order.")

    @property
    def verdict(self) -> str:
        """It is "held" if the interval lies wholly inside the bounds, and "not held" if wholly outside."""
        _, low, high, _ = self.estimate
        if low > self.above and high < self.below:
            return "held"
        if high < self.above or low > self.below:
            return "not held"
        return "undecided"

    @property
    def requirement(self) -> str:
        """The bounds in words."""
        bounds = {">": self.above, "<": self.below}
        return " and ".join(f"{sign} {bound:g}" for sign, bound in bounds.items() if math.isfinite(bound))

    @property
    def measured(self) -> str:
        """The estimate in words."""
        value, low, high, n = self.estimate
        return f"{with_interval(value, low, high, decimals=1 if abs(value) > 2 else 3)}, n = {n}"

    def numbers(self) -> dict[str, Any]:
        """For a plot, with None for a number that is missing or infinite."""
        value, low, high, _ = self.estimate
        numbers = {"value": value, "low": low, "high": high, "above": self.above, "below": self.below}
        finite = {name: float(number) if math.isfinite(number) else None for name, number in numbers.items()}
        return finite | {"title": f"{self.quantity}: {self.measured}"}


@dataclass(frozen=True)
class Precondition:
    """What a run `needs` for a fair test of a claim, what was `found`, and whether that `is_met`."""

    needs: str
    found: str
    is_met: bool

    def __str__(self) -> str:
        return f"It needs {self.needs}, and has {self.found}."


@dataclass(frozen=True)
class Claim:
    """A `statement` with a short `id`, and the `conditions` that would make it true.

    A run has no opinion on it where its `precondition` is not met, or where `not_testable` gives another reason.
    `shown_in` sets its `figures`, `tables` and `basis`.
    """

    id: str
    statement: str
    conditions: Sequence[Condition] = ()
    not_testable: str = ""
    precondition: Precondition | None = None
    figures: Sequence[str] = ()
    tables: Sequence[str] = ()
    basis: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.id, str) or not isinstance(self.statement, str):
            raise InputError(f"The claim {self.id!r} needs text for its id and its statement; put them in quotes.")

    def shown_in(self, *, figure: str | Sequence[str] = (), table: str | Sequence[str] = (), basis: str = "") -> Self:
        """The claim with the names of each `figure` and `table` that shows it, which the run's index links to.

        `basis` says how its numbers follow from those, or why they differ.
        """
        figures, tables = ([names] if isinstance(names, str) else list(names) for names in (figure, table))
        return replace(self, figures=figures, tables=tables, basis=basis)

    @property
    def _why_not_testable(self) -> str:
        is_unfair = self.precondition and not self.precondition.is_met
        return self.not_testable or (str(self.precondition) if is_unfair else "")

    @property
    def verdict(self) -> str:
        """It is "held" if all the conditions are, "not held" if one is not, and otherwise "undecided"."""
        if self._why_not_testable or not self.conditions:
            return "not testable"
        verdicts = {condition.verdict for condition in self.conditions}
        if verdicts == {"held"}:
            return "held"
        return "not held" if "not held" in verdicts else "undecided"

    def row(self) -> dict[str, str]:
        """For claims.csv. `rule`, `measured` and `verdicts` list the conditions in the same order."""
        rules = [f"{each.quantity} {each.requirement}".replace(";", ",") for each in self.conditions]
        return {
            "id": self.id,
            "verdict": self.verdict,
            "claim": self.statement,
            "rule": "; ".join(rules),
            "measured": self._why_not_testable or "; ".join(each.measured for each in self.conditions),
            "verdicts": "" if self._why_not_testable else "; ".join(each.verdict for each in self.conditions),
            "precondition": str(self.precondition or ""),
            "basis": self.basis,
        }
