"""The part of a return that follows from t alone. A baseline may depend on t, and it stays unbiased."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from sb3_reinforce.estimators.batch import Batch
from sb3_reinforce.ranks import Ranks
from sb3_reinforce.scaling.returns import SHORT_DECAY
from sb3_reinforce.scaling.running import RunningMean


@dataclass(frozen=True)
class MeanByTimestep:
    """For want of a critic: the running mean at each t, and the decayed number of episodes behind it."""

    means: np.ndarray = field(default_factory=lambda: np.zeros(0))
    counts: np.ndarray = field(default_factory=lambda: np.zeros(0))

    def joined_by(self, values: np.ndarray, timesteps: np.ndarray, ranks: Ranks) -> Self:
        length = int(ranks.each(timesteps.max()).max()) + 1
        totals, added = ranks.sum(np.array([np.bincount(timesteps, part, length) for part in (values, None)]))
        means, counts = np.zeros((2, max(length, len(self.means))))
        means[: len(self.means)], counts[: len(self.means)] = self.means, SHORT_DECAY * self.counts
        counts[:length] += added
        means[:length] += (totals - added * means[:length]) / counts[:length]
        return type(self)(means, counts)


@dataclass(frozen=True)
class Deadline:
    """Where episodes end after a fixed number of steps, a return holds the usual reward once for each step that is left.

    A critic that cannot see the time would take that for noise, which swamps it if every reward has a large constant in it.
    """

    #: The longest episode's.
    length: int = 0
    #: The median reward, times the share of episodes that end just then.
    pay: RunningMean = field(default_factory=RunningMean)

    def joined_by(self, batch: Batch, ended: np.ndarray, ranks: Ranks) -> Self:
        """:param ended: For each episode, whether nothing is taken to follow it."""
        lengths, ended = ranks.joined(np.stack([batch.steps_so_far, ended], axis=1)[~batch.unfinished]).T
        if not len(lengths):
            return self
        agree = len(lengths) > 1 and not np.ptp(lengths)  # then a longer one was a freak, or of another env
        longest = max(int(lengths.max()), 0 if agree else self.length)
        record = longest != self.length  # the episode that set it is no evidence for it
        n_episodes, n_met = len(lengths) - record, max(int(np.count_nonzero((lengths == longest) & ended)) - record, 0)
        pay = n_met / n_episodes * ranks.mean(np.median(batch.rewards)[None]).item() if n_met else 0.0
        return type(self)(longest, self.pay.joined_by(pay, SHORT_DECAY, n_episodes))

    def trend(self, timesteps: np.ndarray, gamma: float) -> np.ndarray:
        """What to add to the critic's values. Its mean over an episode is 0, so that they stay right on average."""
        if not self.pay.value:
            return np.zeros(len(timesteps))
        steps_left = np.cumsum(float(gamma) ** np.arange(self.length))[::-1]
        return self.pay.value * (steps_left - steps_left.mean()).take(timesteps, mode="clip")
