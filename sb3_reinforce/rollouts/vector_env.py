"""A ``gymnasium.vector.VectorEnv``, EnvPool included, behind SB3's ``VecEnv`` interface."""

import time
from collections.abc import Sequence
from typing import Any, override

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvStepReturn

from sb3_reinforce.rewards import RewardSlots, flat_rewards, make_monitors_lenient
from sb3_reinforce.rollouts.vector_infos import Endings, Infos, to_numpy
from sb3_reinforce.spaces.observations import Observations, map_observations


def _autoreset_mode(env: VectorEnv) -> AutoresetMode:
    # Gymnasium's vectorisers share one metadata dict among all envs of a class, so their own attribute comes first.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    if mode is None:
        raise ValueError(
            f"{type(env.unwrapped).__name__} does not say when it resets a finished env. Give it metadata = "
            "{'autoreset_mode': gymnasium.vector.AutoresetMode.SAME_STEP} if the step that ends an episode returns the "
            "next one's first observation, or NEXT_STEP if the step after it does. "
            "With SuperSuit, pass base_class='stable_baselines3'."
        )
    return AutoresetMode(mode)


def _recorders(env: VectorEnv) -> list[RecordEpisodeStatistics]:
    if not isinstance(env, VectorWrapper):
        return []
    return [env, *_recorders(env.env)] if isinstance(env, RecordEpisodeStatistics) else _recorders(env.env)


