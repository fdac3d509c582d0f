"""Action distributions in closed form, as functions of a network's output.

Arrays have one row per step. Every form has the same methods:

- ``noise`` draws for some decisions; ``choose`` turns that into a sample, or gives the likeliest action without it.
- ``prepare`` turns an output into what the remaining methods take. A ``slope`` is a derivative with respect to the output.
- ``fisher_product`` is E[slope slope^T] change, for the slope of ln pi.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, override

import numpy as np

from sb3_reinforce.policies.linear import lift_to_floor
from sb3_reinforce.policies.methods import ILLEGAL_LOGIT

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


def apply_masks(logits: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
    return logits if masks is None else np.where(masks, logits, np.float32(ILLEGAL_LOGIT))


def _row_sums(values: np.ndarray) -> np.ndarray:
    # Several times quicker than sum(axis=1) on short rows.
    return values.dot(_column_of_ones(values.shape[1], values.dtype))


@cache
def _column_of_ones(length: int, dtype: np.dtype) -> np.ndarray:
    return np.ones((length, 1), dtype)


class Categorical:
    """Soft-max over logits, with an optional probability floor. ``prepare`` gives log-probabilities."""

    def __init__(self, size: int, floor: float = 0.0) -> None:
        self.size = size = int(size)
        self.floor = floor
        self._values = np.arange(size)

    def _total(self, values: np.ndarray) -> np.ndarray:
        return _row_sums(values)

    def _peak(self, values: np.ndarray) -> np.ndarray:
        if self.size == 2:  # NumPy reduces short rows slowly
            return np.maximum(values[:, :1], values[:, 1:])
        return values.max(axis=1, keepdims=True)

    def _one_hot(self, actions: np.ndarray) -> np.ndarray:
        return actions[:, None] == self._values

    def noise(self, rng: Any, shape: tuple[int, ...]) -> np.ndarray:
        return rng.gumbel(size=(*shape, self.size)).astype(np.float32)

    def choose(self, output: np.ndarray, noise: np.ndarray | None) -> np.ndarray:
        if noise is None:
            return output.argmax(1)
        return ((self.prepare(output) if self.floor else output) + noise).argmax(1)

    def prepare(self, output: np.ndarray) -> np.ndarray:
        shifted = output - self._peak(output)
        odds = np.exp(shifted)
        if self.floor:
            return np.log(lift_to_floor(odds / self._total(odds), self.floor))
        return shifted - np.log(self._total(odds))

    def log_prob(self, prepared: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return _row_sums(prepared * self._one_hot(actions))[:, 0]

    def log_prob_slope(self, prepared: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return self._one_hot(actions) - np.exp(prepared)

    def entropy(self, prepared: np.ndarray) -> np.ndarray:
        return -_row_sums(np.exp(prepared) * prepared)[:, 0]

    def entropy_slope(self, prepared: np.ndarray) -> np.ndarray:
        return -self.fisher_product(prepared, prepared)

    def fisher_product(self, prepared: np.ndarray, change: np.ndarray) -> np.ndarray:
        probabilities = np.exp(prepared)
        return probabilities * (change - self._total(probabilities * change))

    def kl(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        return (np.exp(old) * (old - new)).sum(axis=1)


class MultiCategorical(Categorical):
    """Independent soft-maxes over consecutive runs of logits."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = np.array(sizes, dtype=np.int64)
        super().__init__(int(self.sizes.sum()))
        self.offsets = np.cumsum(self.sizes) - self.sizes
        self._values = self._values - self.offsets.repeat(self.sizes)
        self._runs = [slice(start, start + size) for start, size in zip(self.offsets, self.sizes, strict=True)]

    @override
    def _total(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self.offsets, axis=1).repeat(self.sizes, axis=1)

    @override
    def _peak(self, values: np.ndarray) -> np.ndarray:
        return np.maximum.reduceat(values, self.offsets, axis=1).repeat(self.sizes, axis=1)

    @override
    def _one_hot(self, actions: np.ndarray) -> np.ndarray:
        return actions.repeat(self.sizes, axis=1) == self._values

    @override
    def choose(self, output: np.ndarray, noise: np.ndarray | None) -> np.ndarray:
        preferences = output if noise is None else output + noise
        return np.array([preferences[:, run].argmax(1) for run in self._runs]).T


