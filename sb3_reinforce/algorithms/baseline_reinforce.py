"""REINFORCE with a baseline (Sutton and Barto, section 13.4)."""

from typing import Any, ClassVar, Literal, override

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule

from sb3_reinforce.algorithms import arguments as check
from sb3_reinforce.algorithms.learner import Learner
from sb3_reinforce.algorithms.reinforce import REINFORCE
from sb3_reinforce.estimators.baselines import Baseline, ConstantBaseline, GreedyBaseline, LeaveOneOutBaseline
from sb3_reinforce.estimators.batch import Batch
from sb3_reinforce.estimators.clocks import shows_clock
from sb3_reinforce.estimators.critic import StepwiseValueBaseline, ValueBaseline
from sb3_reinforce.estimators.normalization import LocalNormalizer, Normalizer
from sb3_reinforce.estimators.returns import discounted_returns, lambda_returns
from sb3_reinforce.policies.steps import all_finite
from sb3_reinforce.rollouts.buffer import MonteCarloRolloutBuffer, RewardHook

N_CRITIC_EPOCHS = 3
#: Above this, as with a CNN, three steps of the critic would cost more than all the rest of the run.
LARGE_CRITIC_WEIGHTS, LARGE_CRITIC_SHARE = 1_000_000, 1 / 4
CRITIC_STEP_ROWS, MAX_CRITIC_STEPS = 1024, 16
# Natural steps are few and long, so the critic must do more to keep up.
NATURAL_N_CRITIC_EPOCHS = 4
CRITIC_MINIBATCH_SIZE = 128
NATURAL_GAMMA = 0.995
NATURAL_GAE_LAMBDA = 0.97
# The first target_kl, and cg_damping.
STEP_FOR_BOXES = 0.025, 0.3
#: A soft-max that is driven to certainty in states that it rarely meets never explores them again.
STEP_FOR_CHOICES = 0.01, 2.0
#: Discrete observations make the first layer a table whose entries are each seen rarely. Damping would hold them still.
STEP_FOR_TABLES = 0.01, 0.03
#: See ``LocalNormalizer``. A walker must also learn from its stumbles, which a low floor all but ignores.
LOCAL_FLOOR, LOCAL_FLOOR_FOR_BOXES = 0.03, 0.15
#: Long steps find a good policy and short ones refine it. Over this last part of learn(), a ceiling on target_kl falls
#: from the first of these to the second, evenly in the step's length.
REFINING_PART, KL_CEILINGS = 0.6, (0.025, 0.00025)


