import numpy as np
import pytest
from scipy import optimize, stats

from retroopt import Comparison, Run

UNDECIDED = "cannot tell with this many seeds"


def comparison(goal="min", rules=None, **scores):
    """From each arm's scores by seed. None is a run that diverged."""
    runs = [
        Run(arm, seed, {}, {}, "diverged" if s is None else "finished", [{"m": s}], [1.0], 1.0)
        for arm, values in scores.items()
        for seed, s in enumerate(values)
    ]
    return Comparison(runs, "m", goal, **rules or {})


def error_rates(random, shape, samples):
    return random.binomial(samples, 0.1, shape) / samples


# Each gives scores by arm and seed, with no true difference between the arms.
SCORES = {
    "normal": lambda random, shape: 10 * random.normal(size=shape[1]) + random.normal(size=shape),
    "pass or fail": lambda random, shape: random.integers(2, size=shape) * 1.0,
    "coarse": lambda random, shape: error_rates(random, shape, 30),
    "float32": lambda random, shape: np.float32(1 - error_rates(random, shape, 500)),
    "float32, coarse": lambda random, shape: 100 - 100 * np.float32(error_rates(random, shape, 30)),
    "two decimals": lambda random, shape: np.round(100 * error_rates(random, shape, 97), 2),
    "float16": lambda random, shape: np.float16(100 * error_rates(random, shape, 97)),
}


def at_most(share, trials):
    """A count that a rate of ``share`` exceeds once in a thousand times."""
    return stats.binom.ppf(0.999, trials, share)


@pytest.mark.parametrize("seeds", [2, 3, 5, 20])
@pytest.mark.parametrize("kind", SCORES)
def test_false_verdicts_stay_within_the_stated_level(kind, seeds):
    random, trials, alarms = np.random.default_rng(0), 1000, 0
    for _ in range(trials):
        scores = SCORES[kind](random, (4, seeds)).tolist()
        result = comparison(**dict(zip(["plain", *"abc"], scores, strict=True)))
        alarms += any(row.verdict in ("better", "worse") for row in result.rows)
    print(f"{kind}, {seeds} seeds: {alarms / trials:.1%} of comparisons have a false verdict")
    # Without the correction for three arms, this would be about 130.
    assert alarms <= at_most(0.05, trials)
    assert alarms > 20 or kind != "normal"


@pytest.mark.parametrize("seeds", [2, 3, 5, 20])
@pytest.mark.parametrize("samples", [10, 100, 10_000])
def test_a_difference_at_the_margin_is_seldom_called_useless(samples, seeds):
    random, trials, alarms = np.random.default_rng(0), 1000, 0
    for _ in range(trials):
        plain, a = np.float32(random.binomial(samples, [[0.1], [0.11]], (2, seeds)) / samples)
        result = comparison(rules={"margin": 0.01}, plain=plain.tolist(), a=a.tolist())
        alarms += result.row("a").verdict == "no useful difference"
    assert alarms <= at_most(0.05, trials)


def planted(random, effect, seeds):
    plain = 10 * random.normal(size=seeds)
    a = plain + effect + random.normal(size=seeds)
    return comparison(plain=plain.tolist(), a=a.tolist()).row("a")


@pytest.mark.parametrize("times", [2, 3, 5, 10])
@pytest.mark.parametrize("pilot", [3, 5, 20])
def test_the_estimate_of_seeds_is_right_within_a_factor_of_two(pilot, times):
    truth = pilot * times

    def power(effect):
        return stats.nct.sf(stats.t.isf(0.025, truth - 1), truth - 1, effect * truth**0.5)

    random, effect = np.random.default_rng(0), optimize.brentq(lambda e: power(e) - 0.8, 0, 2)
    rows = [planted(random, effect, pilot) for _ in range(600)]
    ratios = np.array([row.seeds_needed / truth for row in rows if row.verdict == UNDECIDED])
    close = np.mean((ratios >= 0.5) & (ratios <= 2))
    print(f"{pilot} seeds, {truth} needed: median {np.median(ratios):.2f}, {close:.0%} within 2x")
    assert 0.5 <= np.median(ratios) <= 2
    assert close > 0.5


