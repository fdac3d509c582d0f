"""The actor and the critic as differentiable functions of some steps. A gradient is one flat float32 vector."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch as th
from torch import nn

from sb3_reinforce.spaces.steps import Steps


def flat(tensors: Sequence[th.Tensor]) -> np.ndarray:
    pieces = [tensor.detach().to_dense().reshape(-1) for tensor in tensors]
    return th.cat(pieces).float().cpu().numpy() if pieces else np.zeros(0, np.float32)


def stored_gradient(parameters: Sequence[nn.Parameter]) -> np.ndarray:
    return flat([th.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in parameters])


def pieces_of(vector: np.ndarray, parameters: Sequence[th.Tensor]) -> list[th.Tensor]:
    """``vector`` cut into tensors shaped like ``parameters``. On the CPU they are views of it."""
    tensor = th.as_tensor(vector, device=parameters[0].device if parameters else "cpu")
    pieces = tensor.split_with_sizes([like.numel() for like in parameters])
    return [piece.view(like.shape) for piece, like in zip(pieces, parameters, strict=True)]


class Pass(Protocol):
    """A forward pass, which can be differentiated until the weights move."""

    @property
    def output(self) -> np.ndarray:
        """Shape (rows, outputs). The critic's are values; the actor's two are ln pi(A | S) and the entropy."""

    def gradient(self, coefficients: np.ndarray) -> np.ndarray:
        """The gradient of ``(coefficients * output).sum()``. Last columns that would be zero may be left out."""

    def row_gradients(self, coefficients: np.ndarray) -> np.ndarray:
        """The same for each row by itself: shape (rows, weights)."""


class Network(Protocol):
    @property
    def parameters(self) -> list[nn.Parameter]: ...

    def output(self, steps: Steps) -> np.ndarray: ...

    def forward_pass(self, steps: Steps) -> Pass: ...


class Divergence(Protocol):
    """From the policy as it was when this was made. Every result is a sum over the steps."""

    def entropy(self) -> float: ...

    def kl(self) -> float: ...

    def fisher_product(self, direction: np.ndarray) -> np.ndarray:
        """F direction. Call it before the weights move."""
