"""The other processes of a data-parallel run. Alone, every operation returns its input."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
import torch.distributed as dist
from numpy.typing import ArrayLike

#: Up to this many are sent straight to every rank. That takes one round of messages, where an all-reduce takes several.
FEW_VALUES = 2**16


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


class Ranks:
    """The default process group, if one is initialised. Making this object talks to no one."""

    _last_work: Any = None

    def __init__(self) -> None:
        joined = dist.is_available() and dist.is_initialized()
        self.count = dist.get_world_size() if joined else 1
        self.index = dist.get_rank() if joined else 0
        self._gpu: th.device | None = None

    def claim_device(self, device: th.device) -> th.device:
        """A bare ``cuda`` becomes this rank's own GPU. Either way a GPU becomes the process's current one."""
        if self.count == 1 or device.type != "cuda":
            return device
        if device.index is None:
            own = int(os.environ.get("LOCAL_RANK", self.index)) % th.cuda.device_count()
            device = th.device("cuda", th.cuda.current_device() or own)  # the script may have chosen already
        th.cuda.set_device(device)
        self._gpu = device
        return device

    @contextmanager
    def quick_exchanges(self) -> Iterator[None]:
        """Inside this, on Linux, gloo's polling thread does not interrupt a running thread when it wakes.

        If it interrupts the one that holds its lock, it spins for a whole time slice: ten times as long as an exchange.
        """
        with ExitStack() as undo:
            for thread in polling_threads() if self.count > 1 else ():
                with suppress(OSError):  # a sandbox may forbid it
                    if os.sched_getscheduler(thread) == os.SCHED_OTHER:
                        os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))
                        undo.callback(_schedule_as_usual, thread)
            yield

    def _exchange_device(self) -> th.device:
        """The CPU, unless the group takes only GPU tensors, as NCCL does."""
        # Such as "cpu:gloo,cuda:nccl". After a bare init_process_group(), get_backend() says only "undefined".
        kinds = [pair.split(":")[0] for pair in dist.get_backend_config().split(",")]
        return th.device("cpu") if "cpu" in kinds else self._gpu or self.claim_device(th.device(kinds[0]))

    def sum(self, values: np.ndarray) -> np.ndarray:
        """The sum over ranks, the same on each to the last bit."""
        if self.count == 1:
            return values
        if values.size * self.count <= FEW_VALUES:
            return self.each(values).sum(axis=0)
        tensor = th.tensor(values, device=self._exchange_device())
        self._exchange(dist.all_reduce, tensor)
        return tensor.cpu().numpy()

    def mean(self, values: np.ndarray) -> np.ndarray:
        return values if self.count == 1 else self.sum(values) / self.count

    def each(self, values: ArrayLike) -> np.ndarray:
        """Every rank's ``values``, with a row for each rank."""
        copies = np.array([values] * self.count)
        if self.count == 1:
            return copies
        sent = th.tensor(copies, device=self._exchange_device())
        self._exchange(dist.all_to_all_single, received := th.empty_like(sent), sent)
        return received.cpu().numpy()

    def _exchange(self, collective: Callable[..., Any], *tensors: th.Tensor) -> None:
        try:
            # Kept, or gloo's thread may be the one to free the tensors, which aborts a process that is exiting.
            Ranks._last_work = collective(*tensors, async_op=True)
            Ranks._last_work.wait()
        except RuntimeError as error:
            raise RuntimeError(
                f"Rank {self.index} lost contact with another rank, which died or did not answer within the process "
                "group's timeout. Read that rank's output, then restart from the last checkpoint."
            ) from error

    def from_first(self, value: Any) -> Any:
        """Rank 0's value."""
        box = [value]
        if self.count > 1:
            dist.broadcast_object_list(box, src=0, device=self._exchange_device())
        return box[0]
