"""How a batch's weighted scores move the policy."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sb3_reinforce.estimators.batch import Batch
from sb3_reinforce.estimators.scores import Scores, policy_gradient
from sb3_reinforce.estimators.weights import Weights, checked_norm
from sb3_reinforce.policies.network import Steps
from sb3_reinforce.policies.view import PolicyView
from sb3_reinforce.ranks import Ranks

# The Fisher matrix is estimated on at most this many chunks, as their activations are all kept.
FISHER_CHUNKS = 4
# A natural step is halved while its measured KL is more than this many times the target.
KL_TOLERANCE = 1.5
MAX_HALVINGS = 12


@dataclass
class GradientStep:
    """One optimizer step along sum_t weights_t score_t."""

    view: PolicyView
    actor: Weights
    max_grad_norm: float | None
    ranks: Ranks

    def apply(self, batch: Batch, weights: np.ndarray, bonuses: np.ndarray | None) -> dict[str, float]:
        """Move the policy, and return the figures to log."""
        gradient, report = policy_gradient(self.view, batch, weights, bonuses)
        return report | self._move(self.ranks.mean(gradient), batch)

    def _move(self, gradient: np.ndarray, batch: Batch) -> dict[str, float]:
        return {"grad_norm": self.actor.ascend(gradient, self.max_grad_norm)}


class StepwiseStep(GradientStep):
    """One optimizer step for each t, in order, with the score taken at the current theta."""

    def apply(self, batch: Batch, weights: np.ndarray, bonuses: np.ndarray | None) -> dict[str, float]:
        report = policy_gradient(self.view, batch, weights, bonuses).report
        norms = []
        for rows, steps in batch.in_time_order():
            gradient = Scores(self.view, steps).gradient(weights[rows], None if bonuses is None else bonuses[rows])
            norms.append(self.actor.ascend(gradient, self.max_grad_norm))
        return report | {"grad_norm": sum(norms) / len(norms)}


def conjugate_gradient(product: Callable[[np.ndarray], np.ndarray], target: np.ndarray, iterations: int) -> np.ndarray:
    """Approximately solve A x = target, for a positive-definite A given as ``product(x) = A x``."""
    solution, residual, direction = np.zeros_like(target), target, target
    size = start_size = float(residual @ residual)
    for _ in range(iterations):
        image = product(direction)
        length = size / float(direction @ image)
        solution, residual = solution + length * direction, residual - length * image
        previous, size = size, float(residual @ residual)
        if size < 1e-12 * start_size:
            break
        direction = residual + size / previous * direction
    return solution


@dataclass
class NaturalStep(GradientStep):
    """x = (F + damping I)^-1 g, scaled so that x^T F x / 2 is ``target_kl``. F is the mean Fisher matrix over steps."""

    target_kl: float
    cg_max_steps: int
    cg_damping: float

    def _move(self, gradient: np.ndarray, batch: Batch) -> dict[str, float]:
        norm = checked_norm(gradient, "policy")
        if norm == 0 or self.target_kl == 0:
            return {"grad_norm": 0.0, "approx_kl": 0.0}
        sample = self._sample(batch)
        scores = [Scores(self.view, steps) for steps in sample]
        n_rows = sum(len(steps.actions) for steps in sample)

        def fisher_product(vector: np.ndarray) -> np.ndarray:
            parts = (s.traced.gradient(s.head.fisher_product(s.distribution, s.traced.derivative(vector))) for s in scores)
            return self.ranks.mean(sum(parts, np.zeros_like(vector)) / n_rows)

        def measured_kl() -> float:
            head, total = self.view.head, np.zeros(1)
            for steps, before in zip(sample, scores, strict=True):
                after = self.view.distribution(self.view.actor.output(steps), steps)
                total += head.kl(before.distribution, after).sum()
            return float(self.ranks.mean(total / n_rows)[0])

        direction = conjugate_gradient(lambda x: fisher_product(x) + self.cg_damping * x, gradient / norm, self.cg_max_steps)
        checked_norm(direction, "policy")
        # Where the policy is all but certain F vanishes, and a trace of the damping keeps the step finite.
        curvature = float(direction @ fisher_product(direction) + 1e-3 * self.cg_damping * direction @ direction)
        step = direction * (2 * self.target_kl / curvature) ** 0.5
        restore = self.actor.snapshot()
        for _ in range(MAX_HALVINGS):
            self.actor.add(step)
            with np.errstate(over="ignore", invalid="ignore"):
                kl = measured_kl()
            if kl <= KL_TOLERANCE * self.target_kl:
                return {"grad_norm": norm, "approx_kl": kl}
            restore()
            step = step / 2
        return {"grad_norm": norm, "approx_kl": 0.0}

    def _sample(self, batch: Batch) -> list[Steps]:
        chunks = batch.chunks(self.view.recurrent)
        stride = -(-len(chunks) // FISHER_CHUNKS)
        if self.view.recurrent:
            return [batch.steps(rows) for rows in chunks[::stride]]
        if stride == 1:
            return [batch.steps(rows) for rows in chunks]
        # At random: every k-th row could miss some t of every episode, and with it the KL there.
        drawn = np.random.default_rng(len(batch)).choice(len(batch), FISHER_CHUNKS * batch.chunk_rows, replace=False)
        return [batch.steps(rows) for rows in np.split(drawn, FISHER_CHUNKS)]
