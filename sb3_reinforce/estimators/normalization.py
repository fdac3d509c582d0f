"""Standardising advantages: the choices of ``normalize_advantage``."""

from typing import Any, override

import numpy as np

from sb3_reinforce.estimators.batch import Batch
from sb3_reinforce.estimators.returns import discounted_history
from sb3_reinforce.estimators.scales import OUTLIER
from sb3_reinforce.ranks import Ranks

#: Plain numbers and arrays by name. Entries are replaced and never edited, so a shallow copy is a snapshot.
type Statistics = dict[str, Any]

# The share of a running statistic that each batch leaves standing.
MEAN_DECAY = 0.7
SCALE_DECAY = 0.999
ROUNDING = 1e-10
#: A local size is over about this many steps.
LOCAL_STEPS = 30
#: The usual square is at least this share of the long-run one, or the first reward after a long gap would overflow.
SMALLEST_SHARE = 1e-6


class RunningMean:
    """A decaying mean, kept in ``statistics[name]``."""

    def __init__(self, statistics: Statistics, name: str, decay: float) -> None:
        self._statistics, self._name, self._decay = statistics, name, decay

    @property
    def value(self) -> float | None:
        total, count = self._statistics.get(self._name, (0.0, 0.0))
        return total / count if count else None

    def add(self, value: float, count: float = 1.0) -> float:
        old_total, old_count = self._statistics.get(self._name, (0.0, 0.0))
        total, count = self._decay * old_total + float(value) * count, self._decay * old_count + count
        self._statistics[self._name] = (total, count)
        return total / count


def mean_over_ranks(values: np.ndarray, ranks: Ranks) -> float:
    total, count = ranks.sum(np.array([values.sum(), values.size], dtype=np.float64))
    return float(total / count)


class Normalizer:
    """``False``: leaves advantages as they are."""

    def __call__(self, advantages: np.ndarray, batch: Batch) -> np.ndarray:
        return advantages

    def update(self, advantages: np.ndarray, batch: Batch) -> None:
        """Learn from a batch, once the policy has."""


