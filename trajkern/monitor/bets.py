"""Runs Shiryaev–Roberts tests, whose statistic R ← e · (R + 1) is mixed over several likelihood ratios, or bets, e.

Where E[e] ≤ 1 given the past, R gains at most 1 an input on average, and each alarm at the threshold c spends c of it.
So N inputs raise at most N / c alarms on average. Starting again from 0 at any other time only lowers R.

Two tests and a risk share the false alarms that are allowed:

- The conformal test bets on the p-values of `Reference`. Every bet falls as p rises, so too high a p-value is safe.
- The fixed test bets on scores below the calibration quantiles. It finds what the reference has taken in as normal: a
  drift that is slower than its turnover, or a change that goes on through many resets.
- The fixed test's bounds may be wrong for this calibration set. Each input then raises one alarm at worst.
"""

import numpy as np

from trajkern.monitor.quantiles import LEVELS, Quantiles

_CONFORMAL_SHARE, _FIXED_SHARE, _RISK_SHARE = 0.9, 0.05, 0.05

_EDGES = np.array([1e-4, 3e-4, 0.001, 0.003, 0.006, 0.01, 0.02, 0.04, 0.07, 0.12, 0.2, 0.3, 0.45, 0.6, 0.8])
"""A bet is constant between these p-values, so that it is a row of a table."""

_CHANGES = np.array(
    [
        *[(1, shift) for shift in (0.1, 0.2, 0.4, 0.8)],
        *[(share, shift) for share in (0.8, 0.25, 0.06) for shift in (1.5, 2.5, 4)],
        (0.01, 4),
    ]
)
"""Each conformal bet suits one change: this share of Gaussian scores falls by this many standard deviations.

No bet is below 0.1, so the product of a block's bets cannot underflow.
"""

_FIXED_CHANGES = np.array([0.03, 0.3])
"""Each fixed bet suits this share of the stream moving below one quantile."""

BETS = len(_CHANGES) + len(_FIXED_CHANGES) * len(LEVELS)
QUANTILE_BINS = len(LEVELS) + 1
CODES = (len(_EDGES) + 1) * QUANTILE_BINS


def codes_of(p_values: np.ndarray, quantile_bins: np.ndarray) -> np.ndarray:
    """Returns each input's row in the table of bets."""
    return _EDGES.searchsorted(p_values, "right") * QUANTILE_BINS + quantile_bins


class ShiryaevRoberts:
    """This holds R for every bet, as R = P · S.

    P is the product of the block's bets so far. S is R at the block's start, plus 1 / P before each of those bets. Both
    accumulate in order, so they are the same bit for bit however the block is cut.
    """

    def __init__(self, quantiles: Quantiles, threshold: float) -> None:
        conformal, fixed = _conformal_bets(), _fixed_bets(quantiles.upper_bounds(_RISK_SHARE / threshold))
        self._table = np.hstack([conformal.repeat(len(fixed), 0), np.tile(fixed, (len(conformal), 1))])
        sizes = np.array([conformal.shape[1], fixed.shape[1]])
        self._starts = np.array([0, sizes[0]])
        self._weights = (np.array([_CONFORMAL_SHARE, _FIXED_SHARE]) / sizes / threshold).repeat(sizes)
        self.restart()

    def restart(self) -> None:
        self.products, self.sums, self.evidence = np.ones(BETS), np.zeros(BETS), 0.0

    def advance(self, codes: np.ndarray) -> int:
        """Bets on inputs of one block until `evidence` reaches 1, and returns how many that took."""
        products, sums = np.empty((2, len(codes) + 1, BETS))
        products[0], products[1:], sums[0] = self.products, self._table[codes], self.sums
        with np.errstate(over="ignore", under="ignore"):  # only after an alarm
            np.multiply.accumulate(products, out=products)
            np.reciprocal(products[:-1], out=sums[1:])
            np.add.accumulate(sums, out=sums)
            evidence = np.add.reduceat(products * sums * self._weights, self._starts, 1)[1:].max(1)
        first = int((evidence >= 1).argmax())
        taken = first + 1 if evidence[first] >= 1 else len(codes)
        self.products, self.sums, self.evidence = products[taken], sums[taken], min(1.0, float(evidence[taken - 1]))
        return taken

    def end_block(self) -> None:
        self.products, self.sums = np.ones(BETS), self.products * self.sums

    def changed_count(self, codes: np.ndarray) -> int:
        """Returns how many of the last inputs are changed, as the median of the change point's posterior."""
        logs = np.log(self._table)[codes[::-1]].cumsum(0)
        mass = (np.exp(logs - logs.max()) * self._weights).sum(1).cumsum()
        return int(mass.searchsorted(mass[-1] / 2)) + 1


def _conformal_bets() -> np.ndarray:
    from scipy.special import ndtr, ndtri

    edges, (shares, shifts) = np.r_[0, _EDGES, 1][:, None], _CHANGES.T
    return 1 - shares + shares * np.diff(ndtr(ndtri(edges) + shifts), axis=0) / np.diff(edges, axis=0)


def _fixed_bets(bounds: np.ndarray) -> np.ndarray:
    is_below = np.arange(QUANTILE_BINS)[:, None] <= np.arange(len(LEVELS))
    return np.hstack([1 - share + share * is_below / bounds for share in _FIXED_CHANGES])
