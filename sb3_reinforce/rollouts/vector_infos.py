"""A Gymnasium vector env's dict of arrays, as SB3's list of dicts."""

from collections.abc import Sequence
from typing import Any, NamedTuple, override

import numpy as np
import torch as th

from sb3_reinforce.spaces.observations import Observations, map_observations, take


def to_numpy(values: Any) -> np.ndarray:
    """A new array, also of a tensor on any device."""
    return np.array(values.numpy(force=True) if isinstance(values, th.Tensor) else values)


def _entry(value: Any, index: int, n_envs: int) -> Any:
    """One env's part of a value. A value that does not have a row for each env belongs to all."""
    if isinstance(value, dict):
        masks = {f"_{key}" for key in value}  # _key says who has key
        return {
            key: _entry(part, index, n_envs)
            for key, part in value.items()
            if key not in masks and (f"_{key}" not in value or value[f"_{key}"][index])
        }
    if isinstance(value, th.Tensor):
        value = value.numpy(force=True)
    shape = (len(value),) if isinstance(value, list | tuple) else getattr(value, "shape", ())
    return value[index] if shape[:1] == (n_envs,) else value


class Endings(NamedTuple):
    dones: np.ndarray
    terminated: np.ndarray
    #: None if they already belong to the next episodes.
    observations: Observations | None
    #: None if the envs report their own.
    scores: np.ndarray | None
    lengths: np.ndarray
    seconds: float


class Infos(Sequence[dict[str, Any]]):
    """Each dict is built when first read: with hundreds of envs, building all costs more than the step."""

    def __init__(self, raw: Any, n_envs: int, endings: Endings | None = None) -> None:
        self._raw, self._endings = raw, endings
        self._built: list[Any] = [None] * n_envs

    @override
    def __len__(self) -> int:
        return len(self._built)

    @override
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[one] for one in range(len(self))[index]]
        if self._built[index] is None:
            self._built[index] = self._build(index)
        return self._built[index]

    def _build(self, index: int) -> dict[str, Any]:
        # DictInfoToList gives a list.
        info = dict(_entry(self._raw, index, len(self))) if self._raw else {}
        info["TimeLimit.truncated"] = False
        if self._endings is not None and self._endings.dones[index]:
            _, terminated, observations, scores, lengths, seconds = self._endings
            info.update(info.pop("final_info", ()))
            final = info.pop("final_obs", None if observations is None else take(observations, index))
            if final is not None:  # a row kept as a view would keep every env's observation alive
                info["terminal_observation"] = map_observations(to_numpy, final)
            info["TimeLimit.truncated"] = not terminated[index]
            if scores is not None:
                info.setdefault("episode", {"r": scores.item(index), "l": lengths.item(index), "t": seconds})
        return info
