"""Baselines that are learned: the critic regressed on returns."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any, override

import numpy as np

from sb3_reinforce.estimators.baselines import Baseline, refuse_groups
from sb3_reinforce.estimators.batch import Batch
from sb3_reinforce.estimators.gradients import Network
from sb3_reinforce.estimators.statistics import Statistics
from sb3_reinforce.estimators.weights import Weights, all_or_nothing
from sb3_reinforce.ranks import Ranks
from sb3_reinforce.scaling.returns import mean_square
from sb3_reinforce.scaling.units import Units
from sb3_reinforce.spaces.observations import all_finite, stack
from sb3_reinforce.spaces.steps import Steps

#: A pass over a larger batch leaves the rest of it out: neighbouring rows say much the same.
MAX_MINIBATCHES = 64
AUTO_RATE = 0.1
AUTO_RATE_SAMPLE = 8


def fit_report(values: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    """A2C's two figures for a critic."""
    errors, spread = targets - values, float(targets.var())
    explained = 1 - float(errors.var()) / spread if spread else math.nan
    return {"value_loss": float(np.vdot(errors, errors)) / len(errors), "explained_variance": explained}


def set_auto_rate(
    network: Network, critic: Weights, steps: Steps, unit: float, load: float, statistics: Statistics, ranks: Ranks
) -> None:
    """``critic_learning_rate="auto"``: alpha_w = 0.1 / E[|grad v|^2], over every step seen so far.

    :param load: The number of errors summed in one update, over its divisor. Many at once would overshoot and
        diverge, so the rate is kept to where their sum can at most remove the error.
    """
    n_rows, forward = len(steps.actions), network.forward_pass(steps)
    first_output = np.zeros_like(forward.output)
    first_output[:, 0] = 1 / unit
    if len(network.parameters) == 1:  # a linear critic's gradients cost too little to be worth sampling
        gradients = list(forward.row_gradients(first_output))
    else:
        rows = np.unique(np.linspace(0, n_rows - 1, AUTO_RATE_SAMPLE).astype(int))
        gradients = [forward.gradient(first_output * (np.arange(n_rows) == row)[:, None]) for row in rows]
    squares = np.square([critic.units.standardise_gradient(gradient) for gradient in gradients]).sum(axis=1)
    square, count, load = ranks.mean(np.array([squares.mean(), n_rows, load], dtype=np.float64)).tolist()
    statistics.value_gradient_square = statistics.value_gradient_square.joined_by(square, 1.0, count)
    expected = statistics.value_gradient_square.value
    for group in critic.optimizer.param_groups:
        group["lr"] = min(AUTO_RATE, 1 / load) / expected if expected else 0.0


