"""Learning after every step: the loop that both actor-critics share."""

import warnings
from typing import Any, ClassVar, Literal, override

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_reinforce.algorithms import arguments as check
from sb3_reinforce.algorithms.base import BOTH_NETWORKS, PolicyGradientAlgorithm
from sb3_reinforce.algorithms.learner import Learner
from sb3_reinforce.algorithms.scaling import measure_rewards, reward_size
from sb3_reinforce.estimators.batch import MAX_CHUNK_VALUES
from sb3_reinforce.estimators.critic import fit_report, set_auto_rate
from sb3_reinforce.estimators.temporal_difference import Directions, TemporalDifference
from sb3_reinforce.policies.catalogue import is_recurrent
from sb3_reinforce.policies.steps import Observations, Steps, map_observations
from sb3_reinforce.ranks import Ranks
from sb3_reinforce.rollouts.acting import clipping_report, refuse_non_finite
from sb3_reinforce.rollouts.interaction import Transition

#: A rollout is this many steps over all envs. It paces logs and rollout callbacks; updates happen inside it.
ROLLOUT_STEPS = 1000
#: The logged figures are means over one update in this many.
LOG_EVERY = 16
#: With auto_scale, the first rollout is a short one that finds the inputs' scales: this many steps, and 16 of each env.
FIRST_ROLLOUT_STEPS = 128
#: Until then gradients are clipped to this, so that inputs of any size leave the optimizer's state unharmed.
FIRST_ROLLOUT_NORM = 10.0
#: Afterwards only an outlier is: Adam would remember its square for ten thousand steps, and hardly move.
OUTLIER_NORM = 1000.0
LEARNING_RATE = 1.5e-4
CRITIC_LEARNING_RATE = 1e-3
MAX_RATE_GROWTH = 4
#: The critic's unit is this many times the rewards' size.
REWARDS_PER_UNIT = 3


