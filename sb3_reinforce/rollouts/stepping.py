"""One step of a ``VecEnv``, and what becomes of the envs that have played their share of a batch and wait for the rest."""

from typing import Any, Protocol

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_reinforce.networks import LeanStepper
from sb3_reinforce.rewards import RewardSlots, flat_rewards
from sb3_reinforce.rollouts.vector_env import GymVectorAdapter
from sb3_reinforce.spaces.observations import Observations, map_observations

type StepResult = tuple[Observations, np.ndarray, np.ndarray, Any]


class Stepper(Protocol):
    #: Whether a waiting env is stepped all the same.
    steps_waiting_envs: bool
    #: Whether its actions must still be the policy's. If not, it reports no reward and no episode.
    needs_waiting_actions: bool

    def wait(self, envs: list[int]) -> None:
        """Nothing more is wanted from these envs."""

    def step(self, actions: np.ndarray) -> StepResult:
        """Like ``VecEnv.step``, but the arrays that it returns are the caller's to keep."""


class LockstepStepper:
    """Waiting envs play on under the policy: a ``Monitor``, a ``VecNormalize`` or the env itself may remember what they do."""

    steps_waiting_envs = True
    needs_waiting_actions = True

    def __init__(self, env: VecEnv) -> None:
        self._env = env
        if isinstance(core := env.unwrapped, DummyVecEnv):
            core.buf_rews = core.buf_rews.view(RewardSlots)

    def wait(self, envs: list[int]) -> None:
        pass

    def step(self, actions: np.ndarray) -> StepResult:
        observations, rewards, dones, infos = self._env.step(actions)
        # Some envs, VecFrameStack among them, write the next step into the same arrays.
        rewards = flat_rewards(np.array(rewards, np.float32), self._env.num_envs)
        return map_observations(np.array, observations), rewards, np.array(dones, bool), infos


class VectorStepper:
    """A Gymnasium vector env. If it is one bare batched simulator, only our adapter keeps a record, and can leave rows out."""

    steps_waiting_envs = True

    def __init__(self, env: GymVectorAdapter, masked: bool) -> None:
        core = env.vector_env
        # Sync and async vector envs, which have call(), hold whole envs with their wrappers. An old action may be illegal.
        self.needs_waiting_actions = masked or core is not core.unwrapped or hasattr(core, "call")
        self._env = env
        self._reported: np.ndarray | None = None

    def wait(self, envs: list[int]) -> None:
        if not self.needs_waiting_actions:
            self._reported = np.ones(self._env.num_envs, dtype=bool) if self._reported is None else self._reported
            self._reported[envs] = False

    def step(self, actions: np.ndarray) -> StepResult:
        self._env.step_async(actions)
        return self._env.step_wait(self._reported)  # type: ignore[return-value]


def make_stepper(env: VecEnv, masked: bool = False) -> Stepper:
    if type(env) is DummyVecEnv and not {"step", "step_async", "step_wait"} & vars(env).keys():
        return LeanStepper(env)
    return VectorStepper(env, masked) if isinstance(env, GymVectorAdapter) else LockstepStepper(env)
