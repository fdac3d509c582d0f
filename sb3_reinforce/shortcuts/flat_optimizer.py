"""Plain SGD and Adam as a few operations on one vector. ``optimizer.step()`` costs more than the rest of a small update."""

import math
from collections.abc import Iterator
from itertools import chain
from typing import Any, override

import numpy as np
import torch as th
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from sb3_reinforce.estimators.gradients import pieces_of
from sb3_reinforce.estimators.weights import Undo, Weights
from sb3_reinforce.shortcuts.numpy_network import NumpyNetwork

NOT_PLAIN = ("weight_decay", "momentum", "amsgrad", "maximize", "capturable", "differentiable", "fused")
#: Adam goes through this many weights at a time, which stay in the processor's cache.
BLOCK = 2**15
ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")


def _is_plain(optimizer: Any) -> bool:
    return (
        type(optimizer) in (th.optim.SGD, th.optim.Adam)
        and len(optimizer.param_groups) == 1
        and not any(map(optimizer.param_groups[0].get, NOT_PLAIN))
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks or "step" in vars(optimizer))
        and not (_global_optimizer_pre_hooks or _global_optimizer_post_hooks)
    )


def _state_values(optimizer: th.optim.Optimizer) -> Iterator[Any]:
    return chain.from_iterable(map(dict.values, optimizer.state.values()))


class VectorWeights(Weights):
    """The weights become views of one vector, and torch's optimizer steps them."""

    def __init__(self, network: NumpyNetwork, optimizer: th.optim.Optimizer, whose: str, values: Any = None) -> None:
        super().__init__(network.parameters, optimizer, whose)
        self._values = np.zeros(network.size, np.float32) if values is None else values
        network.move_into(self._values)

    @override
    def vector(self) -> np.ndarray:
        return self._values.copy()

    @override
    def assign(self, vector: np.ndarray) -> None:
        self._values[:] = vector

    @override
    def _step_in_units(self) -> None:
        if not _is_plain(self.optimizer):
            return super()._step_in_units()
        # Its step does not depend on the weights, so from zero it leaves the step itself.
        start = self.vector()
        self._values.fill(0)
        self.optimizer.step()
        self.units.step_in_env_units(self._values)
        self._values += start


class FlatWeights(VectorWeights):
    """The weights and Adam's state become views of one array, so that torch can still read, save and step them."""

    def __init__(self, network: NumpyNetwork, optimizer: th.optim.Optimizer, whose: str) -> None:
        self._group = optimizer.param_groups[0]
        self._adam = type(optimizer) is th.optim.Adam
        size = network.size
        self._all = np.zeros(3 * size + len(network.parameters) if self._adam else size, np.float32)
        values, self._mean, self._square, self._counts = np.split(self._all, [size, 2 * size, 3 * size])
        self._step, self._saved = np.zeros(size, np.float32), np.zeros_like(self._all)
        super().__init__(network, optimizer, whose, values)
        blocks = [slice(start, start + BLOCK) for start in range(0, size, BLOCK)]
        self._blocks = [(block, self._mean[block], self._square[block], self._step[block]) for block in blocks]
        # Adam's coefficients, as arrays of no dimension: NumPy is slow to take a Python float.
        self._numbers = np.zeros(6, np.float32)
        self._scalars = [self._numbers[index, ...] for index in range(6)]
        if self._adam:
            self._adopt_state()
        #: The optimizer's state as we left it. Holding it keeps its ids from being used again.
        self._state = list(_state_values(optimizer))
        self._state_ids = list(map(id, self._state))

    @staticmethod
    def suits(network: NumpyNetwork, optimizer: th.optim.Optimizer) -> bool:
        """Adam's counters differ once a layer has sat out some steps."""
        counts = {float(optimizer.state.get(parameter, {}).get("step", 0)) for parameter in network.parameters}
        return (
            _is_plain(optimizer) and len(counts) == 1 and set(network.parameters) <= set(optimizer.param_groups[0]["params"])
        )

    def _adopt_state(self) -> None:
        moments = [pieces_of(vector, self.parameters) for vector in (self._mean, self._square)]
        for parameter, *views in zip(self.parameters, th.from_numpy(self._counts), *moments, strict=True):
            state = self.optimizer.state[parameter]
            for key, view in zip(ADAM_STATE, views, strict=True):
                state[key] = view.copy_(state[key]) if key in state else view

    @override
    def is_current(self, optimizer: th.optim.Optimizer) -> bool:
        # Loading a state dict replaces the groups along with the state.
        return (
            optimizer is self.optimizer
            and optimizer.param_groups[0] is self._group
            and _is_plain(optimizer)
            and self._state_ids == list(map(id, _state_values(optimizer)))
            and len(set(self._counts.tolist())) <= 1
        )

    @override
    def _descend(self, gradient: np.ndarray, factor: float) -> None:
        rate, step = float(self._group["lr"]), self._step
        if not self._adam:
            self._values -= self.units.step_in_env_units(np.multiply(gradient, rate * factor, out=step))
            return
        beta1, beta2 = self._group["betas"]
        count = self._counts.item(0) + 1
        self._counts.fill(count)
        correction = math.sqrt(1 - beta2**count)
        length = rate * correction / (1 - beta1**count)
        self._numbers[:] = beta1, beta2, factor * (1 - beta1), factor**2 * (1 - beta2), self._group["eps"] * correction, length
        decay1, decay2, share1, share2, epsilon, size = self._scalars
        for block, mean, square, scratch in self._blocks:
            part = gradient[block]
            mean *= decay1
            mean += np.multiply(part, share1, scratch)
            square *= decay2
            square += np.multiply(np.multiply(part, share2, scratch), part, scratch)
            np.sqrt(square, scratch)
            scratch += epsilon
            np.divide(mean, scratch, scratch)
            scratch *= size
        self._values -= self.units.step_in_env_units(step)

    @override
    def snapshot(self) -> Undo:
        """Only the latest can be restored: fresh memory for each would cost more than the step."""
        self._saved[:] = self._all
        return self._restore

    def _restore(self) -> None:
        self._all[:] = self._saved
