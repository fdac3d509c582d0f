"""Actor-critic (Sutton and Barto, section 13.5), and its form for continuing tasks (13.6)."""

from typing import Any, ClassVar

import numpy as np
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule

from sb3_reinforce.algorithms import arguments as check
from sb3_reinforce.algorithms.online import OnlineAlgorithm
from sb3_reinforce.estimators.temporal_difference import Directions


class ActorCritic(OnlineAlgorithm):
    """Updates after every step from delta = R + gamma v(S') - v(S): one-step, n-step, or with eligibility traces.

    It also takes ``actor_lambda``, ``critic_lambda`` and ``critic_learning_rate`` (see ``OnlineAlgorithm``), and SB3's
    ``ent_coef``, ``max_grad_norm``, ``use_sde``, ``policy_kwargs``, ``tensorboard_log``, ``seed`` and the like.

    :param n_steps: Use the n-step return in delta, in place of traces. There is still one update for each step.
    :param discount_gradient: Weight step t by gamma^t, the book's I.
    """

    algorithm: ClassVar[str] = "ActorCritic"

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: Any,
        learning_rate: float | Schedule | None = None,
        *,
        n_steps: int = 1,
        gamma: float = 0.99,
        discount_gradient: bool = False,
        **kwargs: Any,
    ) -> None:
        self.n_steps = n_steps
        self.gamma = gamma
        self.discount_gradient = discount_gradient
        super().__init__(policy, env, learning_rate, **kwargs)

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check.require_count(self, "n_steps")
        check.require_fraction(self, "gamma")
        check.require_flag(self, "discount_gradient")
        check.refuse_if(
            self.n_steps > 1 and (self.actor_lambda or self.critic_lambda),
            "n-step returns and traces are two ways to do one job. Delete n_steps, or actor_lambda and critic_lambda.",
        )


class AverageRewardActorCritic(OnlineAlgorithm):
    """Actor-critic for tasks that never end: delta = R - Rbar + v(S') - v(S), then Rbar += reward_learning_rate delta.

    Rbar is ``average_reward``. The other arguments are ``ActorCritic``'s, less ``gamma``, ``n_steps`` and
    ``discount_gradient``.

    :param reward_learning_rate: Rbar's step size, as a number or a schedule.
    """

    algorithm: ClassVar[str] = "AverageRewardActorCritic"

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: Any,
        learning_rate: float | Schedule | None = None,
        *,
        reward_learning_rate: float | Schedule = 1e-3,
        **kwargs: Any,
    ) -> None:
        self.reward_learning_rate = reward_learning_rate
        self.average_reward = 0.0
        super().__init__(policy, env, learning_rate, **kwargs)

    def _targets(self, rewards: np.ndarray, next_values: np.ndarray) -> np.ndarray:
        return rewards - self.average_reward + next_values

    def _update(self, *args: Any) -> Directions:
        rate = self._rate_now(self.reward_learning_rate)
        found = super()._update(*args)
        self.average_reward += rate * sum(found.deltas.tolist()) / self.n_envs
        return found

    def _is_scheduled(self) -> bool:
        return super()._is_scheduled() or callable(self.reward_learning_rate)

    def _log_update(self, report: dict[str, float]) -> None:
        super()._log_update(report | {"average_reward": self.average_reward})

    def _check_arguments(self) -> None:
        super()._check_arguments()
        if not callable(self.reward_learning_rate):
            check.require_fraction(self, "reward_learning_rate")
