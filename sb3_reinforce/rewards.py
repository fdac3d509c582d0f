"""Rewards of shape (1,), which an env that computes on a Box action often gives, and NumPy takes for no number."""

from typing import Any, override

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor

NUMBERS = frozenset({float, int, bool, np.float64, np.float32, np.int64, np.int32, np.bool_})
#: ``Monitor`` lists an episode's rewards, which would grow for ever on a task that never ends.
LONGEST_LIST = 10_000


def _refusal(shape: tuple[int, ...]) -> ValueError:
    return ValueError(f"A reward must be one number, but the env gave shape {shape}. Return a float from its step().")


def one_reward(reward: Any) -> Any:
    if (shape := tuple(np.shape(reward))) not in ((), (1,)):
        raise _refusal(shape)
    return reward[0] if shape else reward


def flat_rewards(rewards: np.ndarray, n_envs: int) -> np.ndarray:
    """One reward for each env."""
    if rewards.shape == (n_envs,):
        return rewards
    if rewards.shape != (n_envs, 1):
        raise _refusal(rewards.shape[1:] if rewards.shape[:1] == (n_envs,) else rewards.shape)
    return rewards[:, 0]


class RewardSlots(np.ndarray):
    """A view of the array into which SB3 or Gymnasium writes each env's reward."""

    @override
    def __setitem__(self, index: Any, reward: Any) -> None:
        np.ndarray.__setitem__(
            self, index, reward if type(reward) in NUMBERS or type(index) is not int else one_reward(reward)
        )


class _Replay:
    __slots__ = ("result",)
    result: Any

    def step(self, action: Any) -> Any:
        return self.result


class _Tally:
    """Stands in for a list of which only the sum and the length are used."""

    def __init__(self, values: list[float]) -> None:
        self.total, self.count = sum(values), len(values)

    def append(self, value: float) -> None:
        self.total += value
        self.count += 1

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Any:
        yield self.total


class LenientMonitor(Monitor):
    """``Monitor`` for such rewards. A wrapper beneath it would slow every step, and come between users and ``.env``."""

    @override
    def step(self, action: Any) -> Any:
        if self.needs_reset:
            return super().step(action)
        if len(self.rewards) == LONGEST_LIST:
            self.rewards = _Tally(self.rewards)  # type: ignore[assignment]
        env = self.env
        observation, reward, terminated, truncated, info = result = env.step(action)
        if type(reward) in NUMBERS and not (terminated or truncated):
            self.rewards.append(float(reward))
            self.total_steps += 1
            return result
        # Monitor does the rest, on a replay of this step.
        if type(reward) not in NUMBERS:
            result = observation, one_reward(reward), terminated, truncated, info
        self.env = replay = _Replay()  # type: ignore[assignment]
        replay.result = result
        try:
            return Monitor.step(self, action)
        finally:
            self.env = env


def make_monitors_lenient(env: Any) -> None:
    while isinstance(env, gym.Wrapper):
        if type(env) is Monitor:
            env.__class__ = LenientMonitor
        env = env.env
