"""Which envs are accepted, and how they become a ``VecEnv``."""

from typing import Any

from gymnasium.vector import VectorEnv
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.patch_gym import _patch_env

from sb3_reinforce.rewards import LenientMonitor, make_monitors_lenient
from sb3_reinforce.rollouts.vector_env import GymVectorAdapter
from sb3_reinforce.spaces.support import check_spaces


class _Bridged:
    """The Gymnasium vector env inside SuperSuit's ``VecEnv``, with the two methods that SB3 would ask of it in vain."""

    def __init__(self, env: VectorEnv) -> None:
        self._env = env
        self._seed: int | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_env"), name)

    def has_attr(self, name: str) -> bool:
        return hasattr(self._env, name)

    def seed(self, seed: int | None = None) -> None:
        self._seed = seed

    def reset(self, **kwargs: Any) -> Any:
        seed, self._seed = self._seed, None
        return self._env.reset(**{"seed": seed, **kwargs})


def _prepare_vec_env(env: Any) -> None:
    while isinstance(env, VecEnvWrapper):
        if isinstance(env.venv, VectorEnv):
            if type(env).reset.__module__.startswith("stable_baselines3."):
                raise ValueError(
                    "SB3's wrappers do not fit a Gymnasium vector env. Use gymnasium.wrappers.vector, or make_vec_env."
                )
            if not hasattr(env.venv, "seed"):
                env.venv = _Bridged(env.venv)
        env = env.venv
    if isinstance(env, DummyVecEnv):
        for one in env.envs:
            make_monitors_lenient(one)


def prepare_env(env: Any) -> Any:
    """Check an env and adapt it, as far as SB3's own wrapping does not."""
    if isinstance(env, VectorEnv):
        env = GymVectorAdapter(env)
    elif isinstance(env, VecEnv):
        _prepare_vec_env(env)
    else:
        env = _patch_env(env)
        make_monitors_lenient(env)
        if not is_wrapped(env, Monitor):
            env = LenientMonitor(env)
    check_spaces(env.observation_space, env.action_space)
    return env
