"""Stepping a plain ``DummyVecEnv`` without needless copies."""

from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_reinforce.rewards import NUMBERS, one_reward
from sb3_reinforce.spaces.observations import Observations, map_observations

IMMUTABLE = NUMBERS | {str, type(None)}


def _detached(value: Any) -> Any:
    """A deep copy, quick for what infos and observations usually hold."""
    kind = type(value)
    if kind is dict:
        return {key: part if type(part) in IMMUTABLE else _detached(part) for key, part in value.items()}
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    return value if kind in IMMUTABLE else deepcopy(value)


class LeanStepper:
    """What ``DummyVecEnv.step`` does, less its deep copies, which are two thirds of a CartPole step. See ``Stepper``."""

    steps_waiting_envs = False
    needs_waiting_actions = False

    def __init__(self, vec_env: DummyVecEnv) -> None:
        self._vec_env, self._playing = vec_env, dict(enumerate(vec_env.envs))
        self._array = None if isinstance(vec_env.observation_space, spaces.Dict) else vec_env.buf_obs[None]  # type: ignore[index]
        # Callbacks read these. The caller gets copies, as the next step overwrites them.
        self._buffers = np.asarray(vec_env.buf_rews), vec_env.buf_dones, vec_env.buf_infos

    def wait(self, envs: list[int]) -> None:
        rewards, dones, infos = self._buffers
        for index in envs:
            del self._playing[index]
            rewards[index], dones[index], infos[index] = 0, False, {"TimeLimit.truncated": False}

    def step(self, actions: np.ndarray) -> tuple[Observations, np.ndarray, np.ndarray, Any]:
        vec_env, array, (rewards, dones, infos) = self._vec_env, self._array, self._buffers
        vec_env.actions = actions
        for index, env in self._playing.items():
            observation, reward, terminated, truncated, info = env.step(actions[index])
            rewards[index] = reward if type(reward) in NUMBERS else one_reward(reward)
            infos[index] = info = _detached(info) if info else {}
            info["TimeLimit.truncated"] = truncated and not terminated
            if terminated or truncated:
                dones[index] = True
                info["terminal_observation"] = _detached(observation)
                observation, vec_env.reset_infos[index] = env.reset()
            else:
                dones[index] = False
            if array is None:
                vec_env._save_obs(index, observation)
            else:
                array[index] = observation
        observations = map_observations(np.array, vec_env.buf_obs) if array is None else array.copy()
        return observations, rewards.copy(), dones.copy(), infos.copy()
