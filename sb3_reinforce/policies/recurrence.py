"""Running a recurrent policy's methods over episodes.

``memories`` have shape (episodes, 4, layers, width): the actor's hidden and cell state, and then the critic's.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th

from sb3_reinforce.extras import import_extra
from sb3_reinforce.spaces.steps import Steps


def lstm_states(memories: th.Tensor) -> Any:
    """In sb3-contrib's form, with the actor's as ``pi`` and the critic's as ``vf``."""
    parts = memories.permute(1, 2, 0, 3).contiguous().unbind()
    return import_extra("sb3_contrib.common.recurrent.type_aliases", "contrib").RNNStates(parts[:2], parts[2:])


def over_episodes(method: Callable[[Steps, Any], th.Tensor], data: Steps, memories: th.Tensor) -> th.Tensor:
    """The result for each row of consecutive episodes.

    :param method: Takes episodes padded to one length and laid end to end, as sb3-contrib expects, and their first states.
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
        # Each episode begins from a state of its own, so there is nothing to forget.
        padded.episode_starts = data.episode_starts.new_zeros(len(real))
        results.append(method(padded, lstm_states(memories[th.from_numpy(alike)]))[th.from_numpy(real)])
        rows.append(padded_rows[real])
    return th.cat(results)[th.from_numpy(np.concatenate(rows).argsort())]
