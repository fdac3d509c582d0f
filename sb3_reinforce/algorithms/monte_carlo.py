"""Learning from whole episodes: the one ``collect_rollouts`` and the one ``train``."""

from collections import deque
from typing import Any, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_reinforce.algorithms import arguments as check
from sb3_reinforce.algorithms.base import PolicyGradientAlgorithm
from sb3_reinforce.estimators.baselines import Baseline
from sb3_reinforce.estimators.batch import Batch
from sb3_reinforce.estimators.critic import ValueBaseline, fit_report
from sb3_reinforce.estimators.normalization import BatchNormalizer, GroupNormalizer, Normalizer, RunningNormalizer
from sb3_reinforce.estimators.returns import discounted_returns
from sb3_reinforce.estimators.scores import policy_gradient
from sb3_reinforce.estimators.step_rules import GradientStep
from sb3_reinforce.policies.network import all_finite
from sb3_reinforce.policies.numpy_network import views_of
from sb3_reinforce.rollouts.acting import refuse_non_finite
from sb3_reinforce.rollouts.buffer import MonteCarloRolloutBuffer, RewardHook
from sb3_reinforce.rollouts.episodes import Round, play_round

#: The default ``n_steps`` is this total, shared among the envs of all ranks.
DEFAULT_BATCH_STEPS = 512
LEARNING_RATE = 4e-3
CRITIC_LEARNING_RATE = 3e-3
MAX_RATE_GROWTH = 2
NORMALIZATIONS = (True, False, "batch", "group")
FINISHED, STOPPED, FAILED = range(3)

Self = TypeVar("Self", bound="MonteCarloAlgorithm")