class Bernoulli:
    """Independent coins, one logit each."""

    def __init__(self, size: int) -> None:
        self.size = size

    @staticmethod
    def _probability(logits: np.ndarray) -> np.ndarray:
        return 0.5 + 0.5 * np.tanh(0.5 * logits)

    def noise(self, rng: Any, shape: tuple[int, ...]) -> np.ndarray:
        heads, tails = rng.gumbel(size=(2, *shape, self.size))
        return (heads - tails).astype(np.float32)

    def choose(self, output: np.ndarray, noise: np.ndarray | None) -> np.ndarray:
        return ((output if noise is None else output + noise) > 0).astype(np.float32)

    def prepare(self, output: np.ndarray) -> np.ndarray:
        return output

    def log_prob(self, prepared: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return (actions * prepared - np.logaddexp(0, prepared)).sum(axis=1)

    def log_prob_slope(self, prepared: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return actions - self._probability(prepared)

    def entropy(self, prepared: np.ndarray) -> np.ndarray:
        return -self.log_prob(prepared, self._probability(prepared))

    def entropy_slope(self, prepared: np.ndarray) -> np.ndarray:
        return -self.fisher_product(prepared, prepared)

    def fisher_product(self, prepared: np.ndarray, change: np.ndarray) -> np.ndarray:
        probability = self._probability(prepared)
        return probability * (1 - probability) * change

    def kl(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        return -self.entropy(old) - self.log_prob(new, self._probability(old))


class Gaussian:
    """Independent normals. The output is the means followed by the log standard deviations, less ``log_std_offset``."""

    def __init__(self, size: int, log_std_offset: float = 0.0) -> None:
        self.size = size
        self.log_std_offset = log_std_offset

    def split(self, output: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        log_std = output[:, self.size :]
        return output[:, : self.size], log_std + self.log_std_offset if self.log_std_offset else log_std

    def noise(self, rng: Any, shape: tuple[int, ...]) -> np.ndarray:
        return rng.standard_normal(size=(*shape, self.size)).astype(np.float32)

    def choose(self, output: np.ndarray, noise: np.ndarray | None) -> np.ndarray:
        mean, log_std = self.split(output)
        return mean if noise is None else mean + np.exp(log_std) * noise

    def prepare(self, output: np.ndarray) -> np.ndarray:
        return output

    def log_prob(self, prepared: np.ndarray, actions: np.ndarray) -> np.ndarray:
        mean, log_std = self.split(prepared)
        return -(0.5 * ((actions - mean) * np.exp(-log_std)) ** 2 + log_std + HALF_LOG_2PI).sum(axis=1)

    def log_prob_slope(self, prepared: np.ndarray, actions: np.ndarray) -> np.ndarray:
        mean, log_std = self.split(prepared)
        std = np.exp(log_std)
        deviation = (actions - mean) / std
        return np.concatenate([deviation / std, deviation**2 - 1], axis=1)

    def entropy(self, prepared: np.ndarray) -> np.ndarray:
        return (self.split(prepared)[1] + 0.5 + HALF_LOG_2PI).sum(axis=1)

    def entropy_slope(self, prepared: np.ndarray) -> np.ndarray:
        slope = np.zeros_like(prepared)
        slope[:, self.size :] = 1
        return slope

    def fisher_product(self, prepared: np.ndarray, change: np.ndarray) -> np.ndarray:
        precision = np.exp(-2 * self.split(prepared)[1])
        return np.concatenate([precision * change[:, : self.size], 2 * change[:, self.size :]], axis=1)

    def kl(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        (old_mean, old_log_std), (new_mean, new_log_std) = self.split(old), self.split(new)
        spread = (np.exp(2 * old_log_std) + (old_mean - new_mean) ** 2) * np.exp(-2 * new_log_std)
        return (new_log_std - old_log_std + 0.5 * (spread - 1)).sum(axis=1)


type ClosedForm = Categorical | Bernoulli | Gaussian
