"""A Gaussian policy whose standard deviation depends on the state."""

from typing import Any, override

import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import DiagGaussianDistribution, Distribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import Schedule
from torch import nn


def gaussian_from(distribution: DiagGaussianDistribution, output: th.Tensor, log_std_offset: float) -> Distribution:
    mean, log_std = output.chunk(2, dim=1)
    return distribution.proba_distribution(mean, log_std + log_std_offset)


class StateDependentStdPolicy(ActorCriticPolicy):
    """SB3's ``MlpPolicy`` for ``Box`` actions, whose last layer gives each action's mean and its log sigma.

    ``log_std_init`` is added to that log sigma. Every argument is ``ActorCriticPolicy``'s.
    """

    action_dist: DiagGaussianDistribution

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, *args: Any, **kwargs: Any) -> None:
        if not isinstance(action_space, spaces.Box) or kwargs.get("use_sde"):
            raise ValueError("StateDependentStdPolicy needs Box actions and use_sde=False. Otherwise use 'MlpPolicy'.")
        super().__init__(observation_space, action_space, *args, **kwargs)

    @override
    def _build(self, lr_schedule: Schedule) -> None:
        super()._build(lr_schedule)
        del self.log_std
        self.action_net = nn.Linear(self.mlp_extractor.latent_dim_pi, 2 * self.action_dist.action_dim)
        if self.ortho_init:
            self.init_weights(self.action_net, gain=0.01)
        self.optimizer = self.optimizer_class(self.parameters(), lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]

    @override
    def _get_action_dist_from_latent(self, latent_pi: th.Tensor) -> Distribution:
        return gaussian_from(self.action_dist, self.action_net(latent_pi), self.log_std_init)
