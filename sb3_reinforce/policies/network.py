"""What the estimators need from a function approximator, however it is computed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch as th

#: An array with one row per step, or a dict of such arrays.
Observations = Any


def map_observations(function: Callable[[Any], Any], observations: Observations) -> Observations:
    if isinstance(observations, dict):
        return {key: function(value) for key, value in observations.items()}
    return function(observations)


def take(observations: Observations, rows: Any) -> Observations:
    if isinstance(observations, dict):
        return {key: value[rows] for key, value in observations.items()}
    return observations[rows]


def stack(parts: Sequence[Observations], join: Callable[[Any], np.ndarray]) -> Observations:
    """``join(parts)``, key by key if the parts are dicts."""
    if isinstance(parts[0], dict):
        return {key: join([part[key] for part in parts]) for key in parts[0]}
    return join(parts)


def all_finite(values: Observations) -> bool:
    if isinstance(values, dict):
        return all(map(all_finite, values.values()))
    # The dot product is the quick test; it can overflow on finite values, so a failure is checked again.
    return values.dtype.kind != "f" or math.isfinite(np.vdot(values, values)) or bool(np.isfinite(values).all())


@dataclass(slots=True)
class Steps:
    """Rows of experience. A recurrent network needs them as whole episodes, with ``starts`` marking first steps."""

    observations: Observations
    actions: Any = None
    masks: np.ndarray | None = None
    starts: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> "Steps":
        masks = None if self.masks is None else self.masks.take(rows, 0)
        return Steps(map_observations(lambda part: part.take(rows, 0), self.observations), self.actions.take(rows, 0), masks)

    @staticmethod
    def joined(parts: Sequence["Steps"]) -> "Steps":
        columns = zip(*((part.observations, part.actions, part.masks) for part in parts), strict=True)
        return Steps(*(None if column[0] is None else stack(column, np.concatenate) for column in columns))


class Pass(Protocol):
    """A forward pass that can be differentiated until the weights move. J is d output / d parameters."""

    #: Shape (rows, outputs).
    output: np.ndarray

    def gradient(self, slope: np.ndarray) -> np.ndarray:
        """J^T slope, summed over rows: shape (parameters,)."""

    def row_gradients(self, slope: np.ndarray) -> np.ndarray:
        """J^T slope for each row: shape (rows, parameters)."""

    def derivative(self, direction: np.ndarray) -> np.ndarray:
        """J direction: how the output moves when the parameters do."""


class Network(Protocol):
    """A function of some steps. Gradients are flat float32 vectors, in the order of ``parameters``."""

    @property
    def parameters(self) -> list[th.nn.Parameter]: ...

    def output(self, steps: Steps) -> np.ndarray: ...

    def trace(self, steps: Steps) -> Pass: ...
