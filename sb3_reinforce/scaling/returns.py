"""The one scale of returns. Advantages, TD errors and the critic's steps are all measured in it."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from sb3_reinforce.scaling.running import RunningMean

#: The share of each mean that an update leaves standing. Remembering for long keeps a solved task's noise small.
LONG_DECAY, SHORT_DECAY = 0.999, 0.7
#: One update moves the scale as if by at most this factor, so that a lone outlier cannot spoil it.
MAX_JUMP = 4
#: Errors below this share of the returns are float32's rounding.
ROUNDING = 1e-5
#: The rewards may fall by this factor before they count as having changed their scale.
SLACK = 3


@dataclass(frozen=True)
class ReturnScale:
    """The root mean square of the errors with which returns were foreseen."""

    square: RunningMean = field(default_factory=RunningMean)
    #: Of the last few batches alone.
    recent_square: RunningMean = field(default_factory=RunningMean)
    #: The lowest size of the rewards that has been followed.
    reward_size: float = 0.0

    @property
    def unit(self) -> float:
        """0 until there has been an error."""
        return self.square.root

    def joined_by(self, square: float) -> Self:
        """:param square: A batch's, from ``mean_square``. One of 0 says nothing of the scale."""
        if not square:
            return self
        square = min(square, MAX_JUMP**2 * max(self.square.value, self.recent_square.value) or square)
        long, recent = self.square.joined_by(square, LONG_DECAY), self.recent_square.joined_by(square, SHORT_DECAY)
        return replace(self, square=long, recent_square=recent)

    def following(self, reward_size: float, pace: float) -> tuple[Self, float]:
        """When rewards fall to a new low, so must all that was learned of their size. Returns the factor for that, too.

        Larger errors raise the scale by themselves. If the low rose again, sparse rewards would shrink it over and over.

        :param pace: Below 1 for rewards from a brief stretch of time, which may be just one phase of an episode.
        """
        if not (self.reward_size and reward_size):
            return replace(self, reward_size=self.reward_size or reward_size), 1.0
        factor = min(max(SLACK * reward_size / self.reward_size, MAX_JUMP**-pace), 1.0)
        return type(self)(self.square.times(factor**2), self.recent_square.times(factor**2), factor * self.reward_size), factor


def mean_square(errors: np.ndarray, returns: np.ndarray) -> float:
    """0 if the errors are only rounding, which says nothing of the scale."""
    square = float(np.vdot(errors, errors)) / errors.size
    return square if square > ROUNDING**2 * np.vdot(returns, returns) / returns.size else 0.0


def steady_value(rewards: np.ndarray, carried: np.ndarray) -> float:
    """The one value for all states at which the TD errors add up to 0.

    :param carried: For each step, the share of the next state's value that counts: gamma, or 0 at an ending.
    """
    lost = float(np.sum(1 - carried))
    return float(rewards.sum(dtype=np.float64)) / lost if lost else 0.0
