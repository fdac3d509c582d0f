"""The bias and variance of a model's gradient estimate, at fixed weights."""

import io
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, override

import numpy as np
import torch as th

from sb3_reinforce.analysis.exact import NoTableError, exact_gradient

#: The choices of ``normalize_advantage`` that divide by a size measured on earlier batches.
RUNNING_SCALES = (True, "local")
MIN_WARMUP = 10


@dataclass(frozen=True)
class GradientReport:
    """What ``gradient_report`` found. ``print`` it for a summary.

    Vectors hold the actor's weights, flattened and joined in the policy's order. Without a transition table, ``exact``,
    ``bias`` and ``cosine`` are None.

    :param mean: The mean of the batches' estimates.
    :param variances: The variance of one batch's estimate, for each weight.
    :param n_batches: The number of estimates.
    :param exact: The exact gradient.
    :param scaled: Whether the settings promise only its direction, as ``n_steps`` and ``normalize_advantage=True`` do.
    """

    mean: np.ndarray
    variances: np.ndarray
    n_batches: int
    exact: np.ndarray | None
    scaled: bool

    @property
    def variance(self) -> float:
        """E|estimate - mean|^2, the sum of ``variances``."""
        return float(self.variances.sum())

    @property
    def standard_error(self) -> float:
        """The root-mean-square distance of ``mean`` from its expectation. A bias of this size is only noise."""
        return (self.variance / self.n_batches) ** 0.5

    @property
    def bias(self) -> float | None:
        """The distance of ``mean`` from the exact gradient or, if ``scaled``, from its nearest positive multiple."""
        if self.exact is None:
            return None
        factor = max(self.mean @ self.exact, 0) / (self.exact @ self.exact or 1) if self.scaled else 1
        return float(np.linalg.norm(self.mean - factor * self.exact))

    @property
    def cosine(self) -> float | None:
        """Of the angle between ``mean`` and ``exact``."""
        if self.exact is None:
            return None
        return float(self.mean @ self.exact / (np.linalg.norm(self.mean) * np.linalg.norm(self.exact) or np.nan))

    @override
    def __str__(self) -> str:
        text = (
            f"{self.n_batches} batches: variance {self.variance:.4g}, "
            f"|mean| {np.linalg.norm(self.mean):.4g} (standard error {self.standard_error:.2g})"
        )
        return text if self.exact is None else f"{text}, bias {self.bias:.2g}, cosine with exact {self.cosine:.4f}"


def gradient_report(model: Any, n_batches: int = 1000, warmup_batches: int = 0, env: Any = None) -> GradientReport:
    """Sample the gradient that a Monte-Carlo model would follow. It works on a copy, so the model learns nothing.

    For a seeded model, it leaves the global generators and each ``np_random`` in this process as it found them.

    :param model: A ``REINFORCE``, ``BaselineREINFORCE`` or ``AllActionsPolicyGradient``.
    :param n_batches: How many batches to play, each giving one estimate.
    :param warmup_batches: First fit the copy's baseline on this many batches. An untrained critic buys nothing.
    :param env: Where to play; by default the model's env, which it resets before it next learns. Only an id is seeded.
    """
    if not hasattr(model, "estimate_gradient"):
        raise TypeError(f"{type(model).__name__} has no batch gradient. Pass a Monte-Carlo model, such as REINFORCE.")
    if n_batches < 2:
        raise ValueError(f"A variance needs n_batches of at least 2, not {n_batches}.")
    if not isinstance(env, str) and model.get_env() is not None:  # another object may still hold the model's envs
        model.set_env(model.get_env())
    saved = io.BytesIO()
    model.save(saved)
    with ExitStack() as stack:
        seeded = model.seed is not None
        if seeded:
            stack.enter_context(_global_generators_kept())
        copy = type(model).load(saved, env=model.get_env() if env is None else env, device=model.device, seed=None)
        if seeded and copy.env is not None:
            stack.enter_context(_env_generators_kept(copy.env))
            # Seeding an env that is in use would rewind generators that we cannot put back.
            played, copy.env = copy.env, copy.env if isinstance(env, str) else None
            copy.set_random_seed(model.seed)
            copy.env = played
        stack.enter_context(_frozen(copy.get_vec_normalize_env()))
        if copy.normalize_advantage in RUNNING_SCALES and not copy.running_statistics.returns.unit:  # or each is a first batch
            warmup_batches = max(warmup_batches, MIN_WARMUP)
        for _ in range(warmup_batches):
            copy.estimate_gradient(fit_baseline=True)
        return _sample(copy, n_batches)


@contextmanager
def _global_generators_kept() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    with th.random.fork_rng(range(th.cuda.device_count() if th.cuda.is_initialized() else 0)):
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


@contextmanager
def _env_generators_kept(env: Any) -> Iterator[None]:
    """Each ``np_random`` in this process, and a seed that awaits the next reset. Any other generator just moves on."""
    seed, states = getattr(env.unwrapped, "_seeds", [None])[0], []
    with suppress(AttributeError):
        states = [(one.bit_generator, one.bit_generator.state) for one in env.get_attr("np_random")]
    try:
        yield
    finally:
        for bit_generator, state in states:
            bit_generator.state = state
        if seed is not None:
            env.seed(seed)


@contextmanager
def _frozen(vec_normalize: Any) -> Iterator[None]:
    if vec_normalize is None:
        yield
        return
    training, vec_normalize.training = vec_normalize.training, False
    try:
        yield
    finally:
        vec_normalize.training = training


def _sample(copy: Any, n_batches: int) -> GradientReport:
    mean: Any = 0.0
    squares: Any = 0.0
    for count in range(1, n_batches + 1):
        estimate = copy.estimate_gradient()
        deviation = np.concatenate([part.ravel() for part in estimate.values()], dtype=np.float64) - mean
        mean = mean + deviation / count
        squares = squares + deviation**2 * (1 - 1 / count)
    exact = None
    with suppress(NoTableError):
        parts = exact_gradient(copy)
        exact = np.concatenate([parts.get(name, np.zeros_like(like)).ravel() for name, like in estimate.items()])
    return GradientReport(
        mean,
        squares / (n_batches - 1),
        n_batches,
        exact,
        copy.n_steps is not None or copy.normalize_advantage in RUNNING_SCALES,
    )
