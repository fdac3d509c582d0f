"""Learning from batches: how one is collected, and what surrounds its update. ``reinforce`` has the update."""

import math
from collections import deque
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self, override

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_reinforce.algorithms import arguments as check
from sb3_reinforce.algorithms import measuring
from sb3_reinforce.algorithms.base import PolicyGradientAlgorithm
from sb3_reinforce.algorithms.budget import too_few_updates
from sb3_reinforce.algorithms.pickling import Lost
from sb3_reinforce.algorithms.run import FAILED, FINISHED, STOPPED, tally
from sb3_reinforce.estimators import normalization
from sb3_reinforce.estimators.baselines import Baseline, ConstantBaseline
from sb3_reinforce.estimators.batch import Batch
from sb3_reinforce.estimators.critic import Critic, ValueBaseline
from sb3_reinforce.estimators.time_limits import N_LAST_READINGS
from sb3_reinforce.rollouts.buffer import MonteCarloRolloutBuffer, RewardHook
from sb3_reinforce.rollouts.cut import Cut
from sb3_reinforce.rollouts.episodes import play_batch
from sb3_reinforce.rollouts.plan import Plan
from sb3_reinforce.scaling.running import sample_size
from sb3_reinforce.scaling.scaling import Experience
from sb3_reinforce.spaces.actions import clipping_report
from sb3_reinforce.spaces.observations import refuse_non_finite

#: A first batch is measured on at least this many.
FIRST_ROWS = 128


def _timed_out(batch: Batch) -> np.ndarray:
    """The episodes that a time limit cut."""
    cut = np.fromiter(batch.final_observations, np.int64)
    return cut[~batch.unfinished[cut]]


