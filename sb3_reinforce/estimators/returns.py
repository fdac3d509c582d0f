"""Discounted sums within episodes: Monte-Carlo returns, lambda-returns, and sums over the past."""

import numpy as np


def discounted_returns(
    rewards: np.ndarray, episode_lengths: np.ndarray, gamma: float, tails: np.ndarray | None = None
) -> np.ndarray:
    """G_t = R_{t+1} + gamma G_{t+1}, starting afresh in each episode.

    :param tails: For each episode, the return that follows its last step. Zero by default.
    """
    returns, gamma = rewards.astype(np.float64), float(gamma)
    last_steps = episode_lengths.cumsum() - 1
    if tails is not None:
        returns[last_steps] += gamma * tails
    ends = set(last_steps.tolist())
    g = returns.data  # indexing this is several times quicker than indexing the array
    for t in reversed(range(len(g))):
        if t not in ends:
            g[t] += gamma * g[t + 1]  # type: ignore[call-overload]
    return returns


def discounted_history(values: np.ndarray, episode_lengths: np.ndarray, decay: float) -> np.ndarray:
    """H_t = x_{t-1} + decay H_{t-1}, and 0 at each episode's first step."""
    history = np.roll(discounted_returns(values[::-1], episode_lengths[::-1], decay)[::-1], 1)
    history[episode_lengths.cumsum() - episode_lengths] = 0
    return history


def lambda_returns(
    rewards: np.ndarray, values: np.ndarray, episode_lengths: np.ndarray, gamma: float, decay: float, tails: np.ndarray
) -> np.ndarray:
    """G_t = R_{t+1} + gamma ((1 - lambda) v(S_{t+1}) + lambda G_{t+1}). Less v(S_t), this is GAE's advantage.

    :param decay: lambda.
    :param tails: For each episode, the return that follows its last step.
    """
    expected_next = (1 - decay) * np.roll(values, -1)
    expected_next[episode_lengths.cumsum() - 1] = tails
    return discounted_returns(rewards + gamma * expected_next, episode_lengths, gamma * decay)
