from types import SimpleNamespace

import pytest
import torch

from advlib.attacks.newton import Limits, _worth_going_on


@pytest.mark.parametrize(
    ("earlier", "latest", "goes_on"), [(1, 1, True), (1, 9, True), (9, 1, True), (1.4, 1.6, True), (1.6, 1.6, False)]
)
def test_a_search_gives_up_only_after_two_hopeless_estimates_in_a_row(earlier, latest, goes_on):
    """At the second step, a hope of 1 gives up beyond 1.5 times the ceiling."""
    one = torch.ones(1)
    state = SimpleNamespace(crossing=latest * one, earlier=earlier * one, radius=one, ceiling=one, clock=0 * one)
    limits = Limits(steps=10, ceiling=one, hope=1)
    assert _worth_going_on(state, torch.tensor([0]), torch.inf * one, limits, step=2).item() is goes_on