class MonteCarloAlgorithm(PolicyGradientAlgorithm):
    rollout_buffer: MonteCarloRolloutBuffer  # type: ignore[assignment]
    group_size: int | None = None
    n_critic_epochs: int | None = None
    _normalizations: ClassVar[tuple[bool | str, ...]] = (True, False, "batch", "group")
    reward_to_go: bool
    #: The last batch's ``Cut``, as plain data.
    _cut: tuple[Any, ...] | None = None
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
        settings = self._settings
        return self._plan_with(settings.n_steps, bool(settings.whole_episodes))

    def _plan_with(self, default_steps: int, whole_episodes: bool) -> Plan:
        arguments = self._n_steps, self.n_episodes, self.group_size, self._baseline, self.n_envs, self._run.ranks.count
        budget = self._run.total_episodes, self._run.total_episodes - self._episode_num
        return Plan(*arguments, default_steps, whole_episodes, *budget)

    @override
    def _episode_multiple(self) -> int:
        return self._plan().episode_multiple

    @override
    def collect_rollouts(  # type: ignore[override]
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: MonteCarloRolloutBuffer, n_rollout_steps: int | None
    ) -> bool:
        """Fill the buffer with one batch, played under one set of weights. Returns False if a callback stopped it."""
        before, outcome = self.num_timesteps, FAILED
        try:
            outcome = FINISHED if self._collect(env, callback, rollout_buffer, n_rollout_steps) else STOPPED
        finally:
            if outcome != FINISHED:
                rollout_buffer.reset()
            n_episodes = int(np.count_nonzero(~rollout_buffer.get().unfinished)) if outcome == FINISHED else 0
            self._run.batch_steps, n_episodes, finished = tally(
                self._run.ranks, self.num_timesteps - before, n_episodes, outcome
            )
        self.num_timesteps, self._episode_num = before + self._run.batch_steps, self._episode_num + n_episodes
        return finished

    def _collect(self, env: VecEnv, callback: BaseCallback, buffer: MonteCarloRolloutBuffer, n_steps: int | None) -> bool:
        interaction = self._start_rollout(env, callback, self.sde_sample_freq)
        before, plan = self.num_timesteps, self._plan()
        if n_steps != plan.steps_per_env:
            plan = replace(plan, n_steps=n_steps)
        needed_reset, self._needs_reset = self._needs_reset, True
        if not plan.whole_episodes and self._cut is not None:
            interaction.cut = Cut(*self._cut)
        elif not np.all(self._last_episode_starts):
            needed_reset |= interaction.may_reset_early
        in_order = play_batch(interaction, buffer, plan, needed_reset, self.episode_step_limit, self.reward_hook)
        if in_order is None:
            return False
        self._cut = None if plan.whole_episodes else (*Cut.after(buffer.get(), interaction.learner.methods, self.n_envs),)
        self._needs_reset = not in_order
        self._run.dropped_fraction = 1 - buffer.size() / (self.num_timesteps - before)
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
        self._prepare(self.rollout_buffer.get())

    def _prepare(self, batch: Batch, may_convert: bool = True) -> None:
        """Find out what the update must know beforehand. Only a first batch is measured before it is learned from."""
        refuse_non_finite("reward", batch.rewards)  # a callback may have edited them
        statistics, scaling, converted = self.running_statistics, self._learner.scaling, False
        self._run.measured_first = (statistics.is_new and may_convert) or scaling.awaits(statistics.inputs)
        self._run.seen = seen = self._experience(batch)
        if self._run.measured_first:
            converted = measuring.measure_inputs(self, seen, may_convert)
        if self._may_bootstrap():
            finals = [batch.final_observations[episode] for episode in _timed_out(batch)[-N_LAST_READINGS:]]
            measuring.watch_time_limits(self, seen, finals)
        if self._scales_critic() and not (self._n_updates or statistics.returns.unit):
            self._start_critic(batch, converted)

    def _experience(self, batch: Batch) -> Experience:
        recurrent = self._learner.methods.recurrent
        if self._cut is None:
            sample = batch.sample(sample_size(len(batch), self._run.measured_first), recurrent)
        else:  # envs in step show one phase of an episode, so their steps must not crowd out those of other phases
            n_rows = max(
                sample_size(len(batch) // self.n_envs, self._run.measured_first), FIRST_ROWS * self._run.measured_first
            )
            sample = batch.sample(n_rows, recurrent, shift=int(self._run.rng.integers(len(batch))))
        return Experience(batch.in_chunks(recurrent), sample, len(batch), int(np.count_nonzero(batch.earlier_steps == 0)))

    def _start_critic(self, batch: Batch, converted: bool) -> None:
        self._note_deadline(batch)
        trend, next_trend = (self.running_statistics.deadline.trend(batch.timesteps + k, self.gamma) for k in (0, 1))
        carried = self.gamma * ~(batch.episode_ends & batch.per_step(self._ended(batch)))
        rewards = batch.rewards + carried * next_trend - trend
        measuring.start_critic(self, rewards, carried, self._run.seen.sample[0], converted)

    def _note_deadline(self, batch: Batch) -> None:
        if self.reward_to_go:
            statistics = self.running_statistics
            statistics.deadline = statistics.deadline.joined_by(batch, self._ended(batch), self._run.ranks)

    def _ended(self, batch: Batch) -> np.ndarray:
        """For each episode, whether nothing is taken to follow it."""
        ended = ~batch.unfinished
        ended[_timed_out(batch)] = not self._bootstraps()
        return ended

    @override
    def _after_update(self) -> None:
        batch = self.rollout_buffer.get()
        if self.normalize_advantage and hasattr(batch, "advantages"):
            self._normalizer().update(self._errors(batch), batch)
        if self._scales_critic():
            self._note_deadline(batch)
        if self.normalize_advantage:
            whole = ~batch.unfinished & (batch.earlier_steps == 0)  # a piece may be just a calm phase of its episode
            measuring.follow_rewards(self, batch.rewards[batch.per_step(whole)])
        if not self._run.measured_first:
            measuring.measure_inputs(self, self._run.seen)
        n_episodes = int(np.count_nonzero(~batch.unfinished))
        self._run.report |= {"episodes_per_update": n_episodes, "dropped_fraction": self._run.dropped_fraction}
        self._run.report |= clipping_report(batch.storage.actions, self.policy)
        measuring.log_rewards(self, batch.rewards)
        self._n_updates += 1

    def _errors(self, batch: Batch) -> np.ndarray:
        """What sets the scale of returns."""
        return batch.advantages

    @override
    def _log_update(self) -> None:
        super()._log_update()
        n_updates = self._n_updates + max(0, self._total_timesteps - self.num_timesteps) / self._run.batch_steps
        lengths = self.rollout_buffer.get().episode_lengths
        waits = self._cut is None and len(lengths) < 2 * self.n_envs
        message = too_few_updates(n_updates, self._total_timesteps, self._run.batch_steps, waits)
        if message and self._run.total_episodes == math.inf:
            self._say_once("updates", message)

    # The parts of the update. They keep no state, so a callback may change an argument at any time.

    @property
    def _baseline(self) -> Baseline:
        return ConstantBaseline(0.0)

    def _may_bootstrap(self) -> bool:
        return False

    def _bootstraps(self) -> bool:
        return self._may_bootstrap() and measuring.bootstraps(self)

    def _scales_critic(self) -> bool:
        return bool(self.auto_scale and self.normalize_advantage) and isinstance(self._baseline, ValueBaseline)

    def _critic(self) -> Critic:
        learner, settings = self._learner, self._settings
        return Critic(
            learner.critic,
            learner.critic_weights,
            recurrent=learner.methods.recurrent,
            gamma=self.gamma,
            n_epochs=settings.n_critic_epochs or 1,
            minibatch_size=settings.critic_minibatch_size,
            max_grad_norm=self.max_grad_norm,
            units=partial(learner.scaling.units, learner.critic.parameters, self.running_statistics.inputs),
            auto_rate=self.critic_learning_rate == "auto",
            statistics=self.running_statistics,
            ranks=self._run.ranks,
            rng=self._run.rng,
            report=self._run.report,
        )

    def _normalizer(self) -> normalization.Normalizer:
        shared = self.running_statistics, self._run.ranks
        match self.normalize_advantage:
            case "batch":
                return normalization.BatchNormalizer(*shared)
            case "group":
                return normalization.GroupNormalizer(*shared)
            case "local":
                floor, is_cut = self._settings.local_floor or 0, self._cut is not None
                return normalization.LocalNormalizer(*shared, self.gamma, self.gae_lambda, floor, centres=is_cut)
            case on if on:
                return (normalization.RunningNormalizer if self._has_critic else normalization.CentringNormalizer)(*shared)
        return normalization.Normalizer(*shared)

    # Setting up

    @override
    def _check_arguments(self) -> None:
        super()._check_arguments()
        self._baseline.check(self)
        check.refuse_values(vars(self), {"normalize_advantage": check.one_of(*self._normalizations).or_else(None)})
        self._plan_with(default_steps=1, whole_episodes=True).check(self.env, self.normalize_advantage == "group")

    @override
    def _setup_model(self) -> None:
        super()._setup_model()
        kind: Any = self.rollout_buffer_class or MonteCarloRolloutBuffer
        own = self.rollout_buffer_kwargs
        if isinstance(self.rollout_buffer_class, Lost) or isinstance(own, Lost):
            kind, own = MonteCarloRolloutBuffer, {}
        shared = {"device": self.device, "n_envs": self.n_envs, "max_bytes": self.buffer_memory_limit}
        self.rollout_buffer = kind(self.observation_space, self.action_space, **shared, **own)

    @override
    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        self.rollout_buffer.max_bytes = self.buffer_memory_limit
        return super()._setup_learn(*args, **kwargs)

    @override
    def _on_env_reset(self) -> None:
        super()._on_env_reset()
        self._cut = None

    @classmethod
    @override
    def load(cls, path: Any, *args: Any, **kwargs: Any) -> Self:  # type: ignore[override]
        """As in SB3. ``kwargs`` replace saved arguments, and are checked as the constructor's are."""
        if kwargs.get("n_steps") or kwargs.get("n_episodes"):  # either replaces whichever was saved
            kwargs = {"n_steps": None, "n_episodes": None, **kwargs}
        return super().load(path, *args, **kwargs)
