"""Moving a network's weights along a flat gradient, through the user's optimizer."""

import math
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
import torch as th

from sb3_reinforce.policies.network import Network
from sb3_reinforce.policies.numpy_network import NumpyNetwork, views_of

NOT_PLAIN = ("weight_decay", "momentum", "amsgrad", "maximize", "capturable", "differentiable", "fused")


def checked_norm(gradient: np.ndarray, whose: str) -> float:
    norm = math.sqrt(np.vdot(gradient, gradient))
    if not math.isfinite(norm):
        raise ValueError(
            f"The {whose}'s gradient is NaN or infinite, so the update was not made. "
            "Lower the learning rate, rescale very large inputs or returns, or check any custom layer."
        )
    return norm


class Weights:
    """A network's parameters and their optimizer, which may be of any kind."""

    def __init__(self, network: Network, optimizer: th.optim.Optimizer, whose: str) -> None:
        self.network = network
        self.optimizer = optimizer
        self.whose = whose

    def is_current(self, optimizer: th.optim.Optimizer) -> bool:
        return optimizer is self.optimizer

    def ascend(self, gradient: np.ndarray, max_norm: float | None) -> float:
        """Clip and take one optimizer step uphill. Returns the norm before clipping."""
        norm = checked_norm(gradient, self.whose)
        self._descend(gradient, -max_norm / norm if max_norm is not None and norm > max_norm else -1.0)
        return norm

    def _pieces(self, flat: np.ndarray) -> zip:
        parameters = self.network.parameters
        tensor = th.as_tensor(flat, device=parameters[0].device if parameters else "cpu")
        return zip(parameters, views_of(tensor, parameters), strict=True)

    def _descend(self, gradient: np.ndarray, factor: float) -> None:
        # The policy's optimizer also lists the critic's weights, and skips those that have no gradient.
        self.optimizer.zero_grad()
        for parameter, piece in self._pieces(gradient * factor):
            parameter.grad = piece.to(parameter.dtype)
        self.optimizer.step()

    def add(self, step: np.ndarray) -> None:
        """Move the weights, passing the optimizer by."""
        for parameter, piece in self._pieces(step):
            parameter.data.add_(piece)

    def snapshot(self) -> Callable[[], None]:
        """A function that puts the weights and the optimizer's state back as they are now."""
        parameters = self.network.parameters
        values = [parameter.detach().clone() for parameter in parameters]
        states = {
            parameter: {key: value.clone() if th.is_tensor(value) else deepcopy(value) for key, value in state.items()}
            for parameter, state in self.optimizer.state.items()
        }

        def restore() -> None:
            for parameter, value in zip(parameters, values, strict=True):
                parameter.data.copy_(value)
            self.optimizer.state.clear()
            self.optimizer.state.update(states)

        return restore


def _is_plain(optimizer: Any) -> bool:
    return (
        type(optimizer) in (th.optim.SGD, th.optim.Adam)
        and len(optimizer.param_groups) == 1
        and not any(map(optimizer.param_groups[0].get, NOT_PLAIN))
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks or "step" in vars(optimizer))
    )


class FlatWeights(Weights):
    """Plain SGD or Adam on a NumPy network, as a few operations on one vector.

    ``optimizer.step()`` costs more than all the rest of an online update. The gradients and the optimizer's state are
    views of the vectors here, so saving, loading and inspecting them work as usual.
    """

    def __init__(self, network: NumpyNetwork, optimizer: th.optim.Optimizer, whose: str) -> None:
        super().__init__(network, optimizer, whose)
        self._group = optimizer.param_groups[0]
        self._values = network.flatten()
        self._gradient, self._scratch, self._mean, self._square = np.zeros((4, network.size), dtype=np.float32)
        self._counts = np.zeros(len(network.parameters), dtype=np.float32)
        self._count = 0
        self._adam = isinstance(optimizer, th.optim.Adam)
        for parameter, piece in self._pieces(self._gradient):
            parameter.grad = piece
        if self._adam:
            self._adopt_state()

    def _adopt_state(self) -> None:
        parameters = self.network.parameters
        moments = [views_of(th.from_numpy(flat), parameters) for flat in (self._mean, self._square)]
        for parameter, *views in zip(parameters, th.from_numpy(self._counts), *moments, strict=True):
            state = self.optimizer.state[parameter]
            for key, view in zip(("step", "exp_avg", "exp_avg_sq"), views, strict=True):
                state[key] = view.copy_(state[key]) if key in state else view
        self._count = int(self._counts[0])

    def is_current(self, optimizer: th.optim.Optimizer) -> bool:
        # Loading a state dict replaces the groups along with the state.
        return optimizer is self.optimizer and optimizer.param_groups[0] is self._group and _is_plain(optimizer)

    def _descend(self, gradient: np.ndarray, factor: float) -> None:
        gradient = np.multiply(gradient, factor, out=self._gradient)
        rate, scratch = float(self._group["lr"]), self._scratch
        if not self._adam:
            self._values -= np.multiply(gradient, rate, out=scratch)
            return
        beta1, beta2 = self._group["betas"]
        self._count += 1
        self._counts.fill(self._count)
        self._mean *= beta1
        self._mean += np.multiply(gradient, 1 - beta1, out=scratch)
        self._square *= beta2
        np.multiply(gradient, 1 - beta2, out=scratch)
        self._square += np.multiply(scratch, gradient, out=scratch)
        correction = math.sqrt(1 - beta2**self._count)
        np.sqrt(self._square, out=scratch)
        scratch += self._group["eps"] * correction
        np.divide(self._mean, scratch, out=scratch)
        scratch *= rate * correction / (1 - beta1**self._count)
        self._values -= scratch

    def snapshot(self) -> Callable[[], None]:
        vectors = (self._values, self._mean, self._square, self._counts)
        copies, count = [vector.copy() for vector in vectors], self._count

        def restore() -> None:
            for vector, copy in zip(vectors, copies, strict=True):
                vector[:] = copy
            self._count = count

        return restore


def bind_weights(network: Network, optimizer: th.optim.Optimizer, whose: str) -> Weights:
    if (
        isinstance(network, NumpyNetwork)
        and _is_plain(optimizer)
        and set(network.parameters) <= set(optimizer.param_groups[0]["params"])
    ):
        return FlatWeights(network, optimizer, whose)
    return Weights(network, optimizer, whose)
