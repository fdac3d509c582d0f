"""The actor, the critic and the KL divergence of any policy, through its own methods and autograd."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch as th
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from sb3_reinforce.estimators.gradients import flat, pieces_of, stored_gradient
from sb3_reinforce.policies.catalogue import is_stock_distribution
from sb3_reinforce.policies.methods import PolicyMethods, torch_distributions
from sb3_reinforce.spaces.steps import Steps


class AutogradNetwork:
    """One of a policy's own methods."""

    def __init__(self, methods: PolicyMethods, function: Callable[[Steps], th.Tensor], parameters: list[nn.Parameter]) -> None:
        self._methods, self._function, self.parameters = methods, function, parameters

    def output(self, steps: Steps) -> np.ndarray:
        with th.no_grad():
            return self._function(self._methods.to_torch(steps)).detach().float().cpu().numpy()

    def forward_pass(self, steps: Steps) -> AutogradPass:
        with self._methods.differentiating():
            return AutogradPass(self._function(self._methods.to_torch(steps)).float(), self.parameters)


class AutogradPass:
    def __init__(self, tensor: th.Tensor, parameters: list[nn.Parameter]) -> None:
        self._tensor, self._parameters = tensor, parameters
        self.output = tensor.detach().cpu().numpy()

    def gradient(self, coefficients: np.ndarray) -> np.ndarray:
        if not (self._parameters and self._tensor.requires_grad):  # everything is frozen
            return np.zeros_like(flat(self._parameters))
        padded = th.zeros_like(self._tensor)
        padded[:, : coefficients.shape[1]] = th.as_tensor(coefficients)
        for parameter in self._parameters:
            parameter.grad = None
        self._tensor.backward(padded, retain_graph=True, inputs=self._parameters)  # autograd.grad() would skip some hooks
        return stored_gradient(self._parameters)

    def row_gradients(self, coefficients: np.ndarray) -> np.ndarray:
        rows = np.arange(len(coefficients))[:, None]
        return np.stack([self.gradient(coefficients * (rows == row)) for row in rows])


class AutogradDivergence:
    """Exact where the policy hands out a distribution that torch knows; otherwise estimated from the actions taken."""

    def __init__(self, methods: PolicyMethods, parameters: list[nn.Parameter], steps: Steps) -> None:
        self._methods, self._parameters, self._data = methods, parameters, methods.to_torch(steps)
        with th.no_grad():
            self._log_probs, self._entropies = methods.log_prob_and_entropy(self._data)
            self._distributions = self._exact_distributions()

    def _exact_distributions(self) -> list[th.distributions.Distribution] | None:
        policy = self._methods.policy
        if self._methods.recurrent or not is_stock_distribution(getattr(policy, "action_dist", None)):
            return None
        try:
            distribution, _ = self._methods.distribution(self._data)
        except AttributeError, TypeError, RuntimeError:  # A2C never calls it, so a custom policy may have left it broken
            return None
        agrees = is_stock_distribution(distribution) and th.allclose(
            distribution.log_prob(self._data.actions), self._log_probs
        )
        return torch_distributions(distribution) if agrees else None

    def _kl(self) -> th.Tensor:
        if self._distributions is None:
            log_ratio = self._methods.log_prob_and_entropy(self._data)[0] - self._log_probs
            return (log_ratio.expm1() - log_ratio).sum()
        pairs = zip(self._distributions, torch_distributions(self._methods.distribution(self._data)[0]), strict=True)
        return th.stack([th.distributions.kl_divergence(old, new).sum() for old, new in pairs]).sum()

    def entropy(self) -> float:
        return self._entropies.sum().item()

    def kl(self) -> float:
        with th.no_grad():
            try:
                return self._kl().item()
            except ValueError:  # torch refuses the distribution: the step was so long that it overflowed
                return np.inf

    @cached_property
    def _kl_gradient(self) -> tuple[th.Tensor, ...]:
        with self._methods.differentiating(), sdpa_kernel(SDPBackend.MATH):  # fused attention has no second derivative
            return th.autograd.grad(self._kl(), self._parameters, create_graph=True, materialize_grads=True)

    def fisher_product(self, direction: np.ndarray) -> np.ndarray:
        with th.enable_grad():
            pairs = zip(self._kl_gradient, pieces_of(direction, self._parameters), strict=True)
            slope = th.stack([(gradient * piece).sum() for gradient, piece in pairs]).sum()
        return flat(th.autograd.grad(slope, self._parameters, retain_graph=True, materialize_grads=True))
