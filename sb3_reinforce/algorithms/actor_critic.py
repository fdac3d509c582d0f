"""Actor-critic (Sutton and Barto, section 13.5), and its form for continuing tasks (13.6)."""

from typing import Any, ClassVar, Literal, override

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule

from sb3_reinforce.algorithms import arguments as check
from sb3_reinforce.algorithms.online import OnlineAlgorithm
from sb3_reinforce.algorithms.settings import ONLINE_MAX_GRAD_NORM
from sb3_reinforce.estimators.temporal_difference import Directions
from sb3_reinforce.networks import Learner
from sb3_reinforce.spaces.steps import Steps


@check.documented
class ActorCritic(OnlineAlgorithm):
    """Updates after every step from delta = R + gamma v(S') - v(S): one-step, n-step, or with eligibility traces.

    :param n_steps: Use the n-step return in delta, in place of traces. There is still one update for each step.
    """

    algorithm: ClassVar[str] = "ActorCritic"

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: Any,
        learning_rate: float | Schedule | None = None,
        *,
        critic_learning_rate: float | Schedule | Literal["auto"] | None = None,
        actor_lambda: float = 0.0,
        critic_lambda: float = 0.0,
        n_steps: int = 1,
        gamma: float = 0.99,
        discount_gradient: bool = False,
        bootstrap_truncated: bool | None = None,
        auto_scale: bool | None = None,
        ent_coef: float = 0.0,
        max_grad_norm: float | None = ONLINE_MAX_GRAD_NORM,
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
        check.refuse_arguments(type(self), unknown)
        self.discount_gradient = discount_gradient
        super().__init__(**check.taken_by(OnlineAlgorithm, locals()))


@check.documented
class AverageRewardActorCritic(OnlineAlgorithm):
    """Actor-critic for tasks that never end: delta = R - Rbar + v(S') - v(S), then Rbar += reward_learning_rate delta.

    Rbar is ``average_reward``.

    :param reward_learning_rate: Rbar's step size, as a number or a schedule. By default 0.001 for each env, up to 0.3.
    """

    algorithm: ClassVar[str] = "AverageRewardActorCritic"

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: Any,
        learning_rate: float | Schedule | None = None,
        *,
        critic_learning_rate: float | Schedule | Literal["auto"] | None = None,
        reward_learning_rate: float | Schedule | None = None,
        actor_lambda: float = 0.0,
        critic_lambda: float = 0.0,
        bootstrap_truncated: bool | None = None,
        auto_scale: bool | None = None,
        ent_coef: float = 0.0,
        max_grad_norm: float | None = ONLINE_MAX_GRAD_NORM,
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
        check.refuse_arguments(type(self), unknown)
        self.reward_learning_rate = reward_learning_rate
        super().__init__(**check.taken_by(OnlineAlgorithm, locals()))

    @property
    def average_reward(self) -> float:
        return self.running_statistics.average_reward

    @average_reward.setter
    def average_reward(self, value: float) -> None:
        self.running_statistics.average_reward = value

    @override
    def _targets(self, rewards: np.ndarray, next_values: np.ndarray) -> np.ndarray:
        return rewards - self.average_reward + next_values

    @override
    def _move(self, learner: Learner, steps: Steps, found: Directions) -> tuple[float, float]:
        rate = self._rate_now(self.reward_learning_rate or 0.0)
        norms = super()._move(learner, steps, found)
        self.running_statistics.average_reward += rate * sum(found.deltas.tolist()) / self.n_envs
        return norms

    @override
    def _first_rewards(self, rewards: np.ndarray) -> np.ndarray:
        self.average_reward = float(rewards.mean(dtype=np.float64))
        return rewards - self.average_reward

    @override
    def _is_scheduled(self) -> bool:
        return super()._is_scheduled() or callable(self.reward_learning_rate)

    @override
    def _log_update(self) -> None:
        self._run.report["average_reward"] = self.average_reward
        super()._log_update()
