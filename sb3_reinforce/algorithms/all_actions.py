"""The all-actions method: Sutton and Barto's equation 13.7."""

from typing import Any, ClassVar, Literal, override

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from sb3_reinforce.algorithms import arguments as check
from sb3_reinforce.algorithms.reinforce import REINFORCE
from sb3_reinforce.estimators.baselines import Baseline
from sb3_reinforce.estimators.batch import Batch, Samples
from sb3_reinforce.estimators.critic import ActionValues
from sb3_reinforce.rollouts.buffer import MonteCarloRolloutBuffer, RewardHook


@check.documented
class AllActionsPolicyGradient(REINFORCE):
    """theta += alpha sum_t gamma^t sum_a q(S_t, a, w) grad pi(a | S_t), with q regressed on G_t. For ``Discrete`` actions.

    q is the critic's hidden layers followed by ``q_net``, a layer with one output for each action that starts at zero.

    :param n_critic_epochs: The critic's passes over each batch.
    :param n_steps: Each env starts episodes until it has made this many steps. By default 512 are shared among the envs.
    """

    algorithm: ClassVar[str] = "AllActionsPolicyGradient"
    _has_critic: ClassVar[bool] = True

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: Any,
        learning_rate: float | Schedule | None = None,
        *,
        critic_learning_rate: float | Schedule | Literal["auto"] | None = None,
        n_critic_epochs: int | None = None,
        n_steps: int | None = None,
        n_episodes: int | None = None,
        gamma: float = 0.99,
        normalize_advantage: bool | Literal["batch", "group"] = True,
        discount_gradient: bool = False,
        auto_scale: bool | None = None,
        ent_coef: float = 0.0,
        max_grad_norm: float | None = 0.15,
        max_kl: float | Literal["auto"] | None = "auto",
        reward_hook: RewardHook | None = None,
        episode_step_limit: int = 100_000,
        buffer_memory_limit: int = 2**32,
        rollout_buffer_class: type[MonteCarloRolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        **unknown: Any,
    ) -> None:
        self.critic_learning_rate, self.n_critic_epochs = critic_learning_rate, n_critic_epochs
        # REINFORCE would take some of the unknown ones, such as stepwise.
        check.refuse_arguments(type(self), unknown and [*unknown, *check.foreign_buffer(rollout_buffer_class)])
        super().__init__(**check.taken_by(REINFORCE, locals()))

    @override
    def compute_advantages(self, batch: Batch) -> np.ndarray:
        """q(S_t, a) less its mean over a: one row for each step, and one column for each action."""
        action_values = self._baseline.predict(batch).astype(np.float64)
        batch.values = action_values[np.arange(len(batch)), batch.actions]
        # The gradients of pi sum to zero, so this shift changes only what the normaliser measures.
        return action_values - action_values.mean(axis=1, keepdims=True)

    @override
    def policy_loss(self, data: Samples) -> th.Tensor:
        """Minus the sum over the rows of sum_a pi(a | S_t) q(S_t, a), and of the entropy bonus."""
        probabilities = self._learner.methods.probabilities(data)  # type: ignore[arg-type]
        bonus = self.ent_coef * self.log_prob_and_entropy(data)[1].sum() if self.ent_coef else 0.0
        return -(data.advantages * probabilities).sum() - bonus

    @property
    @override
    def _baseline(self) -> Baseline:
        return ActionValues(self._critic)

    @override
    def _errors(self, batch: Batch) -> np.ndarray:
        return batch.returns - getattr(batch, "values", 0)

    @override
    def _check_arguments(self) -> None:
        super()._check_arguments()
        check.refuse_if(
            not isinstance(self.action_space, spaces.Discrete),
            f"{self.algorithm} sums over Discrete actions, not {self.action_space}. Use BaselineREINFORCE.",
        )

    @override
    def _critic_parameters(self) -> list[nn.Parameter]:
        check.refuse_if(
            not all(hasattr(self.policy, name) for name in ("value_net", "mlp_extractor", "get_distribution")),
            f"{self.algorithm} needs SB3's value_net, mlp_extractor and get_distribution. Use BaselineREINFORCE.",
        )
        has_bias = getattr(self.policy.value_net, "bias", True) is not None
        width = self.policy.mlp_extractor.latent_dim_vf
        self.q_net = nn.Linear(width, spaces.flatdim(self.action_space), bias=has_bias, device=self.device)
        for parameter in self.q_net.parameters():
            nn.init.zeros_(parameter)
        return [*super()._critic_parameters(), *self.q_net.parameters()]
