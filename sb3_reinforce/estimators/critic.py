"""Baselines that are learned: the critic regressed on Monte-Carlo returns."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from torch import nn

from sb3_reinforce.estimators.baselines import Baseline
from sb3_reinforce.estimators.batch import Batch
from sb3_reinforce.estimators.normalization import RunningMean, Statistics, mean_over_ranks
from sb3_reinforce.estimators.weights import Weights
from sb3_reinforce.policies.catalogue import overrides
from sb3_reinforce.policies.network import Pass, Steps, all_finite, stack
from sb3_reinforce.policies.numpy_network import NumpyNetwork
from sb3_reinforce.policies.view import PolicyView
from sb3_reinforce.ranks import Ranks

TARGET_DECAY = 0.9
CALIBRATION_MARGIN = 4
AUTO_RATE = 0.1
AUTO_RATE_SAMPLE = 8


def fit_report(values: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    """A2C's two figures for a critic."""
    errors, spread = targets - values, float(targets.var())
    explained = 1 - float(errors.var()) / spread if spread else math.nan
    return {"value_loss": float(np.vdot(errors, errors)) / len(errors), "explained_variance": explained}


def set_auto_rate(critic: Weights, steps: Steps, load: float, statistics: Statistics, ranks: Ranks) -> None:
    """``critic_learning_rate="auto"``: alpha_w = 0.1 / E[|grad v|^2], over every step seen so far.

    :param load: The number of errors summed in one update, over its divisor. Many at once would overshoot and
        diverge, so the rate is kept to where their sum can at most remove the error.
    """
    network, n_rows = critic.network, len(steps.actions)
    traced = network.trace(steps)
    if isinstance(network, NumpyNetwork) and len(network.parameters) == 1:  # linear: grad v is x(s)
        squares = (network.features(steps.observations) ** 2).sum(axis=1)
    else:
        rows = np.unique(np.linspace(0, n_rows - 1, AUTO_RATE_SAMPLE).astype(int))
        slopes = (np.outer(np.arange(n_rows) == row, np.arange(traced.output.shape[1]) == 0) for row in rows)
        squares = np.array([(traced.gradient(slope) ** 2).sum() for slope in slopes])
    square, weight, load = ranks.mean(np.array([squares.mean(), n_rows, load], dtype=np.float64)).tolist()
    expected = RunningMean(statistics, "value_gradient_square", decay=1.0).add(square, weight)
    for group in critic.optimizer.param_groups:
        group["lr"] = min(AUTO_RATE, 1 / load) / expected if expected else 0.0


