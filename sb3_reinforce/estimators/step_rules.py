"""How a batch's gradient moves the policy. Each rule returns the figures to log."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from sb3_reinforce.estimators.divergence import Divergence
from sb3_reinforce.estimators.weights import Weights, checked_norm
from sb3_reinforce.ranks import Ranks

# A natural step is shortened only if its measured KL is more than this many times the target.
KL_TOLERANCE = 1.5
MAX_SHORTENINGS = 12


@dataclass
class MeanDivergence:
    """The mean over a sample of the batch, and over ranks, from the policy as it was before the update."""

    chunks: list[Divergence]
    n_rows: int
    ranks: Ranks

    def entropy(self) -> float:
        return sum(chunk.entropy() for chunk in self.chunks) / self.n_rows

    def kl(self) -> float:
        return self.ranks.mean(np.array([sum(chunk.kl() for chunk in self.chunks) / self.n_rows])).item()

    def fisher_product(self, direction: np.ndarray) -> np.ndarray:
        total = sum((chunk.fisher_product(direction) for chunk in self.chunks), np.zeros_like(direction))
        return self.ranks.mean(total / self.n_rows)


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


def optimizer_steps(
    weights: Weights,
    gradients: Iterable[np.ndarray],
    divergence: MeanDivergence,
    max_grad_norm: float | None,
    max_kl: float | None,
) -> dict[str, float]:
    """One optimizer step along each gradient. A generator can take each of them at the theta that the last one left."""
    start = weights.vector()
    norms = [weights.ascend(gradient, max_grad_norm) for gradient in gradients]
    kl = divergence.kl() if max_kl is None else _keep_within(max_kl, weights, start, divergence)
    return {"grad_norm": sum(norms) / len(norms), "approx_kl": kl, "learning_rate": weights.optimizer.param_groups[0]["lr"]}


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


def natural_step(
    weights: Weights, gradient: np.ndarray, divergence: MeanDivergence, target_kl: float, iterations: int, damping: float
) -> dict[str, float]:
    """x = (F + damping I)^-1 g, scaled so that x^T F x / 2 is ``target_kl``. F is the mean Fisher matrix over steps."""
    units = weights.units

    def fisher_product(direction: np.ndarray) -> np.ndarray:
        return units.standardise_gradient(divergence.fisher_product(units.step_in_env_units(direction.copy())))

    norm = checked_norm(units.standardise_gradient(gradient), "policy")
    if norm == 0 or target_kl == 0:
        return {"grad_norm": norm, "approx_kl": 0.0}
    direction = conjugate_gradient(lambda x: fisher_product(x) + damping * x, gradient / norm, iterations)
    checked_norm(direction, "policy")
    # Where the policy is all but certain F vanishes, and a trace of the damping keeps the step finite.
    curvature = float(direction @ fisher_product(direction) + 1e-3 * damping * direction @ direction)
    start = weights.vector()
    weights.assign(start + units.step_in_env_units(direction * (2 * target_kl / curvature) ** 0.5))
    return {"grad_norm": norm, "approx_kl": _keep_within(KL_TOLERANCE * target_kl, weights, start, divergence)}
