"""Whether a time limit ends the task, or only cuts it short.

Where the observation foretells the limit, it is taken for an ending. The critic is never fitted to a clock's last reading,
so nothing would correct its guess of what follows. An odometer looks just the same, so the model says what it assumed.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from sb3_reinforce.scaling.running import Reservoir

N_LAST_READINGS = 16
#: An input foretells the limit if at most this share of its readings go as far as the last ones of all episodes do,
EDGE_SHARE = 0.15
#: or come within this share of its range of them, as those of an input that settles do;
TOLERANCE = 0.02
#: and if chance would do that no more often than this.
FALSE_ALARMS = 1e-4


@dataclass(frozen=True)
class TimeLimits:
    readings: Reservoir = field(default_factory=Reservoir)
    #: The final observations of the latest episodes that were cut.
    last_readings: Reservoir = field(default_factory=Reservoir)
    #: The index of an input that foretells the limit.
    clock: int | None = None

    def joined_by(self, sample: np.ndarray, finals: np.ndarray) -> Self:
        """:param finals: The readings at which a time limit cut an episode."""
        readings = self.readings.joined_by(sample)
        if not len(finals):
            return replace(self, readings=readings)
        last = self.last_readings.joined_by(finals, N_LAST_READINGS)
        return type(self)(readings, last, _clock(readings.rows, last.rows))


def _clock(readings: np.ndarray, last: np.ndarray) -> int | None:
    readings, last = np.ascontiguousarray(readings.T), last.T
    margin = TOLERANCE * np.ptp(readings, axis=1, keepdims=True)
    as_high = readings >= last.min(axis=1, keepdims=True) - margin
    as_low = readings <= last.max(axis=1, keepdims=True) + margin
    counts = np.minimum(as_high.sum(axis=1), as_low.sum(axis=1))
    share = max((counts.min() + 1) / (readings.shape[1] + 1), TOLERANCE)
    chance = 2 * len(readings) * share ** last.shape[1]
    return int(counts.argmin()) if share <= EDGE_SHARE and chance <= FALSE_ALARMS else None
