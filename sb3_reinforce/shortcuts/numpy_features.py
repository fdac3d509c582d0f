"""NumPy equivalents of SB3's preprocessing followed by a stock features extractor."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn

from sb3_reinforce.policies.features import UserFeatures
from sb3_reinforce.policies.normalizer import ObservationNormalizer
from sb3_reinforce.shortcuts import one_hot
from sb3_reinforce.spaces.observations import Observations, is_tabular, outside_space, sizes_of

#: Takes observations of the one space that it was made for.
type Features = Callable[[Any], np.ndarray]
FLOAT32 = np.dtype(np.float32)


def _flat(observations: np.ndarray) -> np.ndarray:
    if observations.dtype is FLOAT32 and observations.ndim == 2:
        return observations
    return observations.reshape(len(observations), -1).astype(np.float32, copy=False)


def _pixels(observations: np.ndarray) -> np.ndarray:
    return _flat(observations) / np.float32(255)


def _one_hot(columns: np.ndarray, values: np.ndarray, observations: np.ndarray) -> np.ndarray:
    hot = observations.reshape(len(observations), -1).take(columns, axis=1) == values
    if np.count_nonzero(hot) != observations.size:
        raise outside_space()
    return hot.astype(np.float32)


def _joined(parts: dict[str, Features], observations: dict[str, np.ndarray]) -> np.ndarray:
    return np.concatenate([part(observations[key]) for key, part in parts.items()], axis=1)


def _standardised(flat: Features, mean: np.ndarray, std: np.ndarray, clip: float, observations: Observations) -> np.ndarray:
    features = flat(observations) - mean
    features /= std
    np.minimum(features, clip, out=features)
    return np.maximum(features, -clip, out=features)


def flattened(space: spaces.Space, normalize_images: bool) -> Features:
    """Observations of ``space`` as float32 rows, preprocessed as SB3 does."""
    if isinstance(space, spaces.Dict):
        return partial(_joined, {key: flattened(part, normalize_images) for key, part in space.spaces.items()})
    if is_tabular(space):
        sizes = sizes_of(space)
        return partial(_one_hot, np.arange(len(sizes)).repeat(sizes), np.concatenate([np.arange(n) for n in sizes]))
    return _pixels if normalize_images and is_image_space(space) else _flat


def numpy_features(extractor: nn.Module, space: spaces.Space, normalize_images: bool) -> Features | None:
    """What ``extractor`` computes, or None unless it is exactly a stock type without weights."""
    if type(extractor) is UserFeatures:
        return extractor.rows
    flat = flattened(space, normalize_images)
    if type(extractor) is ObservationNormalizer:
        return partial(_standardised, flat, extractor.mean.numpy()[None], extractor.std.numpy()[None], extractor.clip)
    if type(extractor) in (FlattenExtractor, CombinedExtractor):
        leaves = [module for module in extractor.modules() if not list(module.children())]
        if all(type(leaf) is nn.Flatten for leaf in leaves):
            return one_hot.OneHotFeatures(space) if one_hot.is_worth_it(space) else flat  # type: ignore[arg-type]
    return None
