"""Keeping threads from spinning against each other: NumPy's and torch's pools on a small network, and gloo's."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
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


def polling_threads() -> list[int]:
    """The ids of gloo's, on Linux."""
    threads = []
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # another thread may end meanwhile
            threads += [int(name.parent.name)] if name.read_bytes() == b"gloo_tcp_loop\n" else []
    return threads


def _schedule_as_usual(thread: int) -> None:
    with suppress(ProcessLookupError):  # it ends with its process group
        os.sched_setscheduler(thread, os.SCHED_OTHER, os.sched_param(0))


@contextmanager
def quick_exchanges(n_ranks: int) -> Iterator[None]:
    """Inside this, on Linux, gloo's polling thread does not interrupt a running thread when it wakes.

    If it interrupts the one that holds its lock, it spins for a whole time slice: ten times as long as an exchange.
    """
    with ExitStack() as undo:
        for thread in polling_threads() if n_ranks > 1 else ():
            with suppress(OSError):  # a sandbox may forbid it
                if os.sched_getscheduler(thread) == os.SCHED_OTHER:
                    os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))
                    undo.callback(_schedule_as_usual, thread)
        yield
