"""Recording learning curves, for one seed or many."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, override

import numpy as np
from numpy.typing import ArrayLike
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from tqdm.auto import tqdm

from sb3_reinforce.extras import import_extra


def moving_average(values: ArrayLike, window: int) -> np.ndarray:
    """The mean of the last ``window`` of the ``values`` at each point, or of all so far where there are fewer."""
    if window < 1:
        raise ValueError(f"window must be at least 1, not {window}.")
    totals = np.cumsum(values, dtype=np.float64)
    totals[window:] = totals[window:] - totals[:-window]
    return totals / np.minimum(np.arange(1, len(totals) + 1), window)


@dataclass(frozen=True)
class Run:
    """One training run. The arrays have an entry for each episode.

    :param scores: The episode's total reward.
    :param steps: The steps used when it was recorded.
    :param seconds: The time used when it was recorded.
    :param n_early: How many episodes came before every env had finished one. With many envs the first to end are the
        shortest, so ``solved_at`` and ``EpisodeRecorder``'s ``stop_at`` skip them.
    """

    scores: np.ndarray
    steps: np.ndarray
    seconds: np.ndarray
    n_early: int = 0

    def solved_at(self, threshold: float, window: int = 100) -> int | None:
        """The index of the first episode that brings the mean of a full window to ``threshold``."""
        first = self.n_early + window - 1
        reached = np.flatnonzero(moving_average(self.scores, window)[first:] >= threshold)
        return int(reached[0]) + first if len(reached) else None


class _ReportingDeque(deque[dict[str, Any]]):
    """A model's ``ep_info_buffer`` that tells recorders of each entry. It is saved as a plain deque."""

    listeners: set[Callable[[dict[str, Any]], None]]

    @override
    def extend(self, episodes: Iterable[dict[str, Any]]) -> None:
        for episode in episodes:
            self.append(episode)
            for listener in self.listeners:
                listener(episode)

    @override
    def __reduce__(self) -> Any:
        return deque, (list(self), self.maxlen)


class EpisodeRecorder(BaseCallback):
    """Records the episodes that any SB3 algorithm counts in ``ep_rew_mean``, as ``run``. It can also stop training.

    :param stop_at: Stop once the mean score of ``window`` episodes reaches this.
    :param max_episodes: Stop once this many are recorded.
    """

    def __init__(self, stop_at: float | None = None, window: int = 100, max_episodes: int | None = None) -> None:
        super().__init__()
        self.stop_at, self.window, self.max_episodes = stop_at, window, max_episodes
        self._rows: list[tuple[float, int, float]] = []
        self._recent: deque[float] = deque(maxlen=window)
        self._carry_on = True
        #: The envs that have yet to finish an episode; None once all have.
        self._unfinished: np.ndarray | None = None
        self._n_early = 0

    @property
    def run(self) -> Run:
        scores, steps, seconds = np.array(self._rows, dtype=np.float64).reshape(-1, 3).T
        return Run(scores, steps.astype(np.int64), seconds, self._n_early)

    @override
    def _on_training_start(self) -> None:
        # The step's infos will not do: they also hold the episodes that a Monte-Carlo class drops.
        buffer = self.model.ep_info_buffer
        assert buffer is not None
        if not isinstance(buffer, _ReportingDeque):
            self.model.ep_info_buffer = buffer = _ReportingDeque(buffer, buffer.maxlen)
            buffer.listeners = set()
        buffer.listeners.add(self._record)
        # Ctrl-C leaves us listening, so this tells our own call of learn() from a later one.
        self._call = self.model.start_time
        if len(self._rows) == self._n_early:
            self._unfinished = np.ones(self.training_env.num_envs, dtype=bool)
        self._began = time.perf_counter() - (self._rows[-1][2] if self._rows else 0.0)

    def _record(self, episode: dict[str, Any]) -> None:
        if not self._carry_on or self.model.start_time != self._call:
            return
        self._rows.append((float(episode["r"]), self.model.num_timesteps, time.perf_counter() - self._began))
        if self._unfinished is None:
            self._recent.append(self._rows[-1][0])
        else:
            self._n_early += 1
        solved = (
            self.stop_at is not None and len(self._recent) == self.window and sum(self._recent) >= self.stop_at * self.window
        )
        self._carry_on = not (solved or len(self._rows) == self.max_episodes)

    @override
    def _on_step(self) -> bool:
        if self._unfinished is not None:
            self._unfinished &= np.logical_not(self.locals.get("dones", True))
            if not self._unfinished.any():
                self._unfinished = None
        return self._carry_on

    @override
    def _on_training_end(self) -> None:
        if (buffer := self.model.ep_info_buffer) is not None:
            self.model.ep_info_buffer = deque(buffer, buffer.maxlen)


def _run_one(make_model: Callable[[int], BaseAlgorithm], seed: int, total_timesteps: int, stops: dict[str, Any]) -> Run:
    recorder = EpisodeRecorder(**stops)
    model = make_model(seed).learn(total_timesteps, recorder)
    assert model.env is not None
    model.env.close()
    return recorder.run


def run_seeds(
    make_model: Callable[[int], BaseAlgorithm],
    seeds: int | Iterable[int],
    total_timesteps: int,
    *,
    n_jobs: int = -1,
    progress_bar: bool = True,
    **stops: Any,
) -> list[Run]:
    """Train ``make_model(seed)`` for each seed in parallel, on joblib's current backend. Runs come in order of seed.

    :param make_model: Builds a model of any SB3 class from a seed.
    :param seeds: The seeds, or how many.
    :param total_timesteps: The budget of each run.
    :param n_jobs: How many runs go at once; -1 for one on each core.
    :param progress_bar: Show how many runs have finished.
    :param stops: ``stop_at``, ``window`` and ``max_episodes``, for each run's ``EpisodeRecorder``.
    """
    joblib = import_extra("joblib", "analysis")
    seeds = list(range(seeds) if isinstance(seeds, int) else map(int, seeds))
    jobs = [joblib.delayed(_run_one)(make_model, seed, total_timesteps, stops) for seed in seeds]
    # Not every backend can hand results over as they come; then the bar fills at the end.
    streams = joblib.parallel.get_active_backend()[0].supports_return_generator
    results = joblib.Parallel(n_jobs, return_as="generator" if streams else "list")(jobs)
    return list(tqdm(results, total=len(seeds), unit="run", disable=not progress_bar))
