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


class ActorCritic(OnlineAlgorithm):
    """Updates after every step from delta = R + gamma v(S') - v(S): one-step, n-step, or with eligibility traces.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"``, ``"LinearPolicy"``, another name, or a class.
    :param env: A Gymnasium env or its id, an SB3 ``VecEnv``, a ``gymnasium.vector.VectorEnv`` or an EnvPool.
    :param learning_rate: The policy's, as a number or a schedule. By default it follows the network's width.
    :param critic_learning_rate: A number, a schedule, or ``"auto"`` for 0.1 / E[|grad v|^2].
    :param actor_lambda: The decay of the policy's eligibility trace; 0 for none.
    :param critic_lambda: The decay of the critic's.
    :param n_steps: Use the n-step return in delta, in place of traces. There is still one update for each step.
    :param gamma: The discount factor.
    :param discount_gradient: Multiply step t's gradient by gamma^t, as Sutton and Barto do.
    :param bootstrap_truncated: At a time limit, let the critic stand in for what follows. By default unless the
        observation foretells the limit.
    :param auto_scale: Learn alike in any units of observation, action and reward. By default on, unless the optimizer is SGD.
    :param ent_coef: The coefficient of the entropy bonus.
    :param max_grad_norm: Best left high: clipping single steps shrinks the rare large errors that carry the signal.
    :param use_sde: Explore with SB3's state-dependent noise (gSDE).
    :param sde_sample_freq: Draw that noise anew every so many steps; -1 for each update.
    :param stats_window_size: The number of episodes behind the logged means.
    :param tensorboard_log: A folder for TensorBoard's logs.
    :param policy_kwargs: The policy's own arguments, such as ``net_arch`` and ``optimizer_class``.
    :param verbose: 1 prints the logs.
    :param seed: Seeds the weights, the actions and the env.
    :param device: ``"auto"`` takes a GPU if there is one, except for a small MLP, which is quicker on the CPU.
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

    @override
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

    Rbar is ``average_reward``.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"``, ``"LinearPolicy"``, another name, or a class.
    :param env: A Gymnasium env or its id, an SB3 ``VecEnv``, a ``gymnasium.vector.VectorEnv`` or an EnvPool.
    :param learning_rate: The policy's, as a number or a schedule. By default it follows the network's width.
    :param critic_learning_rate: A number, a schedule, or ``"auto"`` for 0.1 / E[|grad v|^2].
    :param reward_learning_rate: Rbar's step size, as a number or a schedule. By default 0.001 for each env, up to 0.3.
    :param actor_lambda: The decay of the policy's eligibility trace; 0 for none.
    :param critic_lambda: The decay of the critic's.
    :param bootstrap_truncated: At a time limit, let the critic stand in for what follows. By default unless the
        observation foretells the limit.
    :param auto_scale: Learn alike in any units of observation, action and reward. By default on, unless the optimizer is SGD.
    :param ent_coef: The coefficient of the entropy bonus.
    :param max_grad_norm: Best left high: clipping single steps shrinks the rare large errors that carry the signal.
    :param use_sde: Explore with SB3's state-dependent noise (gSDE).
    :param sde_sample_freq: Draw that noise anew every so many steps; -1 for each update.
    :param stats_window_size: The number of episodes behind the logged means.
    :param tensorboard_log: A folder for TensorBoard's logs.
    :param policy_kwargs: The policy's own arguments, such as ``net_arch`` and ``optimizer_class``.
    :param verbose: 1 prints the logs.
    :param seed: Seeds the weights, the actions and the env.
    :param device: ``"auto"`` takes a GPU if there is one, except for a small MLP, which is quicker on the CPU.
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

    @override
    def _check_arguments(self) -> None:
        super()._check_arguments()
        if self.reward_learning_rate is not None and not callable(self.reward_learning_rate):
            check.require_fraction(self, "reward_learning_rate")
