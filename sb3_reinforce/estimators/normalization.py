"""Standardising advantages: the choices of ``normalize_advantage``."""

from typing import Any

import numpy as np

from sb3_reinforce.estimators.batch import Batch
from sb3_reinforce.ranks import Ranks

#: Plain numbers and arrays by name. Entries are replaced and never edited, so a shallow copy is a snapshot.
Statistics = dict[str, Any]

# The share of a running statistic that each batch leaves standing.
MEAN_DECAY = 0.7
SCALE_DECAY = 0.999
EPSILON = 1e-8
ROUNDING = 1e-10


class RunningMean:
    """A decaying, weighted mean, kept in ``statistics[name]``."""

    def __init__(self, statistics: Statistics, name: str, decay: float) -> None:
        self._statistics, self._name, self._decay = statistics, name, decay

    @property
    def value(self) -> float | None:
        total, weight = self._statistics.get(self._name, (0.0, 0.0))
        return total / weight if weight else None

    def add(self, value: float, weight: float = 1.0) -> float:
        old_total, old_weight = self._statistics.get(self._name, (0.0, 0.0))
        total, weight = self._decay * old_total + float(value) * weight, self._decay * old_weight + weight
        self._statistics[self._name] = (total, weight)
        return total / weight


def mean_over_ranks(values: np.ndarray, ranks: Ranks) -> float:
    total, count = ranks.sum(np.array([values.sum(), values.size], dtype=np.float64))
    return float(total / count)


class Normalizer:
    """``False``: leaves advantages as they are."""

    def __call__(self, advantages: np.ndarray, batch: Batch) -> np.ndarray:
        return advantages


class BatchNormalizer(Normalizer):
    """``"batch"``: the batch's own mean and standard deviation. Biased."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks

    def __call__(self, advantages: np.ndarray, batch: Batch) -> np.ndarray:
        if advantages.size == 1 and self.ranks.count == 1:  # centring would leave nothing to learn from
            return advantages
        centred = advantages - mean_over_ranks(advantages, self.ranks)
        return centred / (mean_over_ranks(centred**2, self.ranks) ** 0.5 + EPSILON)


class GroupNormalizer(Normalizer):
    """``"group"``: divides by the standard deviation of G_0 in each group, as GRPO does. Biased."""

    def __call__(self, advantages: np.ndarray, batch: Batch) -> np.ndarray:
        groups, scores = batch.groups, batch.returns[batch.first_steps]
        sizes = np.bincount(groups)
        deviations = scores - (np.bincount(groups, scores) / sizes)[groups]
        spread = batch.per_step(np.sqrt(np.bincount(groups, deviations**2) / sizes)[groups])
        # A group of equal scores has nothing to teach, though its G_t may still differ.
        return np.divide(advantages, spread, out=np.zeros_like(advantages), where=spread > EPSILON)


class RunningNormalizer(Normalizer):
    """``True``: divides by the root mean square of earlier batches, which never saw these actions.

    :param centre: First subtract the mean of earlier episodes' values at the same t, for want of a baseline.
    """

    def __init__(self, statistics: Statistics, ranks: Ranks, centre: bool) -> None:
        self.statistics, self.ranks, self.centre = statistics, ranks, centre

    def __call__(self, advantages: np.ndarray, batch: Batch) -> np.ndarray:
        centred = advantages - self._mean_by_timestep(advantages, batch.timesteps) if self.centre else advantages
        running = RunningMean(self.statistics, "advantage_square", SCALE_DECAY)
        earlier = running.value
        own, size = self.ranks.mean(np.array([np.vdot(x, x) / x.size for x in (centred, batch.returns)]))
        # A batch of zeros, or of rounding errors in the returns, says nothing of the scale.
        if own > ROUNDING**2 * size:
            running.add(own)
        elif earlier is None:
            return np.zeros_like(centred)
        return centred / (own if earlier is None else earlier) ** 0.5

    def _mean_by_timestep(self, values: np.ndarray, timesteps: np.ndarray) -> np.ndarray:
        """The earlier batches' mean for each step; then this batch joins them."""
        length = int(self.ranks.each(timesteps.max()).max()) + 1
        totals, counts = self.ranks.sum(np.array([np.bincount(timesteps, w, length) for w in (values, None)]))
        earlier = self.statistics.get("return_by_timestep")
        means, weights = table = np.zeros((2, length if earlier is None else max(length, earlier.shape[1])))
        if earlier is not None:
            table[:, : earlier.shape[1]] = earlier
        weights *= MEAN_DECAY
        weights[:length] += counts
        means[:length] += (totals - counts * means[:length]) / weights[:length]
        self.statistics["return_by_timestep"] = table
        if earlier is not None:
            return earlier[0].take(timesteps, mode="clip")
        # A first batch has only itself, and a lone episode is its own mean at every t.
        return means[timesteps] if counts[0] > 1 else np.full(len(values), totals.sum() / counts.sum())
