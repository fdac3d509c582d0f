"""Spreading an unusually large gradient over the next updates.

Clipping, a bound on the KL and a natural step all give a large gradient about the weight of a small one. Alone, they
would follow the commonest gradient and not the mean one, and so overlook a rare large reward.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from sb3_reinforce.scaling.running import RunningMean

#: An update takes at most this many times the usual norm.
LIMIT = 2
#: What would not be used up in this many updates is dropped, so that one freak reward cannot steer a whole run.
MAX_UPDATES = 10


@dataclass(frozen=True)
class Overflow:
    #: A mean of logarithms, each within the limit, which like a median is hardly moved by the large ones.
    log_norm: RunningMean = field(default_factory=RunningMean)
    #: Empty if nothing is carried.
    carried: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))

    @property
    def usual_norm(self) -> float:
        return math.exp(self.log_norm.value) if self.log_norm.weight else 0.0

    def spread(self, gradient: np.ndarray, norm_of: Callable[[np.ndarray], float], decay: float) -> tuple[Self, np.ndarray]:
        """What is left over, and the gradient to follow now.

        :param decay: The share of the usual norm that is left standing.
        """
        norm = norm_of(gradient)
        limit = LIMIT * self.usual_norm or norm
        log_norm = self.log_norm.joined_by(math.log(min(max(norm, limit / LIMIT**2), limit)), decay) if norm else self.log_norm
        if self.carried.shape == gradient.shape:
            gradient = gradient + self.carried
            norm = norm_of(gradient)
        if norm <= limit:
            return type(self)(log_norm), gradient
        carried = gradient * (min(norm - limit, MAX_UPDATES * limit) / norm)
        return type(self)(log_norm, carried), gradient * (limit / norm)
