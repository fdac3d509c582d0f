"""What is subtracted from the return. The learned baselines are in ``critic``."""

from abc import ABC, abstractmethod
from typing import Any, override

import numpy as np

from sb3_reinforce.estimators.batch import Batch


class Baseline(ABC):
    """A guess at each step's return, subtracted from it to lower the variance.

    The gradient stays unbiased as long as the guess for a step does not depend on that step's action, or on anything
    that followed it in the episode. So ``predict`` is called first, and ``fit`` only after the policy has moved.
    """

    #: Set this if an episode is judged against the others of its group. A batch then has a fixed number of episodes.
    compares_episodes = False
    #: Set this to have the greedy policy play each group's start too. Its episodes are ``batch.greedy``.
    needs_greedy_episodes = False

    @abstractmethod
    def predict(self, batch: Batch) -> np.ndarray:
        """One value for each step: shape ``(len(batch),)``."""

    def fit(self, batch: Batch, returns: np.ndarray) -> None:  # noqa: B027
        """Learn from the batch, for the sake of later ones."""

    def tail_values(self, batch: Batch) -> np.ndarray:
        """For each episode, the return expected after ``batch.final_observations[episode]``; 0 if it is not in there.

        A baseline that estimates v(s) can define this, and then bootstraps as the critic does.
        """
        raise NotImplementedError

    @property
    def estimates_values(self) -> bool:
        return type(self).tail_values is not Baseline.tail_values

    def check(self, model: Any) -> None:  # noqa: B027
        """Raise a ``ValueError`` if the model's arguments do not suit this baseline."""


def refuse_groups(model: Any) -> None:
    if getattr(model, "group_size", None) is not None:
        raise ValueError(
            f"baseline={model.baseline!r} makes no use of groups. Delete group_size, or use 'leave_one_out' or 'greedy'."
        )


class ConstantBaseline(Baseline):
    def __init__(self, value: float) -> None:
        self.value = value

    @override
    def predict(self, batch: Batch) -> np.ndarray:
        return np.full(len(batch), self.value, dtype=np.float64)

    @override
    def check(self, model: Any) -> None:
        refuse_groups(model)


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

    compares_episodes = True

    def __init__(self, reward_to_go: bool) -> None:
        self.reward_to_go = reward_to_go

    @override
    def predict(self, batch: Batch) -> np.ndarray:
        peers = batch.per_step(np.bincount(batch.groups)[batch.groups] - 1)
        return (_group_totals(batch, batch, self.reward_to_go) - batch.returns) / peers


class GreedyBaseline(Baseline):
    """G_t of the greedy policy's episode from the same start."""

    needs_greedy_episodes = True

    def __init__(self, reward_to_go: bool) -> None:
        self.reward_to_go = reward_to_go

    @override
    def predict(self, batch: Batch) -> np.ndarray:
        assert batch.greedy is not None
        return _group_totals(batch.greedy, batch, self.reward_to_go)