@dataclass
class Critic:
    """v(S_t, w), moved by w += alpha_w sum_t (G_t - v(S_t, w)) grad v(S_t, w) over the batch's divisor.

    With one output for each action it is q(S_t, a, w), and only that of the action taken is regressed.

    :param n_epochs: Passes over the batch. Less than one pass sees that share of it.
    :param minibatch_size: A pass takes a step for every so many rows, in random order, and in the scale of the returns.
        None is the book's: one step for the whole batch, in the rewards' own units.
    :param units: Gives the weights' coordinates, for a unit of value.
    :param report: Where to leave the figures to log.
    """

    network: Network
    weights: Weights
    recurrent: bool
    gamma: float
    n_epochs: float
    minibatch_size: int | None
    max_grad_norm: float | None
    units: Callable[[float], Units]
    auto_rate: bool
    statistics: Statistics
    ranks: Ranks
    rng: np.random.Generator
    report: dict[str, float]

    def outputs(self, batch: Batch) -> np.ndarray:
        values = np.concatenate([self.network.output(steps) for steps in batch.in_chunks(self.recurrent)])
        return values + self._trend(batch)[:, None]

    def _trend(self, batch: Batch) -> np.ndarray:
        return self.statistics.deadline.trend(batch.timesteps, self.gamma)

    def tail_values(self, batch: Batch) -> np.ndarray:
        """v(final observation) for each episode that was cut, and 0 for the others."""
        tails = np.zeros(len(batch.episode_lengths))
        cut = list(batch.final_observations)
        size = 1 if self.recurrent else batch.chunk_rows
        for start in range(0, len(cut), size):
            episodes = cut[start : start + size]
            steps = Steps(stack([batch.final_observations[episode] for episode in episodes], np.stack))
            if not all_finite(steps.observations):
                raise ValueError("An episode's final observation is NaN or infinite, so the update was not made. Fix the env.")
            if self.recurrent:
                before = batch.steps(batch.episode(episodes[0]))
                steps = Steps(stack([before.observations, steps.observations], np.concatenate), memories=before.memories)
                steps.episode_starts = np.arange(len(before.actions) + 1) == 0
            tails[episodes] = self.network.output(steps)[-len(episodes) :, 0]
        return tails + batch.unfinished * self.statistics.deadline.trend(batch.steps_so_far, self.gamma)

    def fit(self, batch: Batch, returns: np.ndarray) -> None:
        if not (unit := self._take_unit(returns - getattr(batch, "values", 0), returns)):
            return
        targets = (returns - self._trend(batch)).astype(np.float32)
        self._set_rate(batch, batch.chunks(self.recurrent)[0], len(batch), unit)
        for chunks, divisor in self._steps(batch):
            gradients = (self._gradient(batch.steps(rows), targets[rows], unit)[0] for rows in chunks)
            self._ascend(reduce(np.add, gradients), divisor)

    def _steps(self, batch: Batch) -> Iterator[tuple[list[Any], float]]:
        """The rows of each, in chunks, and their divisor."""
        if self.minibatch_size is None:
            yield from [(batch.chunks(self.recurrent), batch.nominal_size)] * math.ceil(self.n_epochs)
            return
        # Every rank must take as many steps as the others.
        count = math.ceil(self.ranks.mean(np.array([len(batch) / min(self.minibatch_size, batch.chunk_rows)])).item())
        n_taken = min(math.ceil(count * min(self.n_epochs, 1)), MAX_MINIBATCHES)
        for _ in range(math.ceil(self.n_epochs)):
            for rows in batch.minibatches(count, self.rng, self.recurrent)[:n_taken]:
                yield [rows], len(rows)

    def fit_stepwise(self, batch: Batch, returns: np.ndarray) -> np.ndarray:
        """The book's order: at each t in turn, delta is taken with the current w, and then w moves. Returns each v(S_t, w)."""
        values, unit = self._trend(batch), self._take_unit(returns - returns.mean(), returns) or 1.0
        targets = (returns - values).astype(np.float32)
        for rows in batch.in_time_order():
            self._set_rate(batch, rows, len(rows), unit)
            gradient, outputs = self._gradient(batch.steps(rows), targets[rows], unit)
            values[rows] += outputs[:, 0]
            self._ascend(gradient, batch.nominal_size)
        return values

    def _take_unit(self, errors: np.ndarray, returns: np.ndarray) -> float:
        """Have the weights step in the scale of the returns, and give that. It is 0 while there has been no error."""
        unit = 1.0
        if self.minibatch_size is not None:
            unit = self.statistics.returns.unit or self.ranks.mean(np.array([mean_square(errors, returns)])).item() ** 0.5
        self.weights.units = self.units(unit or 1.0)
        return unit

    def _set_rate(self, batch: Batch, rows: slice | np.ndarray, n_errors: int, unit: float) -> None:
        if self.auto_rate:
            load = 1.0 if self.minibatch_size else n_errors / batch.nominal_size
            set_auto_rate(self.network, self.weights, batch.steps(rows), unit, load, self.statistics, self.ranks)

    def _gradient(self, steps: Steps, targets: np.ndarray, unit: float) -> tuple[np.ndarray, np.ndarray]:
        """Minus the gradient of half the summed squared error, measured in ``unit``; and the outputs."""
        forward = self.network.forward_pass(steps)
        errors = (targets[:, None] - forward.output) * unit**-2
        if errors.shape[1] > 1:
            errors *= steps.actions[:, None] == np.arange(errors.shape[1])
        return forward.gradient(errors), forward.output

    def _ascend(self, gradient: Any, divisor: float) -> None:
        gradient /= divisor
        self.report["critic_grad_norm"] = self.weights.ascend(self.ranks.mean(gradient), self.max_grad_norm)
        self.report["critic_learning_rate"] = self.weights.optimizer.param_groups[0]["lr"]


class ValueBaseline(Baseline):
    """``"value"``. The model's policy and arguments may change, so it asks for the critic each time."""

    def __init__(self, critic: Callable[[], Critic]) -> None:
        self._critic = critic

    @override
    def predict(self, batch: Batch) -> np.ndarray:
        return self._critic().outputs(batch)[:, 0]

    @override
    def fit(self, batch: Batch, returns: np.ndarray) -> None:
        self._critic().fit(batch, returns)

    @override
    def tail_values(self, batch: Batch) -> np.ndarray:
        return self._critic().tail_values(batch)

    @override
    def check(self, model: Any) -> None:
        refuse_groups(model)


class StepwiseValueBaseline(ValueBaseline):
    """No change of theta affects how w moves. So ``predict`` rehearses those moves and takes them back; ``fit`` makes them."""

    @override
    def predict(self, batch: Batch) -> np.ndarray:
        critic = self._critic()
        with all_or_nothing([critic.weights, critic.statistics], keep=False):
            return critic.fit_stepwise(batch, batch.returns)

    @override
    def fit(self, batch: Batch, returns: np.ndarray) -> None:
        self._critic().fit_stepwise(batch, returns)


class ActionValues(ValueBaseline):
    @override
    def predict(self, batch: Batch) -> np.ndarray:
        """q(S_t, a, w) for every action a."""
        return self._critic().outputs(batch)
