"""Confidence bounds for means of independent rewards in [0, 1], valid at every sample size.

Among all such rewards with mean m, coin flips with probability m have the most spread-out sum: they maximise the
expectation of every convex function of it (Hoeffding, 1963). So for the sum S, a binomial B and any h below s,

    P(S >= s)  <=  E[max(S - h, 0)] / (s - h)  <=  E[max(B - h, 0)] / (s - h).

An interval holds each m that the best h cannot reject at 2.5% on either side. Clopper-Pearson would be a little
narrower, but is proven for rewards of 0 and 1 only, and a sample cannot show that those are the only ones. The bound
also holds for rewards whose means differ and average m. So x - y is bounded from the x and the 1 - y as one sample.

That needs a sample size which is fixed beforehand. Where the rewards decide when to stop, the evidence against m is
the likelihood ratio of coin flips with a probability above m to those with m, averaged over four such probabilities.
By the same convexity it is a supermartingale for any rewards with mean m, and so it ever reaches 1/a with a probability
of at most a (Ville, 1939).
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

_TAIL = 0.025
_BISECTIONS = 30
_GRID = 64
"""Totals are rounded to multiples of 1/64, in the direction that widens the interval, so that bounds can be cached."""
_BETS = ((0.5, 0.6), (1, 0.2), (2, 0.1), (4, 0.1))
"""The four alternatives to m: each one's distance above m, in target widths, and its weight. The first does best at the
target width."""


class Mean(NamedTuple):
    total: float
    n: int
    width: float | None = None
    """The width of interval at which sampling was to stop, if it could stop early."""
    unclear: int = 0
    """Further rollouts whose reward is unknown, and may depend on what the policy did."""

    @property
    def value(self) -> float:
        return self.total / self.n

    @property
    def worst(self) -> "Mean":
        """The mean with each unknown reward counted as 0."""
        return Mean(self.total, self.n + self.unclear, self.width)

    @property
    def best(self) -> "Mean":
        """The mean with each unknown reward counted as 1."""
        return Mean(self.total + self.unclear, self.n + self.unclear, self.width)

    def lower(self, tail: float = _TAIL) -> float:
        return _lower(_floor(self.total), self.n + self.unclear, self.width, tail)

    def upper(self, tail: float = _TAIL) -> float:
        return 1 - _lower(_floor(self.n - self.total), self.n + self.unclear, self.width, tail)


def difference(one: Mean, other: Mean) -> tuple[float, float]:
    """A 95% interval for the first mean less the second."""
    if one.width:
        return one.lower(_TAIL / 2) - other.upper(_TAIL / 2), one.upper(_TAIL / 2) - other.lower(_TAIL / 2)
    return 2 * _pooled(one.worst, other.best).lower() - 1, 2 * _pooled(one.best, other.worst).upper() - 1


def gap(one: Mean, other: Mean) -> float | None:
    """The first mean less the second, or None if the unknown rewards could change its sign."""
    is_open = one.worst.value - other.best.value <= 0 <= one.best.value - other.worst.value
    return None if is_open and (one.unclear or other.unclear) else one.value - other.value


def exceeds(one: Mean, other: Mean, risk: float) -> bool:
    """Where the first true mean is no larger than the second, this holds with a probability of at most `risk`."""
    one, other = one.worst, other.best
    if one.value <= other.value:
        return False
    if one.width:
        return one.lower(risk / 2) > other.upper(risk / 2)
    pooled = _pooled(one, other)
    return _tail_bound(_floor(pooled.total), pooled.n, 0.5) <= risk


def _pooled(one: Mean, other: Mean) -> Mean:
    """The larger sample counts as one of the smaller size, which only overstates its spread."""
    n = min(one.n, other.n)
    return Mean(one.total * n / one.n + n - other.total * n / other.n, 2 * n)


def _floor(total: float) -> float:
    return math.floor(total * _GRID) / _GRID


@lru_cache(maxsize=2**16)
def _lower(total: float, count: int, width: float | None, tail: float) -> float:
    if width:
        return _last(lambda mean: _evidence(total, count, mean, width) >= 1 / tail, total / count)
    return _last(lambda mean: _tail_bound(total, count, mean) <= tail, total / count)


def _last(is_rejected: Callable[[float], bool], high: float) -> float:
    low = 0.0
    for _ in range(_BISECTIONS if high > 0 else 0):
        middle = (low + high) / 2
        low, high = (middle, high) if is_rejected(middle) else (low, middle)
    return low


def _evidence(total: float, count: int, mean: float, width: float) -> float:
    """Return the averaged likelihood ratio against `mean`. It falls as `mean` rises."""
    evidence = 0.0
    for distance, weight in _BETS:
        bet = min(mean + distance * width, 1 - (1 - mean) / 20)
        log_ratio = total * math.log(bet / mean) + (count - total) * math.log((1 - bet) / (1 - mean))
        evidence += weight * math.exp(min(log_ratio, 700))
    return evidence


@lru_cache(maxsize=2**12)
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
