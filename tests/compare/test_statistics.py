import numpy as np
import pytest
from scipy import stats

from retroopt import Comparison
from retroopt._compare.run import Run


def comparison(goal="min", **scores):
    """From each arm's scores by seed. None is a run that diverged."""
    runs = [
        Run(arm, seed, {}, {}, "diverged" if s is None else "finished", [{"m": s}], [1.0], 1.0)
        for arm, values in scores.items()
        for seed, s in enumerate(values)
    ]
    return Comparison(runs, "m", goal)


def test_identical_arms_are_called_different_at_most_at_the_stated_level():
    random, trials, alarms = np.random.default_rng(0), 1000, 0
    for _ in range(trials):
        scores = 10 * random.normal(size=5) + random.normal(size=(5, 5))  # Seeds differ much more.
        result = comparison(**dict(zip(["plain", *"abcd"], scores.tolist(), strict=True)))
        alarms += any(row.verdict in ("better", "worse") for row in result.rows)
    # Without the correction for four arms, this would be about 160.
    assert 20 < alarms <= stats.binom.ppf(0.95, trials, 0.05)


def test_the_interval_is_scipys_at_the_corrected_level():
    plain, a, b = np.random.default_rng(0).normal(size=(3, 6)).tolist()
    expected = stats.ttest_rel(a, plain).confidence_interval(1 - 0.05 / 2)
    assert comparison(plain=plain, a=a, b=b).row("a").interval == pytest.approx(tuple(expected))


@pytest.mark.parametrize(("goal", "verdict"), [("min", "better"), ("max", "worse")])
def test_pairing_finds_an_effect_smaller_than_the_spread(goal, verdict):
    result = comparison(goal, plain=[10, 50, 90, 30], a=[9, 48.9, 89.1, 29])
    assert result.row("a").verdict == verdict


def test_two_equal_differences_prove_nothing():
    row = comparison(plain=[3.0, 3.2], a=[2.8, 3.0]).row("a")
    assert (row.interval, row.verdict) == (None, "cannot tell with this many seeds")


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
