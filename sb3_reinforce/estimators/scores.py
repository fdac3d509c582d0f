"""The policy gradient: a weighted sum of scores, where score_t = grad ln pi(A_t | S_t, theta)."""

from typing import NamedTuple

import numpy as np

from sb3_reinforce.estimators.batch import Batch
from sb3_reinforce.policies.network import Steps
from sb3_reinforce.policies.view import PolicyView


class Scores:
    """The policy at some steps, at the current theta."""

    def __init__(self, view: PolicyView, steps: Steps) -> None:
        self.head = view.head
        self.actions = steps.actions
        self.traced = view.actor.trace(steps)
        self.distribution = view.distribution(self.traced.output, steps)

    def slope(self, weights: np.ndarray) -> np.ndarray:
        """The gradient of ``objective`` with respect to the network's output."""
        weights = weights.astype(np.float32, copy=False)
        if weights.ndim == 2:
            return self.head.fisher_product(self.distribution, weights)  # sum_a w(a) grad pi(a) = pi * (w - pi . w)
        return weights[:, None] * self.head.score(self.distribution, self.actions)

    def entropy_slope(self, bonuses: np.ndarray) -> np.ndarray:
        return bonuses[:, None] * self.head.entropy_slope(self.distribution)

    def gradient(self, weights: np.ndarray, bonuses: np.ndarray | None) -> np.ndarray:
        """sum_t weights_t score_t + bonuses_t grad entropy_t."""
        slope = self.slope(weights)
        return self.traced.gradient(slope if bonuses is None else slope + self.entropy_slope(bonuses))

    def objective(self, weights: np.ndarray) -> float:
        """sum_t w_t ln pi(A_t | S_t); or, given a weight for every action, sum_t sum_a w_t(a) pi(a | S_t)."""
        if weights.ndim == 2:
            return float(np.vdot(weights, np.exp(self.distribution)))
        return float(np.vdot(weights, self.head.log_prob(self.distribution, self.actions)))

    def total_entropy(self) -> float:
        return float(self.head.entropy(self.distribution).sum())


class PolicyGradient(NamedTuple):
    gradient: np.ndarray
    #: The figures to log, by name.
    report: dict[str, float]


def policy_gradient(view: PolicyView, batch: Batch, weights: np.ndarray, bonuses: np.ndarray | None) -> PolicyGradient:
    """The sum over a batch, a chunk at a time."""
    gradient: np.ndarray | None = None
    objective = entropy = 0.0
    for rows in batch.chunks(view.recurrent):
        scores = Scores(view, batch.steps(rows))
        part = scores.gradient(weights[rows], None if bonuses is None else bonuses[rows])
        gradient = part if gradient is None else gradient + part
        objective += scores.objective(weights[rows])
        entropy += scores.total_entropy()
        del scores  # or two chunks' activations would be alive at once
    assert gradient is not None
    return PolicyGradient(gradient, {"policy_loss": -objective, "entropy_loss": -entropy / len(batch)})
