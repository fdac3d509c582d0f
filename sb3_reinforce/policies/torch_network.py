"""The general path: any torch function of some steps, differentiated by autograd."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch as th

from sb3_reinforce.policies.network import Steps

TorchFunction = Callable[[Steps], th.Tensor]


class TorchNetwork:
    """
    :param function: Maps steps to a (rows, outputs) tensor.
    :param find_parameters: Called once, when a gradient is first needed.
    """

    def __init__(self, function: TorchFunction, find_parameters: Callable[[], list[th.nn.Parameter]]) -> None:
        self.function = function
        self._find_parameters = find_parameters

    @cached_property
    def parameters(self) -> list[th.nn.Parameter]:
        return self._find_parameters()

    def output(self, steps: Steps) -> np.ndarray:
        with th.no_grad():
            return self.function(steps).float().cpu().numpy()

    def trace(self, steps: Steps) -> "TorchPass":
        with th.enable_grad():
            return TorchPass(self.function(steps).float(), self.parameters)


class TorchPass:
    """See ``Pass``."""

    def __init__(self, tensor: th.Tensor, parameters: list[th.nn.Parameter]) -> None:
        self._tensor = tensor
        self._parameters = parameters
        self.output = tensor.detach().cpu().numpy()

    def _as_tensor(self, array: np.ndarray) -> th.Tensor:
        return th.as_tensor(array, dtype=th.float32, device=self._tensor.device)

    def _pull_back(self, slope: th.Tensor) -> th.Tensor:
        if not (self._parameters and self._tensor.requires_grad):  # everything is frozen
            return slope.new_zeros(sum(parameter.numel() for parameter in self._parameters))
        pieces = th.autograd.grad(
            self._tensor, self._parameters, slope, retain_graph=True, create_graph=slope.requires_grad, materialize_grads=True
        )
        return th.cat([piece.to_dense().reshape(-1) for piece in pieces]).float()

    def gradient(self, slope: np.ndarray) -> np.ndarray:
        return self._pull_back(self._as_tensor(slope)).cpu().numpy()

    def row_gradients(self, slope: np.ndarray) -> np.ndarray:
        rows = np.arange(len(slope))[:, None]
        return np.stack([self.gradient(slope * (rows == row)) for row in rows])

    @cached_property
    def _transposed(self) -> tuple[th.Tensor, th.Tensor]:
        # J^T u is linear in u, so differentiating it with respect to u multiplies by J.
        slope = th.zeros_like(self._tensor, requires_grad=True)
        with th.enable_grad():
            return self._pull_back(slope), slope

    def derivative(self, direction: np.ndarray) -> np.ndarray:
        pulled_back, slope = self._transposed
        return th.autograd.grad(pulled_back, slope, self._as_tensor(direction), retain_graph=True)[0].cpu().numpy()
