"""Actions in a ``Box``: their range, and their way to the env."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_reinforce.spaces.observations import Observations, refuse_non_finite

#: Bounds wider than this only stand in for none.
WIDEST_RANGE = 1e12


def is_continuous(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box)


def middles_and_half_ranges(space: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    low, high = space.low.ravel().astype(np.float64), space.high.ravel().astype(np.float64)
    bounded = (high > low) & (high - low < WIDEST_RANGE)
    return np.where(bounded, (high + low) / 2, np.clip(0, low, high)), np.where(bounded, (high - low) / 2, 1)


def action_translator(policy: Any) -> Callable[[np.ndarray, Observations], np.ndarray] | None:
    """What turns a policy's ``Box`` actions into the env's: shaped, clipped or unsquashed, and rounded if they are integers.

    None for other spaces.
    """
    space = policy.action_space
    if not isinstance(space, spaces.Box):
        return None
    shape, low, high, squashed = (-1, *space.shape), space.low[None], space.high[None], policy.squash_output
    whole = space.dtype is not None and space.dtype.kind in "iu"

    def translate(actions: np.ndarray, observations: Observations) -> np.ndarray:
        # The env may drive something real, so it is never handed a NaN.
        if not math.isfinite(np.vdot(actions, actions)):
            refuse_non_finite("observation", observations)
            raise ValueError("The policy chose a NaN or infinite action: its weights diverged. Lower the learning rate.")
        actions = actions.reshape(shape)
        actions = policy.unscale_action(actions) if squashed else np.minimum(np.maximum(actions, low), high)
        return actions.round().astype(space.dtype) if whole else actions

    return translate


def clipping_report(actions: np.ndarray, policy: Any) -> dict[str, float]:
    """For the log: the share of a ``Box``'s action values that were outside its bounds."""
    space = policy.action_space
    if not isinstance(space, spaces.Box) or policy.squash_output:
        return {}
    outside = (actions < space.low.ravel()) | (actions > space.high.ravel())
    return {"clipped_action_fraction": np.count_nonzero(outside) / outside.size}
