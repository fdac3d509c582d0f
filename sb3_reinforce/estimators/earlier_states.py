"""States from earlier batches, at which a step must be short too.

A batch of fixed length may show only one phase of an episode, such as summer. A step that is small there can be any size
in winter, unless its KL is also measured on some of winter's states.
"""

import numpy as np

from sb3_reinforce.estimators.batch import Batch
from sb3_reinforce.spaces.steps import Steps

#: Half a chunk is kept, from this many batches.
N_BATCHES = 32


class EarlierStates:
    def __init__(self) -> None:
        self._parts: list[Steps] = []
        self._n_seen = 0

    def exchange(self, batch: Batch, rng: np.random.Generator) -> list[Steps]:
        """Give the states so far, and take some of this batch's. Every batch of the run is as likely to be among them."""
        part = batch.steps(rng.integers(len(batch), size=max(batch.chunk_rows // (2 * N_BATCHES), 1)))
        earlier = [one for one in self._parts if (one.action_masks is None) == (part.action_masks is None)]
        self._n_seen += 1
        if len(self._parts) < N_BATCHES:
            self._parts.append(part)
        elif (place := rng.integers(self._n_seen)) < N_BATCHES:
            self._parts[place] = part
        return [Steps.joined(earlier)] if earlier else []