class GymVectorAdapter(VecEnv):
    """It also does ``Monitor``'s job, unless each env has a monitor of its own.

    In next-step mode, an env that has finished spends its next step resetting. ``idle`` marks those envs before that
    step, and the collectors leave it out of every episode and trace.
    """

    def __init__(self, env: VectorEnv) -> None:
        self.vector_env = env
        core: Any = env.unwrapped
        #: EnvPool fixes its seeds when it is made.
        self.seedable = not hasattr(core, "all_env_ids")
        settings = vars(core) if self.seedable else core.config
        if hasattr(core, "recv") and settings.get("batch_size", env.num_envs) != env.num_envs:
            raise ValueError("This env is asynchronous: each step answers for only some envs. Make it without batch_size.")
        self._mode, self._recorders = _autoreset_mode(env), _recorders(env)
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)
        if isinstance(core, SyncVectorEnv):
            core._rewards = core._rewards.view(RewardSlots)
            for one in core.envs:
                make_monitors_lenient(one)
        # A monitor inside the env knows a lost life from a lost game. The second kind is Gymnasium's.
        self._monitored = self.has_attr("get_episode_rewards") or (
            self.has_attr("_stats_key") and "episode" in self.get_attr("_stats_key")
        )
        # Without shared memory, a worker's reset() leaves its autoreset due. The env keeps the list: it may outlive us.
        self._due: np.ndarray | None = None
        if isinstance(core, AsyncVectorEnv) and not core.shared_memory and self._mode is AutoresetMode.NEXT_STEP:
            self._due = vars(core).setdefault("_autoresets_due", np.zeros(env.num_envs, dtype=bool))
        #: Where the env keeps its tensors, if it deals in those.
        self._device: th.device | None = None
        self._began = time.time()
        self._clear_episodes()

    def _clear_episodes(self) -> None:
        self.idle: np.ndarray | None = None
        self._scores = np.zeros(self.num_envs)
        self._lengths = np.zeros(self.num_envs, dtype=np.int64)

    @override
    def reset(self) -> Observations:
        core: Any = self.vector_env.unwrapped
        seed = int(self._seeds[0]) if self.seedable and self._seeds[0] is not None else None
        shared = not any(self._options) or all(options is self._options[0] for options in self._options)
        if not (shared or isinstance(core, SyncVectorEnv | AsyncVectorEnv)):
            raise ValueError(f"{type(core).__name__} takes the same options for all envs. Give set_options() one dict.")
        for index in () if self._due is None else np.flatnonzero(self._due).tolist():
            core.parent_pipes[index].send(("step", None))  # which only resets
            if not core.parent_pipes[index].recv()[1]:
                raise RuntimeError(f"Env {index} failed to reset:\n{core.error_queue.get()[-1]}")
            self._due[index] = False  # type: ignore[index]
        observations, infos = self.vector_env.reset(seed=seed, options=(self._options[0] or None) if shared else None)
        self.reset_infos = Infos(infos, self.num_envs) if shared else Infos(infos, self.num_envs)[:]  # type: ignore[assignment]
        for index, options in enumerate(() if shared else self._options):
            if options:
                mask = np.arange(self.num_envs) == index
                observations, infos = self.vector_env.reset(seed=seed, options={**options, "reset_mask": mask})
                self.reset_infos[index] = Infos(infos, self.num_envs)[index]
        self._reset_seeds()
        self._reset_options()
        self._clear_episodes()
        first = next(iter(observations.values())) if isinstance(observations, dict) else observations
        self._device = first.device if isinstance(first, th.Tensor) else None
        return map_observations(to_numpy, observations)

    @override
    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions if self._device is None else th.tensor(actions, device=self._device)

    @override
    def step_wait(self, reported: np.ndarray | None = None) -> VecEnvStepReturn:
        """:param reported: If given, the other envs seem to pay nothing and never to end."""
        observations, rewards, terminated, truncated, infos = self.vector_env.step(self._actions)
        copy: Any = np.array
        if self._device is not None:
            copy, terminated, truncated = to_numpy, to_numpy(terminated), to_numpy(truncated)
        observations, rewards = map_observations(copy, observations), flat_rewards(copy(rewards), self.num_envs)
        ended = dones = np.logical_or(terminated, truncated)
        if reported is not None:
            rewards, dones = np.where(reported, rewards, 0), ended & reported
        self._scores += rewards
        self._lengths += 1 if self.idle is None else ~self.idle
        if self._due is not None:
            self._due[:] = dones
        self.idle = endings = None
        if np.count_nonzero(dones):
            finals = None if self._mode is AutoresetMode.SAME_STEP else observations
            scores = None if self._monitored else self._scores
            endings = Endings(dones, np.array(terminated), finals, scores, self._lengths, time.time() - self._began)
            self._scores, self._lengths = np.where(dones, 0.0, self._scores), self._lengths * ~dones
            self.idle = dones if self._mode is AutoresetMode.NEXT_STEP else None
        if self._mode is not AutoresetMode.NEXT_STEP and np.count_nonzero(ended):
            observations = self._restart(ended, observations)
        return observations, rewards.astype(np.float32, copy=False), dones, Infos(infos, self.num_envs, endings)  # type: ignore[return-value]

    def _restart(self, dones: np.ndarray, observations: Observations) -> Observations:
        """The observations once the finished envs have begun again, in the modes that spend no step on it."""
        # RecordEpisodeStatistics clears every env's count at a partial reset.
        counts = [(np.where(dones, 0.0, one.episode_returns), one.episode_lengths * ~dones) for one in self._recorders]
        if self._mode is AutoresetMode.DISABLED:
            observations = map_observations(to_numpy, self.vector_env.reset(options={"reset_mask": dones})[0])
        for recorder, count in zip(self._recorders, counts, strict=True):
            recorder.episode_returns, recorder.episode_lengths = count
            recorder.prev_dones = np.zeros_like(dones)
        return observations

    @override
    def close(self) -> None:
        self.vector_env.close()

    @override
    def get_images(self) -> Sequence[np.ndarray | None]:
        frames: Any = self.vector_env.render()
        return [] if frames is None else list(frames)

    @override
    def has_attr(self, attr_name: str) -> bool:
        core: Any = self.vector_env.unwrapped
        # Asking a worker process for a missing attribute would end it.
        return all(core.call("has_wrapper_attr", attr_name)) if hasattr(core, "call") else hasattr(core, attr_name)

    @override
    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        core: Any = self.vector_env.unwrapped
        values = core.get_attr(attr_name) if hasattr(core, "call") else [getattr(core, attr_name)] * self.num_envs
        return [values[index] for index in self._get_indices(indices)]

    @override
    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._refuse_some(indices)
        core: Any = self.vector_env.unwrapped
        if hasattr(core, "call"):
            core.set_attr(attr_name, [value] * self.num_envs)
        else:
            setattr(core, attr_name, value)

    @override
    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        self._refuse_some(indices)
        core: Any = self.vector_env.unwrapped
        if hasattr(core, "call"):
            return list(core.call(method_name, *args, **kwargs))
        result = getattr(core, method_name)(*args, **kwargs)
        return list(result) if np.shape(result)[:1] == (self.num_envs,) else [result] * self.num_envs

    @override
    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    @staticmethod
    def _refuse_some(indices: VecEnvIndices) -> None:
        if indices is not None:
            raise ValueError("A Gymnasium vector env acts on all of its envs at once. Leave out indices.")
