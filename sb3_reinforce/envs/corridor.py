"""The short corridor with switched actions: Sutton and Barto's example 13.1."""

from typing import Any, override

import gymnasium as gym
import numpy as np
from gymnasium import spaces

GOAL = 3
#: The next state, by state and action (0 is left, 1 is right). The second state swaps the actions.
MOVES = ((0, 1), (2, 0), (1, GOAL))
CELL_PIXELS = 64


class ShortCorridorEnv(gym.Env):
    """Three states and a goal. Every step pays -1, and all states look alike, so the best policy is stochastic.

    ``P`` and ``initial_state_distrib`` are the transition table and start distribution, as in Gymnasium's toy-text envs.

    :param observe_state: Observe the state's index instead of the constant ``[1.0]``.
    :param render_mode: ``"ansi"``, ``"rgb_array"`` or None.
    """

    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(self, observe_state: bool = False, render_mode: str | None = None) -> None:
        if render_mode not in (None, *self.metadata["render_modes"]):  # type: ignore[misc]
            raise ValueError(f"render_mode must be 'ansi', 'rgb_array' or None, not {render_mode!r}.")
        self.observe_state = observe_state
        self.render_mode = render_mode
        self.action_space = spaces.Discrete(2)
        self.observation_space = spaces.Discrete(GOAL) if observe_state else spaces.Box(0.0, 1.0, (1,), np.float32)
        self.P = {
            state: {action: [(1.0, *self._outcome(target))] for action, target in enumerate(targets)}
            for state, targets in enumerate(MOVES)
        }
        self.initial_state_distrib = np.eye(GOAL)[0]
        self.state = 0
        self._arrived = False

    def _outcome(self, target: int) -> tuple[int, float, bool]:
        """The next state, reward and termination of a move. The goal is not a state, so arriving stays in the last."""
        return min(target, GOAL - 1), -1.0, target == GOAL

    def observation_of(self, state: int) -> Any:
        return state if self.observe_state else np.array([1.0], dtype=np.float32)

    @override
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.state, self._arrived = 0, False
        return self.observation_of(0), {}

    @override
    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        outcomes = self.P[self.state].get(int(action))
        if outcomes is None or int(action) != action:
            raise ValueError(f"The action must be 0 (left) or 1 (right), not {action!r}.")
        _, self.state, reward, self._arrived = outcomes[0]
        return self.observation_of(self.state), reward, self._arrived, False, {}

    @override
    def render(self) -> Any:
        position = GOAL if self._arrived else self.state
        if self.render_mode == "ansi":
            return "".join(f"[{'@' if cell == position else label}]" for cell, label in enumerate("S~ G")) + "\n"
        if self.render_mode == "rgb_array":
            return _picture(position)
        return None


class ShortCorridorContinuingEnv(ShortCorridorEnv):
    """The corridor without an end: arriving pays 1, other steps pay 0, and the walk carries on from the start."""

    @override
    def _outcome(self, target: int) -> tuple[int, float, bool]:
        return target % GOAL, float(target == GOAL), False


def _picture(position: int) -> np.ndarray:
    """White cells, the switched one amber and the goal green, with the walker as a blue disc."""
    colours = [(245, 245, 245), (255, 214, 140), (245, 245, 245), (150, 215, 160)]
    cells = np.full((len(colours), CELL_PIXELS, CELL_PIXELS, 3), 60, dtype=np.uint8)
    cells[:, 2:-2, 2:-2] = np.array(colours)[:, None, None]
    y, x = np.indices((CELL_PIXELS, CELL_PIXELS)) - (CELL_PIXELS - 1) / 2
    cells[position, np.hypot(x, y) < CELL_PIXELS / 4] = (40, 90, 200)
    return np.concatenate(cells, axis=1)
