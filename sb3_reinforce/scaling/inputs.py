"""The centre and the spread of each input of a layer."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from sb3_reinforce.scaling.running import Reservoir

#: A reading is usual within this many median deviations of the median, which is 3.4 sigma of a normal distribution.
USUAL_REACH = 5
#: Float32 arithmetic leaves errors of up to about this share of the numbers that went in.
ROUND_OFF = 1e-6
#: An endless episode counts as a new one after this many steps.
LONG_EPISODE = 4000
#: Sorting costs more than a small update, so the readings are measured again only once this share of them is new.
NEW_SHARE = 0.25


class Prior(NamedTuple):
    """What the spaces say of each input, before any is seen."""

    #: False for those whose ``centre`` and ``spread`` are known: one-hot states, and the features of a CNN.
    measured: np.ndarray
    centre: np.ndarray
    spread: np.ndarray
    #: The size of the numbers from which it was presumably computed.
    magnitude: np.ndarray


@dataclass(frozen=True)
class InputScale:
    """A sentinel such as -999, a burst or a heavy tail sets the ``spread``, beside which the other readings are a sliver.

    So the ``centre`` and the ``usual_spread`` leave such readings out. For ordinary data the two spreads are the same.
    Both are 0 for an input that has never varied.
    """

    centre: np.ndarray
    spread: np.ndarray
    usual_spread: np.ndarray
    readings: Reservoir = field(default_factory=Reservoir)
    n_episodes: float = 0.0
    n_steps: int = 0
    n_new_readings: int = 0

    def joined_by(self, sample: np.ndarray, n_steps: int, n_episodes: int, prior: Prior, centred: bool) -> Self:
        """
        :param sample: Rows of the measured inputs, from ``n_steps`` steps in which ``n_episodes`` began.
        :param centred: False for a layer without a bias, which cannot make up for a shift.
        """
        readings, n_new = self.readings.joined_by(sample), self.n_new_readings + len(sample)
        joined = replace(self, readings=readings, n_episodes=self.n_episodes + n_episodes, n_steps=self.n_steps + n_steps)
        if n_new < NEW_SHARE * len(readings.rows):
            return replace(joined, n_new_readings=n_new)
        centre, spread, usual_spread = prior.centre * centred, prior.spread.copy(), prior.spread.copy()
        centre[prior.measured], spread[prior.measured], usual_spread[prior.measured] = _measure(readings.rows, centred)
        round_off = ROUND_OFF * np.maximum(np.abs(centre), prior.magnitude)
        # It falls only with the spread. Weights that were made for all of a pendulum's swing must not step by its jitter.
        usual_spread = np.maximum(usual_spread, self.usual_spread)
        usual_spread = np.where(usual_spread > round_off, np.minimum(usual_spread, spread), spread)
        # An input that is constant just now keeps the spread that it last had.
        varies = spread > round_off
        spread, usual_spread = np.where(varies, spread, self.spread), np.where(varies, usual_spread, self.usual_spread)
        return replace(joined, centre=centre, spread=spread, usual_spread=usual_spread, n_new_readings=0)

    def gains(self, n_units: int, saturates: bool, prior: Prior) -> np.ndarray:
        """What standardises each input for each unit of the layer; one row, if that serves all units.

        Units that saturate can afford to magnify the usual readings, as the others then merely saturate them. Only every
        second unit does, so that the rest still see the other inputs meanwhile. The rest also start slowly: one episode
        does not show how far an input, such as a price or a date, moves between episodes.
        """
        gain = _inverse(self.spread)
        if not saturates:
            return gain
        trust = 1 - 1 / max(self.n_episodes, self.n_steps / LONG_EPISODE, 1)
        bold, cautious = _inverse(self.usual_spread), np.where(prior.measured, trust * gain, gain)
        return gain if np.array_equal(bold, cautious) else np.array([bold, cautious])[np.arange(n_units) % 2]


def _inverse(spread: np.ndarray) -> np.ndarray:
    return np.divide(1, spread, out=np.zeros_like(spread), where=spread > 0)


def _measure(rows: np.ndarray, centred: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each column's centre, spread and usual spread. Among the *distinct* values, a sentinel counts only once."""
    values = np.sort(np.ascontiguousarray(rows.T), axis=1)
    distinct = np.diff(values, axis=1, prepend=-np.inf) > 0
    distances = np.abs(values - _median_of(values, distinct))
    usual = distances <= USUAL_REACH * _median_of(distances, distinct)
    centre = centred * values.mean(axis=1, where=usual, dtype=np.float64)
    squares = (values - centre[:, None]) ** 2
    return centre, squares.mean(axis=1) ** 0.5, squares.mean(axis=1, where=usual) ** 0.5


def _median_of(values: np.ndarray, counted: np.ndarray) -> np.ndarray:
    in_order = np.sort(np.where(counted, values, np.inf), axis=1)
    return np.take_along_axis(in_order, counted.sum(axis=1, keepdims=True) // 2, axis=1)
