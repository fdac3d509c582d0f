"""What the episodes that a batch leaves unfinished take into the next."""

from typing import NamedTuple

import numpy as np

from sb3_reinforce.estimators.batch import Batch
from sb3_reinforce.policies.methods import PolicyMethods


class Cut(NamedTuple):
    """For each env."""

    #: The steps that its episode has made.
    timesteps: np.ndarray
    #: What an LSTM remembers of them.
    memories: np.ndarray | None = None

    @staticmethod
    def between_episodes(n_envs: int) -> Cut:
        return Cut(np.zeros(n_envs, dtype=np.int64))

    @staticmethod
    def after(batch: Batch, methods: PolicyMethods, n_envs: int) -> Cut:
        """Call it before the weights move: an LSTM goes on with the memory that it acted with."""
        timesteps, memories = np.zeros(n_envs, dtype=np.int64), None
        timesteps[batch.episode_envs[batch.unfinished]] = batch.steps_so_far[batch.unfinished]
        for length in np.unique(batch.episode_lengths[batch.unfinished]) if methods.recurrent else ():
            alike = batch.unfinished & (batch.episode_lengths == length)
            found = methods.memories_after(batch.steps(batch.per_step(alike).nonzero()[0]))
            memories = np.zeros((n_envs, *found.shape[1:]), np.float32) if memories is None else memories
            memories[batch.episode_envs[alike]] = found
        return Cut(timesteps, memories)