@dataclass
class ValueBaseline(Baseline):
    """v(S_t, w), moved by w += alpha_w sum_t (G_t - v(S_t, w)) grad v(S_t, w) over the batch's divisor.

    :param standardise: Fit in units of the returns' running size, so that one learning rate suits any rewards.
    """

    view: PolicyView
    critic: Weights
    n_epochs: int
    max_grad_norm: float | None
    standardise: bool
    auto_rate: bool
    statistics: Statistics
    ranks: Ranks
    #: The last gradient's norm, to log.
    grad_norm: float = 0.0

    def predict(self, batch: Batch) -> np.ndarray:
        return self._outputs(batch)[:, 0]

    def _outputs(self, batch: Batch) -> np.ndarray:
        return np.concatenate([self.view.critic.output(steps) for steps in batch.in_chunks(self.view.recurrent)])

    def calibrate(self, batch: Batch, returns: np.ndarray) -> None:
        """On a first batch: shrink an untrained critic whose random output would drown small returns."""
        layer = self._scalable_layer()
        # SB3 starts the bias at zero, so any other value means weights brought from elsewhere.
        if layer is None or layer.bias is None or layer.bias.any():
            return
        size, noise = (mean_over_ranks(values**2, self.ranks) ** 0.5 for values in (returns, self._outputs(batch)))
        if 0 < CALIBRATION_MARGIN * size < noise < math.inf:
            for parameter in layer.parameters():
                parameter.data.mul_(size / noise)

    def tails(self, batch: Batch) -> np.ndarray:
        """v(final observation) for each episode that a time limit cut, and 0 for the others."""
        tails = np.zeros(len(batch.episode_lengths))
        cut = list(batch.final_observations)
        size = 1 if self.view.recurrent else batch.chunk_rows
        for start in range(0, len(cut), size):
            episodes = cut[start : start + size]
            steps = Steps(stack([batch.final_observations[episode] for episode in episodes], np.stack))
            if not all_finite(steps.observations):
                raise ValueError("An episode's final observation is NaN or infinite, so the update was not made. Fix the env.")
            if self.view.recurrent:
                before = batch.steps(batch.episode(episodes[0]))
                steps = Steps(stack([before.observations, steps.observations], np.concatenate))
                steps.starts = np.arange(len(before.actions) + 1) == 0
            tails[episodes] = self.view.critic.output(steps)[-len(episodes) :, 0]
        return tails

    def fit(self, batch: Batch, returns: np.ndarray) -> None:
        chunks = batch.chunks(self.view.recurrent)
        with self._standardised(returns) as unit:
            if self.auto_rate:
                set_auto_rate(
                    self.critic, batch.steps(chunks[0]), len(batch) / batch.nominal_size, self.statistics, self.ranks
                )
            targets = (returns / unit).astype(np.float32)
            for _ in range(self.n_epochs):
                first, *others = chunks
                gradient = self._gradient(batch.steps(first), targets[first])
                for rows in others:
                    gradient += self._gradient(batch.steps(rows), targets[rows])
                self._ascend(gradient, batch)

    def _gradient(self, steps: Steps, targets: np.ndarray) -> np.ndarray:
        traced = self.view.critic.trace(steps)
        return traced.gradient(self._errors(traced, steps, targets))

    def _errors(self, traced: Pass, steps: Steps, targets: np.ndarray) -> np.ndarray:
        return targets[:, None] - traced.output

    def _ascend(self, gradient: np.ndarray, batch: Batch) -> None:
        self.grad_norm = self.critic.ascend(self.ranks.mean(gradient / batch.nominal_size), self.max_grad_norm)

    def _scalable_layer(self) -> nn.Linear | None:
        layer = self.view.value_layer
        scalable = self.standardise and type(layer) is nn.Linear and not overrides(self.view.policy, ("predict_values",))
        return layer if scalable else None

    @contextmanager
    def _standardised(self, returns: np.ndarray) -> Iterator[float]:
        """Rescale the last layer to predict in a unit near the returns' size, and back again afterwards.

        This is PopArt, except that outside the fit the critic speaks in plain returns, as PPO's does.
        """
        layer = self._scalable_layer()
        if layer is None:
            yield 1.0
            return
        square = RunningMean(self.statistics, "target_square", TARGET_DECAY).add(mean_over_ranks(returns**2, self.ranks))
        # A power of two, so that the round trip is exact.
        unit = 2.0 ** min(max(round(math.log2(square) / 2), -30), 60) if square else 1.0
        tensors = [parameter.data for parameter in layer.parameters()]
        for tensor in tensors:
            tensor.div_(unit)
        try:
            yield unit
        finally:
            for tensor in tensors:
                tensor.mul_(unit)


class StepwiseValueBaseline(ValueBaseline):
    """The book's order: at each t in turn, delta is taken with the current w, and then w moves.

    No change of theta affects that sequence, so all of it runs in ``predict``, and each value predates its own step.
    """

    def predict(self, batch: Batch) -> np.ndarray:
        values = np.empty(len(batch))
        with self._standardised(batch.returns) as unit:
            targets = (batch.returns / unit).astype(np.float32)
            for rows, steps in batch.in_time_order():
                if self.auto_rate:
                    set_auto_rate(self.critic, steps, len(rows) / batch.nominal_size, self.statistics, self.ranks)
                traced = self.view.critic.trace(steps)
                values[rows] = traced.output[:, 0]
                self._ascend(traced.gradient(self._errors(traced, steps, targets[rows])), batch)
        return values * unit

    def fit(self, batch: Batch, returns: np.ndarray) -> None:
        """``predict`` has done it."""


class ActionValues(ValueBaseline):
    """q(S_t, a, w) for every action a. Only the action taken is regressed on G_t."""

    def predict(self, batch: Batch) -> np.ndarray:
        return self._outputs(batch)

    def _errors(self, traced: Pass, steps: Steps, targets: np.ndarray) -> np.ndarray:
        return super()._errors(traced, steps, targets) * (steps.actions[:, None] == np.arange(traced.output.shape[1]))
