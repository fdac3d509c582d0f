"""Running estimates. Each is a frozen value that a batch replaces, so keeping the old one undoes an update."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

GOLDEN_RATIO = (5**0.5 - 1) / 2
#: A reservoir keeps one step in this many, up to these limits.
KEPT_ONE_IN, MAX_ROWS, MAX_VALUES = 8, 1024, 2**22


def evenly(n_picks: int, n_rows: int) -> np.ndarray:
    """Every k-th row could miss some t of every episode. Multiples of the golden ratio fall evenly and never in step."""
    return np.sort(np.arange(n_picks) * GOLDEN_RATIO % 1 * n_rows).astype(np.int64)


@dataclass(frozen=True)
class RunningMean:
    total: float = 0.0
    weight: float = 0.0

    @property
    def value(self) -> float:
        """0 at first."""
        return self.total / self.weight if self.weight else 0.0

    @property
    def root(self) -> float:
        return self.value**0.5

    def joined_by(self, value: float, decay: float, weight: float = 1.0) -> Self:
        """:param decay: The share of what came before that is left standing."""
        return type(self)(decay * self.total + float(value) * weight, decay * self.weight + weight)

    def times(self, factor: float) -> Self:
        return type(self)(factor * self.total, self.weight)


@dataclass(frozen=True)
class Reservoir:
    """A sample of the latest steps, with one row for each."""

    rows: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.float32))

    def joined_by(self, sample: np.ndarray, most: int = MAX_ROWS) -> Self:
        capacity = min(most, MAX_VALUES // max(sample.shape[1], 1) + 1)
        earlier = self.rows if self.rows.shape[1] == sample.shape[1] else sample[:0]
        return type(self)(np.concatenate([earlier, sample], dtype=np.float32)[-capacity:])


def sample_size(n_steps: int, is_first: bool) -> int:
    """The rows that a reservoir is given of so many steps."""
    return min(n_steps if is_first else n_steps // KEPT_ONE_IN + 1, MAX_ROWS)
