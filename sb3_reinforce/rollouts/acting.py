"""Choosing actions while learning. No value or log-probability is computed here."""

import math
from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_reinforce.policies.methods import PolicyMethods
from sb3_reinforce.policies.steps import Observations, Steps, all_finite

#: Maps observations, episode starts and masks to flat, unclipped actions.
type Actor = Callable[[Observations, np.ndarray, np.ndarray | None], np.ndarray]


def refuse_non_finite(name: str, values: Observations) -> None:
    if not all_finite(values):
        raise ValueError(
            f"The env returned a NaN or infinite {name}, and no update used it. "
            "Fix the env; SB3's VecCheckNan wrapper stops at the step that does it."
        )


def _renew_sde_noise(policy: Any, envs: np.ndarray) -> None:
    """An episode gets noise of its own. Otherwise a baseline made of its peers would cancel its exploration."""
    distribution = policy.action_dist
    old = distribution.exploration_matrices
    policy.reset_noise(len(envs))
    renewed = th.as_tensor(envs, device=old.device)[:, None, None]
    distribution.exploration_matrices = th.where(renewed, distribution.exploration_matrices, old)


def policy_actor(methods: PolicyMethods, greedy: bool, n_envs: int, sde_sample_freq: int) -> Actor:
    """An actor for one stretch of play, by the policy's own methods."""
    policy, clock, memory = methods.policy, count(), None

    @th.no_grad()
    def act(observations: Observations, starts: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        nonlocal memory
        refuse_non_finite("observation", observations)  # torch would blame the distribution
        tick = next(clock)
        if getattr(policy, "use_sde", False):
            if tick == 0 or (sde_sample_freq > 0 and tick % sde_sample_freq == 0):
                policy.reset_noise(n_envs)
            elif starts.any():
                _renew_sde_noise(policy, starts)
        actions, memory = methods.act(Steps(observations, None, masks, starts), memory, greedy)
        return actions

    return act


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
