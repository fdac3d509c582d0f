"""The ``locals`` that callbacks see."""

from typing import Any

import numpy as np
import torch as th

from sb3_reinforce.policies.network import Steps, stack, take
from sb3_reinforce.policies.view import PolicyView

LAZY_NAMES = ("obs_tensor", "values", "log_probs")


class CallbackLocals(dict[str, Any]):
    """PPO computes ``LAZY_NAMES`` at every step. Here they are computed when a callback reads them."""

    def __missing__(self, key: str) -> Any:
        if key in self:
            return getattr(self["last_decision"], key)()
        raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        return super().__contains__("last_decision" if key in LAZY_NAMES and not super().__contains__(key) else key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


class LastDecision:
    """The step just taken and, for a recurrent policy, the episodes that led to it."""

    def __init__(self, view: PolicyView, n_envs: int) -> None:
        self._view = view
        self._history: list[Steps] = []
        self._lengths = np.zeros(n_envs, dtype=np.int64)

    def record(self, steps: Steps) -> None:
        self._steps = steps
        if self._view.recurrent:
            assert steps.starts is not None
            self._lengths = self._lengths * ~steps.starts + 1
            self._history.append(steps)
            del self._history[: -self._lengths.max()]

    def _output(self, network: Any) -> np.ndarray:
        if not self._view.recurrent:
            return network.output(self._steps)
        rows = []
        for env, length in enumerate(self._lengths):
            observations = stack([take(steps.observations, env) for steps in self._history[-length:]], np.stack)
            rows.append(network.output(Steps(observations, starts=np.arange(length) == 0))[-1])
        return np.stack(rows)

    def obs_tensor(self) -> Any:
        return self._view.to_torch(self._steps.observations)

    def values(self) -> th.Tensor:
        values = self._output(self._view.critic)
        if self._view.q_net is not None:  # v = sum_a pi(a) q(a)
            values = (np.exp(self._distribution()) * values).sum(axis=1, keepdims=True)
        return self._view.to_torch(values)

    def log_probs(self) -> th.Tensor:
        return self._view.to_torch(self._view.head.log_prob(self._distribution(), self._steps.actions))

    def _distribution(self) -> np.ndarray:
        return self._view.distribution(self._output(self._view.actor), self._steps)
