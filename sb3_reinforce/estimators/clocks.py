"""Noticing that the observation shows the time.

A time limit is then an ending. The critic is never fitted to the clock's last reading, so nothing would correct its guess
of what follows, and an early guess that all is lost would teach the policy that it might as well fail.
"""

from collections import deque

import numpy as np

from sb3_reinforce.estimators.batch import Batch
from sb3_reinforce.policies.steps import Observations, stack, take

#: A clock may stray from a straight line by this share of a tick, and by float32's rounding.
TOLERANCE, ROUNDING = 0.05, 3e-7
#: It is judged on about this many steps.
N_READINGS = 24


def _rows(observations: Observations) -> np.ndarray:
    parts = observations.values() if isinstance(observations, dict) else [observations]
    return np.concatenate([np.reshape(part, (len(part), -1)) for part in parts], axis=1, dtype=np.float64)


def _has_clock(rows: np.ndarray, timesteps: np.ndarray) -> bool:
    """Whether some column is a + b t, with b not 0."""
    first, last = timesteps.argmin(), timesteps.argmax()
    n_ticks = timesteps[last] - timesteps[first]
    ticks = (rows[last] - rows[first]) / n_ticks
    errors = np.abs(rows - rows[first] - (timesteps - timesteps[first])[:, None] * ticks).max(axis=0)
    rounding = ROUNDING * np.abs(rows[first])
    return bool(((errors <= TOLERANCE * np.abs(ticks) + rounding) & (n_ticks * np.abs(ticks) > 10 * rounding)).any())


def shows_clock(batch: Batch) -> bool:
    """False if no time limit was met. A clock that comes round again, as the hour of the day does, does not count."""
    if not (cut := list(batch.final_observations)[:N_READINGS]):
        return False
    sample = np.arange(N_READINGS) * len(batch) // N_READINGS
    finals = stack([batch.final_observations[episode] for episode in cut], np.stack)
    rows = _rows(stack([batch.steps(sample).observations, finals], np.concatenate))
    return _has_clock(rows, np.concatenate([batch.timesteps[sample], batch.episode_lengths[cut]]))


class ClockWatch:
    """The same for online learning, from the first step and the last two of the latest episodes that were cut."""

    def __init__(self) -> None:
        self._starts: dict[int, tuple[int, Observations]] = {}
        self._readings: deque[tuple[np.ndarray, int]] = deque(maxlen=N_READINGS)

    def begin(self, envs: list[int], now: int, observations: Observations) -> None:
        """:param now: The steps that each env has made."""
        self._starts.update(dict.fromkeys(envs, (now, observations)))

    def shows_clock(self, env: int, now: int, observations: Observations, finals: Observations) -> bool:
        """Call this when a time limit cuts the episode of ``env``, whose last step led from one to the other."""
        if env not in self._starts:
            return False
        began, firsts = self._starts[env]
        for seen, t in ((firsts, 0), (observations, now - began - 1), (finals, now - began)):
            self._readings.append((_rows(take(seen, [env]))[0], t))
        return _has_clock(*map(np.array, zip(*self._readings, strict=True)))
