"""Running a recurrent policy's methods over whole episodes."""

from collections.abc import Callable

import numpy as np
import torch as th

from sb3_reinforce.spaces.steps import Steps


def over_episodes(method: Callable[[Steps, int], th.Tensor], data: Steps) -> th.Tensor:
    """The result for each row of consecutive episodes.

    :param method: Takes episodes padded to one length and laid end to end, as sb3-contrib expects, and their number.
    """
    firsts = np.flatnonzero(data.episode_starts.cpu().numpy())
    lengths = np.diff(firsts, append=len(data.episode_starts))
    # Only episodes of like length are padded together, so padding at most doubles the work.
    octaves = np.log2(lengths).astype(int)
    results, rows = [], []
    for octave in np.unique(octaves):
        alike = octaves == octave
        times = np.arange(lengths[alike].max())
        real = (times < lengths[alike, None]).ravel()
        padded_rows = np.where(real, (firsts[alike, None] + times).ravel(), 0)
        padded = Steps(data.observations, data.actions, data.action_masks).take(th.from_numpy(padded_rows))
        # Each episode begins from a zero state, so there is nothing to forget.
        padded.episode_starts = data.episode_starts.new_zeros(len(real))
        results.append(method(padded, int(alike.sum()))[th.from_numpy(real)])
        rows.append(padded_rows[real])
    return th.cat(results)[th.from_numpy(np.concatenate(rows).argsort())]
