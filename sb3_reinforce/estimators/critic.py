"""Baselines that are learned: the critic regressed on returns."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from sb3_reinforce.estimators.baselines import Baseline, refuse_groups
from sb3_reinforce.estimators.batch import Batch
from sb3_reinforce.estimators.networks import Network
from sb3_reinforce.estimators.normalization import RunningMean, Statistics, mean_over_ranks
from sb3_reinforce.estimators.weights import Weights
from sb3_reinforce.policies.catalogue import overrides
from sb3_reinforce.policies.methods import PolicyMethods
from sb3_reinforce.policies.steps import Steps, all_finite, stack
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


def set_auto_rate(network: Network, critic: Weights, steps: Steps, load: float, statistics: Statistics, ranks: Ranks) -> None:
    """``critic_learning_rate="auto"``: alpha_w = 0.1 / E[|grad v|^2], over every step seen so far.

    :param load: The number of errors summed in one update, over its divisor. Many at once would overshoot and
        diverge, so the rate is kept to where their sum can at most remove the error.
    """
    n_rows, forward = len(steps.actions), network.forward_pass(steps)
    first_output = np.zeros_like(forward.output)
    first_output[:, 0] = 1
    if len(network.parameters) == 1:  # a linear critic's gradients cost too little to be worth sampling
        squares = (forward.row_gradients(first_output) ** 2).sum(axis=1)
    else:
        rows = np.unique(np.linspace(0, n_rows - 1, AUTO_RATE_SAMPLE).astype(int))
        squares = np.array([(forward.gradient(first_output * (np.arange(n_rows) == row)[:, None]) ** 2).sum() for row in rows])
    square, count, load = ranks.mean(np.array([squares.mean(), n_rows, load], dtype=np.float64)).tolist()
    expected = RunningMean(statistics, "value_gradient_square", decay=1.0).add(square, count)
    for group in critic.optimizer.param_groups:
        group["lr"] = min(AUTO_RATE, 1 / load) / expected if expected else 0.0


@dataclass
class Critic:
    """v(S_t, w), moved by w += alpha_w sum_t (G_t - v(S_t, w)) grad v(S_t, w) over the batch's divisor.

    With one output for each action it is q(S_t, a, w), and only that of the action taken is regressed.

    :param standardise: Fit in units of the returns' running size, so that one learning rate suits any rewards.
    :param report: Where to leave the figures to log.
    """

    methods: PolicyMethods
    network: Network
    weights: Weights
    n_epochs: int
    max_grad_norm: float | None
    standardise: bool
    auto_rate: bool
    statistics: Statistics
    ranks: Ranks
    report: dict[str, float]

    def outputs(self, batch: Batch) -> np.ndarray:
        return np.concatenate([self.network.output(steps) for steps in batch.in_chunks(self.methods.recurrent)])

    def calibrate(self, batch: Batch, returns: np.ndarray) -> None:
        """On a first batch: shrink an untrained critic whose random output would drown small returns."""
        layer = self._scalable_layer()
        # SB3 starts the bias at zero, so any other value means weights brought from elsewhere.
        if layer is None or layer.bias is None or layer.bias.any():
            return
        size, noise = (mean_over_ranks(values**2, self.ranks) ** 0.5 for values in (returns, self.outputs(batch)))
        if 0 < CALIBRATION_MARGIN * size < noise < math.inf:
            for parameter in layer.parameters():
                parameter.data.mul_(size / noise)

    def tail_values(self, batch: Batch) -> np.ndarray:
        """v(final observation) for each episode that a time limit cut, and 0 for the others."""
        tails = np.zeros(len(batch.episode_lengths))
        cut = list(batch.final_observations)
        size = 1 if self.methods.recurrent else batch.chunk_rows
        for start in range(0, len(cut), size):
            episodes = cut[start : start + size]
            steps = Steps(stack([batch.final_observations[episode] for episode in episodes], np.stack))
            if not all_finite(steps.observations):
                raise ValueError("An episode's final observation is NaN or infinite, so the update was not made. Fix the env.")
            if self.methods.recurrent:
                before = batch.steps(batch.episode(episodes[0]))
                steps = Steps(stack([before.observations, steps.observations], np.concatenate))
                steps.episode_starts = np.arange(len(before.actions) + 1) == 0
            tails[episodes] = self.network.output(steps)[-len(episodes) :, 0]
        return tails

    def fit(self, batch: Batch, returns: np.ndarray) -> None:
        chunks = batch.chunks(self.methods.recurrent)
        with self._standardised(returns) as unit:
            self._set_rate(batch, chunks[0], len(batch))
            targets = (returns / unit).astype(np.float32)
            for _ in range(self.n_epochs):
                self._ascend(sum(self._gradient(batch.steps(rows), targets[rows])[0] for rows in chunks), batch)

    def fit_stepwise(self, batch: Batch, returns: np.ndarray) -> np.ndarray:
        """The book's order: at each t in turn, delta is taken with the current w, and then w moves. Returns each v(S_t, w)."""
        values = np.empty(len(batch))
        with self._standardised(returns) as unit:
            targets = (returns / unit).astype(np.float32)
            for rows in batch.in_time_order():
                self._set_rate(batch, rows, len(rows))
                gradient, outputs = self._gradient(batch.steps(rows), targets[rows])
                values[rows] = outputs[:, 0]
                self._ascend(gradient, batch)
        return values * unit

    def _set_rate(self, batch: Batch, rows: slice | np.ndarray, n_errors: int) -> None:
        if self.auto_rate:
            load = n_errors / batch.nominal_size
            set_auto_rate(self.network, self.weights, batch.steps(rows), load, self.statistics, self.ranks)

    def _gradient(self, steps: Steps, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        forward = self.network.forward_pass(steps)
        errors = targets[:, None] - forward.output
        if self.methods.q_net is not None:
            errors *= steps.actions[:, None] == np.arange(errors.shape[1])
        return forward.gradient(errors), forward.output

    def _ascend(self, gradient: Any, batch: Batch) -> None:
        self.report["critic_grad_norm"] = self.weights.ascend(
            self.ranks.mean(gradient / batch.nominal_size), self.max_grad_norm
        )
        self.report["critic_learning_rate"] = self.weights.optimizer.param_groups[0]["lr"]

    def _scalable_layer(self) -> nn.Linear | None:
        if not self.standardise or overrides(self.methods.policy, ("predict_values",)):
            return None
        layer = self.methods.q_net or self.methods.policy.value_net
        return layer if type(layer) is nn.Linear else None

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


class ValueBaseline(Baseline):
    """``"value"``. The model's policy and arguments may change, so it asks for the critic each time."""

    def __init__(self, critic: Callable[[], Critic]) -> None:
        self._critic = critic

    def predict(self, batch: Batch) -> np.ndarray:
        return self._critic().outputs(batch)[:, 0]

    def fit(self, batch: Batch, returns: np.ndarray) -> None:
        self._critic().fit(batch, returns)

    def tail_values(self, batch: Batch) -> np.ndarray:
        return self._critic().tail_values(batch)

    def check(self, model: Any) -> None:
        refuse_groups(model)


class StepwiseValueBaseline(ValueBaseline):
    """No change of theta affects how w moves. So ``predict`` rehearses those moves and takes them back; ``fit`` makes them."""

    def predict(self, batch: Batch) -> np.ndarray:
        critic = self._critic()
        critic.statistics, undo = dict(critic.statistics), critic.weights.snapshot()
        try:
            return critic.fit_stepwise(batch, batch.returns)
        finally:
            undo()

    def fit(self, batch: Batch, returns: np.ndarray) -> None:
        self._critic().fit_stepwise(batch, returns)


class ActionValues(ValueBaseline):
    def predict(self, batch: Batch) -> np.ndarray:
        """q(S_t, a, w) for every action a."""
        return self._critic().outputs(batch)
