"""Stepping a ``VecEnv`` without needless copies."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_reinforce.policies.steps import Observations, map_observations
from sb3_reinforce.rollouts.vector_env import GymVectorAdapter

#: Like ``VecEnv.step``, but the arrays that it returns are the caller's to keep.
Stepper = Callable[[np.ndarray], tuple[Observations, np.ndarray, np.ndarray, Any]]

IMMUTABLE = frozenset({int, float, bool, str, type(None), np.float64, np.float32, np.int64, np.int32, np.bool_})


def _detached(value: Any) -> Any:
    """A deep copy, quick for what infos and observations usually hold."""
    kind = type(value)
    if kind is dict:
        return {key: part if type(part) in IMMUTABLE else _detached(part) for key, part in value.items()}
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    return value if kind in IMMUTABLE else deepcopy(value)


def make_stepper(env: VecEnv) -> Stepper:
    if type(env) is DummyVecEnv and not {"step", "step_async", "step_wait"} & vars(env).keys():
        return _dummy_stepper(env)

    if isinstance(env, GymVectorAdapter):  # it has copied already
        return env.step

    def step(actions: np.ndarray) -> tuple[Observations, np.ndarray, np.ndarray, Any]:
        observations, rewards, dones, infos = env.step(actions)
        # Some envs, VecFrameStack among them, write the next step into the same arrays.
        return map_observations(np.array, observations), np.array(rewards, np.float32), np.array(dones, bool), infos

    return step


def _dummy_stepper(vec_env: DummyVecEnv) -> Stepper:
    """What ``DummyVecEnv.step`` returns, less its deep copies, which are two thirds of a CartPole step."""
    envs, n_envs, reset_infos = list(enumerate(vec_env.envs)), vec_env.num_envs, vec_env.reset_infos
    keyed = isinstance(vec_env.observation_space, spaces.Dict)
    buffers: Any = vec_env.buf_obs
    array = None if keyed else buffers[None]
    empty, zeros, float32 = np.empty, np.zeros, np.dtype(np.float32)

    def step(actions: np.ndarray) -> tuple[Observations, np.ndarray, np.ndarray, Any]:
        rewards, dones, infos = empty(n_envs, float32), zeros(n_envs, bool), []
        for index, env in envs:
            observation, rewards[index], terminated, truncated, info = env.step(actions[index])
            info = _detached(info) if info else {}
            info["TimeLimit.truncated"] = truncated and not terminated
            if terminated or truncated:
                dones[index] = True
                info["terminal_observation"] = _detached(observation)
                observation, reset_infos[index] = env.reset()
            infos.append(info)
            if array is None:
                vec_env._save_obs(index, observation)
            else:
                array[index] = observation
        return (map_observations(np.array, buffers) if array is None else array.copy()), rewards, dones, infos

    return step
