"""Which episodes make a batch, from the model's arguments and from what its baseline needs."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv

from sb3_reinforce.estimators.baselines import Baseline

#: With groups, the default ``n_episodes`` gives at least this many episodes over all envs.
DEFAULT_BATCH_EPISODES = 8
#: Under a budget of episodes, the default batch is small enough to give about this many updates.
UPDATES_PER_EPISODE_BUDGET = 200


@dataclass(frozen=True)
class Round:
    """Each env starts episodes until it has met either quota, and finishes the one it is in unless there is a cut."""

    n_steps: float = math.inf
    n_episodes: float = math.inf
    #: The episodes that may start over all envs.
    allowance: float = math.inf
    #: All envs stop after this many steps, wherever they are.
    cut: float = math.inf
    #: If given, the envs are first reset with this seed.
    seed: int | None = None
    group: int = 0
    greedy: bool = False


@dataclass(frozen=True)
class Plan:
    n_steps: int | None
    n_episodes: int | None
    group_size: int | None
    baseline: Baseline
    n_envs: int
    n_ranks: int
    #: For each env, if neither ``n_steps`` nor ``n_episodes`` is given.
    default_steps: int
    whole_episodes: bool
    #: A budget of episodes over all ranks, and what is left of it.
    total_episodes: float = math.inf
    episodes_left: float = math.inf

    @property
    def shares_starts(self) -> bool:
        return self.group_size is not None or self.baseline.needs_greedy_episodes

    @property
    def episodes_per_env(self) -> int | None:
        """None if the quota is one of steps."""
        if not (self.n_episodes or self.shares_starts or self.baseline.compares_episodes):
            return None
        size = self.group_size or 1
        return self.n_episodes or size * math.ceil(DEFAULT_BATCH_EPISODES / (size * self.n_envs))

    @property
    def episode_multiple(self) -> int:
        """The fewest episodes that a batch can have. Without ``group_size``, a whole batch is one group."""
        one_group = self.baseline.compares_episodes and not self.shares_starts
        return self.n_envs * self.n_ranks * ((self.episodes_per_env if one_group else self.group_size) or 1)

    @property
    def _episodes_this_time(self) -> int:
        return int(min(self.episodes_per_env or 0, self.episodes_left / (self.n_envs * self.n_ranks)))

    @property
    def steps_per_env(self) -> int | None:
        return None if self.episodes_per_env else self.n_steps or self.default_steps

    @property
    def nominal_size(self) -> int:
        return self.n_envs * (self.steps_per_env or self._episodes_this_time)

    def rounds(self, rng: np.random.Generator) -> list[Round]:
        if self.steps_per_env and not self.whole_episodes:
            return [Round(cut=self.steps_per_env)]
        if self.steps_per_env:
            n_envs = self.n_envs * self.n_ranks
            n_episodes = math.inf if self.n_steps else max(1, self.total_episodes / (UPDATES_PER_EPISODE_BUDGET * n_envs))
            return [Round(self.steps_per_env, n_episodes, allowance=np.ceil(self.episodes_left / self.n_ranks))]
        if not self.shares_starts:
            return [Round(n_episodes=self._episodes_this_time)]
        # Auto-reset takes no seed, so episodes that share a start are rounds of one episode after the same seeded reset.
        # The greedy one comes first: it then cannot depend on those that it judges, even if the env ignores the seed.
        size = self.group_size or 1
        members = [True] * self.baseline.needs_greedy_episodes + [False] * size
        seeds = rng.integers(2**31 - 2**20, size=self._episodes_this_time // size).tolist()
        return [
            Round(n_episodes=1, seed=seed, group=group, greedy=greedy)
            for group, seed in enumerate(seeds)
            for greedy in members
        ]

    def check(self, env: Any, normalizes_groups: bool) -> None:
        episodes, has_peers = self.episodes_per_env or 0, self.baseline.compares_episodes or (self.group_size or 1) > 1
        faults = {
            "n_episodes replaces n_steps, and both were given. Delete one.": self.n_steps and self.n_episodes,
            "Group baselines need a fixed episode count: under n_steps an episode's length would decide how many peers "
            "it has, which is biased. Replace n_steps with n_episodes.": self.n_steps and episodes,
            "A group of one episode has no others to be judged against. Raise group_size or n_episodes to 2 or more.": (
                self.baseline.compares_episodes and (self.group_size or self.n_envs * episodes) == 1
            ),
            f"n_episodes={self.n_episodes} must be a multiple of group_size={self.group_size}: each env plays whole groups.": (
                episodes % (self.group_size or 1)
            ),
            "normalize_advantage='group' needs groups of two or more episodes. "
            "Use BaselineREINFORCE with baseline='leave_one_out', or with group_size.": normalizes_groups and not has_peers,
            "EnvPool cannot be reseeded, so episodes cannot share a start. Use 'leave_one_out' without group_size.": (
                self.shares_starts and env is not None and not getattr(env.unwrapped, "seedable", True)
            ),
            "Under EpisodicLifeEnv an env's episodes are the lives of one game and depend on each other, so they cannot be "
            "one another's baseline. Pass wrapper_kwargs=dict(terminal_on_life_loss=False), or use baseline='value'.": (
                (self.shares_starts or (self.baseline.compares_episodes and episodes > 1))
                and env is not None
                and any(env.env_is_wrapped(EpisodicLifeEnv))
            ),
        }
        for message, applies in faults.items():
            if applies:
                raise ValueError(message)
