"""Standardised coordinates for weights that are kept in the env's units.

A layer W x + b is the same function as ``out * (W' (x - centre) * gain + b')``. Gradients are taken, clipped and given to
the optimizer as those of W' and b', and its step is translated back. So a change of units never moves a weight.
"""

from collections.abc import Mapping, Sequence
from typing import Any, override

import numpy as np
import torch as th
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
        self._factors = [
            (places[parameter], tuple(parameter.shape), np.asarray(factor, np.float32))
            for parameter, factor in factors.items()
            if parameter in places
        ]
        # A small network is spared the cost of several calls; a large one, a pass over its unscaled layers.
        self._all_factors: np.ndarray | None = None
        if size <= LARGE:
            self._scale(ones := np.ones(size, np.float32))
            self._all_factors = ones
        self._centres = [
            (places[weight], tuple(weight.shape), places[bias], centre.astype(np.float32))
            for weight, bias, centre in centres
            if weight in places and bias in places
        ]

    def _scale(self, vector: np.ndarray) -> None:
        if self._all_factors is not None:
            vector *= self._all_factors
            return
        for place, shape, factor in self._factors:
            part = vector[place].reshape(shape)
            part *= factor

    def standardise_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """In place."""
        for weight, shape, bias, centre in self._centres:
            matrix = gradient[weight].reshape(shape)
            if matrix.size <= LARGE:
                matrix -= gradient[bias, None].dot(centre[None])
            else:  # without writing out the product
                th.from_numpy(matrix).addmm_(th.from_numpy(gradient[bias, None]), th.from_numpy(centre[None]), alpha=-1)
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
        for place, shape, factor in self._factors:
            part = vector[place].reshape(shape)
            part *= np.divide(1, factor, out=np.zeros_like(factor), where=factor != 0)
        return vector


class EnvUnits(Units):
    """No translation."""

    def __init__(self) -> None:
        pass

    @override
    def standardise_gradient(self, gradient: np.ndarray) -> np.ndarray:
        return gradient

    @override
    def step_in_env_units(self, step: np.ndarray) -> np.ndarray:
        return step
