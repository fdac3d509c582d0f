"""Keeping a small network on one thread. On its matrices, NumPy's and torch's pools only spin against each other."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch as th
from threadpoolctl import CONTROLLING_THREAD_OWNERSHIP, ThreadpoolController


@cache
def _pools() -> list[Any]:
    return ThreadpoolController().lib_controllers


def thread_counts() -> list[tuple[Any, int]]:
    """Each pool that has several threads, with their number."""
    th.get_num_threads()  # torch sizes its pool when it is first used, which would lift a limit
    # A pool that is limited already is left out, so two models in two Python threads cannot leave it so for good.
    return [(pool, count) for pool in _pools() if (count := pool.get_num_threads() or 1) > 1]


def restore_threads(counts: list[tuple[Any, int]]) -> None:
    for pool, count in counts:
        pool.set_num_threads(count)
    if counts:
        # OpenBLAS obeys only the thread that set it first. This gives that up, unless the caller holds a limit of their own.
        CONTROLLING_THREAD_OWNERSHIP.increment()
        CONTROLLING_THREAD_OWNERSHIP.decrement()


class OneThread:
    """A scoped limit. threadpoolctl's own takes as long to enter as a step takes to play, so this calls its parts."""

    def __enter__(self) -> None:
        self._before = thread_counts()
        for pool, _ in self._before:
            pool.set_num_threads(1)

    def __exit__(self, *error: object) -> None:
        restore_threads(self._before)


def on_one_thread[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    def limited(*arguments: Any) -> Result:
        with OneThread():
            return function(*arguments)

    return limited
