"""Rows of experience."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_reinforce.spaces.observations import Nested, example_row, stack, take


@dataclass(slots=True)
class Steps[Array = Any]:
    """NumPy arrays or tensors with one row per step. A recurrent policy needs whole episodes, and ``episode_starts``."""

    observations: Nested[Array]
    actions: Any = None
    action_masks: Any = None
    episode_starts: Any = None
    #: An LSTM's at each of those starts, for pieces of episodes that began earlier. See ``policies.recurrence``.
    memories: Any = None

    def take(self, rows: Any) -> Steps:
        actions, masks = self.actions, self.action_masks
        return Steps(
            take(self.observations, rows), None if actions is None else actions[rows], None if masks is None else masks[rows]
        )

    @staticmethod
    def joined(parts: Sequence[Steps]) -> Steps:
        columns = zip(*((part.observations, part.actions, part.action_masks) for part in parts), strict=True)
        return Steps(*(None if column[0] is None else stack(column, np.concatenate) for column in columns))

    @staticmethod
    def example(observation_space: spaces.Space, action_space: spaces.Space) -> Steps:
        actions = example_row(action_space)
        if isinstance(action_space, spaces.Discrete):
            actions = actions.astype(np.int64)
        else:
            actions = actions.reshape(1, -1).astype(np.float32)
        return Steps(example_row(observation_space), actions, None, np.ones(1, dtype=bool))
