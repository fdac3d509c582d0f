"""A ``gymnasium.vector.VectorEnv``, EnvPool included, behind SB3's ``VecEnv`` interface."""

import time
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvStepReturn

from sb3_reinforce.policies.steps import Observations, map_observations, take


def _info_of(infos: dict[str, Any] | list[dict[str, Any]], index: int) -> dict[str, Any]:
    """One env's entries of a dict of arrays, in which ``_key`` says who has ``key``."""
    if isinstance(infos, list):  # from DictInfoToList
        return dict(infos[index])
    return {
        key: _info_of(value, index) if isinstance(value, dict) else value[index] if np.ndim(value) else value
        for key, value in infos.items()
        if not (key.startswith("_") and key[1:] in infos) and (f"_{key}" not in infos or infos[f"_{key}"][index])
    }


class _Infos(Sequence[dict[str, Any]]):
    """SB3's list of dicts. Each is built when first read: with hundreds of envs, building all costs more than the step."""

    def __init__(self, raw: dict[str, Any], n_envs: int, endings: tuple[Any, ...] | None) -> None:
        self._raw, self._endings = raw, endings
        self._built: list[Any] = [None] * n_envs

    def __len__(self) -> int:
        return len(self._built)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[one] for one in range(len(self))[index]]
        if self._built[index] is None:
            self._built[index] = self._build(index)
        return self._built[index]

    def _build(self, index: int) -> dict[str, Any]:
        info = _info_of(self._raw, index) if self._raw else {}
        info["TimeLimit.truncated"] = False
        if self._endings is not None:
            dones, terminated, observations, scores, lengths, seconds = self._endings
            if dones[index]:
                info.update(info.pop("final_info", ()))
                final = info.pop("final_obs") if "final_obs" in info else take(observations, index)
                # A row kept as a view would keep every env's observation alive.
                info["terminal_observation"] = map_observations(np.array, final)
                info["TimeLimit.truncated"] = not terminated[index]
                info.setdefault("episode", {"r": scores.item(index), "l": lengths.item(index), "t": seconds})
        return info


class GymVectorAdapter(VecEnv):
    """It also does ``Monitor``'s job.

    In next-step mode, an env that has finished spends its next step resetting. ``idle`` marks those envs before that
    step, and the collectors leave it out of every episode and trace.
    """

    def __init__(self, env: VectorEnv) -> None:
        self.vector_env = env
        #: EnvPool fixes its seeds when it is made.
        self.seedable = not hasattr(env.unwrapped, "all_env_ids")
        if not self.seedable and env.unwrapped.config["batch_size"] != env.num_envs:  # type: ignore[attr-defined]
            raise ValueError("EnvPool's asynchronous mode is not supported. Make the pool without batch_size.")
        # Gymnasium's vectorisers share one metadata dict among all envs of a class, so their own attribute comes first.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(mode)
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)
        self._began = time.time()
        self._clear_episodes()

    def _clear_episodes(self) -> None:
        self.idle: np.ndarray | None = None
        self._scores = np.zeros(self.num_envs)
        self._lengths = np.zeros(self.num_envs, dtype=np.int64)

    def reset(self) -> Observations:
        seed = self._seeds[0] if self.seedable else None
        observations, infos = self.vector_env.reset(seed=seed, options=self._options[0] or None)
        self.reset_infos = _Infos(infos, self.num_envs, None)  # type: ignore[assignment]
        self._reset_seeds()
        self._reset_options()
        self._clear_episodes()
        return map_observations(np.array, observations)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminated, truncated, infos = self.vector_env.step(self._actions)
        observations, rewards = map_observations(np.array, observations), np.array(rewards)
        dones = np.logical_or(terminated, truncated)
        self._scores += rewards
        self._lengths += 1 if self.idle is None else ~self.idle
        self.idle = endings = None
        if np.count_nonzero(dones):
            endings = (dones, np.array(terminated), observations, self._scores, self._lengths, time.time() - self._began)
            self._scores, self._lengths = np.where(dones, 0.0, self._scores), self._lengths * ~dones
            if self._mode is AutoresetMode.NEXT_STEP:
                self.idle = dones
            elif self._mode is AutoresetMode.DISABLED:
                observations = map_observations(np.array, self.vector_env.reset(options={"reset_mask": dones})[0])
        return observations, rewards.astype(np.float32, copy=False), dones, _Infos(infos, self.num_envs, endings)  # type: ignore[return-value]

    def close(self) -> None:
        self.vector_env.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        frames: Any = self.vector_env.render()
        return [] if frames is None else list(frames)

    def has_attr(self, attr_name: str) -> bool:
        core: Any = self.vector_env.unwrapped
        # Asking a worker process for a missing attribute would end it.
        return all(core.call("has_wrapper_attr", attr_name)) if hasattr(core, "call") else hasattr(core, attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        core: Any = self.vector_env.unwrapped
        values = core.get_attr(attr_name) if hasattr(core, "call") else [getattr(core, attr_name)] * self.num_envs
        return [values[index] for index in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._refuse_some(indices)
        core: Any = self.vector_env.unwrapped
        if hasattr(core, "call"):
            core.set_attr(attr_name, [value] * self.num_envs)
        else:
            setattr(core, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        self._refuse_some(indices)
        core: Any = self.vector_env.unwrapped
        if hasattr(core, "call"):
            return list(core.call(method_name, *args, **kwargs))
        result = getattr(core, method_name)(*args, **kwargs)
        return list(result) if np.shape(result)[:1] == (self.num_envs,) else [result] * self.num_envs

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    @staticmethod
    def _refuse_some(indices: VecEnvIndices) -> None:
        if indices is not None:
            raise ValueError("A Gymnasium vector env acts on all of its envs at once. Leave out indices.")