class BaselineREINFORCE(REINFORCE):
    """REINFORCE with a baseline: theta += alpha sum_t gamma^t (G_t - b_t) grad ln pi(A_t | S_t).

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"``, ``"LinearPolicy"``, another name, or a class.
    :param env: A Gymnasium env or its id, an SB3 ``VecEnv``, a ``gymnasium.vector.VectorEnv`` or an EnvPool.
    :param learning_rate: The policy's, as a number or a schedule. By default it follows the network's width.
    :param baseline: ``"value"``, a learned critic; a number; ``"leave_one_out"``; ``"greedy"``; or your own ``Baseline``.
    :param critic_learning_rate: A number, a schedule, or ``"auto"`` for 0.1 / E[|grad v|^2].
    :param n_critic_epochs: The critic's optimizer steps on each batch, or its passes if it is fitted in minibatches.
        By default about 3, and 4 with the natural gradient.
    :param gae_lambda: Below 1, use lambda-returns, as SB3's GAE does. By default 1, and 0.97 with the natural gradient.
    :param bootstrap_truncated: At a time limit, let the critic stand in for the missing tail. By default if gamma < 1
        and the observation does not show the time.
    :param group_size: This many episodes of an env share a start state. Without it, a batch is one group.
    :param n_steps: Each env starts episodes until it has made this many steps. By default the envs share 512,
        or 2,048 with the natural gradient.
    :param n_episodes: In place of ``n_steps``: exactly this many episodes for each env and update.
    :param gamma: The discount factor. By default 0.99, and 0.995 with the natural gradient.
    :param normalize_advantage: True standardises against earlier batches. ``"batch"``, ``"group"`` and ``"local"`` add
        bias. By default True, and ``"local"`` with the natural gradient and lambda-returns.
    :param discount_gradient: Multiply step t's gradient by gamma^t, as Sutton and Barto do.
    :param reward_to_go: False judges every step by the whole episode's return, G_0.
    :param stepwise: After a batch, update once for each step, in order, as the book's pseudocode does.
    :param natural_gradient: Precondition by the Fisher matrix and step to a fixed KL, in place of a learning rate.
    :param target_kl: The mean KL divergence of a natural step, as a number or a schedule. By default it falls over the
        last part of each call of ``learn``.
    :param cg_max_steps: The conjugate-gradient iterations of a natural step.
    :param cg_damping: What a natural step adds to the Fisher matrix's diagonal.
    :param auto_scale: Learn alike in any units of observation, action and reward. By default on, unless the optimizer is SGD.
    :param ent_coef: The coefficient of the entropy bonus.
    :param max_grad_norm: Actor and critic are clipped to this separately. None turns clipping off.
    :param max_kl: A step is shortened until its mean KL divergence is at most this. ``"auto"`` is 0.002, or more with
        several envs, and is off if clipping is.
    :param reward_hook: Given each finished ``Episode``, returns the rewards to learn from.
    :param episode_step_limit: An episode that has not ended after this many steps is an error.
    :param buffer_memory_limit: A batch that needs more bytes than this is an error.
    :param rollout_buffer_class: A subclass of ``MonteCarloRolloutBuffer``.
    :param rollout_buffer_kwargs: That subclass's own arguments.
    :param use_sde: Explore with SB3's state-dependent noise (gSDE).
    :param sde_sample_freq: Draw that noise anew every so many steps; -1 for each episode.
    :param stats_window_size: The number of episodes behind the logged means.
    :param tensorboard_log: A folder for TensorBoard's logs.
    :param policy_kwargs: The policy's own arguments, such as ``net_arch`` and ``optimizer_class``.
    :param verbose: 1 prints the logs.
    :param seed: Seeds the weights, the actions and the env.
    :param device: ``"auto"`` takes a GPU if there is one, except for a small MLP, which is quicker on the CPU.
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
        self.gae_lambda = gae_lambda  # type: ignore[assignment]
        if gamma is None:
            gamma = NATURAL_GAMMA if natural_gradient else 0.99
        super().__init__(**check.taken_by(REINFORCE, locals()), **unknown)
        # Checked here alone: a saved model has its default rate filled in, and may be loaded with another baseline.
        check.refuse_if(
            critic_learning_rate is not None and not isinstance(self._resolve_baseline(), ValueBaseline),
            f"baseline={baseline!r} has no critic. Delete critic_learning_rate.",
        )

    @override
    def compute_returns(self, batch: Batch) -> np.ndarray:
        """As in ``REINFORCE``; but the baseline may stand in for what follows a time limit, and for part of every return."""
        baseline, lengths = self._baseline, batch.episode_lengths
        # At gamma 1 nothing damps a critic that is fitted to its own predictions.
        by_default = baseline.estimates_values and self.gamma < 1 and self.reward_to_go
        if (bootstraps := self.bootstrap_truncated) is None:
            bootstraps = by_default and not shows_clock(batch)
        if not bootstraps and self.gae_lambda == 1:
            return super().compute_returns(batch)
        tails = baseline.tail_values(batch) if bootstraps else np.zeros(len(lengths))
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

    @override
    def _resolve_baseline(self) -> Baseline:
        match self.baseline:
            case Baseline():
                return self.baseline
            case "value":
                return (StepwiseValueBaseline if self.stepwise else ValueBaseline)(self._critic)
            case "leave_one_out":
                return LeaveOneOutBaseline(self.reward_to_go)
            case "greedy":
                return GreedyBaseline(self.reward_to_go)
        valid = check.is_number(self.baseline)
        check.require(self, "baseline", valid, "'value', 'leave_one_out', 'greedy', a number or a Baseline object")
        return ConstantBaseline(float(self.baseline))

    @override
    def _normalizer(self) -> Normalizer:
        if self.normalize_advantage == "local":
            floor = LOCAL_FLOOR_FOR_BOXES if isinstance(self.action_space, spaces.Box) else LOCAL_FLOOR
            return LocalNormalizer(self.running_statistics, self._ranks, self.gamma, self.gae_lambda, floor)
        return super()._normalizer()

    @override
    def _natural_defaults(self) -> dict[str, Any]:
        first_kl, damping = STEP_FOR_BOXES if isinstance(self.action_space, spaces.Box) else STEP_FOR_CHOICES
        if isinstance(self.observation_space, spaces.Discrete | spaces.MultiDiscrete):
            first_kl, damping = STEP_FOR_TABLES
        # SB3's progress also counts earlier calls, so training in many short calls would only ever take short steps.
        share_left = self._current_progress_remaining / (self._first_progress or 1.0)
        ceiling = float(np.interp(share_left, [0, REFINING_PART], np.sqrt(KL_CEILINGS[::-1]))) ** 2
        return super()._natural_defaults() | {"target_kl": min(first_kl, ceiling), "cg_damping": damping}

    @override
    def _default_critic_effort(self, learner: Learner) -> tuple[int, float]:
        if self.natural_gradient:
            return NATURAL_N_CRITIC_EPOCHS, 1.0
        if sum(weight.numel() for weight in learner.critic.parameters) > LARGE_CRITIC_WEIGHTS:
            return 1, LARGE_CRITIC_SHARE
        if self._critic_minibatch_size() or not self.normalize_advantage or learner.methods.recurrent:
            return N_CRITIC_EPOCHS, 1.0
        # A large batch buys few updates, so it gives the critic more steps; but these need not see all of it.
        wanted = max(N_CRITIC_EPOCHS, self._batch_steps // self._ranks.count // CRITIC_STEP_ROWS)
        return min(wanted, MAX_CRITIC_STEPS), min(1.0, MAX_CRITIC_STEPS / wanted)

    @override
    def _critic_minibatch_size(self) -> int | None:
        return CRITIC_MINIBATCH_SIZE if self.normalize_advantage and (self.natural_gradient or self.gae_lambda < 1) else None

    @override
    def _check_arguments(self) -> None:
        can_bootstrap = self._baseline.estimates_values and self.reward_to_go and not self.stepwise
        if self.gae_lambda is None:
            self.gae_lambda = NATURAL_GAE_LAMBDA if self.natural_gradient and can_bootstrap else 1.0
        check.require_fraction(self, "gae_lambda")
        check.refuse_if(
            self.gae_lambda < 1 and not can_bootstrap,
            "Lambda-returns need a critic of the reward to go that stays fixed over a batch. "
            "Delete gae_lambda, or use baseline='value' without stepwise and reward_to_go=False.",
        )
        if self.normalize_advantage is None:
            self.normalize_advantage = "local" if self.natural_gradient and self.gae_lambda < 1 else True
        check.refuse_if(
            self.normalize_advantage == "local" and not can_bootstrap,
            "normalize_advantage='local' needs a critic of the reward to go that stays fixed over a batch. "
            "Pass normalize_advantage=True, or use baseline='value' without stepwise and reward_to_go=False.",
        )
        check.require_count(self, "n_critic_epochs", "group_size", optional=True)
        check.require(self, "bootstrap_truncated", self.bootstrap_truncated in (None, True, False), "True, False or None")
        super()._check_arguments()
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
