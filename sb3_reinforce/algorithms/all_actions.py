"""The all-actions method: Sutton and Barto's equation 13.7."""

from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from sb3_reinforce.algorithms import arguments as check
from sb3_reinforce.algorithms.monte_carlo import MonteCarloAlgorithm
from sb3_reinforce.estimators.baselines import Baseline
from sb3_reinforce.estimators.batch import Batch
from sb3_reinforce.estimators.critic import ActionValues, fit_report

ACTOR_RATE_FACTOR = 1 / 4
CRITIC_RATE_FACTOR = 3
N_CRITIC_EPOCHS = 10


class AllActionsPolicyGradient(MonteCarloAlgorithm):
    """theta += alpha sum_t gamma^t sum_a q(S_t, a, w) grad pi(a | S_t), with q regressed on G_t. For ``Discrete`` actions.

    q is the critic's hidden layers followed by ``q_net``, a layer with one output for each action that starts at zero.
    It also takes the arguments of ``MonteCarloAlgorithm``.

    :param critic_learning_rate: A number, a schedule, or ``"auto"``.
    :param n_critic_epochs: The critic's optimizer steps on each batch. By default 10, and the book's 1 with
        ``normalize_advantage=False``.
    """

    algorithm: ClassVar[str] = "AllActionsPolicyGradient"

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: Any,
        learning_rate: float | Schedule | None = None,
        *,
        critic_learning_rate: float | Schedule | str | None = None,
        n_critic_epochs: int | None = None,
        **kwargs: Any,
    ) -> None:
        self.critic_learning_rate = critic_learning_rate
        self.n_critic_epochs = n_critic_epochs
        super().__init__(policy, env, learning_rate, **kwargs)

    def _baseline(self) -> Baseline:
        return self._critic(ActionValues, self.n_critic_epochs or (N_CRITIC_EPOCHS if self.normalize_advantage else 1))

    def _advantages(self, batch: Batch, baseline: Baseline) -> tuple[np.ndarray, dict[str, float]]:
        action_values = baseline.predict(batch).astype(np.float64)
        report = fit_report(action_values[np.arange(len(batch)), batch.actions], batch.returns)
        # The gradients of pi sum to zero, so this shift changes only what the normaliser measures.
        return action_values - action_values.mean(axis=1, keepdims=True), report

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check.require_count(self, "n_critic_epochs", optional=True)
        check.refuse_if(
            not isinstance(self.action_space, spaces.Discrete),
            f"{self.algorithm} sums over Discrete actions, not {self.action_space}. Use BaselineREINFORCE.",
        )

    def _default_learning_rates(self) -> tuple[float | None, float]:
        # The policy follows q and nothing else, so q must keep ahead of it.
        actor, critic = super()._default_learning_rates()
        return actor and actor * ACTOR_RATE_FACTOR, critic * CRITIC_RATE_FACTOR

    def _critic_parameters(self) -> list[nn.Parameter]:
        has_bias = getattr(self.policy.value_net, "bias", True) is not None
        width = self.policy.mlp_extractor.latent_dim_vf
        self.q_net = nn.Linear(width, spaces.flatdim(self.action_space), bias=has_bias, device=self.device)
        for parameter in self.q_net.parameters():
            nn.init.zeros_(parameter)
        return [*super()._critic_parameters(), *self.q_net.parameters()]
