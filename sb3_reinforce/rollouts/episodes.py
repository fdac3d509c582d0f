"""The one loop that collects a batch, of whole episodes or of a fixed length."""

import warnings
from typing import Any

import numpy as np
from gymnasium.wrappers import NormalizeObservation

from sb3_reinforce.rollouts.buffer import NEVER_ENDS, MonteCarloRolloutBuffer, RewardHook
from sb3_reinforce.rollouts.interaction import Interaction
from sb3_reinforce.rollouts.plan import Plan, Round

#: A callback may reset the env in this many batches in a row before that is an error.
MAX_DISTURBANCES = 3


def play_batch(
    interaction: Interaction,
    buffer: MonteCarloRolloutBuffer,
    plan: Plan,
    needs_reset: bool,
    step_limit: int,
    reward_hook: RewardHook | None,
) -> bool | None:
    """Fill the buffer with one batch. Returns whether the envs can play on without a reset; None if told to stop."""
    for _ in range(MAX_DISTURBANCES):
        buffer.reset()
        starts: dict[int, Any] = {}
        finished: list[dict[str, Any]] = []
        for quota in plan.rounds(interaction.rng):
            if needs_reset or quota.seed is not None:
                interaction.reset(quota.seed)
            if quota.seed is not None:
                _check_start(interaction, starts, quota.group, plan)
            in_order = _play_round(interaction, buffer, quota, step_limit, reward_hook, finished)
            if in_order is None:
                break
        else:
            buffer.finish(plan.nominal_size, plan.shares_starts, reward_hook, interaction.cut, interaction.model._last_obs)
            # They ended in order of length, and the log keeps only the last hundred.
            interaction.record_episodes([finished[index] for index in np.random.default_rng(0).permutation(len(finished))])
            return in_order
        if not interaction.disturbed:
            return None
        needs_reset = True  # all of the batch is played again: keeping the episodes that had ended would favour short ones
    raise ValueError(
        "A callback keeps resetting the training env before a batch of episodes can end. "
        "Give EvalCallback an env of its own, not model.get_env()."
    )


def _check_start(interaction: Interaction, starts: dict[int, Any], group: int, plan: Plan) -> None:
    start = interaction.raw_observations()
    if _same(starts.setdefault(group, start), start) or any(interaction.env.env_is_wrapped(NormalizeObservation)):
        return
    cause = "Episodes of one group began with different observations"
    cure = "Make the env's reset() start afresh, call super().reset(seed=seed) and draw from self.np_random"
    if (plan.group_size or 1) > 1:
        raise ValueError(f"{cause}, so each may depend on the one before, which would bias it. {cure}; or delete group_size.")
    warnings.warn(f"{cause}, so the baseline removes less variance than it could. {cure}.", stacklevel=2)


def _same(first: Any, second: Any) -> bool:
    return all(_same(first[key], second[key]) for key in first) if isinstance(first, dict) else np.array_equal(first, second)


def _play_round(
    interaction: Interaction,
    buffer: MonteCarloRolloutBuffer,
    quota: Round,
    step_limit: int,
    reward_hook: RewardHook | None,
    finished: list[dict[str, Any]],
) -> bool | None:
    """Returns whether the envs can play on without a reset, or None if the callback stopped the round.

    Whether an episode counts is settled before its first step: keeping those that happen to finish would favour short
    ones. So an env that has met its quota waits for the others, and any steps that it must make meanwhile are dropped.

    :param finished: With several envs, the last infos of the episodes that count are left here for the log.
    """
    n_envs = buffer.n_envs
    n_begun = n_active = int(min(n_envs, quota.allowance))
    # An env that could not be reset must first finish an episode that does not count.
    late = ~interaction.model._last_episode_starts & (np.arange(n_envs) < n_active) & (quota.cut == np.inf)
    active, any_late = ~late & (np.arange(n_envs) < n_active), bool(late.any())
    episodes = [0] * n_envs
    #: The steps in each env's finished episodes, and those that it spent resetting.
    made, rested = [0] * n_envs, np.zeros(n_envs, dtype=np.int64)
    deadline = step_limit if quota.cut == np.inf else np.inf
    add = buffer.add
    transitions = interaction.transitions(quota.greedy)
    if n_active < n_envs:
        interaction.wait(list(range(n_active, n_envs)))
    for clock, (observations, actions, masks, rewards, dones, infos, idle) in enumerate(transitions, 1):
        if idle is None:
            add(observations, actions, masks, rewards, dones, active)
        else:
            add(observations, actions, masks, rewards, dones, active & ~idle)
            rested += idle
        # Searching the bytes is several times quicker than dones.any().
        if True in dones.tobytes() and (ended := (dones & active).nonzero()[0].tolist()):
            last_infos = [infos[env] for env in ended]
            buffer.end_episodes(last_infos, quota.group, quota.greedy, keep_infos=reward_hook is not None)
            if not quota.greedy:
                (interaction.record_episodes if n_envs == 1 else finished.extend)(last_infos)
            active = active.copy()
            for env in ended:
                episodes[env] += 1
                made[env] = clock - rested.item(env)
                if made[env] >= quota.n_steps or episodes[env] >= quota.n_episodes or n_begun >= quota.allowance:
                    active[env] = False
                    n_active -= 1
                else:
                    n_begun += 1
            if not n_active:
                stood_still = not interaction.stepper.steps_waiting_envs
                return stood_still or bool(dones.all()) or not interaction.may_reset_early
            if done_playing := [env for env in ended if not active[env]]:
                interaction.wait(done_playing)
        if any_late and (arrived := late & dones).any():
            active, late = active | arrived, late & ~dones
            rested[arrived] = clock
        if clock >= quota.cut and rested.min() < clock:  # resets alone make no batch
            return True
        if clock >= deadline:
            longest = int((clock - rested - made)[active | late].max())
            deadline = clock + step_limit - longest
            if longest >= step_limit:
                buffer.pack()  # a NaN would be the likelier cause
                raise ValueError(
                    f"An episode has not ended after episode_step_limit={step_limit:,} steps. {NEVER_ENDS} "
                    "If episodes really are this long, raise episode_step_limit."
                )
    return None
