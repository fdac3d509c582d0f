"""Learning from whole episodes: how a batch is collected, and what surrounds its update. ``reinforce`` has the update."""

from collections import deque
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_reinforce.algorithms import arguments as check
from sb3_reinforce.algorithms.base import PolicyGradientAlgorithm
from sb3_reinforce.estimators.baselines import Baseline, ConstantBaseline
from sb3_reinforce.estimators.batch import Batch
from sb3_reinforce.estimators.critic import Critic, ValueBaseline
from sb3_reinforce.estimators.normalization import BatchNormalizer, GroupNormalizer, Normalizer, RunningNormalizer
from sb3_reinforce.estimators.returns import discounted_returns
from sb3_reinforce.rollouts.acting import refuse_non_finite
from sb3_reinforce.rollouts.buffer import MonteCarloRolloutBuffer, RewardHook
from sb3_reinforce.rollouts.episodes import play_rounds
from sb3_reinforce.rollouts.plan import Plan

LEARNING_RATE = 4e-3
CRITIC_LEARNING_RATE = 3e-3
MAX_RATE_GROWTH = 2
NORMALIZATIONS = (True, False, "batch", "group")
FINISHED, STOPPED, FAILED = range(3)

Self = TypeVar("Self", bound="MonteCarloAlgorithm")


def foreign_buffer(kind: Any) -> list[str]:
    """The argument's name if ``kind`` is a buffer of another algorithm's; otherwise nothing."""
    fits = kind is None or (isinstance(kind, type) and issubclass(kind, MonteCarloRolloutBuffer))
    return [] if fits else ["rollout_buffer_class"]


