"""The ``locals`` that callbacks see."""

from collections.abc import Callable
from typing import Any, override

import numpy as np
import torch as th

from sb3_reinforce.policies.methods import PolicyMethods
from sb3_reinforce.spaces.steps import Steps

LAZY_NAMES = ("obs_tensor", "values", "log_probs")


class CallbackLocals(dict[str, Any]):
    """PPO computes ``LAZY_NAMES`` at every step. Here they are computed when a callback reads them."""

    def __missing__(self, key: str) -> Any:
        if key in self:
            return getattr(self["last_decision"], key)()
        raise KeyError(key)

    @override
    def __contains__(self, key: object) -> bool:
        return super().__contains__("last_decision" if key in LAZY_NAMES and not super().__contains__(key) else key)

    @override
    def get(self, key: str, default: Any = None) -> Any:
        if key not in self:
            return default
        return self[key]


class LastDecision:
    """The step just taken and, for a recurrent policy, the episodes that led to it."""

    def __init__(self, methods: PolicyMethods, n_envs: int, memories: np.ndarray | None) -> None:
        self._methods, self._memories = methods, memories
        self._history: list[Steps] = []
        self._lengths = np.zeros(n_envs, dtype=np.int64)

    def record(self, steps: Steps) -> None:
        self._steps = steps
        if self._methods.recurrent:
            self._lengths = self._lengths * ~steps.episode_starts + 1
            self._history.append(steps)
            del self._history[: -self._lengths.max()]

    @th.no_grad()
    def _compute(self, method: Callable[[Steps], th.Tensor]) -> th.Tensor:
        if not self._methods.recurrent:
            return method(self._methods.to_torch(self._steps))
        rows = []
        for env, length in enumerate(self._lengths):
            episode = Steps.joined([steps.take([env]) for steps in self._history[-length:]])
            episode.episode_starts = np.arange(length) == 0
            if self._memories is not None and not self._history[-length].episode_starts[env]:
                episode.memories = self._memories[[env]]
            rows.append(method(self._methods.to_torch(episode))[-1])
        return th.stack(rows)

    def obs_tensor(self) -> Any:
        return self._methods.to_torch(self._steps).observations

    def values(self) -> th.Tensor:
        values = self._compute(self._methods.values)
        if self._methods.q_net is None:
            return values
        return (self._compute(self._methods.probabilities) * values).sum(dim=1, keepdim=True)

    def log_probs(self) -> th.Tensor:
        return self._compute(lambda data: self._methods.log_prob_and_entropy(data)[0])
