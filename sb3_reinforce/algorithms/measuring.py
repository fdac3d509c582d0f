"""What the running statistics take from a rollout. The same for every class."""

from typing import Any

import numpy as np

from sb3_reinforce.scaling.returns import mean_square, steady_value
from sb3_reinforce.scaling.scaling import Experience
from sb3_reinforce.spaces.observations import Observations, is_tabular, readable_parts, readings, stack
from sb3_reinforce.spaces.steps import Steps

HOPEFUL_QUANTILE = 0.95


def measure_inputs(model: Any, seen: Experience, may_convert: bool = True) -> bool:
    """Returns whether the policy was new, and has now been converted to the env's units."""
    statistics, scaling = model.running_statistics, model._learner.scaling
    is_new = statistics.is_new and may_convert
    statistics.inputs, converted = scaling.measure(statistics.inputs, seen, model._run.ranks, is_new)
    if is_new:
        statistics.is_new = False
    if is_new and model.auto_scale:
        kept = "The weights were loaded or trained, or already suit the observations, so they are kept as they are."
        model.logger.info("The first layers were converted to the observations' units." if converted else kept)
    return converted


def start_critic(model: Any, rewards: np.ndarray, carried: np.ndarray, sample: Steps, converted: bool) -> float:
    """Set an untrained critic to the one value that fits the first rewards. Returns the mean square of its TD errors.

    :param carried: For each step, the share of the next state's value that counts: gamma, or 0 at an ending.
    """
    learner, ranks = model._learner, model._run.ranks
    rewards, carried = ranks.joined(np.stack([rewards, carried], axis=1)).T
    level = steady_value(rewards, carried)
    square = mean_square(rewards - (1 - carried) * level, rewards)
    if converted and not square:  # every step costs the same, so let states that it has not met look better, and explore
        level, square = 0.0, mean_square(rewards, rewards)
    # Where the level leaves no error, as for an expert that never fails, any other critic would only add noise.
    miss = abs(ranks.mean_of(learner.critic.output(sample)) - level) - abs(level) / 2
    seems_trained = square and miss * np.mean(1 - carried) < square**0.5
    if converted or (model.critic_learning_rate and not seems_trained):
        # Its values steer the policy, so let states that it has not met look good. Among real numbers they never run out.
        if model.gae_lambda < 1 and level and is_tabular(model.observation_space):
            hope = max(np.quantile(rewards - (1 - carried) * level, HOPEFUL_QUANTILE), 0)
            level += steady_value(np.full_like(rewards, hope), carried)
        learner.scaling.level_critic(level)
    return square


def follow_rewards(model: Any, rewards: np.ndarray, pace: float = 1.0) -> None:
    """If they have become much smaller, shrink the critic and the statistics with them."""
    size = model._run.ranks.mean_of(np.square(rewards, dtype=np.float64)) ** 0.5
    if (factor := model.running_statistics.follow_rewards(size, pace)) < 1 and model.critic_learning_rate:
        model._learner.scaling.shrink_critic(factor)


def log_rewards(model: Any, rewards: np.ndarray) -> None:
    """The progress of a task that has no episodes to score."""
    mean = model._run.ranks.mean_of(rewards)
    if (normalizer := model.get_vec_normalize_env()) is not None:
        mean = float(normalizer.unnormalize_reward(mean))
    model.logger.record("rollout/step_rew_mean", mean)


def watch_time_limits(model: Any, seen: Experience, finals: list[Observations]) -> None:
    """:param finals: The last observations of the episodes that a time limit cut."""
    statistics, parts = model.running_statistics, readable_parts(model.observation_space)
    if model.bootstrap_truncated is not None or not parts:
        return
    sample = np.concatenate([readings(steps.observations, [*parts]) for steps in seen.sample])
    last = readings(stack(finals, np.stack), [*parts]) if finals else sample[:0]
    statistics.time_limits = statistics.time_limits.joined_by(*map(model._run.ranks.joined, (sample, last)))
    if (clock := statistics.time_limits.clock) is not None and "clock" not in model._run.said:
        names = [f"observation{f'[{key!r}]' if key else ''}[{index}]" for key, size in parts.items() for index in range(size)]
        model._say_once(
            "clock",
            f"{names[clock]} foretells the time limit, so it is taken for a clock, and the limit for the task's true end. "
            "If the task is only cut short, give the constructor or load() bootstrap_truncated=True; if it ends there, False.",
        )


def bootstraps(model: Any) -> bool:
    """Whether the critic is to stand in for what follows a time limit, where it can."""
    if model.bootstrap_truncated is None:
        return model.running_statistics.time_limits.clock is None
    return model.bootstrap_truncated