class BatchNormalizer(Normalizer):
    """``"batch"``: the batch's own mean and standard deviation. Biased."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks

    @override
    def __call__(self, advantages: np.ndarray, batch: Batch) -> np.ndarray:
        if advantages.size == 1 and self.ranks.count == 1:  # centring would leave nothing to learn from
            return advantages
        centred = advantages - mean_over_ranks(advantages, self.ranks)
        spread = mean_over_ranks(centred**2, self.ranks) ** 0.5
        return centred / spread if spread > ROUNDING * mean_over_ranks(np.abs(advantages), self.ranks) else 0 * centred


class GroupNormalizer(Normalizer):
    """``"group"``: divides by the standard deviation of G_0 in each group, as GRPO does. Biased."""

    @override
    def __call__(self, advantages: np.ndarray, batch: Batch) -> np.ndarray:
        groups, scores = batch.groups, batch.returns[batch.first_steps]
        sizes = np.bincount(groups)
        deviations = scores - (np.bincount(groups, scores) / sizes)[groups]
        spread = batch.per_step(np.sqrt(np.bincount(groups, deviations**2) / sizes)[groups])
        # A group of equal scores has nothing to teach, though its G_t may still differ.
        return np.divide(
            advantages, spread, out=np.zeros_like(advantages), where=spread > ROUNDING * np.abs(batch.returns).max()
        )


class RunningNormalizer(Normalizer):
    """``True``: divides by the root mean square of earlier batches, which never saw these actions.

    :param centre: First subtract the mean of earlier episodes' values at the same t, for want of a baseline.
    """

    def __init__(self, statistics: Statistics, ranks: Ranks, centre: bool) -> None:
        self.statistics, self.ranks, self.centre = statistics, ranks, centre
        self._long_run = RunningMean(statistics, "advantage_square", SCALE_DECAY)

    @override
    def __call__(self, advantages: np.ndarray, batch: Batch) -> np.ndarray:
        centred = self._centred(advantages, batch)
        square = self._long_run.value or self._square(centred, batch)
        return centred / self._size(square, batch) if square else np.zeros_like(centred)

    def _size(self, square: float, batch: Batch) -> float | np.ndarray:
        return square**0.5

    def _remember(self, square: float) -> None:
        self._long_run.add(square)

    @override
    def update(self, advantages: np.ndarray, batch: Batch) -> None:
        centred = self._centred(advantages, batch)
        limit = OUTLIER * (self._long_run.value or np.inf) ** 0.5
        bounded = centred.clip(-limit, limit)
        if square := self._square(bounded, batch):
            self._remember(square)
        if self.centre:
            self.statistics["return_by_timestep"] = self._table_with(advantages - centred + bounded, batch.timesteps)

    def _square(self, centred: np.ndarray, batch: Batch) -> float:
        """The mean square; or 0 if it is only rounding error in the returns, which says nothing of the scale."""
        square, size = self.ranks.mean(np.array([np.vdot(x, x) / x.size for x in (centred, batch.returns)]))
        return float(square) if square > ROUNDING**2 * size else 0.0

    def _centred(self, advantages: np.ndarray, batch: Batch) -> np.ndarray:
        if not self.centre:
            return advantages
        if (earlier := self.statistics.get("return_by_timestep")) is not None:
            return advantages - earlier[0].take(batch.timesteps, mode="clip")
        # A first batch has only itself, and a lone episode is its own mean at every t.
        means, counts = self._table_with(advantages, batch.timesteps)
        return advantages - (means[batch.timesteps] if counts[0] > 1 else advantages.mean())

    def _table_with(self, advantages: np.ndarray, timesteps: np.ndarray) -> np.ndarray:
        """The running mean at each t, and the decayed number of episodes behind it, once this batch has joined."""
        length = int(self.ranks.each(timesteps.max()).max()) + 1
        totals, added = self.ranks.sum(np.array([np.bincount(timesteps, part, length) for part in (advantages, None)]))
        earlier = self.statistics.get("return_by_timestep", np.zeros((2, 0)))
        means, counts = table = np.zeros((2, max(length, earlier.shape[1])))
        table[:, : earlier.shape[1]] = earlier
        counts *= MEAN_DECAY
        counts[:length] += added
        means[:length] += (totals - added * means[:length]) / counts[:length]
        return table


class LocalNormalizer(RunningNormalizer):
    """``"local"``: divides by the size of the critic's errors over the episode's last few steps.

    Otherwise the noise of an episode's eventful parts drowns what there is to learn in its calm ones. A step's divisor
    is known before its action is drawn, so this only reweights the steps: calm ones count for more.

    :param floor: The share of the usual square that is added to each local one. It limits how much more.
    """

    def __init__(self, statistics: Statistics, ranks: Ranks, gamma: float, gae_lambda: float, floor: float) -> None:
        super().__init__(statistics, ranks, centre=False)
        self.gamma, self.gae_lambda, self.floor = gamma, gae_lambda, floor
        self._recent = RunningMean(statistics, "recent_advantage_square", MEAN_DECAY)

    @override
    def _remember(self, square: float) -> None:
        super()._remember(square)
        self._recent.add(square)

    @override
    def _size(self, square: float, batch: Batch) -> np.ndarray:
        usual = max(self._recent.value or square, SMALLEST_SHARE * square)
        lengths, decay = batch.episode_lengths, 1 - 1 / LOCAL_STEPS
        values = getattr(batch, "values", np.zeros(len(batch)))  # an overridden compute_advantages may leave none
        # An episode's last error is wrong, but is in no step's past.
        errors = batch.rewards + self.gamma * np.roll(values, -1) - values
        # An advantage sums the errors that follow a step. The same sum of those before it has the same spread.
        mirrored = discounted_history(errors, lengths, self.gamma * self.gae_lambda)
        local = (1 - decay) * discounted_history(mirrored**2, lengths, decay) + usual * decay**batch.timesteps
        return np.sqrt(local + self.floor * usual)
