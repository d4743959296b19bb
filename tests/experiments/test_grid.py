from dataclasses import replace

import pandas as pd
import pytest

from advlib import InputError, Recipe
from advlib.experiments import Grid
from advlib.experiments.jobs import Attack, Fit, Moons, Outcome

MOONS = Moons(10, 0)


def outcome(eps):
    return Outcome(Attack(Fit(MOONS, "toy", Recipe(), 0), MOONS, "other class", eps, 1, 0.1, seed=0))


@pytest.fixture
def grid():
    grid = Grid()
    grid.add(outcome(0.1), eps=0.1, seed=7)
    grid.add(outcome(0.2), seed=8, eps=0.2)
    return grid


def test_labels_go_by_name_in_any_order(grid):
    tables = [pd.DataFrame({"hit": hits}).rename_axis("image") for hits in ([1, 2], [3])]
    expected = {"eps": [0.1, 0.1, 0.2], "seed": [7, 7, 8], "image": [0, 1, 0], "hit": [1, 2, 3]}
    assert grid.stacked(tables).to_dict("list") == expected
    assert grid.stacked([0.5, 0.6]).to_dict("list") == {"eps": [0.1, 0.2], "seed": [7, 8], "value": [0.5, 0.6]}
    assert grid.at(seed=8, eps=0.2) == outcome(0.2)


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda grid: grid.add(outcome(0.15), eps=0.3, seed=0), "label says eps=0.3, but the Attack has 0.15"),
        (lambda grid: grid.add(outcome(0.3), eps=0, seed=0.3), "label says eps=0"),
        (lambda grid: grid.add(outcome(0.3), eps=0.3), "labels are eps, seed"),
        (lambda grid: grid.add(MOONS, eps=0.1, seed=7), "another job under"),
        (lambda grid: grid.at(eps=0.1, seed=8), "no job under"),
        (lambda grid: grid.stacked([{"seed": 1}, {"seed": 2}]), "a column seed of their own"),
        (lambda grid: grid.stacked([{"rows": [1]}] * 2), "Only tables and numbers"),
    ],
)
def test_a_label_that_would_mislead_is_an_error(grid, slip, message):
    with pytest.raises(InputError, match=message):
        slip(grid)


def test_lambdas_that_share_a_loops_variable_are_an_error():
    grid = Grid()
    for share in (0.5, 1):
        attack = replace(outcome(0.1).attack, function=lambda *given, eps, targets: share)  # noqa: B023
        grid.add(attack, share=share)
    with pytest.raises(InputError, match="do the same work"):
        grid.check_distinct()
