"""Choosing actions while learning. No value or log-probability is computed here."""

from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np
import torch as th

from sb3_reinforce.policies.methods import PolicyMethods
from sb3_reinforce.spaces.observations import Observations, refuse_non_finite
from sb3_reinforce.spaces.steps import Steps

#: Maps observations, episode starts and masks to flat, unclipped actions.
type Actor = Callable[[Observations, np.ndarray, np.ndarray | None], np.ndarray]


def _renew_sde_noise(policy: Any, envs: np.ndarray) -> None:
    """An episode gets noise of its own. Otherwise a baseline made of its peers would cancel its exploration."""
    distribution = policy.action_dist
    old = distribution.exploration_matrices
    policy.reset_noise(len(envs))
    renewed = th.as_tensor(envs, device=old.device)[:, None, None]
    distribution.exploration_matrices = th.where(renewed, distribution.exploration_matrices, old)


def policy_actor(
    methods: PolicyMethods, greedy: bool, n_envs: int, sde_sample_freq: int, memories: np.ndarray | None
) -> Actor:
    """An actor for one stretch of play, by the policy's own methods."""
    policy, clock, states = methods.policy, count(), None

    @th.no_grad()
    def act(observations: Observations, starts: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        nonlocal states
        refuse_non_finite("observation", observations)  # torch would blame the distribution
        tick = next(clock)
        if getattr(policy, "use_sde", False):
            if tick == 0 or (sde_sample_freq > 0 and tick % sde_sample_freq == 0):
                policy.reset_noise(n_envs)
            elif starts.any():
                _renew_sde_noise(policy, starts)
        actions, states = methods.act(Steps(observations, None, masks, starts, memories), states, greedy)
        return actions

    return act
