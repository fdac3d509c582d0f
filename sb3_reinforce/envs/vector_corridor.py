"""Many corridors stepped as one array."""

from typing import Any, override

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from sb3_reinforce.envs.corridor import GOAL, MOVES, ShortCorridorEnv

TIME_LIMIT = 1000


class ShortCorridorVectorEnv(VectorEnv):
    """What ``gym.make_vec("ShortCorridor-v0", n)`` builds. A finished corridor resets on its next step."""

    metadata = {"render_modes": [], "autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(self, num_envs: int = 1, max_episode_steps: int = TIME_LIMIT, observe_state: bool = False) -> None:
        single = ShortCorridorEnv(observe_state)
        self.num_envs = num_envs
        self.max_episode_steps = max_episode_steps
        self.single_observation_space, self.single_action_space = single.observation_space, single.action_space
        self.observation_space = batch_space(single.observation_space, num_envs)
        self.action_space = batch_space(single.action_space, num_envs)
        self._observations = np.array([single.observation_of(single._outcome(cell)[0]) for cell in range(GOAL + 1)])
        self._moves = np.array([*MOVES, (0, 0)])
        self._restart()

    def _restart(self) -> None:
        self._cells = np.zeros(self.num_envs, dtype=np.int64)
        self._elapsed = np.zeros(self.num_envs, dtype=np.int64)
        self._running = np.ones(self.num_envs, dtype=bool)

    @override
    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._restart()
        return self._observations[self._cells], {}

    @override
    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        actions = np.asarray(actions)
        if actions.dtype.kind not in "iu" or np.count_nonzero(actions >> 1):
            raise ValueError(f"Each action must be 0 (left) or 1 (right), not {actions!r}.")
        running = self._running
        self._cells = self._moves[self._cells, actions] * running
        self._elapsed = (self._elapsed + 1) * running
        terminated, truncated = self._cells == GOAL, self._elapsed >= self.max_episode_steps
        self._running = ~(terminated | truncated)
        return self._observations.take(self._cells, axis=0), 0.0 - running, terminated, truncated, {}
