"""Learning from whole episodes: how a batch is collected, and what surrounds its update. ``reinforce`` has the update."""

import io
import math
from collections import deque
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self, override

import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_reinforce.algorithms import arguments as check
from sb3_reinforce.algorithms.base import BOTH_NETWORKS, PolicyGradientAlgorithm
from sb3_reinforce.algorithms.budget import warn_if_too_short
from sb3_reinforce.algorithms.learner import Learner
from sb3_reinforce.algorithms.pickling import Lost
from sb3_reinforce.algorithms.scaling import measure_rewards
from sb3_reinforce.estimators.baselines import Baseline, ConstantBaseline
from sb3_reinforce.estimators.batch import Batch
from sb3_reinforce.estimators.critic import Critic, ValueBaseline
from sb3_reinforce.estimators.normalization import (
    BatchNormalizer,
    GroupNormalizer,
    Normalizer,
    RunningNormalizer,
    mean_over_ranks,
)
from sb3_reinforce.estimators.returns import discounted_returns
from sb3_reinforce.rollouts.acting import clipping_report, refuse_non_finite
from sb3_reinforce.rollouts.buffer import MonteCarloRolloutBuffer, RewardHook
from sb3_reinforce.rollouts.episodes import play_batch
from sb3_reinforce.rollouts.plan import DEFAULT_BATCH_STEPS, Plan

LEARNING_RATE = 5e-3
CRITIC_LEARNING_RATE = 3e-3
MAX_RATE_GROWTH = 4
MAX_CRITIC_RATE_GROWTH = 2
#: The inputs are measured on this share of a batch's steps, within these limits.
MEASURED_SHARE, MEASURED_ROWS = 0.25, (256, 2048)
FINISHED, STOPPED, FAILED = range(3)


def foreign_buffer(kind: Any) -> list[str]:
    """The argument's name if ``kind`` is a buffer of another algorithm's; otherwise nothing."""
    fits = kind is None or (isinstance(kind, type) and issubclass(kind, MonteCarloRolloutBuffer))
    return [] if fits else ["rollout_buffer_class"]


