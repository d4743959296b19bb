"""Each rule on made-up results: an effect of 1 must hold, -1 must fail, and 0 must stay undecided."""

from functools import cache
from itertools import product
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import rankdata, spearmanr

from advlib import InputError
from advlib.display.formatting import readable
from advlib.experiments import Claim, Condition
from advlib.experiments.margins import at_equal_margin, gap_within_bins
from advlib.experiments.project import HOME
from advlib.intervals import Estimate, bootstrap, by_seed, difference, over_seeds, percent
from advlib.running.cells import has_tag
from advlib.running.steps import _claims_in, read_notebook
from advlib.tables import composition_table, controls_table, partial_spearman, spearman

N = 200
RAMP = (np.arange(N) + 0.5) / N


@cache
def rules(number):
    """The functions in a notebook's cell tagged "rule", with that notebook's imports."""
    cells = read_notebook(next(HOME.glob(f"notebooks/{number}_*.ipynb"))).cells
    imports = next(cell.source for cell in cells if "advlib.start(" in cell.source).partition("run = ")[0]
    (rule,) = (cell.source for cell in cells if has_tag(cell, "rule"))
    names = {}
    exec(imports + rule, names)
    return SimpleNamespace(**names)


def frame(**levels):
    """Each group has the same evenly spread values `u` in another order, so equal groups tie exactly."""
    random = np.random.default_rng(0)
    keys = [dict(zip(levels, key, strict=True)) for key in product(*levels.values())]
    groups = [pd.DataFrame({**key, "image": range(N), "u": random.permutation(RAMP), "label": True}) for key in keys]
    return pd.concat(groups, ignore_index=True)


def chance(rows, boost):
    return rows.u < 0.5 + 0.3 * boost


def a1(effect, reached=1.0):
    rows = frame(attack=["ordinary", "Eq 6"], seed=[0, 1, 2]).assign(target=lambda d: d.u < reached)
    return rules(10).features_survive(rows.assign(augmented_target=chance(rows, effect * (rows.attack == "ordinary"))))


def a2(effect, changed=N):
    rows = frame(recipe=["standard"], eps=[1, 2, 3], seed=[0])
    js_delta = (1.0 - chance(rows, effect * (rows.eps == 1))).where((rows.eps > 1) | (rows.image < changed))
    return rules(11).bugs_fall_with_budget(rows.assign(js_delta=js_delta))


def a3(effect):
    rows = frame(recipe=["standard", "adversarial"], eps=[1, 2, 3], seed=[0]).query("recipe == 'standard' or eps > 1")
    better = chance(rows, effect * (rows.recipe == "adversarial"))
    return rules(11).training_raises_budget(rows.assign(prediction=better, norm="linf"))


