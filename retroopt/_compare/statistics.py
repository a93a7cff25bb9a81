"""Paired intervals, a test that can rank failures, and the seeds that a verdict would take."""

import bisect
import itertools
import math
from collections.abc import Iterable, Sequence
from statistics import fmean, median, stdev

from scipy import special, stats

MOST_SEEDS = 1000
"""Estimates stop here."""
_POWER = 0.8

Interval = tuple[float, float]


def paired_deviation(pairs: Sequence[tuple[float, float]]) -> float | None:
    """The standard deviation of the differences, but no less than the scores can resolve.

    An error rate moves in steps, so a few differences are often equal, or equal but for rounding,
    and Student's interval would shrink to nothing. The step is at most the smallest real gap
    between two scores or two differences, and an error of up to one step either way has the
    deviation step / sqrt(3). Differences that are all distinct spread more than that.
    """
    if len(pairs) < 2:
        return None
    differences, scores = [a - b for a, b in pairs], list(itertools.chain(*pairs))
    # Eight of float32's steps, or more where a score is one large number less another.
    noise = max(1e-6 * max(map(abs, scores)), 1e-3 * median(map(abs, differences)))
    # Two differences hold four scores, each rounded by up to half a unit.
    gaps = _gaps(scores, noise) + _gaps(differences, noise + 2 * _rounding_unit(scores))
    return max(stdev(differences), min(gaps) / math.sqrt(3)) if gaps else None


def student_interval(mean: float, deviation: float, count: int, alpha: float) -> Interval:
    half_width = _quantile(1 - alpha / 2, count) * deviation / math.sqrt(count)
    return mean - half_width, mean + half_width


def mean_interval(values: Sequence[float], alpha: float) -> Interval:
    return student_interval(fmean(values), stdev(values), len(values), alpha)


def seeds_to_decide(
    mean: float, deviation: float, count: int, alpha: float, margin: float | None
) -> int:
    """The seeds at which four intervals in five would exclude zero, or lie within the margin."""
    # A row is undecided more often when its mean fell short of the truth, and a mean near zero
    # would ask for seeds without end. Part of its variance makes up for both.
    size = math.sqrt(mean**2 + 2 / 3 * deviation**2 / count)
    distance = max(size, (margin or 0) - size)

    def enough(seeds: int) -> bool:
        reach = _quantile(1 - alpha / 2, seeds) + _quantile(_POWER, seeds)
        return reach * deviation <= distance * math.sqrt(seeds)

    return count + 1 + bisect.bisect_left(range(count + 1, MOST_SEEDS), True, key=enough)


def lower_cost(pairs: Sequence[tuple[float, float]], alpha: float) -> int:
    """1 if the first of each pair costs less, -1 if it costs more, and 0 if that is not shown.

    A failure costs infinity: it has no score, but it ranks below any run that finished.
    """
    own, theirs = (sum(map(math.isinf, side)) for side in zip(*pairs, strict=True))
    counts = [[failures, len(pairs) - failures] for failures in (own, theirs)]
    if own > theirs and stats.fisher_exact(counts).pvalue <= alpha:
        return -1
    wins, losses = sum(a < b for a, b in pairs), sum(a > b for a, b in pairs)
    if wins == losses or stats.binomtest(wins, wins + losses).pvalue > alpha:
        return 0
    return -1 if wins < losses else int(own <= theirs)


def _gaps(values: Iterable[float], least: float) -> list[float]:
    return [high - low for low, high in itertools.pairwise(sorted(values)) if high - low > least]


def _rounding_unit(scores: Sequence[float]) -> float:
    """The last place of scores that were cut to a few decimals or to 16 bits, or else 0."""
    units = [0.0]
    for decimals in range(5):
        if all(math.isclose(score, round(score, decimals), rel_tol=2e-7) for score in scores):
            units.append(10.0**-decimals)
    for bits in (8, 11):  # bfloat16 and float16
        if all((math.frexp(score)[0] * 2**bits).is_integer() for score in scores):
            units.append(2.0 ** (math.frexp(max(map(abs, scores)))[1] - bits))
    return max(units)


def _quantile(probability: float, count: int) -> float:
    return float(special.stdtrit(count - 1, probability))