class OnlineAlgorithm(PolicyGradientAlgorithm):
    _endless: ClassVar[bool] = True
    _has_critic: ClassVar[bool] = True
    discount_gradient = False
    _memory: TemporalDifference
    #: This rollout's values, targets, actions and figures for the log; and its steps and rewards for the statistics.
    _samples: list[tuple[np.ndarray, np.ndarray, np.ndarray, tuple[float, ...]]]
    _seen: list[Steps]
    _rewards: list[np.ndarray]

    def __init__(
        self,
        *,
        actor_lambda: float,
        critic_lambda: float,
        critic_learning_rate: float | Schedule | Literal["auto"] | None,
        **shared: Any,
    ) -> None:
        self.actor_lambda, self.critic_lambda, self.critic_learning_rate = actor_lambda, critic_lambda, critic_learning_rate
        super().__init__(**shared)

    @override
    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, *unused: Any, **also_unused: Any) -> bool:
        """Act and update for one rollout. Returns False if a callback stopped it."""
        # A2C draws gSDE's noise afresh for each update, which is every n_steps.
        interaction = self._start_rollout(env, callback, self.sde_sample_freq if self.sde_sample_freq > 0 else self.n_steps)
        self._samples, self._seen, self._rewards = [], [], []
        learner, stop = self._bind_learner(), self.num_timesteps + self._rollout_steps()
        needs_reset, self._needs_reset = self._needs_reset, True  # unless the rollout ends in good order
        self._n_begun = 0 if "episodes measured" in self.running_statistics else self.n_envs
        watched, n_envs = interaction.may_change_model, self.n_envs
        follows_rates = watched or self._is_scheduled()
        self._set_learning_rates()
        while self.num_timesteps < stop:
            if needs_reset or interaction.disturbed:
                interaction.reset()
                self._memory = TemporalDifference(n_envs, self.n_steps)
                self._bind_learner()
            needs_reset = False
            refuse_non_finite("observation", self._last_obs)
            interaction.player, learn_from = learner, learner.with_threads(self._learn_from, n_envs)
            for transition in interaction.transitions():
                if replaced := watched and self._learner is not learner:  # by a callback
                    learner = self._bind_learner()
                if follows_rates and (self._is_scheduled() or self._rates != self._rate_arguments()):
                    self._update_current_progress_remaining(self.num_timesteps - n_envs, self._total_timesteps)
                    self._set_learning_rates()
                if ended := learn_from(transition, learner):
                    interaction.record_episodes(ended)
                    self._episode_num, self._n_begun = self._episode_num + len(ended), self._n_begun + len(ended)
                    stop = stop if self._episode_num < self._total_episodes else 0
                if replaced or self.num_timesteps >= stop:
                    break
            else:
                if not interaction.disturbed:
                    if self._awaits_scales:
                        self._after_update()
                    return False
        self._needs_reset = interaction.disturbed
        callback.on_rollout_end()
        return True

    def _rollout_steps(self) -> int:
        steps = max(FIRST_ROLLOUT_STEPS, 16 * self.n_envs) if self._awaits_scales else ROLLOUT_STEPS
        return min(steps, self._total_timesteps - self.num_timesteps) if self._has_budget_left() else steps

    def _bind_learner(self) -> Learner:
        """The current learner, with its weights set to step in the units measured so far."""
        learner, statistics = self._learner, self.running_statistics
        size = reward_size(statistics).value if self.auto_scale else 0.0
        self._unit = REWARDS_PER_UNIT * size or 1.0
        self._memory.follow(learner.actor, learner.critic, self._unit)
        self._awaits_reward = self.auto_scale and not size
        self._awaits_scales = learner.scaling.awaits_inputs(statistics)
        limit = FIRST_ROLLOUT_NORM if self._awaits_scales else OUTLIER_NORM if self.auto_scale else np.inf
        self._max_norm = min(self.max_grad_norm or np.inf, limit)
        self._keeps_steps = bool(learner.input_statistics or learner.scaling.first_layers)
        for weights in (learner.actor_weights, learner.critic_weights):
            weights.units = learner.scaling.units(weights.parameters, statistics, self._unit)
        return learner

    def _meet_first_rewards(self, learner: Learner, rewards: np.ndarray) -> None:
        """Until one is paid there is no unit for values. Those of a critic that began untouched then take it on."""
        statistics = self.running_statistics
        if "actor is untouched" not in statistics:
            learner.scaling.note_untouched(statistics, self._initial_fingerprints or {}, BOTH_NETWORKS)
            self._bind_learner()
        if self._awaits_reward:
            statistics.setdefault("values lack a unit", statistics["critic is untouched"])
            if rewards.any():
                measure_rewards(statistics, rewards, self._ranks)
                self._bind_learner()
                if statistics.pop("values lack a unit"):
                    self._rescale_values(self._unit)

    def _rescale_values(self, factor: float) -> None:
        self._learner.scaling.rescale_critic(factor)

    def _rate_arguments(self) -> tuple[Any, ...]:
        return self.learning_rate, self.lr_schedule, self.critic_learning_rate

    @override
    def _set_learning_rates(self) -> None:
        super()._set_learning_rates()
        self._rates = self._rate_arguments()

    def _is_scheduled(self) -> bool:
        return callable(self.learning_rate) or callable(self.critic_learning_rate)

    def _learn_from(self, transition: Transition, learner: Learner) -> list[dict[str, Any]]:
        """Make the updates that one step of every env allows. Returns the last infos of the episodes that it ended."""
        observations, actions, masks, rewards, dones, infos, idle = transition
        memory, steps, live = self._memory, Steps(observations, actions, masks), None if idle is None else ~idle
        ended = {env: infos[env] for env in dones.nonzero()[0].tolist()} if True in dones.tobytes() else {}
        successors, terminal = self._successors(ended, observations)
        refuse_non_finite("observation", successors)
        refuse_non_finite("reward", rewards)
        if self._awaits_reward or not self._n_updates:
            self._meet_first_rewards(learner, rewards)

        def next_values() -> np.ndarray:
            values = learner.critic.output(Steps(successors))[:, 0]
            return np.where(terminal, np.float32(0), values) if ended else values

        if memory.window is not None:
            for due in memory.window.push(steps, memory.discounts, rewards, dones, live, self.gamma):
                targets = due.rewards + due.bootstrap_factor * next_values()[due.envs]
                self._update(learner, due.steps, targets, due.discounts, None)
        elif live is None or live.any():
            self._update(learner, steps, self._targets(rewards, next_values()), memory.discounts, live)
        if self.discount_gradient:
            memory.discounts = memory.discounts * self.gamma
        if ended or idle is not None:
            memory.end_episodes(starts := dones if idle is None else dones | idle)
            memory.clock_watch.begin(starts.nonzero()[0].tolist(), self.num_timesteps // self.n_envs, self._last_obs)
        if live is None or live.any():
            self._rewards.append(rewards if live is None else rewards[live])
            if self._keeps_steps:
                self._seen.append(steps if live is None else steps.take(live))
        return list(ended.values())

    def _successors(self, ended: dict[int, dict[str, Any]], observations: Observations) -> tuple[Observations, Any]:
        """S' for each env, which at a time limit is the final observation; and the envs in which S' is terminal."""
        if not ended:
            return self._last_obs, None
        refuse_non_finite("observation", self._last_obs)
        successors, terminal = map_observations(np.array, self._last_obs), np.zeros(self.n_envs, dtype=bool)
        for env, info in ended.items():
            final = info.get("terminal_observation")
            if final is None or not info.get("TimeLimit.truncated"):
                terminal[env] = True
            elif isinstance(successors, dict):
                for key, part in successors.items():
                    part[env] = final[key]
            else:
                successors[env] = final
            if not terminal[env]:
                now = self.num_timesteps // self.n_envs
                terminal[env] = self._memory.clock_watch.shows_clock(env, now, observations, successors)
        return successors, terminal

    def _targets(self, rewards: np.ndarray, next_values: np.ndarray) -> np.ndarray:
        return rewards + float(self.gamma) * next_values

    def _update(
        self, learner: Learner, steps: Steps, targets: np.ndarray, discounts: np.ndarray, live: np.ndarray | None
    ) -> None:
        """w += alpha_w delta z_w, and theta += alpha delta z_theta. An error or Ctrl-C inside it undoes all of it."""
        decays = (self.gamma * self.actor_lambda, self.gamma * self.critic_lambda)
        found = self._memory.directions(learner.actor, learner.critic, steps, targets, discounts, live, decays, self.ent_coef)
        undo_actor, undo_critic = learner.actor_weights.snapshot(), learner.critic_weights.snapshot()
        before = self.running_statistics.copy(), self._n_updates
        try:
            norm, critic_norm = self._move(learner, steps, found)
            self._n_updates += 1
        except BaseException:
            undo_actor()
            undo_critic()
            self.running_statistics, self._n_updates = before
            raise
        if self._n_updates % LOG_EVERY == 1 or not self._samples:
            log_probs, entropies = found.actor_pass.output.T
            figures = (-(found.deltas * discounts * log_probs).mean(), -entropies.mean(), norm, critic_norm)
            self._samples.append((found.values, found.values + found.deltas, steps.actions, figures))

    def _move(self, learner: Learner, steps: Steps, found: Directions) -> tuple[float, float]:
        """Returns the norms of the actor's direction and of the critic's."""
        if self.critic_learning_rate == "auto":
            set_auto_rate(learner.critic, learner.critic_weights, steps, self._unit, 1.0, self.running_statistics, self._ranks)
        norm = learner.actor_weights.ascend(found.actor, self._max_norm)
        return norm, learner.critic_weights.ascend(found.critic, self._max_norm)

    @override
    def train(self) -> None:
        """The weights have already moved. This ends a rollout: it updates the input statistics, and logs."""
        with self._one_update():
            if self._samples:
                values, targets, actions, figures = zip(*self._samples, strict=True)
                names = ("policy_loss", "entropy_loss", "grad_norm", "critic_grad_norm")
                self._report |= zip(names, np.mean(figures, axis=0).tolist(), strict=True)
                self._report |= fit_report(np.concatenate(values), np.concatenate(targets))
                self._report |= clipping_report(np.concatenate(actions), self.policy)
            for name, optimizer in (("learning_rate", self.policy.optimizer), ("critic_learning_rate", self.critic_optimizer)):
                self._report[name] = optimizer.param_groups[0]["lr"]  # type: ignore[union-attr]

    @override
    def _before_update(self) -> None:
        """The rates were set at each step."""

    @override
    def _after_update(self) -> None:
        if self._rewards:
            if self.auto_scale and measure_rewards(self.running_statistics, np.concatenate(self._rewards), self._ranks):
                self._rescale_values(0.0)
            width = spaces.flatdim(self.observation_space) + spaces.flatdim(self.action_space)
            size = max(1, MAX_CHUNK_VALUES // (width * self.n_envs))
            chunks = [Steps.joined(self._seen[start : start + size]) for start in range(0, len(self._seen), size)]
            self._measure_inputs(chunks, chunks, self._n_begun, n_envs=self.n_envs)
        self._samples, self._seen, self._rewards = [], [], []

    @override
    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        # If a first rollout was cut short, the user may since have set the weights.
        for name in BOTH_NETWORKS if self._n_updates else ():
            if self.running_statistics.get(f"{name} is untouched"):
                self.running_statistics[f"{name} is untouched"] = False
        return super()._setup_learn(*args, **kwargs)

    @override
    def _on_env_reset(self) -> None:
        super()._on_env_reset()
        self._memory = TemporalDifference(self.n_envs, self.n_steps)

    @override
    def _check_arguments(self) -> None:
        super()._check_arguments()
        check.require_fraction(self, "actor_lambda", "critic_lambda")
        if self.max_grad_norm is not None and self.max_grad_norm <= 1:
            warnings.warn(
                f"max_grad_norm={self.max_grad_norm} suits a batch, as in PPO. {self.algorithm} clips every step's gradient, "
                "which hides how large each error was and can stop it learning. Delete max_grad_norm.",
                stacklevel=2,
            )
        check.refuse_if(
            is_recurrent(self.policy_class),
            f"An LSTM is trained through whole episodes, and {self.algorithm} updates at each step. Use BaselineREINFORCE.",
        )
        check.refuse_if(
            Ranks().count > 1,
            f"{self.algorithm} updates after every step, which ranks cannot share. Use one process, or BaselineREINFORCE.",
        )

    @override
    def _default_learning_rates(self) -> tuple[float | None, float]:
        growth = min(self.n_envs**0.5, MAX_RATE_GROWTH)
        return LEARNING_RATE * growth, CRITIC_LEARNING_RATE * growth

    @override
    def _setup_model(self) -> None:
        super()._setup_model()
        self._memory = TemporalDifference(self.n_envs, self.n_steps)
        self._samples, self._seen, self._rewards = [], [], []

    @override
    def _excluded_save_params(self) -> list[str]:
        rollout = ["_memory", "_samples", "_seen", "_rewards", "_rates", "_n_begun"]
        bound = ["_unit", "_awaits_reward", "_awaits_scales", "_max_norm", "_keeps_steps"]
        return super()._excluded_save_params() + rollout + bound