def a4(effect, bugs=N // 2):
    """Each bug has a twin of the same margin among the features."""
    rows = frame(seed=[0]).assign(margin=lambda d: d.image // 2)
    is_bug = (rows.image % 2 == 0) & (rows.margin < bugs)
    drop = rows.margin // 20 + np.where(is_bug, effect + rows.margin % 2, 1 - rows.margin % 2)
    return rules(12).bugs_are_sharper(rows.assign(js_delta=1.0 - is_bug, margin_drop=drop))


def sam_is(points_lower):
    rows = frame(recipe=["standard", "sam"], seed=[0])
    return rules(12).sam_is_as_accurate(rows.assign(prediction=rows.u > (rows.recipe == "sam") * points_lower / 100))


def a5(effect, points_lower=0, bug_below=0.1):
    rows = frame(recipe=["standard", "sam"], eps=[1, 2, 3], seed=[0, 1, 2])
    is_bug = chance(rows, effect * (rows.recipe == "standard")) & (rows.eps < 3)  # so the last budget is not judged
    return rules(12).sam_lowers_bugs(rows.assign(js_delta=1.05 - is_bug), sam_is(points_lower), bug_below)


def a6(effect, points_lower=0):
    rows = frame(recipe=["standard", "sam", "adversarial"], norm=["l2", "linf"])
    sizes = (1 + rows.u) * np.where(rows.recipe == "adversarial", 1.25 + effect / 2, 1)
    rows = rows.assign(correct=True, distance=sizes.where(rows.image > 2, np.inf))
    return rules(12).features_stay_fragile(rows, sam_is(points_lower))


def a7(effect):
    rows = frame(model=["M", "M_R", "M_adv"], eps=[1, 2])
    boost = effect * rows.model.map({"M": -1, "M_R": 0, "M_adv": 1})
    return rules(13).robustness_gap(rows.assign(prediction=chance(rows, boost)))


def a8(effect):
    rows = frame(set=["D_NR", "D_R", "D_R′"])
    return rules(13).fragile_features_return(
        rows.assign(to_source=2 + rows.u + effect * (rows.set == "D_R"), to_target=1)
    )


def outcomes(reached=1.0):
    rows = frame(set=["D_rand", "D_rand⊥"])
    return rows.assign(target=True, prediction=(rows.u < reached) & (rows.set == "D_rand"))


def a9(effect, reached=1.0):
    rows = frame(set=["D_rand⊥", "D_rand"])
    right = rows.u < 0.15 + 0.1 * effect * np.where(rows.set == "D_rand", 1, -1)
    scored = rows.assign(label=rows.image % 10, prediction=(rows.image % 10).where(right, -1))
    return rules(14).only_features_generalise(scored, outcomes(reached))


def detection(effect, positives=60):
    labels, noise = np.arange(N) < positives, np.random.default_rng(0).random(N)
    return labels, pd.DataFrame({"deep": noise + labels * (0.4 + 0.4 * effect), "conf-s": noise + labels * 0.4}).assign(
        **{"conf-u": lambda d: d["conf-s"]}
    )


def b1(effect, positives=60):
    return rules(21).beats_confidence("attackable", *detection(effect, positives))


def b2(effect, positives=60):
    return rules(21).beats_confidence("robust", *detection(effect, positives))


def b3(effect):
    return rules(22).attacks_rank_alike({("PGD", "m"): Estimate(*(0.8 + 0.1 * effect + np.array([0, -0.05, 0.05])), N)})


def b4(effect, attackable=60, robust=60):
    (first, winning), (second, tested) = detection(1, attackable), detection(effect, robust)
    return rules(22).detectors_transfer(
        {"attackable": {"uni": first}, "robust": {"uni": second}}, {"attackable": winning, "robust": tested}
    )


def b5(effect, helps=1):
    rows = frame(ranking=["random", "entropy", "detector"], fraction=[0, 0.5, 1], seed=[0, 1, 2])
    boost = (rows.ranking == "detector") * np.where(rows.fraction == 0.5, -effect, effect)  # the ends must not count
    return rules(23).detector_picks_best(
        rows.assign(correct=True, fooled=chance(rows, boost - helps * (rows.fraction == 1)))
    )


@pytest.mark.parametrize(("effect", "verdict"), [(1, "held"), (-1, "not held"), (0, "undecided")])
@pytest.mark.parametrize("rule", [a1, a2, a3, a4, a5, a6, a7, a8, a9, b1, b2, b3, b4, b5])
def test_rule(rule, effect, verdict):
    claim = rule(effect)
    assert (claim.id, claim.verdict) == (rule.__name__.upper(), verdict)


@pytest.mark.parametrize(
    ("rule", "just_met", "just_failed", "found"),
    [
        (a1, {"reached": 0.9}, {"reached": 0.89}, "89.0% and 89.0%"),
        (a2, {"changed": 30}, {"changed": 29}, "29"),
        (a4, {"bugs": 30}, {"bugs": 29}, "29 and 29"),
        (a5, {"points_lower": 2}, {"points_lower": 2.5}, "97.5% against 100.0%"),
        (a5, {}, {"bug_below": 0.01}, "none"),
        (a6, {"points_lower": 2}, {"points_lower": 2.5}, "97.5% against 100.0%"),
        (a9, {"reached": 0.9}, {"reached": 0.5}, "50.0% for D_rand"),
        (b1, {"positives": 30}, {"positives": 29}, "29"),
        (b2, {"positives": 30}, {"positives": 29}, "29"),
        (b4, {"attackable": 30, "robust": 0}, {"attackable": 29, "robust": 0}, "29 attackable and 0 robust"),
        (b5, {"helps": 0.1}, {"helps": 0}, "40.0% before and 40.0% after"),
    ],
)
def test_a_failed_precondition_leaves_no_opinion_and_says_why(rule, just_met, just_failed, found):
    assert rule(1, **just_met).verdict != "not testable"
    row = rule(1, **just_failed).row()
    assert (row["verdict"], row["verdicts"]) == ("not testable", "")
    assert row["measured"].endswith(f"and has {found}.")


def test_only_the_parts_that_can_be_tested_are_judged():
    assert [each.quantity[-6:] for each in a9(-1).conditions] == ["D_rand"]
    assert len(a9(1).conditions) == len(a5(1).conditions) == 2
    assert b4(-1, robust=29).verdict == "held"


def test_a_margin_that_explains_everything_leaves_no_gap():
    """Bugs mostly have the lower margins, and the drop follows the margin alone."""
    rows = frame(seed=[0]).assign(margin=lambda d: d.image // 20)
    is_bug = rows.image % 20 < 18 - 1.5 * rows.margin
    binned = at_equal_margin(
        rows.assign(js_delta=1.0 - is_bug, drop=rows.margin**2, raised=rows.margin**2 + 3 * is_bug)
    )
    assert [gap_within_bins(binned, name).value for name in ("drop", "raised")] == pytest.approx([0, 3], abs=1e-9)
    assert gap_within_bins(at_equal_margin(binned.assign(margin=rows.u - is_bug / 3)), "margin").value == pytest.approx(
        0, abs=1e-6
    )
    for js_delta in (1.0 * (rows.margin > 4), 1.0, np.nan):  # no overlap, no bug, no changed sample
        assert rules(12).bugs_are_sharper(rows.assign(js_delta=js_delta, margin_drop=1.0)).verdict == "not testable"


@pytest.mark.parametrize(("number", "judged"), [(10, [a1]), (12, [a4, a5, a6]), (13, [a7, a8]), (14, [a9])])
def test_a_skipped_notebook_still_states_its_claims(number, judged):
    notebook = read_notebook(next(HOME.glob(f"notebooks/{number}_*.ipynb")))
    assert _claims_in(notebook) == {claim.id: claim.statement for claim in (rule(1) for rule in judged)}


def test_a_missing_interval_decides_nothing():
    one_positive = bootstrap(lambda x: x.sum() / x.sum(), np.eye(50)[0])
    assert one_positive.value == 1
    assert Claim("X", "", [Condition("", one_positive, above=0)]).verdict == "undecided"


def test_wilson_intervals_and_the_share_of_nothing():
    assert percent([True] * 8 + [False] * 2) == pytest.approx((80, 49.016, 94.332, 10), abs=1e-3)
    assert np.isnan(percent([]).value)


def test_the_bootstrap_sees_the_spread_between_seeds():
    assert bootstrap(np.mean, RAMP)[1:3] == pytest.approx((0.46, 0.54), abs=0.005)  # ±1.96 / √(12 × 200)
    seeds = np.arange(5.0)
    assert bootstrap(np.mean, seeds[:, None] + 0 * RAMP)[:3] == pytest.approx(over_seeds(seeds)[:3])
    assert bootstrap(np.mean, 0 * seeds[:, None] + RAMP)[1:3] == pytest.approx((0.46, 0.54), abs=0.005)


def test_a_seed_with_few_cases_or_none_does_not_void_the_interval():
    values = np.full((4, N), np.nan)
    values[0, :40], values[1, 40:80], values[2, 80] = RAMP[::5], RAMP[::5], 0.5
    estimate = bootstrap(np.nanmean, values)
    assert 0.35 < estimate.low < estimate.value < estimate.high < 0.65


def test_failures_tie_last_in_a_rank_correlation():
    assert spearman([1, 2, np.inf, np.inf], [2, 1, 4, 3]) == pytest.approx(spearmanr([1, 2, 9, 9], [2, 1, 4, 3])[0])


def test_composition_counts_changed_samples_and_scores_true_labels():
    samples = pd.DataFrame(
        {"eps": np.array([1, 1, 1, 1, 2]) / 255, "label": 0, "prediction": [0, 0, 1, 1, 0]}
        | {"js_delta": [np.nan, 0.005, 0.07, 0.1, np.nan]}
    )
    table = composition_table(samples)
    shares = table.loc[0, ["random_target_accuracy", "n_changed", "below_0.01", "below_0.05", "below_0.1"]]
    assert shares.tolist() == pytest.approx([50, 3, 100 / 3, 100 / 3, 200 / 3])
    assert readable(table).loc[1, ["eps", "below_0.1"]].tolist() == ["2/255", "–"]


def test_the_partial_correlation_is_that_of_the_rank_residuals():
    noise = np.random.default_rng(0).normal(size=(3, 100))
    first, second, control = ranks = rankdata(noise + noise[2], axis=1)
    residuals = [each - np.polyval(np.polyfit(control, each, 1), control) for each in (first, second)]
    assert partial_spearman(*ranks) == pytest.approx(np.corrcoef(residuals)[0, 1])


@pytest.mark.parametrize("order", [("seed", "fraction"), ("fraction", "seed")])
def test_seeds_get_their_own_axis_whichever_key_comes_first(order):
    rows = frame(**{name: {"seed": [0, 1, 2], "fraction": [10, 20]}[name] for name in order})
    assert by_seed(rows, rows.seed + rows.fraction)[..., 0].tolist() == [[10, 11, 12], [20, 21, 22]]


def test_a_constant_answer_does_not_generalise_on_unbalanced_classes():
    rows = frame(set=["D_rand"]).assign(label=lambda d: (d.image % 10).where(d.u > 0.3, 1), prediction=1)
    assert rules(14).only_features_generalise(rows, outcomes()).verdict != "held"


def test_a6_takes_only_the_images_that_all_three_get_right():
    rows = frame(recipe=["standard", "sam", "adversarial"], norm=["l2"])
    rows = rows.assign(distance=1 + rows.u, correct=(rows.recipe != "sam") | (rows.image < 30))
    assert [each.estimate.n for each in rules(12).features_stay_fragile(rows, sam_is(0)).conditions] == [30, 30]


def test_the_controls_count_changed_samples_but_for_the_share_of_all_images():
    def rows(temperature, matched, js_delta):
        columns = {"kept": [True, True, False, True], "moved": [1, 2, 6, 0], "moved_by_noise": [0.5, 1, 2, 9]}
        return pd.DataFrame(columns).assign(temperature=temperature, matched=matched, js_delta=[*js_delta, np.nan])

    parts = rows(1, False, [0, 1, 1]), rows(2, False, [1, 1, 1]), rows(1, True, [0, 0, 1])
    table = controls_table(pd.concat(parts).assign(eps=0.1, norm="linf"))
    values = table.loc[0, [name for name in table if not name.endswith(("_low", "_high"))]]
    assert values.tolist() == pytest.approx([0.1, 4, 25, 3, 100 / 3, 200 / 3, 200 / 3, 2, 1])


def test_a_table_names_its_accuracy_by_the_attacks_goal():
    rows = frame(eps=[0.1]).assign(prediction=True, js_delta=0.5)
    assert "random_target_accuracy" in composition_table(rows.assign(goal="other class"))
    assert "random_target_accuracy" not in composition_table(rows.assign(goal="untargeted"))
    assert readable(composition_table(rows.assign(norm="l2"))).eps.tolist() == ["0.1 in L2"]


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda rows: composition_table(rows.assign(prediction=True, js_delta=0.5)), "an image twice"),
        (lambda rows: difference(np.mean, "u", rows, rows[rows.seed == 0]), "not paired"),
        (lambda rows: difference(np.mean, "u", rows, rows[rows.seed == 9]), "no rows"),
        (lambda rows: Condition("share", 0.5, above=0), "no interval"),
        (lambda rows: Condition("share", percent(rows.label)), "no range"),
    ],
)
def test_a_slip_in_an_analysis_is_named(slip, message):
    with pytest.raises(InputError, match=message):
        slip(frame(eps=[0.1], seed=[0, 1]))


def test_students_interval_over_seeds():
    assert over_seeds([1, 2, np.nan, 3]) == pytest.approx((2, 2 - 4.3027 / 3**0.5, 2 + 4.3027 / 3**0.5, 3), abs=1e-4)
    assert np.isnan(over_seeds([1]).low)
    assert over_seeds([1, 2, 3], within=(0, 4))[1:3] == (0, 4)
