"""Rows of experience, and observations that may be an array or a dict of arrays."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

#: An array with one row per step, or a dict of such arrays.
type Observations = Any


def map_observations(function: Callable[[Any], Any], observations: Observations) -> Observations:
    if isinstance(observations, dict):
        return {key: function(value) for key, value in observations.items()}
    return function(observations)


def count_rows(observations: Observations) -> int:
    return len(next(iter(observations.values())) if isinstance(observations, dict) else observations)


def take(observations: Observations, rows: Any) -> Observations:
    if isinstance(observations, dict):
        return {key: take(value, rows) for key, value in observations.items()}
    if type(rows) is np.ndarray and rows.dtype != bool and type(observations) is np.ndarray:
        return observations.take(rows, 0)  # several times quicker than indexing
    return observations[rows]


def stack(parts: Sequence[Observations], join: Callable[[Any], np.ndarray]) -> Observations:
    """``join(parts)``, key by key if the parts are dicts."""
    if isinstance(parts[0], dict):
        return {key: join([part[key] for part in parts]) for key in parts[0]}
    return join(parts)


def _quick_total(values: np.ndarray) -> float:
    return sum(values.ravel().tolist()) if values.size <= 16 else np.vdot(values, values)


def all_finite(values: Observations) -> bool:
    if isinstance(values, dict):
        return all(map(all_finite, values.values()))
    # A total is the quick test; it can overflow on finite values, so a failure is checked again.
    return values.dtype.kind != "f" or math.isfinite(_quick_total(values)) or bool(np.isfinite(values).all())


def outside_space() -> ValueError:
    return ValueError("A discrete observation lies outside the observation space. Check the env with check_env().")


def sizes_of(space: spaces.Discrete | spaces.MultiDiscrete) -> np.ndarray:
    """As int64: in the space's own dtype, sums could overflow, and unsigned ones would turn indices into floats."""
    return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.int64)


def refuse_outside(space: spaces.Space, observations: Observations) -> None:
    """Only discrete observations are checked. One bad index would leave a GPU, and the weights on it, unusable."""
    if isinstance(space, spaces.Dict):
        for key, part in space.spaces.items():
            refuse_outside(part, observations[key])
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        values = observations.reshape(len(observations), -1)
        if ((values < 0) | (values >= sizes_of(space))).any():
            raise outside_space()


def example_row(space: spaces.Space) -> Observations:
    """One row of a valid member of ``space``, made without drawing a random number."""
    if isinstance(space, spaces.Dict):
        return {key: example_row(part) for key, part in space.spaces.items()}
    zeros = np.zeros((1, *(space.shape or ())), space.dtype)
    return zeros.clip(space.low, space.high) if isinstance(space, spaces.Box) else zeros


@dataclass(slots=True)
class Steps:
    """NumPy arrays or tensors with one row per step. A recurrent policy needs whole episodes, and ``episode_starts``."""

    observations: Observations
    actions: Any = None
    action_masks: Any = None
    episode_starts: Any = None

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