def test_an_undecided_row_says_what_it_has_ruled_out_and_a_margin_decides_it():
    # The differences have the mean 0.1 and the deviation 0.2, so the interval is 0.1 ± 0.248.
    scores = {"plain": [1, 2, 3, 4, 5], "a": [0.9, 1.9, 3.1, 4.3, 5.3]}
    # It is taken to be sqrt(0.1^2 + 2/3 * 0.2^2 / 5) = 0.124, and (2.93 * 0.2 / 0.124)^2 is 22.4.
    assert "any difference is under 0.35; needs about 23 seeds" in str(comparison(**scores))
    assert comparison(rules={"margin": 0.35}, **scores).row("a").verdict == "no useful difference"
    # That is 0.176 from the margin, and (3.05 * 0.2 / 0.176)^2 is just over 12.
    narrow = comparison(rules={"margin": 0.3}, **scores).row("a")
    assert (narrow.verdict, narrow.seeds_needed) == (UNDECIDED, 13)


def test_failed_runs_rule_nothing_out():
    row = comparison(rules={"margin": 9}, plain=[1, 2, 3, 4], a=[1.1, 1.9, 3, None]).row("a")
    assert (row.verdict, row.bound, row.seeds_needed) == (UNDECIDED, None, None)


def test_a_planned_comparison_is_not_widened_for_the_other_arms():
    plain, a, b = np.random.default_rng(0).normal(size=(3, 6)).tolist()
    result = comparison(rules={"planned": "a"}, plain=plain, a=a, b=b)
    assert result.row("a").interval == comparison(plain=plain, a=a).row("a").interval
    assert result.row("b").interval == comparison(plain=plain, a=a, b=b).row("b").interval


def test_the_interval_is_scipys_at_the_corrected_level():
    plain, a, b = np.random.default_rng(0).normal(size=(3, 6)).tolist()
    expected = stats.ttest_rel(a, plain).confidence_interval(1 - 0.05 / 2)
    assert comparison(plain=plain, a=a, b=b).row("a").interval == pytest.approx(tuple(expected))


@pytest.mark.parametrize(("goal", "verdict"), [("min", "better"), ("max", "worse")])
def test_pairing_finds_an_effect_smaller_than_the_spread(goal, verdict):
    result = comparison(goal, plain=[10, 50, 90, 30], a=[9, 48.9, 89.1, 29])
    assert result.row("a").verdict == verdict


@pytest.mark.parametrize(
    ("plain", "a"),
    [
        ([3.0, 3.2], [2.8, 3.0]),
        (np.float32([0.972, 0.966]).tolist(), np.float32([0.974, 0.968]).tolist()),
        ([3.37, 4.04], [3.03, 3.7]),
        ([3.37, 4.38], [3.03, 4.05]),
    ],
)
def test_two_equal_differences_prove_nothing(plain, a):
    assert comparison(plain=plain, a=a).row("a").verdict == UNDECIDED


def test_failures_count_as_losses():
    plain, gains = list(range(12)), [n - 1 - n / 100 for n in range(12)]
    assert comparison(plain=plain, a=gains).row("a").verdict == "better"
    once = comparison(plain=plain, a=[None, *gains[1:]]).row("a")
    assert (once.failed, once.seeds, once.verdict) == (1, 12, "cannot tell with this many seeds")
    assert comparison(plain=plain[:5], a=[None] * 5).row("a").verdict == "worse"
    assert comparison(plain=[None] * 12, a=plain).row("a").verdict == "better"


def test_time_to_reach_the_baselines_final_score():
    def run(arm, *values):
        return Run(arm, 0, {}, {}, "finished", [{"m": v} for v in values], [1.0, 2.0, 3.0], 3.0)

    result = Comparison([run("plain", 9, 7, 5), run("a", 6, 5, 4), run("b", 9, 8, 7)], "m", "min")
    assert [row.seconds_to_baseline for row in result.rows] == [3, 2, None]
