"""Features in torch: the user's own functions, and calling any extractor."""

from collections.abc import Callable
from typing import Any, override

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_reinforce.spaces.observations import Observations, count_rows, example_row, map_observations, take


class UserFeatures(BaseFeaturesExtractor):
    """Applies ``function(observation)``, or ``function(observation, action)`` for each of ``n_actions`` actions."""

    def __init__(self, observation_space: spaces.Space, function: Callable[..., ArrayLike], n_actions: int = 0) -> None:
        arguments: list[tuple[int, ...]] = [(action,) for action in range(n_actions)] or [()]
        super().__init__(observation_space, np.size(function(take(example_row(observation_space), 0), *arguments[0])))
        self.function = function
        self._arguments = arguments

    def rows(self, observations: Observations) -> np.ndarray:
        count = count_rows(observations)
        rows = [self.function(take(observations, row), *rest) for row in range(count) for rest in self._arguments]
        return np.array(rows, dtype=np.float32).reshape(len(rows), self.features_dim)

    @override
    def forward(self, observations: Any) -> th.Tensor:
        device = (next(iter(observations.values())) if isinstance(observations, dict) else observations).device
        return th.as_tensor(self.rows(map_observations(lambda part: part.cpu().numpy(), observations)), device=device)


def extract(policy: Any, extractor: nn.Module, observations: Any) -> th.Tensor:
    """One extractor's features."""
    if isinstance(extractor, UserFeatures):  # the user's functions see observations as the env gave them
        return extractor(observations)
    return extractor(preprocess_obs(observations, policy.observation_space, policy.normalize_images))
