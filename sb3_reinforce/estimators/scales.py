"""Running estimates of the size of inputs and of rewards, which an outlier cannot spoil."""

from typing import NamedTuple

import numpy as np

#: A value counts as at most this many times the size of those before it.
OUTLIER = 20
#: The inputs' moments are over about this many of the latest steps.
INPUT_MEMORY = 20_000
#: A rare feature, such as a one-hot state, is scaled so that it is at most about this large when it does occur.
RARE_FEATURE_SIZE = 10
#: Finer than this share of its mean, a feature is mostly float32's rounding.
RESOLUTION = 4e-6
REWARD_STRETCH_STEPS = 1000
REWARD_STRETCHES = 4


class InputMoments(NamedTuple):
    """For each input of a layer. ``second`` and ``fourth`` are about ``centre``."""

    centre: np.ndarray
    second: np.ndarray
    fourth: np.ndarray
    #: 1 once an input has shown its range; one that has only ever risen, such as a clock, has not.
    settled: np.ndarray
    count: np.ndarray  # type: ignore[assignment]

    @property
    def scale(self) -> np.ndarray:
        """The standard deviation, or more for a rare feature; 0 for one that has not varied."""
        varies = self.second > (RESOLUTION / 100 * self.centre) ** 2
        rare = self.fourth / np.where(varies, self.second, 1) / RARE_FEATURE_SIZE**2
        return np.sqrt(np.maximum(np.maximum(self.second, rare), (RESOLUTION * self.centre) ** 2)) * varies

    @property
    def gain(self) -> np.ndarray:
        """1 / scale. It is 0 for an input of unknown scale, whose weights then wait."""
        scale = self.scale
        return np.divide(self.settled, scale, out=np.zeros_like(scale), where=scale > 0)

    @staticmethod
    def start(rows: np.ndarray, centred: bool) -> "InputMoments":
        centre = np.median(rows.astype(np.float64), axis=0) * centred
        return InputMoments(centre, *np.zeros((4, len(centre))))

    def joined_by(self, rows: np.ndarray, centred: bool, n_envs: int | None) -> "InputMoments":
        """
        :param centred: False for a layer without a bias, which cannot make up for a shift.
        :param n_envs: Given if the rows are a stretch of time in that many envs, and not whole episodes.
        """
        deviations = np.subtract(rows.T, self.centre[:, None], order="C")
        limit = OUTLIER * self.scale
        if (new := np.flatnonzero(limit == 0)).size:
            limit[new] = OUTLIER * _typical_sizes(deviations[new])
        np.clip(deviations, -limit[:, None], limit[:, None], out=deviations)
        count = np.minimum(self.count, INPUT_MEMORY) + len(rows)
        share = len(rows) / count
        shift = share * deviations.mean(axis=1) * centred
        squares = (deviations - shift[:, None]) ** 2
        second = (1 - share) * (self.second + shift**2) + share * squares.mean(axis=1)
        fourth = (1 - share) * self.fourth + share * (squares * squares).mean(axis=1)
        settled = np.ones_like(second)
        if n_envs is not None and count[0] < INPUT_MEMORY:
            changes = np.diff(rows[::n_envs], axis=0)
            settled = np.maximum(self.settled, (changes > 0).any(axis=0) == (changes < 0).any(axis=0)) * (second > 0)
        return InputMoments(self.centre + shift, second, fourth, settled, count)


def _typical_sizes(deviations: np.ndarray) -> np.ndarray:
    """For each row, the median size of those entries that are not 0."""
    counts, sizes = np.count_nonzero(deviations, axis=1), np.zeros(len(deviations))
    varied = np.flatnonzero(counts)
    sizes[varied] = np.sort(np.abs(deviations[varied]), axis=1)[np.arange(len(varied)), -1 - (counts[varied] - 1) // 2]
    return sizes


class RewardSize(NamedTuple):
    """The rewards' root mean square: the largest over the last few stretches of steps in which any was paid."""

    finished: tuple[float, ...] = ()
    squares: float = 0.0
    n_steps: float = 0.0

    @property
    def value(self) -> float:
        """0 before the first reward."""
        return max(self.finished) if self.finished else (self.squares / max(self.n_steps, 1)) ** 0.5

    def squares_of(self, rewards: np.ndarray) -> float:
        limit = OUTLIER * max(self.finished, default=np.inf)
        return float((np.minimum(np.abs(rewards, dtype=np.float64), limit) ** 2).sum())

    def joined_by(self, squares: float, n_steps: float) -> "RewardSize":
        squares, n_steps = self.squares + squares, self.n_steps + n_steps
        if n_steps < REWARD_STRETCH_STEPS:
            return RewardSize(self.finished, squares, n_steps)
        if not squares:
            return RewardSize(self.finished)
        return RewardSize((*self.finished, (squares / n_steps) ** 0.5)[-REWARD_STRETCHES:])
