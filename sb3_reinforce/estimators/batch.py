"""Episodes, or pieces of them, laid end to end."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, override

import numpy as np
import torch as th

from sb3_reinforce.scaling.running import evenly
from sb3_reinforce.spaces.observations import Nested, Observations, take
from sb3_reinforce.spaces.steps import Steps

# A chunk is what goes through a network at once, so these bound the memory of an update.
MAX_CHUNK_ROWS = 1024
MAX_CHUNK_VALUES = 2**21
FEWEST_SAMPLED_ROWS = 16


@dataclass(frozen=True)
class Samples:
    """One chunk of a batch as tensors on the model's device, with one row per step: what ``policy_loss`` is given."""

    #: In the env's units; a dict of tensors for a ``Dict`` space.
    observations: Nested[th.Tensor]
    #: As the policy sampled them, before any clipping to the action space.
    actions: th.Tensor
    #: True for each legal action; None without masks.
    action_masks: th.Tensor | None
    #: 1 at an episode's first step. For a recurrent policy a chunk holds whole episodes.
    episode_starts: th.Tensor
    #: Standardised, and with any gamma^t.
    advantages: th.Tensor
    returns: th.Tensor
    #: What an LSTM remembers at each of the ``episode_starts``, if some of them only begin a piece of an episode.
    memories: th.Tensor | None = None


@dataclass
class Batch:
    """The episodes of one update, env by env and in order of time. Arrays have one row per step unless stated.

    A ``Baseline`` may also read ``observations``, ``actions``, ``timesteps``, ``episode_starts`` and ``episode_ends``.
    With ``whole_episodes=False`` an "episode" is the piece of one that lies in this batch; only ``timesteps`` count on.
    """

    #: Every stored step, in order of arrival, and the rows of it that make this batch. Images are never all copied.
    storage: Steps
    rows: np.ndarray
    rewards: np.ndarray
    #: One per episode: its length, the env that played it, and its group.
    episode_lengths: np.ndarray
    episode_envs: np.ndarray
    groups: np.ndarray
    #: The last observation of each episode that a time limit or the batch's end cut, by episode.
    final_observations: dict[int, Observations]
    #: The constant divisor of the loss: ``n_envs * n_episodes`` or ``n_envs * n_steps``.
    nominal_size: int
    #: The numbers that go into and out of a network for one step.
    row_width: int
    #: One per episode: its steps in earlier batches, whether it goes on in the next, and an LSTM's memory of those steps.
    earlier_steps: np.ndarray
    unfinished: np.ndarray
    memories: np.ndarray | None = None
    #: The greedy policy's episodes, one for each group, if they were played.
    greedy: Batch | None = None
    #: Set by ``train``, in this order. ``values`` are the baseline's.
    returns: np.ndarray = field(init=False)
    values: np.ndarray = field(init=False)
    advantages: np.ndarray = field(init=False)

    @override
    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("returns", "advantages"):  # a subclass of the algorithm may have computed them
            value = np.asarray(value.detach().cpu() if isinstance(value, th.Tensor) else value, dtype=np.float64)
            if value.shape[: 1 if name == "advantages" else None] != (len(self),):
                raise ValueError(
                    f"compute_{name} must give an array of {len(self)} values, one for each step, not shape {value.shape}."
                )
        super().__setattr__(name, value)

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def first_steps(self) -> np.ndarray:
        """The row at which each episode starts."""
        return self.episode_lengths.cumsum() - self.episode_lengths

    @cached_property
    def places(self) -> np.ndarray:
        """Each row's distance from its episode's first row."""
        return np.arange(len(self)) - self.per_step(self.first_steps)

    @cached_property
    def timesteps(self) -> np.ndarray:
        """t, counted from 0 in each episode."""
        return self.places + self.per_step(self.earlier_steps)

    @cached_property
    def episode_starts(self) -> np.ndarray:
        return self.places == 0

    @property
    def episode_ends(self) -> np.ndarray:
        return np.roll(self.episode_starts, -1)

    @property
    def steps_so_far(self) -> np.ndarray:
        """Each episode's, with those of earlier batches."""
        return self.earlier_steps + self.episode_lengths

    @property
    def episode_scores(self) -> np.ndarray:
        """Each episode's undiscounted sum of rewards."""
        return np.add.reduceat(self.rewards, self.first_steps)

    @property
    def observations(self) -> Observations:
        return take(self.storage.observations, self.rows)

    @property
    def actions(self) -> np.ndarray:
        return self.storage.actions[self.rows]

    def per_step(self, per_episode: np.ndarray) -> np.ndarray:
        return per_episode.repeat(self.episode_lengths)

    def episode(self, index: int) -> slice:
        return slice(self.first_steps[index], self.first_steps[index] + self.episode_lengths[index])

    def steps(self, rows: slice | np.ndarray) -> Steps:
        steps = self.storage.take(self.rows[rows])
        steps.episode_starts = self.episode_starts[rows]
        if self.memories is not None:
            steps.memories = self.memories[self.first_steps.searchsorted(np.arange(len(self))[rows][steps.episode_starts])]
        return steps

    @property
    def chunk_rows(self) -> int:
        return max(1, min(MAX_CHUNK_ROWS, MAX_CHUNK_VALUES // self.row_width))

    def chunks(self, whole_episodes: bool) -> list[slice]:
        """Consecutive runs of rows that cover the batch."""
        cuts = list(range(0, len(self), self.chunk_rows))
        if whole_episodes:
            cuts = sorted({int(cut - self.places[cut]) for cut in cuts})
        return [slice(start, stop) for start, stop in zip(cuts, [*cuts[1:], len(self)], strict=True)]

    def in_chunks(self, whole_episodes: bool) -> Iterator[Steps]:
        for rows in self.chunks(whole_episodes):
            yield self.steps(rows)

    def sample(self, n_rows: int, whole_episodes: bool, shift: int = 0) -> list[Steps]:
        """Chunks of about this many rows in all, from all over the batch; of fewer if the rows are large."""
        n_rows = max(n_rows * self.chunk_rows // MAX_CHUNK_ROWS, min(FEWEST_SAMPLED_ROWS, self.chunk_rows))
        chunks = self.chunks(whole_episodes)
        if whole_episodes or len(self) <= n_rows:
            return [self.steps(rows) for rows in chunks[:: math.ceil(len(self) / max(n_rows, self.chunk_rows))]]
        rows = (evenly(n_rows, len(self)) + shift) % len(self)
        return [self.steps(rows[start : start + self.chunk_rows]) for start in range(0, n_rows, self.chunk_rows)]

    def minibatches(self, count: int, rng: np.random.Generator, whole_episodes: bool) -> list[np.ndarray]:
        """The rows, shuffled into ``count`` parts. Some are repeated if there are not enough to go round."""
        size = len(self.episode_lengths) if whole_episodes else len(self)
        order = rng.permutation(max(size, count)) % size
        parts = [order[first::count] for first in range(count)]
        if not whole_episodes:
            return parts
        return [
            np.concatenate([self.first_steps[one] + np.arange(self.episode_lengths[one]) for one in part]) for part in parts
        ]

    def in_time_order(self) -> list[np.ndarray]:
        """The rows of each env's first step, then those of each env's second, and so on."""
        envs = self.per_step(self.episode_envs)
        positions = np.arange(len(self)) - envs.searchsorted(envs)
        return np.split(positions.argsort(kind="stable"), np.bincount(positions).cumsum()[:-1])
