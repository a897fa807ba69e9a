"""Gives each score of a stream a conformal p-value against the scores before it, in bounded memory.

If the scores are independent draws from one distribution, the p-values are independent and uniform: a score's
randomised rank says nothing about the set of values that it joins, and so nothing about later ranks. A subset that is
drawn without regard to the ranks is as independent of them, so halving the reference at random keeps this exactly.
"""

import numpy as np

from trajkern.core.seeds import SeedStream

BLOCK = 256
"""Work is done in blocks that begin at multiples of this position, so that the caller's batches change nothing."""

CAPACITY = 1 << 16
"""A reference that reaches this size is halved. It then holds over ten times the delay of the mildest bet."""

_EARLIER = np.tri(BLOCK, k=-1, dtype=bool)


class Reference:
    """A reference holds the calibration scores, and those of the stream that have joined them.

    Attributes:
        ordered: The scores from before the current block, in ascending order.
        block: The scores of the current block, in its first `count % BLOCK` places.
        count: How many of the stream's scores have joined.
    """

    def __init__(self, ordered: np.ndarray, seed: int, count: int = 0) -> None:
        self.ordered, self.count, self._seed = ordered, count, seed
        self.block = np.zeros(BLOCK)
        self._uniforms = self._random().random(BLOCK)

    @property
    def room(self) -> int:
        """Returns how many scores the current block can still take."""
        return BLOCK - self.count % BLOCK

    def p_values(self, scores: np.ndarray, rounded_up: np.ndarray) -> np.ndarray:
        """Returns the p-values that at most `room` scores get if they join in turn. `advance` makes them join.

        Higher scores up to `rounded_up` count as lower. That can only raise a p-value, and it keeps a
        repeated input from looking changed when the model rounds it differently in another batch size.
        """
        start = self.count % BLOCK
        stop = start + len(scores)
        self.block[start:stop] = scores
        limits = np.array([scores, scores, rounded_up])
        limits[1:] = np.nextafter(limits[1:], np.inf)
        in_block = (self.block[:stop] < limits[:, :, None]) & _EARLIER[start:stop, :stop]
        lower, at_most, nearly = self.ordered.searchsorted(limits) + in_block.view(np.uint8).sum(2, dtype=np.uint8)
        ties, first_size = at_most - lower, len(self.ordered) + start + 1
        ranks = nearly - ties + self._uniforms[start:stop] * (ties + 1)
        return ranks / np.arange(first_size, first_size + len(scores))

    def advance(self, count: int) -> None:
        """Makes the first `count` scores of the last call to `p_values` join."""
        self.count += count
        if self.count % BLOCK:
            return
        random, joining = self._random(), np.sort(self.block)
        self._uniforms = random.random(BLOCK)
        self.ordered = np.insert(self.ordered, self.ordered.searchsorted(joining), joining)
        if len(self.ordered) >= CAPACITY:
            self.ordered = np.sort(random.choice(self.ordered, CAPACITY // 2, replace=False))

    def _random(self) -> np.random.Generator:
        return np.random.default_rng((self._seed, SeedStream.MONITOR, self.count // BLOCK))
