"""One step of a ``VecEnv``, whose arrays are the caller's to keep."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_reinforce.policies.steps import Observations, map_observations
from sb3_reinforce.rewards import RewardSlots, flat_rewards
from sb3_reinforce.rollouts.vector_env import GymVectorAdapter
from sb3_reinforce.shortcuts.lean_step import Stepper, lean_stepper


def make_stepper(env: VecEnv) -> Stepper:
    if type(env) is DummyVecEnv and not {"step", "step_async", "step_wait"} & vars(env).keys():
        return lean_stepper(env)

    if isinstance(env, GymVectorAdapter):  # it has copied already
        return env.step
    if isinstance(core := env.unwrapped, DummyVecEnv):
        core.buf_rews = core.buf_rews.view(RewardSlots)

    def step(actions: np.ndarray) -> tuple[Observations, np.ndarray, np.ndarray, Any]:
        observations, rewards, dones, infos = env.step(actions)
        # Some envs, VecFrameStack among them, write the next step into the same arrays.
        rewards = flat_rewards(np.array(rewards, np.float32), env.num_envs)
        return map_observations(np.array, observations), rewards, np.array(dones, bool), infos

    return step
