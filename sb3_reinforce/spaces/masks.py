"""Action masks, by MaskablePPO's conventions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_reinforce.spaces.observations import sizes_of

MASK_METHOD = "action_masks"


def mask_checker(space: Any) -> Callable[..., np.ndarray]:
    sizes = np.full(space.shape, 2) if isinstance(space, spaces.MultiBinary) else sizes_of(space)
    return partial(_checked, int(sizes.sum()), sizes.cumsum() - sizes)


def _checked(size: int, offsets: np.ndarray, masks: Any, n_rows: int, idle: np.ndarray | None = None) -> np.ndarray:
    """``masks`` as a new boolean array of shape (rows, logits), with something legal in every choice.

    :param idle: Rows whose action will be ignored. Anything is legal there.
    """
    masks = np.array(masks, dtype=bool)
    if masks.size != n_rows * size:
        raise ValueError(
            f"An action mask needs {size} entries for each observation, one for each value of each action; "
            f"got shape {masks.shape} for {n_rows} observation(s). Fix the env's {MASK_METHOD}()."
        )
    masks = masks.reshape(n_rows, size)
    if idle is not None:
        masks[idle] = True
    possible = np.logical_or.reduceat(masks, offsets, axis=1)
    if np.count_nonzero(possible) < possible.size:
        raise ValueError(
            f"The action mask of env {possible.all(axis=1).argmin()} leaves no legal action. "
            "End the episode in such a state, or add an action that is always legal."
        )
    return masks
