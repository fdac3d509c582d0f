"""Learning after every step: the loop that both actor-critics share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, override

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_reinforce.algorithms import arguments as check
from sb3_reinforce.algorithms import measuring
from sb3_reinforce.algorithms.base import PolicyGradientAlgorithm
from sb3_reinforce.algorithms.run import Progress
from sb3_reinforce.estimators.batch import MAX_CHUNK_VALUES
from sb3_reinforce.estimators.critic import fit_report, set_auto_rate
from sb3_reinforce.estimators.temporal_difference import Directions, TemporalDifference
from sb3_reinforce.estimators.time_limits import N_LAST_READINGS
from sb3_reinforce.estimators.weights import all_or_nothing
from sb3_reinforce.networks import Learner
from sb3_reinforce.policies.catalogue import is_recurrent
from sb3_reinforce.rollouts.interaction import Transition
from sb3_reinforce.scaling.returns import mean_square
from sb3_reinforce.scaling.running import evenly, sample_size
from sb3_reinforce.scaling.scaling import Experience
from sb3_reinforce.spaces.actions import clipping_report
from sb3_reinforce.spaces.observations import Observations, map_observations, put, refuse_non_finite
from sb3_reinforce.spaces.steps import Steps

#: A rollout is this many steps over all envs. It paces logs and rollout callbacks; updates happen inside it.
ROLLOUT_STEPS = 1000
#: With auto_scale, the first is a short one that finds the scales: this many steps, and 16 of each env.
FIRST_ROLLOUT_STEPS = 128
#: The logged figures are means over one update in this many.
LOG_EVERY = 16


class Step(NamedTuple):
    """One of every env."""

    steps: Steps
    rewards: np.ndarray
    #: S', which at a time limit is the final observation; and where it counts as terminal.
    successors: Observations
    terminal: np.ndarray
    #: The envs that made a step, if some only reset; and those that begin an episode next, if any do.
    live: np.ndarray | None
    restarts: np.ndarray | None


@dataclass
class Rollout:
    """What is noted during one, for the statistics and the log."""

    #: Whether its updates wait for its end, as there are no units to step in yet.
    waits: bool
    n_begun: int
    #: See ``ActionScale.pull``.
    pull: Callable[[np.ndarray], np.ndarray] | None = None
    steps: list[Steps] = field(default_factory=list)
    rewards: list[np.ndarray] = field(default_factory=list)
    waiting: list[Step] = field(default_factory=list)
    deltas: list[np.ndarray] = field(default_factory=list)
    #: The last observations of the episodes that a time limit cut.
    finals: list[Observations] = field(default_factory=list)
    #: Some updates' values, targets, actions and figures.
    logged: list[tuple[np.ndarray, np.ndarray, np.ndarray, tuple[float, ...]]] = field(default_factory=list)


class OnlineAlgorithm(PolicyGradientAlgorithm):
    """
    :param actor_lambda: The decay of the policy's eligibility trace; 0 for none.
    :param critic_lambda: The decay of the critic's.
    :param bootstrap_truncated: At a time limit, let the critic stand in for what follows. By default unless the
        observation foretells the limit.
    :param max_grad_norm: Best left high: clipping single steps shrinks the rare large errors that carry the signal.
    :param sde_sample_freq: Draw gSDE's noise anew every so many steps; -1 for each update.
    """

    _has_critic: ClassVar[bool] = True
    discount_gradient = False

    def __init__(
        self,
        *,
        actor_lambda: float,
        critic_lambda: float,
        critic_learning_rate: float | Schedule | Literal["auto"] | None,
        bootstrap_truncated: bool | None,
        **shared: Any,
    ) -> None:
        self.actor_lambda, self.critic_lambda = actor_lambda, critic_lambda
        self.critic_learning_rate, self.bootstrap_truncated = critic_learning_rate, bootstrap_truncated
        super().__init__(**shared)

    @override
    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, *unused: Any, **also_unused: Any) -> bool:
        """Act and update for one rollout. Returns False if a callback stopped it."""
        # A2C draws gSDE's noise afresh for each update, which is every n_steps.
        interaction = self._start_rollout(env, callback, self.sde_sample_freq if self.sde_sample_freq > 0 else self.n_steps)
        run, statistics, n_envs = self._run, self.running_statistics, self.n_envs
        run.memory = run.memory or TemporalDifference(n_envs, self.n_steps)
        awaits = statistics.is_new or not statistics.returns.unit or self._learner.scaling.awaits(statistics.inputs)
        run.rollout = rollout = Rollout(bool(self.auto_scale and awaits), n_begun=n_envs * statistics.is_new)
        learner, stop = self._bind_learner(), self.num_timesteps + self._rollout_steps()
        needs_reset, self._needs_reset = self._needs_reset, True  # unless the rollout ends in good order
        watched, rates = interaction.may_change_model, None
        follows_rates = watched or self._is_scheduled()
        self._set_learning_rates()
        while self.num_timesteps < stop:
            if needs_reset or interaction.disturbed:
                interaction.reset()
                run.memory = TemporalDifference(n_envs, self.n_steps)
                self._bind_learner()
            needs_reset = False
            refuse_non_finite("observation", self._last_obs)  # type: ignore[arg-type]
            interaction.learner, learn_from = learner, learner.with_threads(self._learn_from, n_envs)
            for transition in interaction.transitions():
                if replaced := watched and self._learner is not learner:  # by a callback
                    learner = self._bind_learner()
                if follows_rates and (self._is_scheduled() or rates != self._rate_arguments()):
                    self._update_current_progress_remaining(self.num_timesteps - n_envs, self._total_timesteps)
                    self._set_learning_rates()
                    rates = self._rate_arguments()
                if ended := learn_from(transition, learner):
                    interaction.record_episodes(ended)
                    self._episode_num, rollout.n_begun = self._episode_num + len(ended), rollout.n_begun + len(ended)
                    stop = stop if self._episode_num < run.total_episodes else 0
                if replaced or self.num_timesteps >= stop:
                    break
            else:
                if not interaction.disturbed:
                    return False
        self._needs_reset = interaction.disturbed
        callback.on_rollout_end()
        return True

    def _rollout_steps(self) -> int:
        first = self.auto_scale and self.running_statistics.is_new
        steps = max(FIRST_ROLLOUT_STEPS, 16 * self.n_envs) if first else ROLLOUT_STEPS
        return min(steps, self._total_timesteps - self.num_timesteps) if self._has_budget_left() else steps

    def _bind_learner(self) -> Learner:
        """The current learner, with its weights set to step in the units measured so far."""
        learner, statistics = self._learner, self.running_statistics
        unit = (self.auto_scale and statistics.returns.unit) or 1.0
        self._run.memory.follow(learner.actor, learner.critic, unit)
        self._run.rollout.pull = learner.scaling.actions and learner.scaling.actions.pull()
        for weights in (learner.actor_weights, learner.critic_weights):
            weights.units = learner.scaling.units(weights.parameters, statistics.inputs, unit)
        return learner

    def _rate_arguments(self) -> tuple[Any, ...]:
        return self.learning_rate, self.lr_schedule, self.critic_learning_rate

    def _is_scheduled(self) -> bool:
        return callable(self.learning_rate) or callable(self.critic_learning_rate)

    def _learn_from(self, transition: Transition, learner: Learner) -> list[dict[str, Any]]:
        """Make the updates that one step of every env allows. Returns the last infos of the episodes that it ended."""
        observations, actions, masks, rewards, dones, infos, idle = transition
        rollout, steps, live = self._run.rollout, Steps(observations, actions, masks), None if idle is None else ~idle
        ended = {env: infos[env] for env in dones.nonzero()[0].tolist()} if True in dones.tobytes() else {}
        successors, terminal = self._successors(ended, dones)
        refuse_non_finite("observation", successors)
        refuse_non_finite("reward", rewards)
        restarts = dones | idle if idle is not None else dones if ended else None
        step = Step(steps, rewards, successors, terminal, live, restarts)
        if rollout.waits:
            rollout.waiting.append(step)
        else:
            self._learn_step(step, learner)
        if live is None or live.any():
            rollout.rewards.append(rewards if live is None else rewards[live])
            rollout.steps.append(steps if live is None else steps.take(live))
        return list(ended.values())

    def _learn_step(self, step: Step, learner: Learner) -> None:
        memory, (steps, rewards, successors, terminal, live, restarts) = self._run.memory, step

        def next_values() -> np.ndarray:
            values = learner.critic.output(Steps(successors))[:, 0]
            return values if restarts is None else np.where(terminal, np.float32(0), values)

        if memory.window is not None:
            for due in memory.window.push(
                steps, memory.discounts, rewards, terminal if restarts is None else restarts, live, self.gamma
            ):
                targets = due.rewards + due.bootstrap_factor * next_values()[due.envs]
                self._update(learner, due.steps, targets, due.discounts, None)
        elif live is None or live.any():
            self._update(learner, steps, self._targets(rewards, next_values()), memory.discounts, live)
        if self.discount_gradient:
            memory.discounts = memory.discounts * self.gamma
        if restarts is not None:
            memory.end_episodes(restarts)

    def _successors(self, ended: dict[int, dict[str, Any]], dones: np.ndarray) -> tuple[Observations, np.ndarray]:
        """S' for each env, which at a time limit is the final observation; and the envs in which S' is terminal."""
        last: Any = self._last_obs
        if not ended:
            return last, dones
        refuse_non_finite("observation", last)
        successors, terminal = map_observations(np.array, last), dones.copy()
        for env, info in ended.items():
            if info.get("TimeLimit.truncated") and (final := info.get("terminal_observation")) is not None:
                self._run.rollout.finals.append(final)
                terminal[env] = not measuring.bootstraps(self)
                put(successors, env, final)
        return successors, terminal

    def _targets(self, rewards: np.ndarray, next_values: np.ndarray) -> np.ndarray:
        return rewards + float(self.gamma) * next_values

    def _update(
        self, learner: Learner, steps: Steps, targets: np.ndarray, discounts: np.ndarray, live: np.ndarray | None
    ) -> None:
        """w += alpha_w delta z_w, and theta += alpha delta z_theta. An error or Ctrl-C inside it undoes all of it."""
        memory, rollout = self._run.memory, self._run.rollout
        decays = (self.gamma * self.actor_lambda, self.gamma * self.critic_lambda)
        found = memory.directions(learner.actor, learner.critic, steps, targets, discounts, live, decays, self.ent_coef)
        if rollout.pull and isinstance(pull := learner.pull_gradient(rollout.pull, steps, found.actor_pass), np.ndarray):
            found.actor[:] += pull / self.n_envs
        with all_or_nothing([learner.actor_weights, learner.critic_weights, Progress(self)]):
            norm, critic_norm = self._move(learner, steps, found)
            self._n_updates += 1
        rollout.deltas.append(found.deltas)
        if self._n_updates % LOG_EVERY == 1 or not rollout.logged:
            log_probs, entropies = found.actor_pass.output.T
            figures = (-(found.deltas * discounts * log_probs).mean(), -entropies.mean(), norm, critic_norm)
            rollout.logged.append((found.values, found.values + found.deltas, steps.actions, figures))

    def _move(self, learner: Learner, steps: Steps, found: Directions) -> tuple[float, float]:
        """Returns the norms of the actor's direction and of the critic's."""
        if self.critic_learning_rate == "auto":
            unit, ranks = self._run.memory.unit, self._run.ranks
            set_auto_rate(learner.critic, learner.critic_weights, steps, unit, 1.0, self.running_statistics, ranks)
        norm = learner.actor_weights.ascend(found.actor, self.max_grad_norm)
        return norm, learner.critic_weights.ascend(found.critic, self.max_grad_norm)

    @override
    def train(self) -> None:
        """The weights have already moved. This ends a rollout: it updates the running statistics, and logs."""
        with self._one_update():
            if self._run.rollout and self._run.rollout.logged:
                values, targets, actions, figures = zip(*self._run.rollout.logged, strict=True)
                names = ("policy_loss", "entropy_loss", "grad_norm", "critic_grad_norm")
                self._run.report |= zip(names, np.mean(figures, axis=0).tolist(), strict=True)
                self._run.report |= fit_report(np.concatenate(values), np.concatenate(targets))
                self._run.report |= clipping_report(np.concatenate(actions), self.policy)
            for name, optimizer in (("learning_rate", self.policy.optimizer), ("critic_learning_rate", self.critic_optimizer)):
                self._run.report[name] = optimizer.param_groups[0]["lr"]  # type: ignore[union-attr]

    @override
    def _before_update(self) -> None:
        """Measure the rollout. If its updates have waited for that, make them now."""
        rollout, statistics = self._run.rollout, self.running_statistics
        if not (rollout and rollout.rewards):
            return
        seen = self._experience(rollout)
        converted = measuring.measure_inputs(self, seen)
        measuring.watch_time_limits(self, seen, rollout.finals[-N_LAST_READINGS:])
        if rollout.waits and not statistics.returns.unit:
            terminal = [step.terminal if step.live is None else step.terminal[step.live] for step in rollout.waiting]
            rewards, carried = self._first_rewards(np.concatenate(rollout.rewards)), self.gamma * ~np.concatenate(terminal)
            square = measuring.start_critic(self, rewards, carried, seen.sample[0], converted)
            statistics.returns = statistics.returns.joined_by(square)
        if rollout.waits:
            learner = self._bind_learner()
            for step in rollout.waiting:
                self._learn_step(step, learner)

    @override
    def _after_update(self) -> None:
        rollout, self._run.rollout, statistics = self._run.rollout, None, self.running_statistics
        if not (rollout and rollout.rewards):
            return
        measuring.log_rewards(self, rewards := np.concatenate(rollout.rewards))
        if self.auto_scale and rollout.deltas:
            statistics.returns = statistics.returns.joined_by(mean_square(np.concatenate(rollout.deltas), rewards))
            measuring.follow_rewards(self, rewards, pace=len(rollout.rewards) / ROLLOUT_STEPS)

    def _experience(self, rollout: Rollout) -> Experience:
        steps = Steps.joined(rollout.steps)
        n_steps = len(steps.actions)
        size = max(1, MAX_CHUNK_VALUES // (spaces.flatdim(self.observation_space) + spaces.flatdim(self.action_space)))
        chunks = (steps.take(slice(start, start + size)) for start in range(0, n_steps, size))
        # Many envs in step show one phase of an episode, so their steps must not crowd out those of other phases.
        n_rows = sample_size(n_steps if rollout.waits else len(rollout.steps), rollout.waits)
        sample = steps.take((evenly(min(n_rows, size), n_steps) + self._n_updates) % n_steps)
        return Experience(chunks, [sample], n_steps, rollout.n_begun)

    def _first_rewards(self, rewards: np.ndarray) -> np.ndarray:
        """As the critic is to count them."""
        return rewards

    @override
    def _on_env_reset(self) -> None:
        super()._on_env_reset()
        self._run.memory = None

    @override
    def _check_arguments(self) -> None:
        super()._check_arguments()
        check.refuse_values(vars(self), {"n_steps": check.COUNT})
        check.refuse_if(
            self.n_steps > 1 and (self.actor_lambda or self.critic_lambda),
            "n-step returns and traces are two ways to do one job. Delete n_steps, or actor_lambda and critic_lambda.",
        )
        if self.max_grad_norm is not None and self.max_grad_norm <= 1:
            self._say_once(
                "clipping",
                f"max_grad_norm={self.max_grad_norm} suits a batch, as in PPO. {self.algorithm} clips every step's gradient, "
                "which hides how large each error was and can stop it learning. Delete max_grad_norm.",
            )
        check.refuse_if(
            is_recurrent(self.policy_class),
            f"An LSTM is trained through whole episodes, and {self.algorithm} updates at each step. Use BaselineREINFORCE.",
        )
        check.refuse_if(
            self._run.ranks.count > 1,
            f"{self.algorithm} updates after every step, which ranks cannot share. Use one process, or BaselineREINFORCE.",
        )
