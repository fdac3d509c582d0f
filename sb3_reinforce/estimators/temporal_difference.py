"""The online actor-critic update, its eligibility traces and its n-step returns."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from sb3_reinforce.estimators.scores import Scores
from sb3_reinforce.policies.network import Pass, Steps
from sb3_reinforce.policies.view import PolicyView


class Trace:
    """z = decay z + gradient, for each env."""

    def __init__(self) -> None:
        self._rows: np.ndarray | None = None

    def direction(self, traced: Pass, slope: np.ndarray, deltas: np.ndarray, decay: float) -> np.ndarray:
        """Advance z by each row's gradient, and return the sum over envs of delta z."""
        if not decay:  # z is the gradient itself, and need not be formed for each env
            return traced.gradient(slope * deltas[:, None])
        if self._rows is None:
            self._rows = traced.row_gradients(slope)
        else:
            self._rows *= decay
            self._rows += traced.row_gradients(slope)
        return deltas.dot(self._rows)

    def forget(self, envs: np.ndarray) -> None:
        if self._rows is not None:
            self._rows[envs] = 0


class Directions(NamedTuple):
    actor: np.ndarray
    critic: np.ndarray
    values: np.ndarray
    deltas: np.ndarray
    scores: Scores


class TemporalDifference:
    """Everything that an online learner carries from one step to the next, for ``n_envs`` envs."""

    def __init__(self, n_envs: int, n_steps: int) -> None:
        self.n_envs = n_envs
        self.actor_trace, self.critic_trace = Trace(), Trace()
        self._view: PolicyView | None = None
        #: The book's I: gamma^t in each env's episode.
        self.importance = np.ones(n_envs, dtype=np.float32)
        self.window = NStepWindow(n_envs, n_steps) if n_steps > 1 else None

    def directions(
        self,
        view: PolicyView,
        steps: Steps,
        targets: np.ndarray,
        importance: np.ndarray,
        live: np.ndarray | None,
        decays: tuple[float, float],
        ent_coef: float,
    ) -> Directions:
        """delta = target - v(S); then the means over envs of delta z_theta and of delta z_w.

        :param live: Which rows are real steps, if not all are.
        :param decays: gamma lambda, for the actor and for the critic.
        """
        if view is not self._view:
            self._follow(view)
        value = view.critic.trace(steps)
        deltas = targets - value.output[:, 0]
        ones = np.ones((len(deltas), 1), dtype=np.float32)
        if live is not None:
            deltas, importance, ones = np.where(live, deltas, 0), importance * live, ones * live[:, None]
        shares = deltas / self.n_envs
        critic = self.critic_trace.direction(value, ones, shares, decays[1])
        scores = Scores(view, steps)
        actor = self.actor_trace.direction(scores.traced, scores.slope(importance), shares, decays[0])
        if ent_coef:
            actor += scores.traced.gradient(scores.entropy_slope(importance * (ent_coef / self.n_envs)))
        return Directions(actor, critic, value.output[:, 0], deltas, scores)

    def _follow(self, view: PolicyView) -> None:
        """Traces are flat vectors, and mean nothing once the list of trainable weights has changed."""
        layouts = [[list(map(id, net.parameters)) for net in (v.actor, v.critic)] for v in (self._view or view, view)]
        if layouts[0] != layouts[1]:
            self.actor_trace, self.critic_trace = Trace(), Trace()
        self._view = view

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_view": None}

    def end_episodes(self, envs: np.ndarray) -> None:
        self.actor_trace.forget(envs)
        self.critic_trace.forget(envs)
        self.importance = np.where(envs, np.float32(1), self.importance)


class Due(NamedTuple):
    """Steps whose n-step return is complete, but for its bootstrap."""

    envs: np.ndarray
    steps: Steps
    importance: np.ndarray
    rewards: np.ndarray
    #: The factor on the value of the newest state.
    discount: float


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
        importance: np.ndarray,
        rewards: np.ndarray,
        dones: np.ndarray,
        live: np.ndarray | None,
        gamma: float,
    ) -> Iterator[Due]:
        """Add a step. Yields, oldest first, each env's step of n - 1 ago, and all that remain of a finished episode."""
        self._recent.appendleft((steps, importance))
        self._sums[1:] = self._sums[:-1]
        self._sums[0] = 0
        self._sums += (gamma ** np.arange(self._n_steps))[:, None] * rewards
        self._waiting += 1 if live is None else live
        oldest = self._n_steps - 1
        for age in range(oldest, -1, -1) if np.count_nonzero(dones) else [oldest]:
            envs = np.flatnonzero((self._waiting > age) & (dones | (age == oldest)))
            if len(envs):
                self._waiting[envs] -= 1
                old_steps, old_importance = self._recent[age]
                yield Due(envs, old_steps.take(envs), old_importance[envs], self._sums[age, envs], gamma ** (age + 1))
