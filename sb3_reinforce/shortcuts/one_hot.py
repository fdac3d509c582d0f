"""Wide one-hot observations, kept as the places of their ones. A first layer then looks its columns up."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_reinforce.spaces.observations import is_tabular, outside_space, sizes_of

#: Narrower rows are quicker to multiply out.
MIN_WIDTH = 256
#: So are rows with more ones than this in every ``MIN_WIDTH`` columns, such as a board's.
MAX_ONES = 8


def is_worth_it(space: spaces.Space) -> bool:
    if not is_tabular(space):
        return False
    return bool(sizes_of(space).sum() >= MIN_WIDTH * max(1, len(sizes_of(space)) / MAX_ONES))


class OneHotRows:
    """Stands in for a matrix of zeros and ones, as the input of a linear layer.

    :param columns: Where each row has its ones: shape (rows, ones).
    """

    def __init__(self, columns: np.ndarray, width: int) -> None:
        self.columns, self.shape = columns, (len(columns), width)

    def __len__(self) -> int:
        return len(self.columns)

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        rows = np.zeros(self.shape, np.float32)
        np.put_along_axis(rows, self.columns, 1, axis=1)
        return rows

    def dot(self, matrix: np.ndarray) -> np.ndarray:
        return matrix[self.columns[:, 0]] if self.columns.shape[1] == 1 else matrix[self.columns].sum(axis=1)

    def weight_gradient(self, slope: np.ndarray, out: np.ndarray) -> None:
        """``slope.T @ self``, into a flat array."""
        out.fill(0)
        for column in self.columns.T:
            np.add.at(out, (column[:, None] + self.shape[1] * np.arange(slope.shape[1])).ravel(), slope.ravel())


class OneHotFeatures:
    """SB3's preprocessing of a ``Discrete`` or ``MultiDiscrete`` space."""

    def __init__(self, space: spaces.Discrete | spaces.MultiDiscrete) -> None:
        sizes = sizes_of(space)
        self._sizes, self._offsets, self._width = sizes.astype(np.uint64), sizes.cumsum() - sizes, int(sizes.sum())

    def __call__(self, observations: np.ndarray) -> Any:
        values = observations.reshape(len(observations), -1).astype(np.int64, copy=False)
        if np.count_nonzero(values.view(np.uint64) >= self._sizes):  # a negative value reads as a huge one
            raise outside_space()
        return OneHotRows(values + self._offsets, self._width)
