"""The other processes of a data-parallel run. Alone, every operation returns its input."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
import torch.distributed as dist
from numpy.typing import ArrayLike

#: Up to this many are sent straight to every rank. That takes one round of messages, where an all-reduce takes several.
FEW_VALUES = 2**16
#: The ranks' seeds lie this far apart, since a VecEnv gives its envs consecutive ones.
SEED_STRIDE = 1_000_003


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

    def mean_of(self, values: np.ndarray) -> float:
        """The mean of every rank's ``values`` together, however many each has; 0 if there are none."""
        total, count = self.sum(np.array([values.sum(), values.size], dtype=np.float64))
        return float(total / max(count, 1))

    def joined(self, rows: np.ndarray) -> np.ndarray:
        """Every rank's ``rows``, end to end."""
        if self.count == 1:
            return rows
        counts = self.each(len(rows))
        padded = self.each(np.resize(rows, (counts.max(), *rows.shape[1:])))
        return np.concatenate([part[:count] for part, count in zip(padded, counts, strict=True)])

    def own_seed(self, seed: int | None) -> int | None:
        """The ranks must differ even if the script gave them one global seed."""
        if self.count == 1:
            return seed
        return (int(np.random.randint(2**31) if seed is None else seed) + SEED_STRIDE * self.index) % 2**31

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
