"""REINFORCE with a baseline (Sutton and Barto, section 13.4)."""

from typing import Any, ClassVar, Literal, override

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule

from sb3_reinforce.algorithms import arguments as check
from sb3_reinforce.algorithms.pickling import Lost
from sb3_reinforce.algorithms.reinforce import REINFORCE
from sb3_reinforce.estimators.baselines import Baseline, ConstantBaseline, GreedyBaseline, LeaveOneOutBaseline
from sb3_reinforce.estimators.batch import Batch
from sb3_reinforce.estimators.critic import StepwiseValueBaseline, ValueBaseline
from sb3_reinforce.estimators.returns import discounted_returns, lambda_returns
from sb3_reinforce.rollouts.buffer import MonteCarloRolloutBuffer, RewardHook
from sb3_reinforce.spaces.observations import all_finite


@check.documented
class BaselineREINFORCE(REINFORCE):
    """REINFORCE with a baseline: theta += alpha sum_t gamma^t (G_t - b_t) grad ln pi(A_t | S_t).

    :param baseline: ``"value"``, a learned critic; a number; ``"leave_one_out"``; ``"greedy"``; or your own ``Baseline``.
    :param n_critic_epochs: The critic's passes over each batch. By default 1, and 4 with the natural gradient.
    :param gae_lambda: Below 1, use lambda-returns, as SB3's GAE does. By default 1, except with the natural gradient.
    :param whole_episodes: False makes a batch exactly ``n_steps`` of each env, as in SB3, and the critic stands in for
        what is cut off. By default False with lambda-returns, unless another argument or a subclass needs whole episodes.
    :param bootstrap_truncated: At a time limit, let the critic stand in for the missing tail. By default if gamma < 1
        and the observation does not foretell the limit.
    :param group_size: This many episodes of an env share a start state. Without it, a batch is one group.
    :param n_steps: Each env's steps in a batch, after which it finishes its episode unless ``whole_episodes`` is False.
        By default the envs share 512, or more with the natural gradient.
    :param gamma: The discount factor. By default 0.99, and 0.995 with the natural gradient.
    :param normalize_advantage: True standardises against earlier batches. ``"batch"``, ``"group"`` and ``"local"`` add
        bias. By default True, and ``"local"`` with the natural gradient and lambda-returns.
    :param target_kl: The mean KL divergence of a natural step, as a number or a schedule. By default it falls
        with the number of updates.
    """

    algorithm: ClassVar[str] = "BaselineREINFORCE"
    _has_critic: ClassVar[bool] = True
    _normalizations: ClassVar[tuple[bool | str, ...]] = (*REINFORCE._normalizations, "local")

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: Any,
        learning_rate: float | Schedule | None = None,
        *,
        baseline: Literal["value", "leave_one_out", "greedy"] | float | Baseline = "value",
        critic_learning_rate: float | Schedule | Literal["auto"] | None = None,
        n_critic_epochs: int | None = None,
        gae_lambda: float | None = None,
        whole_episodes: bool | None = None,
        bootstrap_truncated: bool | None = None,
        group_size: int | None = None,
        n_steps: int | None = None,
        n_episodes: int | None = None,
        gamma: float | None = None,
        normalize_advantage: bool | Literal["batch", "group", "local"] | None = None,
        discount_gradient: bool = False,
        reward_to_go: bool = True,
        stepwise: bool = False,
        natural_gradient: bool = False,
        target_kl: float | Schedule | None = None,
        cg_max_steps: int | None = None,
        cg_damping: float | None = None,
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
        self.baseline, self.bootstrap_truncated, self.group_size = baseline, bootstrap_truncated, group_size
        self.critic_learning_rate, self.n_critic_epochs = critic_learning_rate, n_critic_epochs
        self.whole_episodes = whole_episodes
        self.gae_lambda = gae_lambda  # type: ignore[assignment]
        super().__init__(**check.taken_by(REINFORCE, locals()), **unknown)
        # Checked here alone: a saved model has its default rate filled in, and may be loaded with another baseline.
        check.refuse_if(
            critic_learning_rate is not None and not isinstance(self._baseline, ValueBaseline),
            f"baseline={baseline!r} has no critic. Delete critic_learning_rate.",
        )

    @override
    def compute_returns(self, batch: Batch) -> np.ndarray:
        """As in ``REINFORCE``; but the baseline may stand in for what follows a cut, and for part of every return."""
        lengths, goes_on = batch.episode_lengths, ~self._ended(batch)
        if not goes_on.any() and self.gae_lambda == 1:
            return super().compute_returns(batch)
        tails = np.where(goes_on, self._baseline.tail_values(batch), 0) if goes_on.any() else np.zeros(len(lengths))
        if self.gae_lambda == 1:
            return discounted_returns(batch.rewards, lengths, self.gamma, tails)
        return lambda_returns(batch.rewards, self._predictions(batch), lengths, self.gamma, self.gae_lambda, tails)

    @override
    def compute_advantages(self, batch: Batch) -> np.ndarray:
        """G_t - b_t for each step. The baseline's b_t is left in ``batch.values``."""
        if batch.greedy is not None:
            batch.greedy.returns = self.compute_returns(batch.greedy)
        batch.values = self._predictions(batch)
        return batch.returns - batch.values

    def _predictions(self, batch: Batch) -> np.ndarray:
        values = np.asarray(self._baseline.predict(batch), dtype=np.float64)
        if values.shape != (len(batch),) or not all_finite(values):
            flaw = f"shape {values.shape}" if all_finite(values) else "a NaN or infinity, which would make the gradient NaN"
            raise ValueError(f"The baseline must give {len(batch)} finite values, one per step. It gave {flaw}.")
        return values

    @property
    @override
    def _baseline(self) -> Baseline:
        match self.baseline:
            case Baseline():
                return self.baseline
            case Lost():
                return ConstantBaseline(0.0)
            case "value":
                return (StepwiseValueBaseline if self.stepwise else ValueBaseline)(self._critic)
            case "leave_one_out":
                return LeaveOneOutBaseline(self.reward_to_go)
            case "greedy":
                return GreedyBaseline(self.reward_to_go)
        return ConstantBaseline(float(self.baseline))

    @override
    def _may_bootstrap(self) -> bool:
        # At gamma 1 nothing damps a critic that is fitted to its own predictions.
        return self._baseline.estimates_values and self.reward_to_go and (self.gamma < 1 or bool(self.bootstrap_truncated))

    @override
    def _can_bootstrap(self) -> bool:
        return self._baseline.estimates_values and self.reward_to_go and not self.stepwise

    def _needing_whole_episodes(self) -> list[str]:
        given = [name for name in ("n_episodes", "group_size", "reward_hook") if getattr(self, name) is not None]
        return given + ["learn(total_episodes=)"] * (self._run.total_episodes < np.inf)

    @override
    def _expects_whole_episodes(self) -> bool:
        has_parts = isinstance(self.baseline, Baseline) or self.rollout_buffer_class not in (None, MonteCarloRolloutBuffer)
        return has_parts or bool(self._needing_whole_episodes()) or not check.are_stock(self, STOCK_RETURNS)

    @override
    def _check_arguments(self) -> None:
        super()._check_arguments()
        can_bootstrap = self._can_bootstrap()
        check.refuse_if(
            self.gae_lambda not in (None, 1) and not can_bootstrap,
            "Lambda-returns need a critic of the reward to go that stays fixed over a batch. "
            "Delete gae_lambda, or use baseline='value' without stepwise and reward_to_go=False.",
        )
        if self.whole_episodes is not None and not self.whole_episodes:
            check.refuse_if(
                not can_bootstrap,
                "whole_episodes=False needs a critic of the reward to go that stays fixed over a batch. "
                "Delete it, or use baseline='value' without stepwise and reward_to_go=False.",
            )
            needing = " and ".join(self._needing_whole_episodes())
            check.refuse_if(needing, f"Whole episodes are needed for {needing}. Delete that, or whole_episodes=False.")
        check.refuse_if(
            self.normalize_advantage == "local" and not can_bootstrap,
            "normalize_advantage='local' needs a critic of the reward to go that stays fixed over a batch. "
            "Pass normalize_advantage=True, or use baseline='value' without stepwise and reward_to_go=False.",
        )
        no_critic = f"baseline={self.baseline!r} has no critic."
        check.refuse_if(
            self.bootstrap_truncated and not self._baseline.estimates_values, f"{no_critic} Delete bootstrap_truncated."
        )
        check.refuse_if(
            self.bootstrap_truncated and not self.reward_to_go,
            "With reward_to_go=False the critic predicts G_0, not what is still to come. Delete bootstrap_truncated.",
        )
        if self.n_critic_epochs not in (None, 1):
            check.refuse_if(not isinstance(self._baseline, ValueBaseline), f"{no_critic} Delete n_critic_epochs.")
            check.refuse_if(self.stepwise, "stepwise=True moves the critic once for each step. Delete n_critic_epochs.")

    @override
    def _setup_model(self) -> None:
        super()._setup_model()
        check.refuse_if(
            isinstance(self._baseline, StepwiseValueBaseline) and self._learner.methods.shares_weights,
            "stepwise=True needs an actor and a critic that share no weights. Unshare them.",
        )


STOCK_RETURNS = BaselineREINFORCE.compute_returns, BaselineREINFORCE.compute_advantages