class MonteCarloAlgorithm(PolicyGradientAlgorithm):
    rollout_buffer: MonteCarloRolloutBuffer  # type: ignore[assignment]
    group_size: int | None = None
    n_critic_epochs: int | None = None
    _normalizations: ClassVar[tuple[bool | str, ...]] = (True, False, "batch", "group")
    _warned_of_few_updates = False
    #: The steps of the last batch, over all ranks.
    _batch_steps = 0
    _attribute_names: ClassVar[dict[str, str]] = PolicyGradientAlgorithm._attribute_names | {"n_steps": "_n_steps"}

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

    @property  # type: ignore[override, explicit-override]
    @override
    def n_steps(self) -> int | None:
        """None with a fixed episode count. The default is derived afresh, as a model may be loaded into more envs."""
        return self._plan().steps_per_env

    @n_steps.setter
    def n_steps(self, value: int | None) -> None:
        self._n_steps = value

    def _plan(self) -> Plan:
        arguments = self._n_steps, self.n_episodes, self.group_size, self._baseline, self.n_envs, self._ranks.count
        return Plan(*arguments, self._default_batch_steps(), self._total_episodes, self._total_episodes - self._episode_num)

    def _default_batch_steps(self) -> int:
        return DEFAULT_BATCH_STEPS

    @override
    def _episode_multiple(self) -> int:
        return self._plan().episode_multiple

    @override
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
            n_episodes = len(rollout_buffer.get().groups) if outcome == FINISHED else 0
            steps, episodes, outcomes = self._ranks.each([self.num_timesteps - before, n_episodes, outcome]).T
        self._batch_steps = int(steps.sum())
        self.num_timesteps, self._episode_num = before + self._batch_steps, self._episode_num + int(episodes.sum())
        if outcomes.max() == FAILED:
            raise RuntimeError(f"Rank {outcomes.argmax()} raised an error while collecting. Read its output for the cause.")
        return bool(outcomes.max() == FINISHED)

    def _collect(self, env: VecEnv, callback: BaseCallback, buffer: MonteCarloRolloutBuffer, n_steps: int | None) -> bool:
        interaction = self._start_rollout(env, callback, self.sde_sample_freq)
        before, plan = self.num_timesteps, self._plan()
        if n_steps != plan.steps_per_env:
            plan = replace(plan, n_steps=n_steps)
        needed_reset, self._needs_reset = self._needs_reset, True
        between_episodes = play_batch(interaction, buffer, plan, needed_reset, self.episode_step_limit, self.reward_hook)
        if between_episodes is None:
            return False
        self._needs_reset = not between_episodes
        self._dropped_fraction = 1 - buffer.size() / (self.num_timesteps - before)
        callback.on_rollout_end()
        return True

    def _uncounted_batch(self) -> Batch:
        env = self._env_to_learn_in()
        kept = self.num_timesteps, self._episode_num, self.ep_info_buffer, self.ep_success_buffer
        self.ep_info_buffer, self.ep_success_buffer = deque(maxlen=0), deque(maxlen=0)
        try:
            self.collect_rollouts(env, self._init_callback(None), self.rollout_buffer, self.n_steps)
        finally:
            self.num_timesteps, self._episode_num, self.ep_info_buffer, self.ep_success_buffer = kept
        return self.rollout_buffer.get()

    # Around the update

    @override
    def _before_update(self) -> None:
        super()._before_update()
        self._measured = self._prepare(self.rollout_buffer.get(), BOTH_NETWORKS)

    def _prepare(self, batch: Batch, names: tuple[str, ...]) -> bool:
        """Find the scales that the update needs. Returns whether the inputs were measured, as only a first batch's are."""
        refuse_non_finite("reward", batch.rewards)  # a callback may have edited them
        scaling, statistics = self._learner.scaling, self.running_statistics
        scaling.note_untouched(statistics, self._initial_fingerprints or {}, names)
        if self.normalize_advantage:
            shrunk = measure_rewards(statistics, batch.rewards, self._ranks)
            new = self.auto_scale and statistics.get("critic is untouched")
            if (shrunk or new) and isinstance(self._baseline, ValueBaseline):
                returns = discounted_returns(batch.rewards, batch.episode_lengths, self.gamma)
                mean = mean_over_ranks(returns, self._ranks)
                spread = 0.0 if shrunk else mean_over_ranks((returns - mean) ** 2, self._ranks) ** 0.5
                scaling.rescale_critic(spread, mean)
        untouched = any(statistics.get(f"{name} is untouched") for name in names)
        if first := bool(self.auto_scale) and (untouched or scaling.awaits_inputs(statistics)):
            self._measure_batch(batch, names)
        return first

    def _measure_batch(self, batch: Batch, names: tuple[str, ...] = BOTH_NETWORKS) -> None:
        learner, (fewest, most) = self._learner, MEASURED_ROWS
        n_rows = min(max(int(MEASURED_SHARE * len(batch)), fewest), most) if self._n_updates else most
        sample = batch.sample(n_rows, learner.methods.recurrent) if learner.scaling.first_layers else []
        self._measure_inputs(batch.in_chunks(learner.methods.recurrent), sample, len(batch.groups), names)

    @override
    def _after_update(self) -> None:
        batch = self.rollout_buffer.get()
        if hasattr(batch, "advantages"):
            self._normalizer().update(batch.advantages, batch)
        if not self._measured:
            self._measure_batch(batch)
        self._report |= {"episodes_per_update": len(batch.episode_lengths), "dropped_fraction": self._dropped_fraction}
        self._report |= clipping_report(batch.storage.actions, self.policy)
        self._n_updates += 1

    @override
    def _log_update(self) -> None:
        super()._log_update()
        if not self._warned_of_few_updates and self._total_episodes == math.inf and not self._ranks.index:
            n_updates = self._n_updates + max(0, self._total_timesteps - self.num_timesteps) / self._batch_steps
            episode_steps = len(batch := self.rollout_buffer.get()) / len(batch.episode_lengths)
            self._warned_of_few_updates = warn_if_too_short(
                n_updates, self._total_timesteps, self._batch_steps, episode_steps, self.n_envs
            )

    # The parts of the update. They keep no state, so a callback may change an argument at any time.

    def _resolve_baseline(self) -> Baseline:
        return ConstantBaseline(0.0)

    def _default_critic_effort(self, learner: Learner) -> tuple[int, float]:
        """The critic's epochs, and the share of the batch that they see."""
        raise NotImplementedError

    def _critic_minibatch_size(self) -> int | None:
        return None

    def _critic(self) -> Critic:
        learner = self._learner
        return Critic(
            learner.methods,
            learner.critic,
            learner.critic_weights,
            *((self.n_critic_epochs, 1.0) if self.n_critic_epochs else self._default_critic_effort(learner)),
            self._critic_minibatch_size(),
            self.max_grad_norm,
            standardise=bool(self.normalize_advantage),
            units=partial(learner.scaling.units, learner.critic.parameters, self.running_statistics),
            auto_rate=self.critic_learning_rate == "auto",
            statistics=self.running_statistics,
            ranks=self._ranks,
            rng=self._rng,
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

    @override
    def _check_arguments(self) -> None:
        super()._check_arguments()
        self._baseline.check(self)
        check.require_count(self, "_n_steps", "n_episodes", optional=True)
        check.require_positive(self, "episode_step_limit", "buffer_memory_limit")
        check.require_fraction(self, "gamma")
        choices = self._normalizations
        check.require(self, "normalize_advantage", self.normalize_advantage in choices, " or ".join(map(repr, choices)))
        check.require(self, "reward_hook", self.reward_hook is None or callable(self.reward_hook), "a function of an Episode")
        fits = not foreign_buffer(self.rollout_buffer_class)
        check.require(self, "rollout_buffer_class", fits, "a subclass of MonteCarloRolloutBuffer")
        self._plan().check(self.env, self.normalize_advantage == "group")

    @override
    def _default_learning_rates(self) -> tuple[float | None, float]:
        growth = self._batch_growth()
        return LEARNING_RATE * min(growth, MAX_RATE_GROWTH), CRITIC_LEARNING_RATE * min(growth, MAX_CRITIC_RATE_GROWTH)

    def _batch_growth(self) -> float:
        """A less noisy gradient bears a longer step. Each env plays at least one episode, and each rank a whole batch."""
        return self.n_envs**0.5 * self._ranks.count

    @override
    def _setup_model(self) -> None:
        self._baseline = ConstantBaseline(0.0) if self._lost() else self._resolve_baseline()
        super()._setup_model()
        kind: Any = self.rollout_buffer_class or MonteCarloRolloutBuffer
        own = self.rollout_buffer_kwargs
        if isinstance(self.rollout_buffer_class, Lost) or isinstance(own, Lost):
            kind, own = MonteCarloRolloutBuffer, {}
        shared = {"device": self.device, "n_envs": self.n_envs, "max_bytes": self.buffer_memory_limit}
        self.rollout_buffer = kind(self.observation_space, self.action_space, **shared, **own)

    @override
    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        _, callback = super()._setup_learn(*args, **kwargs)
        self._baseline = self._resolve_baseline()
        self._check_arguments()
        self.rollout_buffer.max_bytes = self.buffer_memory_limit
        if self._ranks.count > 1:
            th.save(self.get_parameters(), content := io.BytesIO())
            shared: tuple[str, ...] = ("running_statistics", "_initial_fingerprints", "_n_updates", "_episode_num")
            shared += ("num_timesteps", "_num_timesteps_at_start", "_total_timesteps")
            weights, *values = self._ranks.from_first([content.getvalue(), *(getattr(self, name) for name in shared)])
            for name, value in zip(shared, values, strict=True):
                setattr(self, name, value)
            if self._ranks.index:
                self.set_parameters(th.load(io.BytesIO(weights), map_location=self.device, weights_only=True))
        return self._total_timesteps, callback

    @classmethod
    @override
    def load(cls, path: Any, *args: Any, **kwargs: Any) -> Self:  # type: ignore[override]
        """As in SB3. ``kwargs`` replace saved arguments, and are checked as the constructor's are."""
        if kwargs.get("n_steps") or kwargs.get("n_episodes"):  # either replaces whichever was saved
            kwargs = {"n_steps": None, "n_episodes": None, **kwargs}
        return super().load(path, *args, **kwargs)