class MonteCarloAlgorithm(PolicyGradientAlgorithm):
    """The arguments of every class that learns from whole episodes. The rest are ``PolicyGradientAlgorithm``'s.

    :param n_steps: Each env starts episodes until it has made this many steps, then finishes the one it is in.
        By default 512 steps are shared among the envs.
    :param n_episodes: In place of ``n_steps``: exactly this many episodes for each env and update.
    :param normalize_advantage: True standardises against earlier batches, which adds no bias. ``"batch"`` uses the
        batch itself, as tutorials do; ``"group"`` divides by each group's spread, as GRPO does. Both are biased.
    :param discount_gradient: Weight step t by gamma^t, as Sutton and Barto do.
    :param reward_hook: Given each finished ``Episode``, returns the rewards to learn from.
    :param episode_step_limit: An episode that has not ended after this many steps is an error.
    :param buffer_memory_limit: A batch that needs more bytes than this is an error.
    """

    rollout_buffer: MonteCarloRolloutBuffer  # type: ignore[assignment]
    reward_to_go = True

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: Any,
        learning_rate: float | Schedule | None = None,
        *,
        n_steps: int | None = None,
        n_episodes: int | None = None,
        gamma: float = 0.99,
        normalize_advantage: bool | str = True,
        discount_gradient: bool = False,
        max_grad_norm: float | None = 0.15,
        reward_hook: RewardHook | None = None,
        episode_step_limit: int = 100_000,
        buffer_memory_limit: int = 2**32,
        rollout_buffer_class: type[MonteCarloRolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.n_steps = n_steps
        self.n_episodes = n_episodes
        self.gamma = gamma
        self.normalize_advantage = normalize_advantage
        self.discount_gradient = discount_gradient
        self.reward_hook = reward_hook
        self.episode_step_limit = episode_step_limit
        self.buffer_memory_limit = buffer_memory_limit
        self.rollout_buffer_class = rollout_buffer_class  # type: ignore[assignment]
        self.rollout_buffer_kwargs = rollout_buffer_kwargs or {}
        super().__init__(policy, env, learning_rate, max_grad_norm=max_grad_norm, **kwargs)

    @property  # type: ignore[override]
    def n_steps(self) -> int | None:
        """None with a fixed episode count. The default is derived afresh, as a model may be loaded into more envs."""
        if self._given_n_steps is not None or self._counts_episodes():
            return self._given_n_steps
        return -(-DEFAULT_BATCH_STEPS // (self.n_envs * self._ranks.count))

    @n_steps.setter
    def n_steps(self, value: int | None) -> None:
        vars(self)["n_steps"] = value

    @property
    def _given_n_steps(self) -> int | None:
        return vars(self)["n_steps"]

    def _counts_episodes(self) -> bool:
        return self.n_episodes is not None

    def train(self) -> None:
        """theta += alpha sum_t gamma^t (G_t - b_t) grad ln pi(A_t | S_t), over a constant divisor."""
        batch, baseline, step_rule = self.rollout_buffer.get(), self._baseline(), self._step_rule()
        self._set_learning_rates()
        with self._all_or_nothing():
            returns = self._compute_returns(batch, baseline)
            advantages, fit = self._advantages(batch, baseline)
            report = step_rule.apply(batch, *self._score_weights(advantages, batch))
            # Only now may the baseline and the statistics see the actions that they judged.
            baseline.fit(batch, returns)
            self._learner.update_input_statistics(batch.in_chunks(step_rule.view.recurrent), self._ranks)
        self._n_updates += 1
        self._log_batch(batch, baseline, report | fit)

    def _compute_returns(self, batch: Batch, baseline: Baseline) -> np.ndarray:
        batch.returns = self._returns(batch, self._tails(batch, baseline))
        if batch.greedy is not None:
            batch.greedy.returns = self._returns(batch.greedy, None)
        return batch.returns

    def _returns(self, batch: Batch, tails: np.ndarray | None) -> np.ndarray:
        refuse_non_finite("reward", batch.rewards)  # a callback may have edited them
        returns = discounted_returns(batch.rewards, batch.episode_lengths, self.gamma, tails)
        return returns if self.reward_to_go else batch.per_step(returns[batch.first_steps])

    def _advantages(self, batch: Batch, baseline: Baseline) -> tuple[np.ndarray, dict[str, float]]:
        """G_t - b_t, and how well the baseline fits."""
        values = np.asarray(baseline.predict(batch), dtype=np.float64)
        if values.shape != batch.returns.shape or not all_finite(values):
            flaw = f"shape {values.shape}" if all_finite(values) else "a NaN or infinity, which would make the gradient NaN"
            raise ValueError(f"The baseline must give {len(batch)} finite values, one per step. It gave {flaw}.")
        return batch.returns - values, fit_report(values, batch.returns) if self._has_critic else {}

    def _score_weights(self, advantages: np.ndarray, batch: Batch) -> tuple[np.ndarray, np.ndarray | None]:
        """Each step's weight on its score, and on its entropy."""
        advantages = self._normalizer()(advantages, batch)
        # G_0 already discounts every reward from the start, so it never takes gamma^t as well.
        discounts = self.gamma**batch.timesteps if self.discount_gradient and self.reward_to_go else np.ones(len(batch))
        # A mean over the steps or episodes actually collected would be biased: the policy decides how many there are.
        shares = discounts / batch.nominal_size
        return (advantages.T * shares).T, self.ent_coef * shares if self.ent_coef else None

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
        interaction = self._interaction(env, callback, self.sde_sample_freq)
        rounds = self._rounds(n_steps)
        for quota in rounds:
            if self._needs_reset or quota.seed is not None:
                interaction.reset(quota.seed)
            self._needs_reset = True
            between_episodes = play_round(interaction, buffer, quota, self.episode_step_limit, self.reward_hook)
            if between_episodes is None:
                return False
            self._needs_reset = not between_episodes
        per_env = sum(min(quota.n_steps, quota.n_episodes) for quota in rounds if not quota.greedy)
        buffer.finish(env.num_envs * int(per_env), rounds[0].seed is not None, self.reward_hook)
        self._dropped_fraction = 1 - buffer.size() / (self.num_timesteps - before)
        callback.on_rollout_end()
        return True

    def estimate_gradient(self, fit_baseline: bool = False) -> dict[str, np.ndarray]:
        """Play one batch and return the gradient that ``train`` would be given, by the name of each policy weight.

        The policy does not move. The steps are played in the model's env, and are not counted in ``num_timesteps``.

        :param fit_baseline: Afterwards let the baseline and the advantage statistics learn from the batch.
        """
        env = self._required_env()
        callback, kept = self._init_callback(None), (self.num_timesteps, self.ep_info_buffer, self.ep_success_buffer)
        self.ep_info_buffer, self.ep_success_buffer = deque(maxlen=0), deque(maxlen=0)
        self._needs_reset |= self._last_obs is None
        try:
            self.collect_rollouts(env, callback, self.rollout_buffer, self.n_steps)
        finally:
            self.num_timesteps, self.ep_info_buffer, self.ep_success_buffer = kept
        batch, baseline, view = self.rollout_buffer.get(), self._baseline(), self._learner.view
        with self._all_or_nothing(keep=fit_baseline):
            returns = self._compute_returns(batch, baseline)
            advantages, _ = self._advantages(batch, baseline)
            gradient = self._ranks.mean(policy_gradient(view, batch, *self._score_weights(advantages, batch)).gradient)
            if fit_baseline:
                baseline.fit(batch, returns)
        pieces = dict(zip(view.actor.parameters, views_of(th.from_numpy(gradient), view.actor.parameters), strict=True))
        return {name: pieces[parameter].numpy() for name, parameter in self.policy.named_parameters() if parameter in pieces}

    # The parts that the loop and train() are given. They keep no state, so a callback may change an argument at any time.

    def _rounds(self, n_steps: int | None) -> list[Round]:
        if self.n_episodes is not None:
            return [Round(n_episodes=self.n_episodes)]
        assert n_steps is not None
        return [Round(n_steps=n_steps)]

    def _baseline(self) -> Baseline:
        raise NotImplementedError

    def _critic(self, kind: type[ValueBaseline], n_epochs: int) -> ValueBaseline:
        learner = self._learner
        assert learner.critic is not None
        return kind(
            learner.view,
            learner.critic,
            n_epochs,
            self.max_grad_norm,
            standardise=bool(self.normalize_advantage),
            auto_rate=self.critic_learning_rate == "auto",
            statistics=self.running_statistics,
            ranks=self._ranks,
        )

    def _tails(self, batch: Batch, baseline: Baseline) -> np.ndarray | None:
        return None

    def _normalizer(self) -> Normalizer:
        if self.normalize_advantage == "batch":
            return BatchNormalizer(self._ranks)
        if self.normalize_advantage == "group":
            return GroupNormalizer()
        if self.normalize_advantage:
            return RunningNormalizer(self.running_statistics, self._ranks, centre=not self._has_critic)
        return Normalizer()

    def _step_rule(self) -> GradientStep:
        learner = self._learner
        return GradientStep(learner.view, learner.actor, self.max_grad_norm, self._ranks)

    def _log_batch(self, batch: Batch, baseline: Baseline, report: dict[str, float]) -> None:
        report["episodes_per_update"] = len(batch.episode_lengths)
        report["dropped_fraction"] = self._dropped_fraction
        if isinstance(baseline, ValueBaseline):
            report["critic_grad_norm"] = baseline.grad_norm
        self._log_update(report)

    # Setting up

    def _has_foreign_buffer(self) -> bool:
        kind: Any = self.rollout_buffer_class
        return kind is not None and not (isinstance(kind, type) and issubclass(kind, MonteCarloRolloutBuffer))

    def _arguments_to_delete(self, unknown: list[str]) -> list[str]:
        return unknown + ["rollout_buffer_class"] * self._has_foreign_buffer()

    def _has_groups(self) -> bool:
        return False

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check.require_count(self, "n_steps", "n_episodes", optional=True)
        check.require_positive(self, "episode_step_limit", "buffer_memory_limit")
        check.require_fraction(self, "gamma")
        check.require_flag(self, "discount_gradient")
        check.require(
            self, "normalize_advantage", self.normalize_advantage in NORMALIZATIONS, "True, False, 'batch' or 'group'"
        )
        check.require(self, "reward_hook", self.reward_hook is None or callable(self.reward_hook), "a function of an Episode")
        check.require(self, "rollout_buffer_class", not self._has_foreign_buffer(), "a subclass of MonteCarloRolloutBuffer")
        check.refuse_if(
            self._given_n_steps and self.n_episodes, "n_episodes replaces n_steps, and both were given. Delete one."
        )
        check.refuse_if(
            self.normalize_advantage == "group" and not self._has_groups(),
            "normalize_advantage='group' needs groups of two or more episodes. "
            "Use BaselineREINFORCE with baseline='leave_one_out', or with group_size.",
        )

    def _default_learning_rates(self) -> tuple[float | None, float]:
        # Each env plays at least one episode, so more envs mean larger batches, which bear longer steps.
        growth = min((self.n_envs * self._ranks.count) ** 0.5, MAX_RATE_GROWTH)
        return LEARNING_RATE * growth, CRITIC_LEARNING_RATE * growth

    def _setup_model(self) -> None:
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
