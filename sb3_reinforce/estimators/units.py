"""Standardised coordinates for weights that are kept in the env's units.

A layer W x + b is the same function as ``out * (W' (x - centre) * gain + b')``. Gradients are taken, clipped and given to
the optimizer as those of W' and b', and its step is translated back. So a change of units never moves a weight.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import nn

LARGE = 20_000


class Units:
    """The translation for flat vectors over ``parameters``.

    :param factors: For some parameters, how far one standardised unit moves each entry.
    :param centres: A layer's weight and bias, with the centre of its inputs.
    """

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        factors: Mapping[nn.Parameter, Any],
        centres: Sequence[tuple[nn.Parameter, nn.Parameter, np.ndarray]],
    ) -> None:
        places, size = {}, 0
        for parameter in parameters:
            places[parameter] = slice(size, size := size + parameter.numel())
        self._factors = np.ones(size, np.float32)
        for parameter, factor in factors.items():
            if parameter in places:
                self._factors[places[parameter]].reshape(parameter.shape)[...] = factor
        # A large network is spared a pass over its unscaled layers; a small one, the cost of several calls.
        self._stretches = [places[parameter] for parameter in factors if parameter in places] if size > LARGE else None
        self._centres = [
            (places[weight], tuple(weight.shape), places[bias], centre.astype(np.float32))
            for weight, bias, centre in centres
            if weight in places and bias in places
        ]

    def _scale(self, vector: np.ndarray) -> None:
        if self._stretches is None:
            vector *= self._factors
        for stretch in self._stretches or ():
            vector[stretch] *= self._factors[stretch]

    def standardise_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """In place."""
        for weight, shape, bias, centre in self._centres:
            matrix = gradient[weight].reshape(shape)
            matrix -= gradient[bias, None].dot(centre[None])
        self._scale(gradient)
        return gradient

    def step_in_env_units(self, step: np.ndarray) -> np.ndarray:
        """In place. This is the transpose of ``standardise_gradient``."""
        self._scale(step)
        for weight, shape, bias, centre in self._centres:
            offset = step[bias]
            offset -= step[weight].reshape(shape).dot(centre)
        return step

    def standardised_weights(self, vector: np.ndarray) -> np.ndarray:
        vector = vector.copy()
        for weight, shape, bias, centre in self._centres:
            vector[bias] += vector[weight].reshape(shape).dot(centre)
        return np.divide(vector, self._factors, out=np.zeros_like(vector), where=self._factors != 0)


class EnvUnits(Units):
    """No translation."""

    def __init__(self) -> None:
        pass

    def standardise_gradient(self, gradient: np.ndarray) -> np.ndarray:
        return gradient

    def step_in_env_units(self, step: np.ndarray) -> np.ndarray:
        return step
