"""Storage for episodes of any length."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, override

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.buffers import BaseBuffer

from sb3_reinforce.estimators.batch import Batch
from sb3_reinforce.rollouts.cut import Cut
from sb3_reinforce.spaces.observations import Observations, all_finite, parts_of, refuse_non_finite, stack, take
from sb3_reinforce.spaces.steps import Steps

NEVER_ENDS = (
    "If the env never ends, use BaselineREINFORCE with whole_episodes=False, or AverageRewardActorCritic, "
    "or wrap the env in gymnasium.wrappers.TimeLimit."
)
# Steps wait in a list, and are packed this many at a time, or sooner if they are large.
PACK_STEPS = 1024
PACK_BYTES = 2**22


@dataclass(frozen=True)
class Episode:
    """A finished episode, as ``reward_hook`` sees it. Arrays have one row per step."""

    observations: Observations
    actions: np.ndarray
    rewards: np.ndarray
    #: The last step's info, with SB3's ``terminal_observation`` and ``TimeLimit.truncated``.
    info: dict[str, Any]


type RewardHook = Callable[[Episode], ArrayLike]


class _Column:
    """Rows in a bytearray, which grows in place: joining a list of frames would need twice their memory."""

    def __init__(self) -> None:
        self.data = bytearray()

    def extend(self, rows: np.ndarray) -> None:
        if not self.data:
            self._dtype, self._shape = rows.dtype, rows.shape[1:]
        self.data += rows.astype(self._dtype, copy=False).tobytes()

    def array(self) -> np.ndarray:
        return np.frombuffer(self.data, self._dtype).reshape(-1, *self._shape)


def _joined(vectors: tuple[Any, ...], dtype: Any) -> np.ndarray:
    """``np.concatenate`` for contiguous vectors of this dtype, and several times quicker when they are short."""
    return np.frombuffer(b"".join(vectors), dtype)


class MonteCarloRolloutBuffer(BaseBuffer):
    """Variable-length episodes from any number of envs. Dropped steps are not stored.

    Once a rollout has ended, ``get()`` gives the ``Batch``. ``observations``, ``actions``, ``rewards`` and
    ``episode_starts`` are shortcuts to its arrays, with one row per step; edits to ``rewards`` reach the update.

    :param max_bytes: Collection is refused beyond this much memory.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
        max_bytes: int = 2**32,
    ) -> None:
        super().__init__(0, observation_space, action_space, device, n_envs)
        self.max_bytes = max_bytes
        self._spaces: dict[Any, spaces.Space] = parts_of(observation_space)
        step_bytes = n_envs * sum(4 * int(np.prod(space.shape or ())) for space in self._spaces.values())
        self._pack_steps = max(1, min(PACK_STEPS, PACK_BYTES // step_bytes))
        # What a network is given and gives for one step: a discrete observation is one-hot, and each action has a logit.
        self._row_width = spaces.flatdim(observation_space) + spaces.flatdim(action_space)
        self.reset()

    @override
    def reset(self) -> None:
        super().reset()
        self._waiting: list[tuple[Any, ...]] = []
        self._observations = {key: _Column() for key in self._spaces}
        self._columns = {name: _Column() for name in ("actions", "masks", "rewards", "dones", "envs")}
        self._infos: list[dict[str, Any] | None] = []
        self._groups: list[int] = []
        self._greedy: list[bool] = []
        self._batch: Batch | None = None

    @override
    def add(
        self,
        observations: Observations,
        actions: np.ndarray,
        masks: np.ndarray | None,
        rewards: np.ndarray,
        dones: np.ndarray,
        counted: np.ndarray,
    ) -> None:
        """One step of every env, of which only the ``counted`` are kept. The caller must not change the arrays later.

        ``rewards`` are float32.
        """
        self._waiting.append((observations, actions, masks, rewards, dones, counted))
        if len(self._waiting) >= self._pack_steps:
            self.pack()

    def end_episodes(self, infos: list[dict[str, Any]], group: int, greedy: bool, keep_infos: bool) -> None:
        """Describe the counted episodes that the last step ended, in order of env."""
        self._infos += infos if keep_infos else [info if info.get("TimeLimit.truncated") else None for info in infos]
        self._groups += [group] * len(infos)
        self._greedy += [greedy] * len(infos)

    def pack(self) -> None:
        """Check the waiting steps and move them to compact storage."""
        if not self._waiting:
            return
        try:
            self._pack()
        except MemoryError:
            raise self._overflow("the memory that this process may use") from None
        if sum(len(column.data) for column in (*self._observations.values(), *self._columns.values())) > self.max_bytes:
            raise self._overflow(f"buffer_memory_limit={self.max_bytes:,} bytes")

    def _overflow(self, limit: str) -> ValueError:
        stored = self.pos
        for column in self._observations.values():  # the error's traceback would keep these alive
            column.data = bytearray()
        self.reset()
        return ValueError(
            f"After {stored:,} steps, one batch of episodes has outgrown {limit}. {NEVER_ENDS} "
            "Otherwise use fewer envs or a smaller batch, or raise buffer_memory_limit."
        )

    def _pack(self) -> None:
        observations, actions, masks, rewards, dones, counted = zip(*self._waiting, strict=True)
        self._waiting = []
        rows = _joined(counted, bool).nonzero()[0]
        kept: Any = slice(None) if len(rows) == len(counted) * self.n_envs else rows
        columns = {"actions": np.concatenate(actions), "rewards": _joined(rewards, np.float32), "dones": _joined(dones, bool)}
        if masks[0] is not None:
            columns["masks"] = np.concatenate(masks)
        columns = {name: values[kept] for name, values in columns.items()}
        joined = take(stack(observations, np.concatenate), kept)
        refuse_non_finite("observation", joined)
        refuse_non_finite("reward", columns["rewards"])
        for key, column in self._observations.items():
            values = joined if key is None else joined[key]
            # Wrappers do not always keep to their space's dtype, and a policy reads anything else as float32.
            column.extend(values if values.dtype == self._spaces[key].dtype else values.astype(np.float32))
        for name, values in (columns | {"envs": (rows % self.n_envs).astype(np.int32)}).items():
            self._columns[name].extend(values)
        self.pos += len(rows)

    def finish(self, nominal_size: int, grouped: bool, reward_hook: RewardHook | None, cut: Cut, last: Observations) -> None:
        """Arrange the stored steps into episodes.

        :param cut: Where each env stood when the batch began.
        :param last: What each sees now.
        """
        self.pack()
        stored = {key: column.array() for key, column in self._observations.items()}
        actions, masks, rewards, dones, envs = (column.array() if column.data else None for column in self._columns.values())
        assert rewards is not None and dones is not None and envs is not None
        storage = Steps(stored.get(None, stored), actions, masks)
        order = envs.argsort(kind="stable")
        last_steps = (dones[order] | (np.diff(envs[order], append=-1) != 0)).nonzero()[0]
        lengths, episode_envs, unfinished = np.diff(last_steps, prepend=-1), envs[order[last_steps]], ~dones[order[last_steps]]
        earlier_steps = cut.timesteps[episode_envs] * (np.diff(episode_envs, prepend=-1) != 0)
        # Each episode's place in the order in which they ended. Those that have not share one more entry.
        arrivals = np.where(unfinished, len(self._infos), dones.nonzero()[0].searchsorted(order[last_steps]))
        last_infos, greedy = [*self._infos, None], np.array([*self._greedy, False])[arrivals]
        groups = np.array(self._groups)[arrivals] * self.n_envs + episode_envs if grouped else np.zeros_like(lengths)

        def batch_of(chosen: np.ndarray) -> Batch:
            rows = order[chosen.repeat(lengths)]
            infos = [last_infos[arrival] for arrival in arrivals[chosen].tolist()]
            finals = {
                episode: info["terminal_observation"]
                for episode, info in enumerate(infos)
                if info and info.get("TimeLimit.truncated") and "terminal_observation" in info
            }
            episodes = (lengths[chosen], episode_envs[chosen], groups[chosen], finals)
            cuts = earlier_steps[chosen], unfinished[chosen]
            batch = Batch(storage, rows, rewards[rows].astype(np.float64), *episodes, nominal_size, self._row_width, *cuts)
            if reward_hook is not None:
                _rewrite_rewards(batch, infos, reward_hook)
            return batch

        batch = batch_of(~greedy)
        batch.greedy = batch_of(greedy) if any(self._greedy) else None
        going_on = zip(unfinished.nonzero()[0].tolist(), episode_envs[unfinished].tolist(), strict=True)
        batch.final_observations |= {episode: take(last, env) for episode, env in going_on}
        if cut.memories is not None:
            batch.memories = cut.memories[episode_envs] * (earlier_steps > 0)[:, None, None, None]
        self._batch, self.buffer_size, self.full = batch, self.pos, True

    def get(self) -> Batch:
        if self._batch is None:
            raise ValueError("The buffer holds no finished batch. Read it from a callback's _on_rollout_end().")
        return self._batch

    @override
    def _get_samples(self, batch_inds: np.ndarray, env: Any = None) -> Any:
        raise NotImplementedError("Whole episodes are not sampled. Use get().")

    @property
    def observations(self) -> Observations:
        return self.get().observations

    @property
    def actions(self) -> np.ndarray:
        return self.get().actions

    @property
    def rewards(self) -> np.ndarray:
        return self.get().rewards

    @rewards.setter
    def rewards(self, rewards: np.ndarray) -> None:
        self.get().rewards[:] = rewards

    @property
    def returns(self) -> np.ndarray:
        if not hasattr(batch := self.get(), "returns"):
            raise AttributeError(
                "The update computes the returns. Read them in the next _on_rollout_start(), or after learn()."
            )
        return batch.returns

    @property
    def episode_starts(self) -> np.ndarray:
        return self.get().episode_starts


def _rewrite_rewards(batch: Batch, infos: list[Any], reward_hook: RewardHook) -> None:
    for index, info in enumerate(infos):
        rows = batch.episode(index)
        steps = batch.steps(rows)
        rewards = np.asarray(reward_hook(Episode(steps.observations, steps.actions, batch.rewards[rows], info)), np.float64)
        if rewards.shape != (len(steps.actions),):
            raise ValueError(f"reward_hook must return {len(steps.actions)} rewards, one per step, not shape {rewards.shape}.")
        if not all_finite(rewards):
            raise ValueError("reward_hook returned a NaN or infinite reward, and no update used it. Fix the hook.")
        batch.rewards[rows] = rewards
