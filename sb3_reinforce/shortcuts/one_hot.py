"""Wide one-hot observations, kept as the places of their ones. A first layer then looks its columns up."""

from typing import Any, override

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_reinforce.policies.methods import PolicyMethods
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
    """Stands in for a matrix of zeros and ones, as the input of a linear layer in NumPy or in torch.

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

    def occupied(self) -> tuple[np.ndarray, np.ndarray]:
        """The columns that hold a one, and the rows of these columns alone."""
        columns, places = np.unique(self.columns, return_inverse=True)
        return columns, np.asarray(OneHotRows(places.reshape(self.columns.shape), len(columns)))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any, keywords: Any = None) -> th.Tensor:
        if function is not th.nn.functional.linear:
            return NotImplemented
        rows, weight, bias = arguments
        output = weight.index_select(1, th.from_numpy(rows.columns.ravel())).T.reshape(*rows.columns.shape, -1).sum(dim=1)
        return output if bias is None else output + bias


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


class OneHotMethods(PolicyMethods):
    """For a stock policy whose ``features`` go straight to a linear layer."""

    def __init__(self, methods: PolicyMethods, features: OneHotFeatures) -> None:
        super().__init__(methods.policy, methods.q_net, stock=True)
        self._features = features

    @override
    def _stock_features(self, observations: th.Tensor) -> Any:
        return self._features(observations.numpy())

    @override
    def _stock_distribution(self, observations: th.Tensor) -> Any:
        latent = self.policy.mlp_extractor.policy_net(self._stock_features(observations))
        return self.policy._get_action_dist_from_latent(latent)
