"""Standardising advantages: the choices of ``normalize_advantage``."""

from typing import override

import numpy as np

from sb3_reinforce.estimators.batch import Batch
from sb3_reinforce.estimators.returns import discounted_history
from sb3_reinforce.estimators.statistics import Statistics
from sb3_reinforce.ranks import Ranks
from sb3_reinforce.scaling.returns import mean_square

ROUNDING = 1e-10
#: A return moves the mean at its t as if it were at most this many units from it.
OUTLIER = 20
#: A local size is over about this many steps.
LOCAL_STEPS = 30
#: The usual square is at least this share of the long-run one, or the first reward after a long gap would overflow.
SMALLEST_SHARE = 1e-6


class Normalizer:
    """``False``: leaves advantages as they are."""

    def __init__(self, statistics: Statistics, ranks: Ranks) -> None:
        self.statistics, self.ranks = statistics, ranks

    def __call__(self, advantages: np.ndarray, batch: Batch) -> np.ndarray:
        return advantages

    def update(self, advantages: np.ndarray, batch: Batch) -> None:
        """Let the scale of returns learn from a batch, once the policy has."""
        self.statistics.returns = self.statistics.returns.joined_by(self._square(advantages, batch))

    def _square(self, advantages: np.ndarray, batch: Batch) -> float:
        return self.ranks.mean(np.array([mean_square(advantages, batch.returns)])).item()


class BatchNormalizer(Normalizer):
    """``"batch"``: the batch's own mean and standard deviation. Biased."""

    @override
    def __call__(self, advantages: np.ndarray, batch: Batch) -> np.ndarray:
        if advantages.size == 1 and self.ranks.count == 1:  # centring would leave nothing to learn from
            return advantages
        centred = advantages - self.ranks.mean_of(advantages)
        spread = self.ranks.mean_of(centred**2) ** 0.5
        return centred / spread if spread > ROUNDING * self.ranks.mean_of(np.abs(advantages)) else 0 * centred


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
    """``True``: divides by the scale of earlier batches, which never saw these actions. A first batch has only itself."""

    @override
    def __call__(self, advantages: np.ndarray, batch: Batch) -> np.ndarray:
        square = self.statistics.returns.square.value or self._square(advantages, batch)
        return advantages / self._size(square, batch) if square else np.zeros_like(advantages)

    def _size(self, square: float, batch: Batch) -> float | np.ndarray:
        return square**0.5


class CentringNormalizer(RunningNormalizer):
    """``True``, for want of a baseline: first subtracts the mean of earlier episodes' values at the same t."""

    @override
    def __call__(self, advantages: np.ndarray, batch: Batch) -> np.ndarray:
        return super().__call__(advantages - self._means(advantages, batch), batch)

    @override
    def update(self, advantages: np.ndarray, batch: Batch) -> None:
        means, limit = self._means(advantages, batch), OUTLIER * (self.statistics.returns.unit or np.inf)
        bounded = advantages.clip(means - limit, means + limit)
        self.statistics.mean_by_timestep = self.statistics.mean_by_timestep.joined_by(bounded, batch.timesteps, self.ranks)
        super().update(advantages - means, batch)

    def _means(self, advantages: np.ndarray, batch: Batch) -> np.ndarray | float:
        table = self.statistics.mean_by_timestep
        if not len(table.means):
            table = table.joined_by(advantages, batch.timesteps, self.ranks)
            if table.counts[0] == 1:  # a lone episode is its own mean at every t
                return advantages.mean()
        return table.means.take(batch.timesteps, mode="clip")


class LocalNormalizer(RunningNormalizer):
    """``"local"``: divides by the size of the critic's errors over the episode's last few steps.

    Otherwise the noise of an episode's eventful parts drowns what there is to learn in its calm ones. A step's divisor
    is known before its action is drawn, so this only reweights the steps: calm ones count for more.

    :param floor: The share of the usual square that is added to each local one. It limits how much more.
    :param centres: First subtract the batch's mean. On short pieces of episodes the critic's level lags for long, and
        its error would drown what the actions did.
    """

    def __init__(
        self, statistics: Statistics, ranks: Ranks, gamma: float, gae_lambda: float, floor: float, centres: bool = False
    ) -> None:
        super().__init__(statistics, ranks)
        self.gamma, self.gae_lambda, self.floor, self.centres = gamma, gae_lambda, floor, centres

    @override
    def __call__(self, advantages: np.ndarray, batch: Batch) -> np.ndarray:
        if self.centres:
            advantages = advantages - self.ranks.mean_of(advantages)
        return super().__call__(advantages, batch)

    @override
    def _size(self, square: float, batch: Batch) -> np.ndarray:
        usual = max(self.statistics.returns.recent_square.value or square, SMALLEST_SHARE * square)
        lengths, decay = batch.episode_lengths, 1 - 1 / LOCAL_STEPS
        values = getattr(batch, "values", np.zeros(len(batch)))  # an overridden compute_advantages may leave none
        # An episode's last error is wrong, but is in no step's past.
        errors = batch.rewards + self.gamma * np.roll(values, -1) - values
        # An advantage sums the errors that follow a step. The same sum of those before it has the same spread.
        mirrored = discounted_history(errors, lengths, self.gamma * self.gae_lambda)
        local = (1 - decay) * discounted_history(mirrored**2, lengths, decay) + usual * decay**batch.places
        return np.sqrt(local + self.floor * usual)
