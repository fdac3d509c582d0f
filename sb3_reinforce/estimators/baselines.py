"""What is subtracted from the return. The learned baselines are in ``critic``."""

from abc import ABC, abstractmethod

import numpy as np

from sb3_reinforce.estimators.batch import Batch
from sb3_reinforce.policies.network import take


class Baseline(ABC):
    """A guess at each step's return, subtracted from it to lower the variance.

    The gradient stays unbiased as long as the guess for a step does not depend on that step's action, or on anything
    that followed it in the episode. So ``predict`` is called first, and ``fit`` only after the policy has moved.
    """

    @abstractmethod
    def predict(self, batch: Batch) -> np.ndarray:
        """One value for each step: shape ``(len(batch),)``."""

    def fit(self, batch: Batch, returns: np.ndarray) -> None:  # noqa: B027
        """Learn from the batch, for the sake of later ones."""


class ConstantBaseline(Baseline):
    def __init__(self, value: float) -> None:
        self.value = value

    def predict(self, batch: Batch) -> np.ndarray:
        return np.full(len(batch), self.value, dtype=np.float64)


def starts_agree(batch: Batch) -> bool:
    """Whether each group's episodes, the greedy one included, began with the same observation."""
    parts = [batch] if batch.greedy is None else [batch, batch.greedy]
    _, leaders, groups = np.unique(np.concatenate([part.groups for part in parts]), return_index=True, return_inverse=True)
    starts = take(batch.storage.observations, np.concatenate([part.rows[part.first_steps] for part in parts]))
    return all(np.array_equal(x, x[leaders[groups]]) for x in (starts.values() if isinstance(starts, dict) else [starts]))


def _group_totals(source: Batch, batch: Batch, reward_to_go: bool) -> np.ndarray:
    """For each step of ``batch``, the sum of G_t over the episodes of its group in ``source``; 0 for one that ended."""
    if not reward_to_go:
        return batch.per_step(np.bincount(source.groups, source.returns[source.first_steps])[batch.groups])
    longest = np.zeros(batch.groups.max() + 1, dtype=np.int64)
    for episodes in (source, batch):
        np.maximum.at(longest, episodes.groups, episodes.episode_lengths)
    offsets = longest.cumsum() - longest

    def cells(episodes: Batch) -> np.ndarray:
        return episodes.per_step(offsets[episodes.groups]) + episodes.timesteps

    return np.bincount(cells(source), source.returns, minlength=longest.sum())[cells(batch)]


class LeaveOneOutBaseline(Baseline):
    """The mean G_t of the group's other episodes."""

    def __init__(self, reward_to_go: bool) -> None:
        self.reward_to_go = reward_to_go

    def predict(self, batch: Batch) -> np.ndarray:
        peers = batch.per_step(np.bincount(batch.groups)[batch.groups] - 1)
        return (_group_totals(batch, batch, self.reward_to_go) - batch.returns) / peers


class GreedyBaseline(Baseline):
    """G_t of the greedy policy's episode from the same start."""

    def __init__(self, reward_to_go: bool) -> None:
        self.reward_to_go = reward_to_go

    def predict(self, batch: Batch) -> np.ndarray:
        assert batch.greedy is not None
        return _group_totals(batch.greedy, batch, self.reward_to_go)
