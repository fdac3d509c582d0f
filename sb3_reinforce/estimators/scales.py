"""Running estimates of the size of inputs and of rewards, which an outlier cannot spoil."""

from typing import NamedTuple

import numpy as np

#: A reward or a return counts as at most this many times the size of those before it.
OUTLIER = 20
#: The same for an input. It must be above RARE_FEATURE_SIZE.
INPUT_OUTLIER = 40
#: The inputs' moments are over about this many of the latest steps.
INPUT_MEMORY = 20_000
#: A rare feature, such as a one-hot state, is scaled so that it is at most about this large when it does occur.
RARE_FEATURE_SIZE = 30
#: Finer than this share of its mean, a feature is mostly float32's rounding.
RESOLUTION = 4e-6
#: Below this, 1 / scale would overflow float32.
SMALLEST_SCALE = 1e-18
#: An input this many deviations from 0 in a lone episode may have another level in the next, unless this many steps pass.
LEVEL, LEVEL_PATIENCE = 20, 4000
#: A scale that grows this much was that of an input at rest. It must be above RARE_FEATURE_SIZE / 2, a one-hot input's most.
OUTGROWN, OUTGROWN_AGAIN = 30, 2
#: Above this kurtosis, an input's scale is owed to spikes in under about a tenth of the steps.
SPIKY = 20
REWARD_STRETCH_STEPS = 1000
REWARD_STRETCHES = 4


class InputMoments(NamedTuple):
    """For each input of a layer. ``second`` and ``fourth`` are about ``centre``."""

    centre: np.ndarray
    second: np.ndarray
    fourth: np.ndarray
    #: 1 once an input has shown its range; a clock that has only risen has not, nor a level seen in one episode.
    settled: np.ndarray
    count: np.ndarray  # type: ignore[assignment]

    @property
    def scale(self) -> np.ndarray:
        """The standard deviation, or more for a rare feature; 0 for one that has not varied."""
        varies = self.second > (RESOLUTION / 100 * self.centre) ** 2 + SMALLEST_SCALE**2
        rare = self.fourth / np.where(varies, self.second, 1) / RARE_FEATURE_SIZE**2
        square = np.max([self.second, rare, (RESOLUTION * self.centre) ** 2], axis=0)
        return square**0.5 * varies

    @property
    def gain(self) -> np.ndarray:
        """1 / scale. It is 0 for an input of unknown scale, whose weights then wait."""
        scale = self.scale
        return np.divide(self.settled, scale, out=np.zeros_like(scale), where=scale > 0)

    def joined_by(
        self, rows: np.ndarray, centred: bool, n_envs: int | None, lone_episode: bool = False, repeats: int = 1
    ) -> InputMoments:
        """
        :param centred: False for a layer without a bias, which cannot make up for a shift.
        :param n_envs: Given if the rows are a stretch of time in that many envs, and not whole episodes.
        :param lone_episode: Whether these rows and all before them are of one episode.
        :param repeats: The number of steps that each row stands for.
        """
        start = self.centre if self.count.any() else np.median(rows.astype(np.float64), axis=0) * centred
        deviations = np.subtract(rows.T, start[:, None], order="C")
        limit = INPUT_OUTLIER * self.scale * self.settled
        if (new := np.flatnonzero(limit == 0)).size:
            limit[new] = INPUT_OUTLIER * _typical_sizes(deviations[new])
        np.clip(deviations, -limit[:, None], limit[:, None], out=deviations)
        count = np.minimum(self.count, INPUT_MEMORY) + repeats * len(rows)
        share = repeats * len(rows) / count
        shift = share * deviations.mean(axis=1) * centred
        squares = (deviations - shift[:, None]) ** 2
        second = (1 - share) * (self.second + shift**2) + share * squares.mean(axis=1)
        fourth = (1 - share) * self.fourth + share * (squares * squares).mean(axis=1)
        centre, waits = start + shift, np.zeros(len(second), dtype=bool)
        if n_envs is not None and count[0] < INPUT_MEMORY:
            changes = np.diff(rows[::n_envs], axis=0)
            waits |= (second == 0) | ((changes > 0).any(axis=0) != (changes < 0).any(axis=0))
        if lone_episode and (n_envs is None or count[0] < LEVEL_PATIENCE):
            waits |= centre**2 > LEVEL**2 * second
        return InputMoments(centre, second, fourth, np.maximum(self.settled, ~waits), count)

    @staticmethod
    def pooled(tables: np.ndarray) -> InputMoments:
        """From one table of moments for each rank."""
        mean = InputMoments(*tables.mean(axis=0))
        return mean._replace(second=mean.second + tables[:, 0].var(axis=0), settled=np.floor(mean.settled))


def _typical_sizes(deviations: np.ndarray) -> np.ndarray:
    """For each row, about the deviation of the entries other than 0: half the size that a tenth of them exceed."""
    counts, sizes = np.count_nonzero(deviations, axis=1), np.zeros(len(deviations))
    varied = np.flatnonzero(counts)
    sizes[varied] = np.sort(np.abs(deviations[varied]), axis=1)[np.arange(len(varied)), -1 - counts[varied] // 10]
    return sizes / 2


class Footing(NamedTuple):
    """For each input of a layer, what its weights were made for. All is 0 until its scale is known."""

    centre: np.ndarray
    scale: np.ndarray
    #: The weights' norm times that scale, at its largest.
    size: np.ndarray
    #: The factor by which the scale may grow.
    allowance: np.ndarray

    def is_outdated(self, moments: InputMoments) -> np.ndarray:
        """Spikes alone outdate nothing: the weights still suit the other steps."""
        widespread = moments.fourth < SPIKY * moments.second**2
        return (moments.scale * moments.settled > self.allowance * self.scale) & (widespread | (self.scale == 0))

    def renewed(self, moments: InputMoments, norms: np.ndarray) -> tuple[Footing, np.ndarray]:
        """For outdated inputs: the next footing, and the factor for their weights, which now have these ``norms``."""
        scale = moments.scale
        # Learning, or the user, may have made them suit the new scale already.
        swamps = (self.scale > 0) & (norms * scale > self.allowance / 2 * self.size)
        factor = np.where(swamps, self.scale / scale, 1)
        centre, allowance = np.where(swamps, self.centre, moments.centre), np.where(swamps, OUTGROWN_AGAIN, OUTGROWN)
        return Footing(centre, scale, np.maximum(self.size, factor * norms * scale), allowance), factor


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

    def joined_by(self, squares: float, n_steps: float) -> RewardSize:
        squares, n_steps = self.squares + squares, self.n_steps + n_steps
        if n_steps < REWARD_STRETCH_STEPS:
            return RewardSize(self.finished, squares, n_steps)
        if not squares:
            return RewardSize(self.finished)
        return RewardSize((*self.finished, (squares / n_steps) ** 0.5)[-REWARD_STRETCHES:])
