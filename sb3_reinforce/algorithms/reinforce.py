"""REINFORCE (Sutton and Barto, section 13.3): the update that every Monte-Carlo class makes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Literal, override

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule

from sb3_reinforce.algorithms import arguments as check
from sb3_reinforce.algorithms.monte_carlo import MonteCarloAlgorithm
from sb3_reinforce.algorithms.settings import BATCH_STEPS, MAX_KL, kl_share, sigma_bonus
from sb3_reinforce.estimators.batch import Batch, Samples
from sb3_reinforce.estimators.critic import fit_report
from sb3_reinforce.estimators.gradients import pieces_of, stored_gradient
from sb3_reinforce.estimators.returns import discounted_returns
from sb3_reinforce.estimators.step_rules import NaturalStep, OptimizerSteps, StepRule
from sb3_reinforce.estimators.weights import Weights
from sb3_reinforce.networks import Learner
from sb3_reinforce.policies.catalogue import is_recurrent
from sb3_reinforce.rollouts.buffer import MonteCarloRolloutBuffer, RewardHook
from sb3_reinforce.spaces.steps import Steps


@check.documented
class REINFORCE(MonteCarloAlgorithm):
    """The Monte-Carlo policy gradient, with no critic: theta += alpha sum_t gamma^t G_t grad ln pi(A_t | S_t).

    To change the update, override ``policy_loss`` or one of the steps of ``train``.

    :param n_steps: Each env starts episodes until it has made this many steps. By default the envs share 512,
        or 2,048 with the natural gradient.
    :param n_episodes: In place of ``n_steps``: exactly this many episodes for each env and update.
    :param normalize_advantage: True standardises against earlier batches. ``"batch"`` and ``"group"`` add bias.
    :param reward_to_go: False judges every step by the whole episode's return, G_0.
    :param stepwise: After a batch, update once for each step, in order, as the book's pseudocode does.
    :param natural_gradient: Precondition by the Fisher matrix and step to a fixed KL, in place of a learning rate.
    :param target_kl: The mean KL divergence of a natural step, as a number or a schedule.
    :param cg_max_steps: The conjugate-gradient iterations of a natural step.
    :param cg_damping: What a natural step adds to the Fisher matrix's diagonal.
    :param max_grad_norm: Actor and critic are clipped to this separately. None turns clipping off.
    :param max_kl: A step is shortened until its mean KL divergence is at most this. ``"auto"`` is 0.002, or more with
        several envs, and is off if clipping is.
    :param reward_hook: Given each finished ``Episode``, returns the rewards to learn from.
    :param episode_step_limit: An episode that has not ended after this many steps is an error.
    :param buffer_memory_limit: A batch that needs more bytes than this is an error.
    :param rollout_buffer_class: A subclass of ``MonteCarloRolloutBuffer``.
    :param rollout_buffer_kwargs: That subclass's own arguments.
    :param sde_sample_freq: Draw gSDE's noise anew every so many steps; -1 for each episode. A batch starts with new noise.
    """

    algorithm: ClassVar[str] = "REINFORCE"

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: Any,
        learning_rate: float | Schedule | None = None,
        *,
        n_steps: int | None = None,
        n_episodes: int | None = None,
        gamma: float = 0.99,
        normalize_advantage: bool | Literal["batch", "group"] = True,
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
        self.discount_gradient, self.reward_to_go, self.stepwise = discount_gradient, reward_to_go, stepwise
        self.natural_gradient, self.target_kl = natural_gradient, target_kl
        self.cg_max_steps, self.cg_damping, self.max_kl = cg_max_steps, cg_damping, max_kl
        if to_delete := [*unknown, *check.foreign_buffer(rollout_buffer_class)]:
            # PPO has a target_kl too, and one message must list all that its script has to lose.
            check.refuse_arguments(type(self), to_delete + self._idle_natural_arguments())
        # Checked here and not on loading, where RL Zoo always passes a learning rate.
        check.refuse_if(
            natural_gradient and learning_rate is not None,
            "With natural_gradient=True, target_kl sizes the step. Delete learning_rate.",
        )
        super().__init__(**check.taken_by(MonteCarloAlgorithm, locals()))

    @override
    def train(self) -> None:
        """One update, from the batch in ``rollout_buffer``. An error inside it undoes all of it."""
        with self._one_update():
            batch = self.rollout_buffer.get()
            batch.returns = self.compute_returns(batch)
            batch.advantages = self.compute_advantages(batch)
            self.update_policy(batch)
            self.update_baseline(batch)  # only now may it see the actions that it judged

    def compute_returns(self, batch: Batch) -> np.ndarray:
        """G_t = R_{t+1} + gamma G_{t+1} for each step; G_0 for all of an episode's steps if ``reward_to_go`` is False."""
        returns = discounted_returns(batch.rewards, batch.episode_lengths, self.gamma)
        return returns if self.reward_to_go else batch.per_step(returns[batch.first_steps])

    def compute_advantages(self, batch: Batch) -> np.ndarray:
        """What each step's action is judged by, in the rewards' units. Without a baseline, that is its return."""
        return batch.returns.copy()

    def policy_loss(self, data: Samples) -> th.Tensor:
        """The loss of one chunk of the batch: a **sum** over its rows, which ``update_policy`` divides by a constant."""
        log_prob, entropy = self.log_prob_and_entropy(data)
        bonus = self.ent_coef * entropy if self.ent_coef else 0.0
        return -(data.advantages * log_prob + bonus).sum()

    def log_prob_and_entropy(self, data: Samples) -> tuple[th.Tensor, th.Tensor]:
        """ln pi(A_t | S_t) and the entropy of pi(. | S_t) for each row, with any masks and memory."""
        return self._learner.methods.log_prob_and_entropy(data)  # type: ignore[arg-type]

    def update_policy(self, batch: Batch) -> None:
        """Standardise ``batch.advantages``, differentiate ``policy_loss``, and take one step. It may be called repeatedly."""
        learner, rule = self._learner, self._step_rule()
        advantages = self._standardised_advantages(batch)
        sample = batch.sample(rule.n_rows, learner.methods.recurrent)
        divergence = learner.divergence(sample, self._run.ranks)
        self._run.report["entropy_loss"] = -divergence.entropy()
        if self._settings.is_strong and self._cut is not None and learner.methods.stock and not learner.methods.recurrent:
            divergence += learner.divergence(self._run.earlier_states.exchange(batch, self._run.rng), self._run.ranks)
        loss, gradient, weights = self._gradient(batch, advantages, batch.chunks(learner.methods.recurrent))
        weights.units = learner.scaling.units(weights.parameters, self.running_statistics.inputs)
        if self.stepwise:  # each at the theta that the step before it left
            gradients: Any = (self._gradient(batch, advantages, [rows], weights)[1] for rows in batch.in_time_order())
        else:
            gradients = [self._with_pull(gradient, batch, sample)]
        with self._narrowing_sigma(gradient, advantages, batch):
            self._run.report |= rule(weights, gradients, divergence) | {"policy_loss": loss}

    def update_baseline(self, batch: Batch) -> None:
        """Let the baseline learn from ``batch.returns``. That of ``REINFORCE`` is the constant 0."""
        if hasattr(batch, "values"):
            self._run.report |= fit_report(batch.values, batch.returns)
        self._baseline.fit(batch, batch.returns)

    def estimate_gradient(self, fit_baseline: bool = False) -> dict[str, np.ndarray]:
        """Play one batch and return the uphill gradient that ``update_policy`` would follow, by the name of each weight.

        It leaves out the pull on means beyond a bound, and what holds sigma up. The policy does not move.
        The steps are played in the model's env, and are not counted in ``num_timesteps``.

        :param fit_baseline: Afterwards let the baseline and the advantage statistics learn from the batch.
        """
        batch, learner = self._uncounted_batch(), self._learner
        with self._all_or_nothing(keep=fit_baseline):
            self._prepare(batch, may_convert=False)
            batch.returns = self.compute_returns(batch)
            batch.advantages = self.compute_advantages(batch)
            chunks, weights = batch.chunks(learner.methods.recurrent), learner.actor_weights
            _, gradient, _ = self._gradient(batch, self._standardised_advantages(batch), chunks, weights)
            pieces = dict(zip(weights.parameters, pieces_of(gradient, weights.parameters), strict=True))
            if fit_baseline:
                self.update_baseline(batch)
                self._normalizer().update(self._errors(batch), batch)
        named = learner.methods.policy.named_parameters()
        return {name: pieces[parameter].cpu().numpy() for name, parameter in named if parameter in pieces}

    def _standardised_advantages(self, batch: Batch) -> np.ndarray:
        check.refuse_if(
            batch.advantages.ndim > 1 and self.q_net is None,  # it would broadcast against ln pi, and the sum would hide that
            f"compute_advantages must give one value for each step, not shape {batch.advantages.shape}. Add .ravel().",
        )
        advantages = self._normalizer()(batch.advantages, batch)
        # G_0 already discounts every reward from the start, so it never takes gamma^t as well.
        if self.discount_gradient and self.reward_to_go:
            return (advantages.T * self.gamma**batch.timesteps).T
        return advantages

    def _gradient(
        self, batch: Batch, advantages: np.ndarray, chunks: list[Any], weights: Weights | None = None
    ) -> tuple[float, np.ndarray, Weights]:
        """The loss of these rows, its uphill gradient, and the weights that it is for: by default, all that it reaches."""
        learner, ranks = self._learner, self._run.ranks
        if learner.is_quick and self._has_stock_loss():
            parts = ((batch.steps(rows), advantages[rows]) for rows in chunks)
            (loss, gradient), weights = learner.stock_gradient(parts, self.ent_coef), learner.actor_weights
        else:
            samples = (learner.samples(batch.steps(rows), advantages[rows], batch.returns[rows]) for rows in chunks)
            loss = learner.backpropagate(self.policy_loss, samples)
            only_actor = self.natural_gradient or self._has_stock_loss()
            weights = weights or (learner.actor_weights if only_actor else learner.weights_with_gradient(ranks))
            gradient = -stored_gradient(weights.parameters)
        # A mean over the steps or episodes actually collected would be biased: the policy decides how many there are.
        gradient /= batch.nominal_size
        return loss / batch.nominal_size, ranks.mean(gradient), weights

    def _with_pull(self, gradient: np.ndarray, batch: Batch, sample: list[Steps]) -> np.ndarray:
        """Adds what draws means that are beyond a bound back to it, and what holds sigma up early in a strong run."""
        learner = self._learner
        if not (self.normalize_advantage and (actions := learner.scaling.actions)):
            return gradient
        pull, total, parameters = actions.pull(), np.zeros_like(gradient), learner.actor.parameters
        of_actor = total[: sum(one.numel() for one in parameters)]
        of_actor += sum(learner.pull_gradient(pull, one) for one in sample) / sum(len(one.actions) for one in sample)
        if self._settings.is_strong and not self.ent_coef:
            of_actor += sigma_bonus(self._n_updates) * actions.widening(parameters)
        return gradient + self._run.ranks.mean(total * (len(batch) / batch.nominal_size))

    @contextmanager
    def _narrowing_sigma(self, gradient: np.ndarray, advantages: np.ndarray, batch: Batch) -> Iterator[None]:
        learner, ranks, fall = self._learner, self._run.ranks, None
        if (actions := learner.scaling.actions) and self._settings.adapts_steps and self._has_stock_loss():
            rate = np.inf if self.natural_gradient else self.policy.optimizer.param_groups[0]["lr"]
            pieces = pieces_of(gradient * (batch.nominal_size * ranks.count), learner.actor.parameters)
            fall = actions.narrowing(dict(zip(learner.actor.parameters, pieces, strict=True)), advantages, rate, ranks)
        yield
        if actions and fall is not None:
            actions.narrow(fall)
            self._run.report["sigma_narrowing"] = fall.max()

    def _has_stock_loss(self) -> bool:
        return check.are_stock(self, STOCK_LOSS)

    @override
    def _prepare(self, batch: Batch, may_convert: bool = True) -> None:
        learner = self._learner
        if learner.looks_up_observations and self._has_stock_loss():  # so a chunk can be longer
            batch.row_width = spaces.flatdim(self.action_space)
        super()._prepare(batch, may_convert)

    # Setting up

    @override
    def _make_learner(self) -> Learner:
        return Learner(self.policy, self.critic_optimizer, self.q_net, per_step=self.stepwise, scaled=bool(self.auto_scale))

    def _step_rule(self) -> StepRule:
        settings, run = self._settings, self._run
        statistics = self.running_statistics if settings.adapts_steps else None
        if not self.natural_gradient:
            max_kl = settings.max_kl
            if max_kl and settings.default_kl:  # with short episodes, more envs only share out the same batch
                max_kl = min(max_kl, MAX_KL * max(1, run.batch_steps / BATCH_STEPS))
            return OptimizerSteps(self.max_grad_norm, max_kl, statistics)
        target_kl = self._rate_now(settings.target_kl or 0.0) * (kl_share(self._n_updates) if settings.is_strong else 1)
        return NaturalStep(settings.fisher_rows, target_kl, settings.cg_max_steps or 0, settings.cg_damping or 0.0, statistics)

    def _idle_natural_arguments(self) -> list[str]:
        return [
            name
            for name in ("target_kl", "cg_max_steps", "cg_damping")
            if getattr(self, name) is not None and not self.natural_gradient
        ]

    @override
    def _check_arguments(self) -> None:
        super()._check_arguments()
        has_max_kl = self.max_kl not in ("auto", None)
        check.refuse_if(self.natural_gradient and has_max_kl, "target_kl sizes a natural step. Delete max_kl.")
        idle = ", ".join(self._idle_natural_arguments())
        check.refuse_if(idle, f"{idle} only applies with natural_gradient=True. Set that, or delete {idle}.")
        if self.stepwise:
            check.refuse_if(self.natural_gradient, "natural_gradient needs a whole batch for each step. Delete stepwise.")
            check.refuse_if(
                is_recurrent(self.policy_class),
                "An LSTM is trained through whole episodes, not single steps. Delete stepwise.",
            )
            check.refuse_if(
                self._run.ranks.count > 1, "stepwise updates cannot be shared among ranks. Delete it, or use one process."
            )


STOCK_LOSS = REINFORCE.policy_loss, REINFORCE.log_prob_and_entropy
