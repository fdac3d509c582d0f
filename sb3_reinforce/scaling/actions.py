"""The scale of ``Box`` actions, which is sigma: the means' steps are measured in it, as is their distance beyond a bound."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th

from sb3_reinforce.ranks import Ranks

#: Each sigma starts at a share of its half-range. The noise of many actions adds up, so they divide this total among them,
#: within these limits.
TOTAL_SIGMA, SIGMA_LIMITS = 2.4, (0.3, 0.6)
WIDEST = 1.5
#: A step of the hidden layers moves the means as if the last layer's weights were at most this many sigmas.
MAX_GAIN = 5
#: A mean may lie this many sigmas beyond a bound. Further out, it is pulled back this hard for each sigma more.
FREE_EXCESS, PULL = 0.25, 0.2
#: Noise plainly spoils the actions where its size explains this share of the advantages' variance, give or take 4 sigma.
PLAIN_SHARE = 0.5
#: Log sigma then falls by the excess for every this many steps of the batch, but by 1 at most, or so many learning rates.
NARROWING_STEPS, NARROWING_RATES = 400, 200


def initial_sigmas(half_range: np.ndarray) -> np.ndarray:
    return min(max(TOTAL_SIGMA / len(half_range), SIGMA_LIMITS[0]), SIGMA_LIMITS[1]) * half_range


class ActionScale:
    def __init__(self, policy: Any, middle: np.ndarray, half_range: np.ndarray) -> None:
        self._middle, self._half_range = middle, half_range
        log_std = getattr(policy, "log_std", None)
        #: None where sigma depends on the state. That at the start then stands in for it.
        self._log_std = log_std if log_std is not None and log_std.shape == half_range.shape else None

    def _sigmas(self) -> np.ndarray:
        if self._log_std is None:
            return initial_sigmas(self._half_range)
        return np.exp(self._log_std.detach().cpu().float().numpy())

    def mean_units(self) -> np.ndarray:
        """Half-ranges at first. They fall with sigma, so that the means can become as exact as the task needs."""
        return self._half_range * np.minimum(self._sigmas() / initial_sigmas(self._half_range), 1)

    def hidden_unit(self, last_weight: th.Tensor) -> float:
        """Below 1 where the last layer would magnify a hidden layer's usual step into many sigmas."""
        sigmas = self._sigmas()
        gain = float(np.max(last_weight.detach().norm(dim=1).cpu().float().numpy()[: len(sigmas)] / sigmas))
        return MAX_GAIN / max(gain, MAX_GAIN)

    def pull(self) -> Callable[[np.ndarray], np.ndarray]:
        """What gives the slope that draws means back to their bounds. Far beyond one, all actions look alike."""
        sigmas = self._sigmas()
        reach = self._half_range + FREE_EXCESS * sigmas
        low, high, stiffness = np.array([self._middle - reach, self._middle + reach, PULL / sigmas**2], np.float32)
        return lambda means: (np.minimum(np.maximum(means, low), high) - means) * stiffness

    def widening(self, parameters: list[Any]) -> np.ndarray:
        """A flat gradient that raises each log sigma, as the entropy's does, up to ``WIDEST`` times its first value."""
        room = 1 - self._sigmas() / (WIDEST * initial_sigmas(self._half_range))
        slopes = np.clip(WIDEST / (WIDEST - 1) * room, -1, 1) / len(room) ** 0.5
        return np.concatenate([slopes if one is self._log_std else np.zeros(one.numel()) for one in parameters])

    def narrowing(
        self, gradients: dict[Any, th.Tensor], advantages: np.ndarray, learning_rate: float, ranks: Ranks
    ) -> np.ndarray | None:
        """By how much log sigma should fall beyond what a step's KL allows. In generous bounds it has a long way to go.

        :param gradients: By weight: uphill, and summed over all ranks' steps.
        """
        if self._log_std not in gradients:
            return None
        n_steps, total, squares = ranks.sum(np.array([len(advantages), advantages.sum(), advantages @ advantages]))
        slopes = -np.array(gradients[self._log_std].tolist()).clip(max=0)
        variation = squares - total**2 / n_steps
        explained = slopes**2 / (2 * n_steps)  # the variance of the slope of ln pi is 2
        excess = explained.sum() - PLAIN_SHARE * variation - 4**2 * len(slopes) * squares / n_steps
        if excess <= 0 or variation <= 0:
            return None
        fall = explained / explained.sum() * excess / variation * n_steps / NARROWING_STEPS
        return fall.clip(max=min(NARROWING_RATES * learning_rate, 1))

    @th.no_grad()
    def narrow(self, fall: np.ndarray) -> None:
        assert self._log_std is not None
        self._log_std -= self._log_std.new_tensor(fall.astype(np.float32))
