"""The online actor-critic update, its eligibility traces and its n-step returns."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from sb3_reinforce.estimators.gradients import Network, Pass
from sb3_reinforce.spaces.steps import Steps


class Trace:
    """z = decay z + gradient, for each env."""

    def __init__(self) -> None:
        self._rows: np.ndarray | None = None

    def direction(self, forward: Pass, coefficients: np.ndarray, deltas: np.ndarray, decay: float) -> np.ndarray:
        """Advance z by each row's gradient times its coefficient, and return the sum over envs of delta z."""
        if not decay:  # z is the gradient itself, and need not be formed for each env
            return forward.gradient((coefficients * deltas)[:, None])
        gradients = forward.row_gradients(coefficients[:, None])
        if self._rows is None:
            self._rows = gradients
        else:
            self._rows *= decay
            self._rows += gradients
        return deltas.dot(self._rows)

    def scale(self, factor: float) -> None:
        if self._rows is not None:
            self._rows *= factor

    def forget(self, envs: np.ndarray) -> None:
        if self._rows is not None:
            self._rows[envs] = 0


class Directions(NamedTuple):
    actor: np.ndarray
    critic: np.ndarray
    values: np.ndarray
    deltas: np.ndarray
    actor_pass: Pass


class TemporalDifference:
    """Everything that an online learner carries from one step to the next, for ``n_envs`` envs."""

    def __init__(self, n_envs: int, n_steps: int) -> None:
        self.n_envs = n_envs
        self.actor_trace, self.critic_trace = Trace(), Trace()
        self._parameters: list[Any] = []
        self.unit = 1.0
        self._per_unit = np.ones(n_envs, dtype=np.float32)
        #: The book's I: gamma^t in each env's episode.
        self.discounts = np.ones(n_envs, dtype=np.float32)
        self.window = NStepWindow(n_envs, n_steps) if n_steps > 1 else None

    def directions(
        self,
        actor: Network,
        critic: Network,
        steps: Steps,
        targets: np.ndarray,
        discounts: np.ndarray,
        live: np.ndarray | None,
        decays: tuple[float, float],
        ent_coef: float,
    ) -> Directions:
        """delta = target - v(S); then the means over envs of delta z_theta and of delta z_w.

        :param live: Which rows are real steps, if not all are.
        :param decays: gamma lambda, for the actor and for the critic.
        """
        critic_pass, actor_pass = critic.forward_pass(steps), actor.forward_pass(steps)
        values = critic_pass.output[:, 0]
        deltas, per_unit = targets - values, self._per_unit[: len(targets)]
        if live is not None:
            deltas, discounts, per_unit = np.where(live, deltas, 0), discounts * live, per_unit * live
        shares = deltas / (self.n_envs * self.unit)
        for_critic = self.critic_trace.direction(critic_pass, per_unit, shares, decays[1])
        for_actor = self.actor_trace.direction(actor_pass, discounts, shares, decays[0])
        if ent_coef:
            for_actor += actor_pass.gradient(np.outer(discounts, np.array([0, ent_coef / self.n_envs], np.float32)))
        return Directions(for_actor, for_critic, values, deltas, actor_pass)

    def follow(self, actor: Network, critic: Network, unit: float) -> None:
        """Take up these networks, with delta and v measured in ``unit``."""
        self.critic_trace.scale(self.unit / unit)
        self.unit, self._per_unit = unit, np.full(self.n_envs, 1 / unit, dtype=np.float32)
        # Traces are flat vectors, and mean nothing once the list of trainable weights has changed.
        parameters = [*actor.parameters, *critic.parameters]
        if list(map(id, parameters)) != list(map(id, self._parameters)):
            self.actor_trace, self.critic_trace, self._parameters = Trace(), Trace(), parameters

    def end_episodes(self, envs: np.ndarray) -> None:
        self.actor_trace.forget(envs)
        self.critic_trace.forget(envs)
        self.discounts = np.where(envs, np.float32(1), self.discounts)


class Due(NamedTuple):
    """Steps whose n-step return is complete, but for its bootstrap."""

    envs: np.ndarray
    steps: Steps
    discounts: np.ndarray
    rewards: np.ndarray
    #: What multiplies the value of the newest state.
    bootstrap_factor: float


class NStepWindow:
    """The last n steps of each env, held until their returns are known."""

    def __init__(self, n_envs: int, n_steps: int) -> None:
        self._n_steps = n_steps
        self._recent: deque[tuple[Steps, np.ndarray]] = deque(maxlen=n_steps)
        #: The discounted reward since the step of each age, by env.
        self._sums = np.zeros((n_steps, n_envs), dtype=np.float32)
        self._waiting = np.zeros(n_envs, dtype=np.int64)

    def push(
        self,
        steps: Steps,
        discounts: np.ndarray,
        rewards: np.ndarray,
        dones: np.ndarray,
        live: np.ndarray | None,
        gamma: float,
    ) -> Iterator[Due]:
        """Add a step. Yields, oldest first, each env's step of n - 1 ago, and all that remain of a finished episode."""
        self._recent.appendleft((steps, discounts))
        self._sums[1:] = self._sums[:-1]
        self._sums[0] = 0
        self._sums += (gamma ** np.arange(self._n_steps))[:, None] * rewards
        self._waiting += 1 if live is None else live
        oldest = self._n_steps - 1
        for age in range(oldest, -1, -1) if np.count_nonzero(dones) else [oldest]:
            envs = np.flatnonzero((self._waiting > age) & (dones | (age == oldest)))
            if len(envs):
                self._waiting[envs] -= 1
                old_steps, old_discounts = self._recent[age]
                yield Due(envs, old_steps.take(envs), old_discounts[envs], self._sums[age, envs], gamma ** (age + 1))
