"""Stock layers evaluated and differentiated in NumPy, on the memory of the torch weights."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from sb3_reinforce.estimators.gradients import pieces_of
from sb3_reinforce.shortcuts.one_hot import OneHotRows
from sb3_reinforce.spaces.observations import Observations
from sb3_reinforce.spaces.steps import Steps

# NumPy is slow to take a Python number.
ZERO, ONE = np.zeros((), np.float32), np.ones((), np.float32)


class Activation(NamedTuple):
    #: Called as ``apply(x, x)``, to work in place.
    apply: Callable[[np.ndarray, np.ndarray], Any]
    #: The derivative, from the activation's output.
    slope: Callable[[np.ndarray], np.ndarray]


def _relu(values: np.ndarray, out: np.ndarray) -> None:
    np.maximum(values, ZERO, out=out)


def _relu_slope(output: np.ndarray) -> np.ndarray:
    return output > 0


def _tanh_slope(output: np.ndarray) -> np.ndarray:
    slope = output * output
    return np.subtract(ONE, slope, slope)


ACTIVATIONS: dict[type, Activation] = {nn.Tanh: Activation(np.tanh, _tanh_slope), nn.ReLU: Activation(_relu, _relu_slope)}


class NumpyNetwork:
    """Linear layers with activations between them.

    :param features: Turns observations into the first layer's input. It may give several rows for each step, as
        state-action features do; their outputs are then laid side by side.
    :param layers: Each linear layer, with the activation that follows it.
    :param log_std: A parameter to append to every row of the output.
    :param rows_per_step: How many rows ``features`` gives for each step.
    """

    def __init__(
        self,
        features: Callable[[Observations], np.ndarray],
        layers: Sequence[tuple[nn.Linear, Activation | None]],
        log_std: nn.Parameter | None = None,
        rows_per_step: int = 1,
    ) -> None:
        self.features = features
        self.rows_per_step = rows_per_step
        self._modules = layers
        self._log_std = log_std
        self.parameters = [parameter for layer, _ in layers for parameter in layer.parameters()]
        if log_std is not None:
            self.parameters.append(log_std)
        self.size = sum(parameter.numel() for parameter in self.parameters)
        self._take_views()

    def _take_views(self) -> None:
        self.layers = [
            (layer.weight.detach().numpy().T, None if layer.bias is None else layer.bias.detach().numpy()[None], activation)
            for layer, activation in self._modules
        ]
        self.log_std = None if self._log_std is None else self._log_std.detach().numpy()[None]

    def move_into(self, vector: np.ndarray) -> None:
        """Keep the parameters in ``vector``, so that an update is a few array operations."""
        for parameter, view in zip(self.parameters, pieces_of(vector, self.parameters), strict=True):
            parameter.data = view.copy_(parameter.detach())
        self._take_views()

    def forward(self, observations: Observations, inputs: list[np.ndarray] | None = None) -> np.ndarray:
        """The output. Each layer's input is appended to ``inputs``, if given."""
        x = self.features(observations)
        for weight, bias, activation in self.layers:
            if inputs is not None:
                inputs.append(x)
            x = x.dot(weight)
            if bias is not None:
                x += bias
            if activation is not None:
                activation.apply(x, x)
        if self.log_std is not None:
            return np.concatenate((x, self.log_std.repeat(len(x), 0)), 1)
        return x if self.rows_per_step == 1 else x.reshape(-1, self.rows_per_step)

    def output(self, steps: Steps) -> np.ndarray:
        return self.forward(steps.observations)

    def forward_pass(self, steps: Steps) -> NumpyPass:
        return NumpyPass(self, steps)


class NumpyPass:
    """See ``Pass``."""

    def __init__(self, network: NumpyNetwork, steps: Steps) -> None:
        self._network = network
        self._inputs: list[np.ndarray] = []
        self.output = network.forward(steps.observations, self._inputs)

    def _backpropagate(self, slope: np.ndarray) -> list[tuple[np.ndarray, np.ndarray | None]]:
        """For each parameter: the slope at its layer's output, and the input that it multiplies, if any."""
        network, layers, inputs = self._network, self._network.layers, self._inputs
        slope = slope.astype(np.float32, copy=False)
        found: list[tuple[np.ndarray, np.ndarray | None]] = []
        if network.log_std is not None:
            size = network.log_std.shape[1]
            found.append((slope[:, size:], None))
            slope = slope[:, :size]
        if network.rows_per_step > 1:
            slope = slope.reshape(-1, 1)
        for index in range(len(layers) - 1, -1, -1):
            weight, bias, _ = layers[index]
            if bias is not None:
                found.append((slope, None))
            found.append((slope, inputs[index]))
            if index:
                slope = slope.dot(weight.T)
                if (activation := layers[index - 1][2]) is not None:
                    slope *= activation.slope(inputs[index])
        return found[::-1]

    def gradient(self, slope: np.ndarray) -> np.ndarray:
        gradient, start = np.empty(self._network.size, np.float32), 0
        for local, x in self._backpropagate(slope):
            n_rows, n_outputs = local.shape
            stop = start + (n_outputs if x is None else n_outputs * x.shape[1])
            if isinstance(x, OneHotRows):
                x.weight_gradient(local, gradient[start:stop])
            elif x is not None:
                local.T.dot(x, gradient[start:stop].reshape(n_outputs, -1))
            else:  # a product with ones is several times quicker than sum(axis=0)
                gradient[start:stop] = local if n_rows == 1 else np.ones(n_rows, np.float32).dot(local)
            start = stop
        return gradient

    def row_gradients(self, slope: np.ndarray) -> np.ndarray:
        pieces = [
            local if x is None else (local[:, :, None] * np.asarray(x)[:, None, :]).reshape(len(x), -1)
            for local, x in self._backpropagate(slope)
        ]
        rows = np.concatenate(pieces, axis=1)
        return rows if len(rows) == len(slope) else rows.reshape(len(slope), -1, rows.shape[1]).sum(axis=1)

    def derivative(self, direction: np.ndarray) -> np.ndarray:
        """How the output moves when the parameters move along ``direction``."""
        network = self._network
        start = 0
        change: Any = None
        for index, (weight, bias, activation) in enumerate(network.layers):
            carried = 0 if change is None else change.dot(weight)
            change = self._inputs[index].dot(direction[start : start + weight.size].reshape(weight.T.shape).T)
            change += carried
            start += weight.size
            if bias is not None:
                change += direction[start : start + bias.size]
                start += bias.size
            if activation is not None:
                change *= activation.slope(self._inputs[index + 1])
        if network.log_std is not None:
            change = np.concatenate((change, direction[None, start:].repeat(len(change), 0)), 1)
        return change.reshape(self.output.shape)
