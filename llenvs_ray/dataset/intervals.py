"""A confidence interval for the mean of independent rewards in [0, 1], valid at every sample size.

Among all such rewards with mean m, coin flips with probability m have the most spread-out sum: they maximise the
expectation of every convex function of it (Hoeffding, 1963). So for the sum S, a binomial B and any h below s,

    P(S >= s)  <=  E[max(S - h, 0)] / (s - h)  <=  E[max(B - h, 0)] / (s - h).

The interval holds each m that the best h cannot reject at 2.5% on either side. Clopper-Pearson would be a little
narrower, but is proven for rewards of 0 and 1 only, and a sample cannot show that those are the only ones.
"""

import math
from functools import lru_cache

_TAIL = 0.025
_BISECTIONS = 30


def interval(total: float, count: int) -> tuple[float, float]:
    return _lower(total, count), 1 - _lower(count - total, count)


@lru_cache(maxsize=2**16)
def _lower(total: float, count: int) -> float:
    low, high = 0.0, total / count
    for _ in range(_BISECTIONS if total > 0 else 0):
        middle = (low + high) / 2
        low, high = (middle, high) if _tail_bound(total, count, middle) <= _TAIL else (low, middle)
    return low


def _tail_bound(total: float, count: int, mean: float) -> float:
    """The best h is a whole number, because the bound is monotonic between whole numbers."""
    if not 0 < mean < 1:  # Rounding, at a total within an ulp of either end.
        return mean
    # Twenty standard deviations out, terms are far below what a float can add to the sum.
    reach = math.ceil(10 * math.sqrt(count)) + 10
    log_odds, base = math.log(mean / (1 - mean)), math.lgamma(count + 1) + count * math.log1p(-mean)
    best, above, excess = 1.0, 0.0, 0.0
    for k in range(min(count, math.ceil(total) + reach), max(0, math.floor(total) - reach), -1):
        above += math.exp(base - math.lgamma(k + 1) - math.lgamma(count - k + 1) + k * log_odds)
        excess += above  # E[max(B - h, 0)] for h = k - 1.
        if k - 1 < total:
            best = min(best, excess / (total - (k - 1)))
    return best
