"""Observation normalisation that is part of the policy."""

from typing import Any, override

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_flattened_obs_dim
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor


class ObservationNormalizer(BaseFeaturesExtractor):
    """Flattens observations and standardises them by their running mean and standard deviation.

    Pass it as ``policy_kwargs=dict(features_extractor_class=ObservationNormalizer)``. The algorithm updates the
    statistics between batches. They are torch buffers, so they are saved with the weights and applied by ``predict``.

    :param observation_space: Any space that SB3 supports, ``Dict`` included.
    :param clip: Standardised values are kept within plus and minus this.
    :param epsilon: Added to the variance, so that a constant feature stays finite.
    """

    mean: th.Tensor
    std: th.Tensor
    count: th.Tensor

    def __init__(self, observation_space: spaces.Space, clip: float = 10.0, epsilon: float = 1e-8) -> None:
        if not (clip > 0 and epsilon > 0):
            raise ValueError(f"clip and epsilon must be above 0, not {clip!r} and {epsilon!r}.")
        super().__init__(observation_space, get_flattened_obs_dim(observation_space))
        self.clip = float(clip)
        self.epsilon = epsilon
        self._keys = list(observation_space.spaces) if isinstance(observation_space, spaces.Dict) else []
        parts: Any = [observation_space[key] for key in self._keys] or [observation_space]  # type: ignore[index]
        #: For each feature, whether it is 0 or 1.
        self.one_hot = np.concatenate([np.full(spaces.flatdim(part), not isinstance(part, spaces.Box)) for part in parts])
        self.register_buffer("mean", th.zeros(self.features_dim))
        self.register_buffer("std", th.ones(self.features_dim))
        self.register_buffer("count", th.zeros((), dtype=th.int64))

    def flatten(self, observations: th.Tensor | dict[str, th.Tensor]) -> th.Tensor:
        parts = [observations[key] for key in self._keys] if isinstance(observations, dict) else [observations]
        # len() would be a constant in an exported graph.
        return th.cat([part.reshape(part.shape[0], -1) for part in parts], dim=1)

    @override
    def forward(self, observations: th.Tensor | dict[str, th.Tensor]) -> th.Tensor:
        return ((self.flatten(observations) - self.mean) / self.std).clamp(-self.clip, self.clip)

    def moments(self, rows: np.ndarray) -> np.ndarray:
        """The count, sum and sum of squares of flattened observations, about the current mean. They add up."""
        deviations = rows - self.mean.cpu().numpy().astype(np.float64)
        return np.stack([np.full(self.features_dim, len(rows)), deviations.sum(axis=0), (deviations**2).sum(axis=0)])

    def update(self, moments: np.ndarray) -> None:
        """Fold in the result of ``moments``."""
        added, total, squares = moments
        seen = int(self.count)
        count = seen + int(added[0])
        old_variance = self.std.cpu().numpy().astype(np.float64) ** 2 - self.epsilon
        shift = total / count
        variance = np.maximum((seen * old_variance + squares) / count - shift**2, 0)
        self.mean.copy_(th.from_numpy((self.mean.cpu().numpy() + shift).astype(np.float32)))
        self.std.copy_(th.from_numpy(np.sqrt(variance + self.epsilon).astype(np.float32)))
        self.count.fill_(count)
