"""REINFORCE (Sutton and Barto, section 13.3) and REINFORCE with a baseline (13.4)."""

import warnings
from typing import Any, ClassVar

import numpy as np
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule

from sb3_reinforce.algorithms import arguments as check
from sb3_reinforce.algorithms.monte_carlo import MonteCarloAlgorithm
from sb3_reinforce.estimators.baselines import Baseline, ConstantBaseline, GreedyBaseline, LeaveOneOutBaseline, starts_agree
from sb3_reinforce.estimators.batch import Batch
from sb3_reinforce.estimators.critic import StepwiseValueBaseline, ValueBaseline
from sb3_reinforce.estimators.step_rules import GradientStep, NaturalStep, StepwiseStep
from sb3_reinforce.policies.catalogue import is_recurrent
from sb3_reinforce.ranks import Ranks
from sb3_reinforce.rollouts.episodes import Round, group_rounds

NATURAL_DEFAULTS = {"target_kl": 0.01, "cg_max_steps": 10, "cg_damping": 0.1}
N_CRITIC_EPOCHS = 3
# Natural steps are few and long, so the critic must do more to keep up.
NATURAL_N_CRITIC_EPOCHS = 8
NATURAL_CRITIC_LEARNING_RATE = 8e-3
# A stepwise update takes hundreds of optimizer steps on each batch.
STEPWISE_LEARNING_RATES = (1e-4, 1e-3)
#: With a group baseline, the default ``n_episodes`` gives at least this many episodes over all envs.
DEFAULT_BATCH_EPISODES = 8
GROUP_BASELINES = ("leave_one_out", "greedy")


class REINFORCE(MonteCarloAlgorithm):
    """The Monte-Carlo policy gradient, with no critic: theta += alpha sum_t gamma^t G_t grad ln pi(A_t | S_t).

    It also takes ``n_steps``, ``n_episodes``, ``gamma``, ``normalize_advantage``, ``discount_gradient`` and
    ``reward_hook`` (see ``MonteCarloAlgorithm``), and SB3's ``ent_coef``, ``max_grad_norm``, ``use_sde``,
    ``policy_kwargs``, ``tensorboard_log``, ``verbose``, ``seed`` and ``device``.

    :param stepwise: After a batch, update once for each step, in order, as the book's pseudocode does.
    :param reward_to_go: False weights every step by the whole episode's return, G_0.
    :param natural_gradient: Precondition by the Fisher matrix and step to a fixed KL. There is then no learning rate.
    :param target_kl: The mean KL divergence of a natural step, as a number or a schedule; 0.01 by default.
    :param cg_max_steps: The conjugate-gradient iterations of a natural step; 10 by default.
    :param cg_damping: Added to the Fisher matrix's diagonal; 0.1 by default.
    """

    algorithm: ClassVar[str] = "REINFORCE"
    _has_critic: ClassVar[bool] = False

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: Any,
        learning_rate: float | Schedule | None = None,
        *,
        stepwise: bool = False,
        reward_to_go: bool = True,
        natural_gradient: bool = False,
        target_kl: float | Schedule | None = None,
        cg_max_steps: int | None = None,
        cg_damping: float | None = None,
        **kwargs: Any,
    ) -> None:
        # Checked here and not on loading, where RL Zoo always passes a learning rate.
        check.refuse_if(
            natural_gradient and learning_rate is not None,
            "With natural_gradient=True, target_kl sizes the step. Delete learning_rate.",
        )
        self.stepwise = stepwise
        self.reward_to_go = reward_to_go
        self.natural_gradient = natural_gradient
        self.target_kl = target_kl
        self.cg_max_steps = cg_max_steps
        self.cg_damping = cg_damping
        super().__init__(policy, env, learning_rate, **kwargs)

    def _baseline(self) -> Baseline:
        return ConstantBaseline(0.0)

    def _step_rule(self) -> GradientStep:
        learner = self._learner
        parts = (learner.view, learner.actor, self.max_grad_norm, self._ranks)
        if self.natural_gradient:
            target_kl, cg_max_steps, cg_damping = (
                getattr(self, name) or default for name, default in NATURAL_DEFAULTS.items()
            )
            return NaturalStep(*parts, self._rate_now(target_kl), int(cg_max_steps), cg_damping)
        return StepwiseStep(*parts) if self.stepwise else GradientStep(*parts)

    def _uses_rate(self, name: str) -> bool:
        return not (self.natural_gradient and name == "learning_rate")

    def _default_learning_rates(self) -> tuple[float | None, float]:
        if self.natural_gradient:
            return None, NATURAL_CRITIC_LEARNING_RATE
        return STEPWISE_LEARNING_RATES if self.stepwise else super()._default_learning_rates()

    def _idle_natural_arguments(self) -> list[str]:
        return [name for name in NATURAL_DEFAULTS if getattr(self, name) is not None and not self.natural_gradient]

    def _arguments_to_delete(self, unknown: list[str]) -> list[str]:
        # PPO has a target_kl too, and one message must list all that its script has to lose.
        names = super()._arguments_to_delete(unknown)
        return names and names + self._idle_natural_arguments()

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check.require_flag(self, "stepwise", "reward_to_go", "natural_gradient")
        check.require_positive(self, "cg_damping", optional=True)
        if not callable(self.target_kl):
            check.require_positive(self, "target_kl", optional=True)
        check.require_count(self, "cg_max_steps", optional=True)
        idle = ", ".join(self._idle_natural_arguments())
        check.refuse_if(idle, f"{idle} only applies with natural_gradient=True. Set that, or delete {idle}.")
        if self.stepwise:
            check.refuse_if(self.natural_gradient, "natural_gradient needs a whole batch for each step. Delete stepwise.")
            check.refuse_if(
                is_recurrent(self.policy_class),
                "An LSTM is trained through whole episodes, not single steps. Delete stepwise.",
            )
            check.refuse_if(Ranks().count > 1, "stepwise updates cannot be shared among ranks. Delete it, or use one process.")


