"""The whole-episode collection loop."""

import warnings
from typing import Any

import numpy as np

from sb3_reinforce.rollouts.buffer import NEVER_ENDS, MonteCarloRolloutBuffer, RewardHook
from sb3_reinforce.rollouts.interaction import Interaction
from sb3_reinforce.rollouts.plan import Plan, Round


def play_rounds(
    interaction: Interaction,
    buffer: MonteCarloRolloutBuffer,
    plan: Plan,
    needs_reset: bool,
    step_limit: int,
    reward_hook: RewardHook | None,
) -> bool | None:
    """Fill the buffer with one batch. Returns whether every env was left between episodes; None if the callback said stop."""
    starts: dict[int, Any] = {}
    for quota in plan.rounds(interaction.rng):
        if needs_reset or quota.seed is not None:
            interaction.reset(quota.seed)
        if quota.seed is not None:
            start = interaction.raw_observations()
            if not _same(starts.setdefault(quota.group, start), start):
                warnings.warn(
                    "Episodes of one group began with different observations, so the baseline removes less variance than it "
                    "could. Make the env's reset() call super().reset(seed=seed) and draw from self.np_random.",
                    stacklevel=2,
                )
        between_episodes = _play_round(interaction, buffer, quota, step_limit, reward_hook)
        if between_episodes is None:
            return None
    buffer.finish(plan.nominal_size, plan.shares_starts, reward_hook)
    return between_episodes


def _same(first: Any, second: Any) -> bool:
    return all(_same(first[key], second[key]) for key in first) if isinstance(first, dict) else np.array_equal(first, second)


def _play_round(
    interaction: Interaction, buffer: MonteCarloRolloutBuffer, quota: Round, step_limit: int, reward_hook: RewardHook | None
) -> bool | None:
    """Returns whether every env was left between episodes, or None if the callback stopped the round.

    Whether an episode counts is settled before its first step. An env that has met its quota must keep stepping with
    the others, and those steps are dropped: keeping the episodes that happen to finish would favour short ones.
    """
    n_envs = buffer.n_envs
    active, n_active = np.ones(n_envs, dtype=bool), n_envs
    episodes = [0] * n_envs
    #: The steps in each env's finished episodes, and those that it spent resetting.
    made, rested = [0] * n_envs, np.zeros(n_envs, dtype=np.int64)
    deadline = step_limit
    add, count_nonzero = buffer.add, np.count_nonzero
    for clock, (observations, actions, masks, rewards, dones, infos, idle) in enumerate(
        interaction.transitions(quota.greedy), 1
    ):
        if idle is None:
            add(observations, actions, masks, rewards, dones, active)
        else:
            add(observations, actions, masks, rewards, dones, active & ~idle)
            rested += idle
        if count_nonzero(dones) and (ended := (dones & active).nonzero()[0].tolist()):
            last_infos = [infos[env] for env in ended]
            buffer.end_episodes(last_infos, quota.group, quota.greedy, keep_infos=reward_hook is not None)
            if not quota.greedy:
                interaction.record_episodes(last_infos)
            active = active.copy()
            for env in ended:
                episodes[env] += 1
                made[env] = clock - rested.item(env)
                if made[env] >= quota.n_steps or episodes[env] >= quota.n_episodes:
                    active[env] = False
                    n_active -= 1
            if not n_active:
                return bool(dones.all())
        if clock >= deadline:
            longest = int((clock - rested - made)[active].max())
            deadline = clock + step_limit - longest
            if longest >= step_limit:
                buffer.pack()  # a NaN would be the likelier cause
                raise ValueError(
                    f"An episode has not ended after episode_step_limit={step_limit:,} steps. {NEVER_ENDS} "
                    "If episodes really are this long, raise episode_step_limit."
                )
    return None
