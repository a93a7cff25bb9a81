"""How many seeds a row needs, fixed before it is run."""

import itertools
import math
from collections.abc import Sequence
from statistics import stdev

from scipy import stats

POWER, LEVEL = 0.8, 0.05


def seeds_for(gain: float, pilot: Sequence[float]) -> int:
    """The fewest at which a paired t-test finds ``gain`` four times in five.

    ``pilot`` holds paired differences from other seeds. A small pilot often understates their
    deviation, so its upper 80% confidence limit is used.
    """
    freedom = len(pilot) - 1
    deviation = stdev(pilot) * math.sqrt(freedom / stats.chi2.ppf(1 - POWER, freedom))

    def power(seeds: int) -> float:
        threshold = stats.t.ppf(1 - LEVEL / 2, seeds - 1)
        return float(stats.nct.sf(threshold, seeds - 1, abs(gain) / deviation * math.sqrt(seeds)))

    return next(seeds for seeds in itertools.count(2) if power(seeds) >= POWER)
