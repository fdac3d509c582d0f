"""Learning after every step: the loop that both actor-critics share."""

import warnings
from typing import Any, ClassVar

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_reinforce.algorithms import arguments as check
from sb3_reinforce.algorithms.base import PolicyGradientAlgorithm
from sb3_reinforce.algorithms.learner import Learner
from sb3_reinforce.estimators.critic import fit_report, set_auto_rate
from sb3_reinforce.estimators.temporal_difference import Directions, TemporalDifference
from sb3_reinforce.estimators.weights import checked_norm
from sb3_reinforce.policies.catalogue import is_recurrent
from sb3_reinforce.policies.steps import Observations, Steps, map_observations
from sb3_reinforce.ranks import Ranks
from sb3_reinforce.rollouts.acting import refuse_non_finite
from sb3_reinforce.rollouts.interaction import Transition

#: A rollout is this many steps over all envs. It paces logs and rollout callbacks; updates happen inside it.
ROLLOUT_STEPS = 1000
#: The logged figures are means over one update in this many.
LOG_EVERY = 16
STATISTICS_CHUNK = 128
LEARNING_RATE = 1e-4
CRITIC_LEARNING_RATE = 1e-3
MAX_RATE_GROWTH = 4


class OnlineAlgorithm(PolicyGradientAlgorithm):
    _endless: ClassVar[bool] = True
    _has_critic: ClassVar[bool] = True
    discount_gradient = False
    _memory: TemporalDifference
    #: This rollout's values, targets and figures for the log, and its steps for the input statistics.
    _samples: list[tuple[np.ndarray, np.ndarray, tuple[float, ...]]]
    _seen: list[Steps]

    def __init__(
        self, *, actor_lambda: float, critic_lambda: float, critic_learning_rate: float | Schedule | str | None, **shared: Any
    ) -> None:
        self.actor_lambda, self.critic_lambda, self.critic_learning_rate = actor_lambda, critic_lambda, critic_learning_rate
        super().__init__(**shared)

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, *unused: Any, **also_unused: Any) -> bool:
        """Act and update for one rollout. Returns False if a callback stopped it."""
        callback.on_rollout_start()
        # A2C draws gSDE's noise afresh for each update, which is every n_steps.
        interaction = self._interaction(env, callback, self.sde_sample_freq if self.sde_sample_freq > 0 else self.n_steps)
        if self._needs_reset:
            interaction.reset()
            self._on_env_reset()
        refuse_non_finite("observation", self._last_obs)
        learner, stop = self._learner, self.num_timesteps + ROLLOUT_STEPS
        if self.num_timesteps < self._total_timesteps:
            stop = min(stop, self._total_timesteps)
        self._memory.follow(learner.actor, learner.critic)
        scheduled = self._is_scheduled()
        self._samples, self._seen = [], []
        self._needs_reset = True  # unless the rollout ends in good order
        self._set_learning_rates()
        transitions = interaction.transitions()
        while transition := next(transitions, None):
            if interaction.listening and self._learner is not learner:  # a callback changed the policy or an optimizer
                learner = self._learner
                self._memory.follow(learner.actor, learner.critic)
                interaction.methods, interaction.quick_actor = learner.methods, learner.quick_actor
                transitions = interaction.transitions()
            if scheduled:
                self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
                self._set_learning_rates()
            if ended := self._learn_from(transition, learner):
                interaction.record_episodes(ended)
            if self.num_timesteps >= stop:
                self._needs_reset = False
                callback.on_rollout_end()
                return True
        return False

    def _is_scheduled(self) -> bool:
        return callable(self.learning_rate) or callable(self.critic_learning_rate)

    def _learn_from(self, transition: Transition, learner: Learner) -> list[dict[str, Any]]:
        """Make the updates that one step of every env allows. Returns the last infos of the episodes that it ended."""
        observations, actions, masks, rewards, dones, infos, idle = transition
        memory, steps, live = self._memory, Steps(observations, actions, masks), None if idle is None else ~idle
        ended = {env: infos[env] for env in dones.nonzero()[0].tolist()}
        successors, terminal = self._successors(ended)
        refuse_non_finite("observation", successors)
        refuse_non_finite("reward", rewards)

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
            memory.end_episodes(dones if idle is None else dones | idle)
        if learner.input_statistics and (live is None or live.any()):
            self._seen.append(steps if live is None else steps.take(live.nonzero()[0]))
        return list(ended.values())

    def _successors(self, ended: dict[int, dict[str, Any]]) -> tuple[Observations, Any]:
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
        return successors, terminal

    def _targets(self, rewards: np.ndarray, next_values: np.ndarray) -> np.ndarray:
        return rewards + float(self.gamma) * next_values

    def _update(
        self, learner: Learner, steps: Steps, targets: np.ndarray, discounts: np.ndarray, live: np.ndarray | None
    ) -> Directions:
        """w += alpha_w delta z_w, and theta += alpha delta z_theta."""
        decays = (self.gamma * self.actor_lambda, self.gamma * self.critic_lambda)
        found = self._memory.directions(learner.actor, learner.critic, steps, targets, discounts, live, decays, self.ent_coef)
        norm = checked_norm(found.actor, "policy")  # before the critic moves, so that a refusal changes nothing
        if self.critic_learning_rate == "auto":
            checked_norm(found.critic, "critic")
            set_auto_rate(learner.critic, learner.critic_weights, steps, 1.0, self.running_statistics, self._ranks)
        critic_norm = learner.critic_weights.ascend(found.critic, self.max_grad_norm)
        learner.actor_weights.ascend(found.actor, self.max_grad_norm)
        if self._n_updates % LOG_EVERY == 0 or not self._samples:
            log_probs, entropies = found.actor_pass.output.T
            figures = (-(found.deltas * discounts * log_probs).mean(), -entropies.mean(), norm, critic_norm)
            self._samples.append((found.values, found.values + found.deltas, figures))
        self._n_updates += 1
        return found

    def train(self) -> None:
        """The weights have already moved. This ends a rollout: it updates the input statistics, and logs."""
        with self._one_update():
            if self._samples:
                values, targets, figures = zip(*self._samples, strict=True)
                names = ("policy_loss", "entropy_loss", "grad_norm", "critic_grad_norm")
                self._report |= zip(names, np.mean(figures, axis=0).tolist(), strict=True)
                self._report |= fit_report(np.concatenate(values), np.concatenate(targets))
            for name, optimizer in (("learning_rate", self.policy.optimizer), ("critic_learning_rate", self.critic_optimizer)):
                self._report[name] = optimizer.param_groups[0]["lr"]  # type: ignore[union-attr]

    def _before_update(self) -> None:
        """The rates were set at each step."""

    def _after_update(self) -> None:
        groups = (self._seen[start : start + STATISTICS_CHUNK] for start in range(0, len(self._seen), STATISTICS_CHUNK))
        if self._seen:
            self._learner.input_statistics.update(map(Steps.joined, groups), self._ranks)
        self._samples, self._seen = [], []

    def _on_env_reset(self) -> None:
        super()._on_env_reset()
        self._memory = TemporalDifference(self.n_envs, self.n_steps)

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

    def _default_learning_rates(self) -> tuple[float | None, float]:
        growth = min(self.n_envs**0.5, MAX_RATE_GROWTH)
        return LEARNING_RATE * growth, CRITIC_LEARNING_RATE * growth

    def _setup_model(self) -> None:
        super()._setup_model()
        self._memory = TemporalDifference(self.n_envs, self.n_steps)
        self._samples, self._seen = [], []

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_memory", "_samples", "_seen"]
