"""Monte-Carlo returns."""

import numpy as np


def discounted_returns(
    rewards: np.ndarray, episode_lengths: np.ndarray, gamma: float, tails: np.ndarray | None = None
) -> np.ndarray:
    """G_t = R_{t+1} + gamma G_{t+1}, starting afresh in each episode.

    :param tails: For each episode, the return that follows its last step. Zero by default.
    """
    rewards, discounts = rewards.astype(np.float64), np.full(len(rewards), float(gamma))
    last_steps = episode_lengths.cumsum() - 1
    discounts[last_steps] = 0
    if tails is not None:
        rewards[last_steps] += gamma * tails
    following, backwards = 0.0, zip(rewards[::-1].data, discounts[::-1].data, strict=True)
    return np.fromiter((following := reward + discount * following for reward, discount in backwards), np.float64)[::-1].copy()