class BaselineREINFORCE(REINFORCE):
    """REINFORCE with a baseline: theta += alpha sum_t gamma^t (G_t - b_t) grad ln pi(A_t | S_t).

    It also takes every argument of ``REINFORCE``.

    :param baseline: ``"value"``, a learned critic; a number; ``"leave_one_out"``, the mean of the group's other
        episodes; ``"greedy"``, the greedy policy's return from the same start; or your own ``Baseline``.
    :param critic_learning_rate: A number, a schedule, or ``"auto"`` for 0.1 / E[|grad v|^2].
    :param n_critic_epochs: The critic's optimizer steps on each batch. By default 3, and 8 with the natural gradient.
    :param bootstrap_truncated: At a time limit, let the critic stand in for the missing tail. By default it does so if
        gamma < 1 and it predicts the reward to go.
    :param group_size: This many episodes of an env share a start state. Without it, a batch is one group.
    """

    algorithm: ClassVar[str] = "BaselineREINFORCE"
    _has_critic: ClassVar[bool] = True

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: Any,
        learning_rate: float | Schedule | None = None,
        *,
        baseline: str | float | Baseline = "value",
        critic_learning_rate: float | Schedule | str | None = None,
        n_critic_epochs: int | None = None,
        bootstrap_truncated: bool | None = None,
        group_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        self.baseline = baseline
        self.critic_learning_rate = critic_learning_rate
        self.n_critic_epochs = n_critic_epochs
        self.bootstrap_truncated = bootstrap_truncated
        self.group_size = group_size
        # Checked here alone: a saved model has its default rate filled in, and may be loaded with another baseline.
        check.refuse_if(
            critic_learning_rate is not None and baseline != "value",
            f"baseline={baseline!r} has no critic. Delete critic_learning_rate.",
        )
        super().__init__(policy, env, learning_rate, **kwargs)

    def _baseline(self) -> Baseline:
        if isinstance(self.baseline, Baseline):
            return self.baseline
        if self.baseline == "value":
            epochs = self.n_critic_epochs or (NATURAL_N_CRITIC_EPOCHS if self.natural_gradient else N_CRITIC_EPOCHS)
            return self._critic(StepwiseValueBaseline if self.stepwise else ValueBaseline, epochs)
        if self.baseline == "leave_one_out":
            return LeaveOneOutBaseline(self.reward_to_go)
        if self.baseline == "greedy":
            return GreedyBaseline(self.reward_to_go)
        return ConstantBaseline(float(self.baseline))

    def _log_batch(self, batch: Batch, baseline: Baseline, report: dict[str, float]) -> None:
        super()._log_batch(batch, baseline, report)
        # VecNormalize's moving statistics make one start look like several.
        if self._n_updates == 1 and self._shares_starts() and self._vec_normalize_env is None and not starts_agree(batch):
            warnings.warn(
                "Episodes of one group began with different observations, so the baseline removes less variance than it "
                "could. Make the env's reset() call super().reset(seed=seed) and draw from self.np_random.",
                stacklevel=2,
            )

    def _tails(self, batch: Batch, baseline: Baseline) -> np.ndarray | None:
        if not isinstance(baseline, ValueBaseline):
            return None
        if not self.running_statistics:
            baseline.calibrate(batch, self._returns(batch, None))
        # At gamma 1 nothing damps a critic that is fitted to its own predictions.
        bootstrap = self.gamma < 1 and self.reward_to_go if self.bootstrap_truncated is None else self.bootstrap_truncated
        return baseline.tails(batch) if bootstrap else None

    def _episodes_per_env(self) -> int:
        size = self.group_size or 1
        return self.n_episodes or size * -(-DEFAULT_BATCH_EPISODES // (size * self.n_envs))

    def _counts_episodes(self) -> bool:
        return super()._counts_episodes() or self._shares_starts() or self.baseline == "leave_one_out"

    def _shares_starts(self) -> bool:
        return self.group_size is not None or self.baseline == "greedy"

    def _rounds(self, n_steps: int | None) -> list[Round]:
        if self._shares_starts():
            size = self.group_size or 1
            return group_rounds(self._episodes_per_env() // size, size, self.baseline == "greedy", self._rng)
        if self.baseline == "leave_one_out":
            return [Round(n_episodes=self._episodes_per_env())]
        return super()._rounds(n_steps)

    def _uses_rate(self, name: str) -> bool:
        return self.baseline == "value" if name == "critic_learning_rate" else super()._uses_rate(name)

    def _has_groups(self) -> bool:
        return self.baseline == "leave_one_out" or self.group_size not in (None, 1)

    def _check_arguments(self) -> None:
        super()._check_arguments()
        baseline = self.baseline
        valid = isinstance(baseline, Baseline) or check.is_number(baseline) or baseline in ("value", *GROUP_BASELINES)
        check.require(self, "baseline", valid, "'value', 'leave_one_out', 'greedy', a number or a Baseline object")
        check.require_count(self, "n_critic_epochs", "group_size", optional=True)
        check.require(self, "bootstrap_truncated", self.bootstrap_truncated in (None, True, False), "True, False or None")
        if baseline != "value":
            check.refuse_if(self.bootstrap_truncated, f"baseline={baseline!r} has no critic. Delete bootstrap_truncated.")
            check.refuse_if(
                self.n_critic_epochs not in (None, 1), f"baseline={baseline!r} has no critic. Delete n_critic_epochs."
            )
        check.refuse_if(
            self.bootstrap_truncated and not self.reward_to_go,
            "With reward_to_go=False the critic predicts G_0, not what is still to come. Delete bootstrap_truncated.",
        )
        check.refuse_if(
            self.stepwise and self.n_critic_epochs not in (None, 1),
            "stepwise=True moves the critic once for each step. Delete n_critic_epochs.",
        )
        if baseline in GROUP_BASELINES or self.group_size is not None:
            self._check_groups()

    def _check_groups(self) -> None:
        check.refuse_if(
            not (self.baseline in GROUP_BASELINES or isinstance(self.baseline, Baseline)),
            f"baseline={self.baseline!r} makes no use of groups. Delete group_size, or use 'leave_one_out' or 'greedy'.",
        )
        check.refuse_if(
            self._given_n_steps,
            "Group baselines need a fixed episode count: under n_steps an episode's length would decide how many peers "
            "it has, which is biased. Replace n_steps with n_episodes.",
        )
        check.refuse_if(
            self.baseline != "greedy" and (self.group_size or self.n_envs * self._episodes_per_env()) == 1,
            "A group of one episode has no others to be judged against. Raise group_size or n_episodes to 2 or more.",
        )
        check.refuse_if(
            self._episodes_per_env() % (self.group_size or 1),
            f"n_episodes={self.n_episodes} must be a multiple of group_size={self.group_size}: each env plays whole groups.",
        )
        check.refuse_if(
            self._shares_starts() and self.env is not None and not getattr(self.env.unwrapped, "seedable", True),
            "EnvPool cannot be reseeded, so episodes cannot share a start. Use 'leave_one_out' without group_size.",
        )

    def _setup_model(self) -> None:
        super()._setup_model()
        if self.stepwise and self.baseline == "value":
            actor, critic = self._learner.view.reached_parameters
            check.refuse_if(actor & critic, "stepwise=True needs an actor and a critic that share no weights. Unshare them.")
