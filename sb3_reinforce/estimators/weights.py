"""Moving weights along a flat gradient through the user's optimizer, and taking a move back."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Protocol

import numpy as np
import torch as th
from torch import nn

from sb3_reinforce.estimators.gradients import flat, pieces_of
from sb3_reinforce.scaling.units import EnvUnits, Units

type Undo = Callable[[], None]


def checked_norm(gradient: np.ndarray, whose: str) -> float:
    norm = math.sqrt(np.vdot(gradient, gradient))
    if not math.isfinite(norm):
        raise ValueError(
            f"The {whose}'s gradient is NaN or infinite, so the update was not made. "
            "Lower the learning rate, or check any custom layer or loss."
        )
    return norm


def snapshot(tensors: Sequence[th.Tensor], optimizers: Sequence[th.optim.Optimizer]) -> Undo:
    """A function that puts the tensors and the optimizers' state back as they are now, in the same memory."""
    states = [
        {
            parameter: {key: value if isinstance(value, th.Tensor) else deepcopy(value) for key, value in state.items()}
            for parameter, state in optimizer.state.items()
        }
        for optimizer in optimizers
    ]
    held = [value for table in states for state in table.values() for value in state.values() if isinstance(value, th.Tensor)]
    with th.no_grad():
        copies = [(tensor, tensor.clone()) for tensor in (*tensors, *held)]

    def undo() -> None:
        for tensor, copy in copies:
            tensor.data.copy_(copy)
        for optimizer, table in zip(optimizers, states, strict=True):
            optimizer.state.clear()
            optimizer.state.update(table)

    return undo


class Restorable(Protocol):
    def snapshot(self) -> Undo: ...


@contextmanager
def all_or_nothing(parts: Sequence[Restorable], keep: bool = True) -> Iterator[None]:
    """An error or Ctrl-C inside leaves every part as it was; so does ``keep=False``."""
    undos, kept = [part.snapshot() for part in parts], False
    try:
        yield
        kept = keep
    finally:
        for undo in () if kept else undos:
            undo()


def follow_replacements(optimizer: th.optim.Optimizer, parameters: Sequence[nn.Parameter]) -> None:
    """``load_state_dict(assign=True)`` replaces the weights, and would leave the optimizer stepping the old ones."""
    listed, current = optimizer.param_groups[0]["params"], set(parameters)
    if [weight.shape for weight in listed] == [weight.shape for weight in parameters]:
        for index, (old, new) in enumerate(zip(listed, parameters, strict=True)):
            if old not in current:
                listed[index] = new
                optimizer.state.pop(old, None)


class Weights:
    """Some parameters and their optimizer, which may be of any kind and may list other parameters too.

    :param whose: ``"policy"`` or ``"critic"``.
    """

    def __init__(self, parameters: list[nn.Parameter], optimizer: th.optim.Optimizer, whose: str) -> None:
        self.parameters, self.optimizer, self.whose = parameters, optimizer, whose
        #: The coordinates in which steps are taken.
        self.units: Units = EnvUnits()

    def is_current(self, optimizer: th.optim.Optimizer) -> bool:
        return optimizer is self.optimizer

    def ascend(self, gradient: np.ndarray, max_norm: float | None) -> float:
        """Clip, and take one optimizer step uphill. Returns the norm before clipping. ``gradient`` is overwritten."""
        return self.ascend_standardised(self.units.standardise_gradient(gradient), max_norm)

    def ascend_standardised(self, gradient: np.ndarray, max_norm: float | None) -> float:
        norm = checked_norm(gradient, self.whose)
        self._descend(gradient, -max_norm / norm if max_norm is not None and norm > max_norm else -1.0)
        return norm

    def _descend(self, gradient: np.ndarray, factor: float) -> None:
        for group in self.optimizer.param_groups:  # so that it skips the others; zero_grad() takes a third of a step's time
            for parameter in group["params"]:
                parameter.grad = None
        gradient *= factor
        for parameter, piece in zip(self.parameters, pieces_of(gradient, self.parameters), strict=True):
            parameter.grad = piece.to(parameter.dtype)
        if type(self.units) is EnvUnits:
            self.optimizer.step()
        else:
            self._step_in_units()

    def _step_in_units(self) -> None:
        # The optimizer sees standardised weights too, for the sake of weight decay and of float32's precision.
        start = self.vector()
        self.assign(standardised := self.units.standardised_weights(start))
        self.optimizer.step()
        self.assign(start + self.units.step_in_env_units(self.vector() - standardised))

    def vector(self) -> np.ndarray:
        return flat(self.parameters)

    def assign(self, vector: np.ndarray) -> None:
        with th.no_grad():
            for parameter, piece in zip(self.parameters, pieces_of(vector, self.parameters), strict=True):
                parameter.copy_(piece)

    def snapshot(self) -> Undo:
        return snapshot(self.parameters, [self.optimizer])
