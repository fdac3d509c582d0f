"""How a batch's gradient moves the policy. Each rule returns the figures to log."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from sb3_reinforce.estimators.gradients import Divergence
from sb3_reinforce.estimators.statistics import Statistics
from sb3_reinforce.estimators.weights import Weights, checked_norm
from sb3_reinforce.ranks import Ranks

# A natural step is shortened only if its measured KL is more than this many times the target.
KL_TOLERANCE = 1.5
MAX_SHORTENINGS = 12
#: However small the gradients have been, the next is not held so small that Adam's epsilon would swallow it.
SMALLEST_USUAL_NORM = 0.005
# The KL of an optimizer's step is measured on at most this many steps.
KL_ROWS = 256
#: The share of the usual size that an update leaves standing. A plain gradient grows quickly as episodes lengthen.
NORM_DECAY, LENGTH_DECAY = 0.5, 0.9


@dataclass
class MeanDivergence:
    """The mean over a sample of the batch, and over ranks, from the policy as it was before the update."""

    chunks: list[Divergence]
    n_rows: int
    ranks: Ranks

    def __add__(self, other: MeanDivergence) -> MeanDivergence:
        return MeanDivergence(self.chunks + other.chunks, self.n_rows + other.n_rows, self.ranks)

    def entropy(self) -> float:
        return sum(chunk.entropy() for chunk in self.chunks) / self.n_rows

    def kl(self) -> float:
        return self.ranks.mean(np.array([sum(chunk.kl() for chunk in self.chunks) / self.n_rows])).item()

    def fisher_product(self, direction: np.ndarray) -> np.ndarray:
        total = sum((chunk.fisher_product(direction) for chunk in self.chunks), np.zeros_like(direction))
        return self.ranks.mean(total / self.n_rows)


def _norm_for_adam(gradient: np.ndarray) -> float:
    return max(checked_norm(gradient, "policy"), SMALLEST_USUAL_NORM)


def _keep_within(max_kl: float, weights: Weights, start: np.ndarray, divergence: MeanDivergence) -> float:
    """Shorten the step from ``start``, keeping its direction, until its KL is at most ``max_kl``. Returns that KL."""
    for _ in range(MAX_SHORTENINGS):
        if (kl := divergence.kl()) <= max_kl:
            return kl
        # The KL of a short step goes with the square of its length.
        share = max(0.9 * (max_kl / kl) ** 0.5, 0.1) if math.isfinite(kl) else 0.1
        weights.assign(start + share * (weights.vector() - start))
    weights.assign(start)
    return 0.0


@dataclass(frozen=True)
class OptimizerSteps:
    """One optimizer step along each gradient. A generator can take each of them at the theta that the last one left."""

    n_rows: ClassVar[int] = KL_ROWS
    max_grad_norm: float | None
    max_kl: float | None
    #: If given, a large gradient is spread over later steps.
    statistics: Statistics | None

    def __call__(self, weights: Weights, gradients: Iterable[np.ndarray], divergence: MeanDivergence) -> dict[str, float]:
        start, rate = weights.vector(), weights.optimizer.param_groups[0]["lr"]
        norms = []
        for gradient in map(weights.units.standardise_gradient, gradients):
            norms.append(checked_norm(gradient, "policy"))
            now = self.statistics.spread(gradient, _norm_for_adam, NORM_DECAY) if self.statistics else gradient
            weights.ascend_standardised(now, self.max_grad_norm)
        kl = divergence.kl() if self.max_kl is None else _keep_within(self.max_kl, weights, start, divergence)
        return {"grad_norm": sum(norms) / len(norms), "approx_kl": kl, "learning_rate": rate}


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


@dataclass(frozen=True)
class NaturalStep:
    """x = (F + damping I)^-1 g, scaled so that x^T F x / 2 is ``target_kl``. F is the mean Fisher matrix over steps."""

    #: The most steps on which F is measured.
    n_rows: int
    target_kl: float
    iterations: int
    damping: float
    #: If given, a long x is spread over later steps, and a short one takes a shorter step.
    statistics: Statistics | None

    def __call__(self, weights: Weights, gradients: Iterable[np.ndarray], divergence: MeanDivergence) -> dict[str, float]:
        units, (gradient,) = weights.units, gradients

        def fisher_product(direction: np.ndarray) -> np.ndarray:
            return units.standardise_gradient(divergence.fisher_product(units.step_in_env_units(direction.copy())))

        def length_of(direction: np.ndarray) -> float:
            # Where the policy is all but certain F vanishes, and a trace of the damping keeps the step finite.
            return float(direction @ fisher_product(direction) + 1e-3 * self.damping * direction @ direction) ** 0.5

        norm = checked_norm(units.standardise_gradient(gradient), "policy")
        if norm == 0 or self.target_kl == 0:
            return {"grad_norm": norm, "approx_kl": 0.0}
        direction = conjugate_gradient(lambda x: fisher_product(x) + self.damping * x, gradient / norm, self.iterations)
        checked_norm(direction, "policy")
        direction = self.statistics.spread(norm * direction, length_of, LENGTH_DECAY) if self.statistics else direction
        start, length = weights.vector(), length_of(direction)
        if self.statistics:  # a batch with little to teach would otherwise move the policy as far as any, at random
            self.statistics.step_square = self.statistics.step_square.joined_by(length**2, LENGTH_DECAY)
            length = max(length, self.statistics.step_square.root)
        weights.assign(start + units.step_in_env_units(direction * ((2 * self.target_kl) ** 0.5 / length)))
        return {"grad_norm": norm, "approx_kl": _keep_within(KL_TOLERANCE * self.target_kl, weights, start, divergence)}


type StepRule = OptimizerSteps | NaturalStep