class MonteCarloAlgorithm(PolicyGradientAlgorithm):
    rollout_buffer: MonteCarloRolloutBuffer  # type: ignore[assignment]
    group_size: int | None = None
    n_critic_epochs: int | None = None

    def __init__(
        self,
        *,
        n_episodes: int | None,
        normalize_advantage: bool | str,
        reward_hook: RewardHook | None,
        episode_step_limit: int,
        buffer_memory_limit: int,
        **shared: Any,
    ) -> None:
        self.n_episodes, self.normalize_advantage, self.reward_hook = n_episodes, normalize_advantage, reward_hook
        self.episode_step_limit, self.buffer_memory_limit = episode_step_limit, buffer_memory_limit
        super().__init__(**shared)

    @property  # type: ignore[override]
    def n_steps(self) -> int | None:
        """None with a fixed episode count. The default is derived afresh, as a model may be loaded into more envs."""
        return self._plan().steps_per_env

    @n_steps.setter
    def n_steps(self, value: int | None) -> None:
        self._n_steps = value

    def _plan(self) -> Plan:
        return Plan(self._n_steps, self.n_episodes, self.group_size, self._baseline, self.n_envs, self._ranks.count)

    def collect_rollouts(  # type: ignore[override]
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: MonteCarloRolloutBuffer, n_rollout_steps: int | None
    ) -> bool:
        """Fill the buffer with whole episodes, played under one set of weights. Returns False if a callback stopped it."""
        before, outcome = self.num_timesteps, FAILED
        try:
            outcome = FINISHED if self._collect(env, callback, rollout_buffer, n_rollout_steps) else STOPPED
        finally:
            if outcome != FINISHED:
                rollout_buffer.reset()
            # Every rank reports here whatever happened to it, so that none is left waiting.
            steps, outcomes = self._ranks.each(self.num_timesteps - before, outcome).T
        self.num_timesteps = before + int(steps.sum())
        if outcomes.max() == FAILED:
            raise RuntimeError(f"Rank {outcomes.argmax()} raised an error while collecting. Read its output for the cause.")
        return bool(outcomes.max() == FINISHED)

    def _collect(self, env: VecEnv, callback: BaseCallback, buffer: MonteCarloRolloutBuffer, n_steps: int | None) -> bool:
        callback.on_rollout_start()
        buffer.reset()
        before = self.num_timesteps
        interaction, plan = self._interaction(env, callback, self.sde_sample_freq), replace(self._plan(), n_steps=n_steps)
        needed_reset, self._needs_reset = self._needs_reset, True
        between_episodes = play_rounds(interaction, buffer, plan, needed_reset, self.episode_step_limit, self.reward_hook)
        if between_episodes is None:
            return False
        self._needs_reset = not between_episodes
        self._dropped_fraction = 1 - buffer.size() / (self.num_timesteps - before)
        callback.on_rollout_end()
        return True

    def _uncounted_batch(self) -> Batch:
        env = self._required_env()
        callback, kept = self._init_callback(None), (self.num_timesteps, self.ep_info_buffer, self.ep_success_buffer)
        self.ep_info_buffer, self.ep_success_buffer = deque(maxlen=0), deque(maxlen=0)
        self._needs_reset |= self._last_obs is None
        try:
            self.collect_rollouts(env, callback, self.rollout_buffer, self.n_steps)
        finally:
            self.num_timesteps, self.ep_info_buffer, self.ep_success_buffer = kept
        return self.rollout_buffer.get()

    # Around the update

    def _before_update(self) -> None:
        super()._before_update()
        self._prepare_baseline(self.rollout_buffer.get())

    def _prepare_baseline(self, batch: Batch) -> None:
        refuse_non_finite("reward", batch.rewards)  # a callback may have edited them
        if isinstance(self._baseline, ValueBaseline) and not self.running_statistics:
            self._critic().calibrate(batch, discounted_returns(batch.rewards, batch.episode_lengths, self.gamma))

    def _after_update(self) -> None:
        batch, learner = self.rollout_buffer.get(), self._learner
        if hasattr(batch, "advantages"):
            self._normalizer().update(np.asarray(batch.advantages), batch)
        learner.input_statistics.update(batch.in_chunks(learner.methods.recurrent), self._ranks)
        self._report |= {"episodes_per_update": len(batch.episode_lengths), "dropped_fraction": self._dropped_fraction}
        self._n_updates += 1

    # The parts of the update. They keep no state, so a callback may change an argument at any time.

    def _resolve_baseline(self) -> Baseline:
        return ConstantBaseline(0.0)

    def _default_critic_epochs(self) -> int:
        raise NotImplementedError

    def _critic(self) -> Critic:
        learner = self._learner
        return Critic(
            learner.methods,
            learner.critic,
            learner.critic_weights,
            self.n_critic_epochs or self._default_critic_epochs(),
            self.max_grad_norm,
            standardise=bool(self.normalize_advantage),
            auto_rate=self.critic_learning_rate == "auto",
            statistics=self.running_statistics,
            ranks=self._ranks,
            report=self._report,
        )

    def _normalizer(self) -> Normalizer:
        if self.normalize_advantage == "batch":
            return BatchNormalizer(self._ranks)
        if self.normalize_advantage == "group":
            return GroupNormalizer()
        if self.normalize_advantage:
            return RunningNormalizer(self.running_statistics, self._ranks, centre=not self._has_critic)
        return Normalizer()

    # Setting up

    def _check_arguments(self) -> None:
        super()._check_arguments()
        self._baseline.check(self)
        check.require_count(self, "_n_steps", "n_episodes", optional=True)
        check.require_positive(self, "episode_step_limit", "buffer_memory_limit")
        check.require_fraction(self, "gamma")
        check.require(
            self, "normalize_advantage", self.normalize_advantage in NORMALIZATIONS, "True, False, 'batch' or 'group'"
        )
        check.require(self, "reward_hook", self.reward_hook is None or callable(self.reward_hook), "a function of an Episode")
        fits = not foreign_buffer(self.rollout_buffer_class)
        check.require(self, "rollout_buffer_class", fits, "a subclass of MonteCarloRolloutBuffer")
        self._plan().check(self.env, self.normalize_advantage == "group")

    def _default_learning_rates(self) -> tuple[float | None, float]:
        # Each env plays at least one episode, so more envs mean larger batches, which bear longer steps.
        growth = min((self.n_envs * self._ranks.count) ** 0.5, MAX_RATE_GROWTH)
        return LEARNING_RATE * growth, CRITIC_LEARNING_RATE * growth

    def _setup_model(self) -> None:
        if "n_steps" in vars(self):  # load() writes straight into this dict, past the property
            self.n_steps = vars(self).pop("n_steps")
        self._baseline = self._resolve_baseline()
        super()._setup_model()
        kind: Any = self.rollout_buffer_class or MonteCarloRolloutBuffer
        self.rollout_buffer = kind(
            self.observation_space,
            self.action_space,
            device=self.device,
            n_envs=self.n_envs,
            max_bytes=self.buffer_memory_limit,
            **self.rollout_buffer_kwargs,
        )

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        result = super()._setup_learn(*args, **kwargs)
        self._baseline = self._resolve_baseline()
        self._check_arguments()
        self.rollout_buffer.max_bytes = self.buffer_memory_limit
        if self._ranks.count > 1:
            state = (self.get_parameters(), self.running_statistics, self.num_timesteps)
            parameters, self.running_statistics, self.num_timesteps = self._ranks.from_first(state)
            if self._ranks.index:
                self.set_parameters(parameters)
        return result

    @classmethod
    def load(cls: type[Self], path: Any, *args: Any, **kwargs: Any) -> Self:  # type: ignore[override]
        """As in SB3. ``kwargs`` replace saved arguments, and are checked as the constructor's are."""
        if kwargs.get("n_steps") or kwargs.get("n_episodes"):  # either replaces whichever was saved
            kwargs = {"n_steps": None, "n_episodes": None, **kwargs}
        return super().load(path, *args, **kwargs)
