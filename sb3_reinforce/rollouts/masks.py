"""Action masks, by MaskablePPO's conventions."""

from typing import Any

import numpy as np

from sb3_reinforce.policies.heads import Categorical, Head

MASK_METHOD = "action_masks"


def checked_masks(masks: Any, head: Head, n_rows: int, idle: np.ndarray | None = None) -> np.ndarray:
    """``masks`` as a new boolean array of shape (rows, logits), with something legal in every choice.

    :param idle: Rows whose action will be ignored. Anything is legal there.
    """
    assert isinstance(head, Categorical)
    masks = np.array(masks, dtype=bool)
    if masks.size != n_rows * head.size:
        raise ValueError(
            f"An action mask needs {head.size} entries for each observation, one for each value of each action; "
            f"got shape {masks.shape} for {n_rows} observation(s). Fix the env's {MASK_METHOD}()."
        )
    masks = masks.reshape(n_rows, head.size)
    if idle is not None:
        masks[idle] = True
    possible = np.logical_or.reduceat(masks, head.offsets, axis=1)
    if np.count_nonzero(possible) < possible.size:
        raise ValueError(
            f"The action mask of env {possible.all(axis=1).argmin()} leaves no legal action. "
            "End the episode in such a state, or add an action that is always legal."
        )
    return masks
