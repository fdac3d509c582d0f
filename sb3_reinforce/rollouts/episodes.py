"""The whole-episode collection loop."""

import math
from dataclasses import dataclass

import numpy as np

from sb3_reinforce.rollouts.buffer import NEVER_ENDS, MonteCarloRolloutBuffer, RewardHook
from sb3_reinforce.rollouts.interaction import Interaction


@dataclass(frozen=True)
class Round:
    """Each env starts episodes until it has met either quota, and always finishes the one it is in."""

    n_steps: float = math.inf
    n_episodes: float = math.inf
    #: If given, the envs are first reset with this seed.
    seed: int | None = None
    group: int = 0
    greedy: bool = False


def group_rounds(n_groups: int, group_size: int, greedy: bool, rng: np.random.Generator) -> list[Round]:
    """Auto-reset takes no seed, so episodes that share a start are rounds of one episode after the same seeded reset."""
    return [
        Round(n_episodes=1, seed=seed, group=group, greedy=member == group_size)
        for group, seed in enumerate(rng.integers(2**31 - 2**20, size=n_groups).tolist())
        for member in range(group_size + greedy)
    ]


def play_round(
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
