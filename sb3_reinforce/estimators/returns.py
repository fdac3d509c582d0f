"""Monte-Carlo returns."""

import numpy as np


def discounted_returns(
    rewards: np.ndarray, episode_lengths: np.ndarray, gamma: float, tails: np.ndarray | None = None
) -> np.ndarray:
    """G_t = R_{t+1} + gamma G_{t+1}, starting afresh in each episode.

    :param tails: For each episode, the return that follows its last step. Zero by default.
    """
    returns = np.empty(len(rewards))
    tails = np.zeros(len(episode_lengths)) if tails is None else tails
    stop = 0
    for length, following in zip(episode_lengths.tolist(), tails.tolist(), strict=True):
        start, stop = stop, stop + length
        backwards = [following := reward + gamma * following for reward in rewards[start:stop][::-1].tolist()]
        returns[start:stop] = backwards[::-1]
    return returns
