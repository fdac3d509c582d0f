"""Observations, which are an array with one row for each step, or a dict of such arrays."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeIs

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

type Nested[Array] = Array | dict[str, Array]
type Observations = Nested[np.ndarray]


def map_observations[Old, New](function: Callable[[Old], New], observations: Nested[Old]) -> Nested[New]:
    if isinstance(observations, dict):
        return {key: function(value) for key, value in observations.items()}
    return function(observations)


def count_rows(observations: Observations) -> int:
    return len(next(iter(observations.values())) if isinstance(observations, dict) else observations)


def take(observations: Any, rows: Any) -> Any:
    if isinstance(observations, dict):
        return {key: take(value, rows) for key, value in observations.items()}
    if type(rows) is np.ndarray and rows.dtype != bool and type(observations) is np.ndarray:
        return observations.take(rows, 0)  # several times quicker than indexing
    return observations[rows]


def put(observations: Any, row: int, observation: Any) -> None:
    if isinstance(observations, dict):
        for key, part in observations.items():
            part[row] = observation[key]
    else:
        observations[row] = observation


def stack(parts: Sequence[Any], join: Callable[[Any], np.ndarray]) -> Observations:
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


def refuse_non_finite(name: str, values: Observations) -> None:
    if not all_finite(values):
        raise ValueError(
            f"The env returned a NaN or infinite {name}, and no update used it. "
            "Fix the env; SB3's VecCheckNan wrapper stops at the step that does it."
        )


def outside_space() -> ValueError:
    return ValueError("A discrete observation lies outside the observation space. Check the env with check_env().")


def sizes_of(space: spaces.Discrete | spaces.MultiDiscrete) -> np.ndarray:
    """As int64: in the space's own dtype, sums could overflow, and unsigned ones would turn indices into floats."""
    return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.int64)


def refuse_outside(space: spaces.Space, observations: Any) -> None:
    """Only discrete observations are checked. One bad index would leave a GPU, and the weights on it, unusable."""
    if isinstance(space, spaces.Dict):
        for key, part in space.spaces.items():
            refuse_outside(part, observations[key])
    elif is_tabular(space):
        values = observations.reshape(len(observations), -1)
        if ((values < 0) | (values >= sizes_of(space))).any():
            raise outside_space()


def example_row(space: spaces.Space) -> Any:
    """One row of a valid member of ``space``, made without drawing a random number."""
    if isinstance(space, spaces.Dict):
        return {key: example_row(part) for key, part in space.spaces.items()}
    zeros = np.zeros((1, *(space.shape or ())), space.dtype)
    return zeros.clip(space.low, space.high) if isinstance(space, spaces.Box) else zeros


def parts_of(space: spaces.Space) -> dict[str | None, spaces.Space]:
    """A ``Dict``'s spaces by key; any other space under the key None."""
    return {key: part for key, part in space.spaces.items()} if isinstance(space, spaces.Dict) else {None: space}


def readable_parts(space: spaces.Space) -> dict[str | None, int]:
    """The number of readings under each key that is no image."""
    return {key: math.prod(part.shape or ()) for key, part in parts_of(space).items() if not is_image_space(part)}


def readings(observations: Any, keys: Sequence[str | None]) -> np.ndarray:
    """Those parts as one row of numbers for each step."""
    parts = [observations if key is None else observations[key] for key in keys]
    return np.concatenate([np.reshape(part, (len(part), -1)) for part in parts], axis=1, dtype=np.float32)


def is_tabular(space: spaces.Space) -> TypeIs[spaces.Discrete | spaces.MultiDiscrete]:
    """Whether a network is given it one-hot."""
    return isinstance(space, spaces.Discrete | spaces.MultiDiscrete)


def half_ranges(space: spaces.Space) -> np.ndarray:
    """For each number that a network is given. Infinite where a bound is."""
    if not isinstance(space, spaces.Box):
        return np.full(spaces.flatdim(space), 0.5)
    return np.ravel(space.high / 2 - space.low / 2)
