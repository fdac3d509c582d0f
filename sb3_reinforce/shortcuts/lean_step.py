"""Stepping a plain ``DummyVecEnv`` without needless copies."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_reinforce.policies.steps import Observations, map_observations
from sb3_reinforce.rewards import NUMBERS, one_reward

#: Like ``VecEnv.step``, but the arrays that it returns are the caller's to keep.
Stepper = Callable[[np.ndarray], tuple[Observations, np.ndarray, np.ndarray, Any]]

IMMUTABLE = NUMBERS | {str, type(None)}


def _detached(value: Any) -> Any:
    """A deep copy, quick for what infos and observations usually hold."""
    kind = type(value)
    if kind is dict:
        return {key: part if type(part) in IMMUTABLE else _detached(part) for key, part in value.items()}
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    return value if kind in IMMUTABLE else deepcopy(value)


def lean_stepper(vec_env: DummyVecEnv) -> Stepper:
    """What ``DummyVecEnv.step`` does, less its deep copies, which are two thirds of a CartPole step."""
    envs, reset_infos = list(enumerate(vec_env.envs)), vec_env.reset_infos
    keyed = isinstance(vec_env.observation_space, spaces.Dict)
    buffers: Any = vec_env.buf_obs
    array = None if keyed else buffers[None]
    # Callbacks read these. The caller gets copies, as the next step overwrites them.
    rewards, dones, infos = np.asarray(vec_env.buf_rews), vec_env.buf_dones, vec_env.buf_infos

    def step(actions: np.ndarray) -> tuple[Observations, np.ndarray, np.ndarray, Any]:
        vec_env.actions = actions
        for index, env in envs:
            observation, reward, terminated, truncated, info = env.step(actions[index])
            rewards[index] = reward if type(reward) in NUMBERS else one_reward(reward)
            infos[index] = info = _detached(info) if info else {}
            info["TimeLimit.truncated"] = truncated and not terminated
            if terminated or truncated:
                dones[index] = True
                info["terminal_observation"] = _detached(observation)
                observation, reset_infos[index] = env.reset()
            else:
                dones[index] = False
            if array is None:
                vec_env._save_obs(index, observation)
            else:
                array[index] = observation
        observations = map_observations(np.array, buffers) if array is None else array.copy()
        return observations, rewards.copy(), dones.copy(), infos.copy()

    return step
