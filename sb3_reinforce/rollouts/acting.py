"""Choosing actions while learning. No value or log-probability is computed here."""

import math
from collections.abc import Callable, Iterator
from itertools import count, repeat
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_reinforce.policies.heads import Head, apply_masks
from sb3_reinforce.policies.network import Observations, Steps, all_finite
from sb3_reinforce.policies.numpy_network import NumpyNetwork
from sb3_reinforce.policies.view import PolicyView

#: Maps observations, episode starts and masks to flat, unclipped actions.
Actor = Callable[[Observations, np.ndarray, np.ndarray | None], np.ndarray]

NOISE_BLOCK_ROWS = 256


def refuse_non_finite(name: str, values: Observations) -> None:
    if not all_finite(values):
        raise ValueError(
            f"The env returned a NaN or infinite {name}, and no update used it. "
            "Fix the env; SB3's VecCheckNan wrapper stops at the step that does it."
        )


def _noise(head: Head, rng: np.random.Generator, n_envs: int) -> Iterator[np.ndarray]:
    """One step's noise at a time, drawn in blocks."""
    while True:
        yield from head.noise(rng, (max(1, NOISE_BLOCK_ROWS // n_envs), n_envs))


def make_actor(view: PolicyView, rng: np.random.Generator | None, n_envs: int, sde_sample_freq: int) -> Actor:
    """An actor for one stretch of play. Without ``rng`` it is greedy."""
    if view.opaque:
        return _policy_actor(view, rng is None, n_envs, sde_sample_freq)
    draw = (repeat(None) if rng is None else _noise(view.head, rng, n_envs)).__next__
    choose, network = view.head.choose, view.actor
    forward = network.forward if isinstance(network, NumpyNetwork) else lambda rows: network.output(Steps(rows))
    state = None

    def act(observations: Observations, starts: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        output = forward(observations)
        return choose(output if masks is None else apply_masks(output, masks), draw())

    def act_with_memory(observations: Observations, starts: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        nonlocal state
        output, state = view.recurrent_step(observations, state, starts)
        return choose(apply_masks(output, masks), draw())

    return act_with_memory if view.recurrent else act


def _renew_sde_noise(policy: Any, envs: np.ndarray) -> None:
    """An episode gets noise of its own. Otherwise a baseline made of its peers would cancel its exploration."""
    distribution = policy.action_dist
    old = distribution.exploration_matrices
    policy.reset_noise(len(envs))
    renewed = th.as_tensor(envs, device=old.device)[:, None, None]
    distribution.exploration_matrices = th.where(renewed, distribution.exploration_matrices, old)


def _policy_actor(view: PolicyView, greedy: bool, n_envs: int, sde_sample_freq: int) -> Actor:
    clock = count()

    def act(observations: Observations, starts: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        refuse_non_finite("observation", observations)  # torch would blame the distribution
        tick = next(clock)
        if getattr(view.policy, "use_sde", False):
            if tick == 0 or (sde_sample_freq > 0 and tick % sde_sample_freq == 0):
                view.policy.reset_noise(n_envs)
            elif starts.any():
                _renew_sde_noise(view.policy, starts)
        return view.sample_by_policy(Steps(observations, masks=masks), greedy)

    return act


def action_translator(policy: Any) -> Callable[[np.ndarray, Observations], np.ndarray] | None:
    """What turns a policy's ``Box`` actions into the env's: shaped, and clipped or unsquashed. None for other spaces."""
    space = policy.action_space
    if not isinstance(space, spaces.Box):
        return None
    shape, low, high, squashed = (-1, *space.shape), space.low[None], space.high[None], policy.squash_output

    def translate(actions: np.ndarray, observations: Observations) -> np.ndarray:
        # The env may drive something real, so it is never handed a NaN.
        if not math.isfinite(np.vdot(actions, actions)):
            refuse_non_finite("observation", observations)
            raise ValueError("The policy chose a NaN or infinite action: its weights diverged. Lower the learning rate.")
        actions = actions.reshape(shape)
        return policy.unscale_action(actions) if squashed else np.minimum(np.maximum(actions, low), high)

    return translate
