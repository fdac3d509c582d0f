"""Encoding a problem once, though every step of an episode shows it again."""

from typing import Any, override

import numpy as np
import torch as th
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

#: What Python spends on remembering a row, beside the row's own numbers.
ROW_OVERHEAD_BYTES = 1024


class CachedEncoder(nn.Module):
    """``module(x)``, with each distinct row of ``x`` computed once.

    While acting, that is without gradients, results are also kept from call to call, until a weight or a buffer changes.
    Gradients are those of ``module``. It is simply called while it is compiled or exported, where ``x`` needs a gradient,
    and while its dropout or batch norm is in training mode.

    :param module: Maps a tensor to a tensor. Each row of its output must depend on that row of its input alone.
    :param max_bytes: The kept results are dropped when they would need more memory than this.
    """

    def __init__(self, module: nn.Module, max_bytes: int = 2**28) -> None:
        super().__init__()
        self.module, self.max_bytes = module, max_bytes
        self._memory: _Memory | None = None

    @override
    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_memory": None}

    @override
    def forward(self, x: th.Tensor) -> th.Tensor:
        if th.compiler.is_compiling() or x.requires_grad or not x.numel():
            return self.module(x)
        parts = [self.module]
        for part in parts:  # modules(), parameters() and buffers() would take longer than a step
            parts += [child for child in part._modules.values() if child is not None]
        if any(part.training and _mixes_rows(part) for part in parts):
            return self.module(x)
        if th.is_grad_enabled():
            _, firsts, places = np.unique(_row_keys(x), return_index=True, return_inverse=True)
            return self._encode(x[firsts.tolist()]).index_select(0, th.as_tensor(places, device=x.device))
        tables = [table for part in parts for table in (part._parameters, part._buffers) if table]
        state = [tensor for table in tables for tensor in table.values() if tensor is not None]
        state_bytes = _joined_bytes(state, x.device)
        context = x.shape[1:], x.dtype, x.device, self.module.training, [(tensor.shape, tensor.dtype) for tensor in state]
        if self._memory is None or not self._memory.is_for(state_bytes, context):
            self._memory = _Memory(state_bytes, context)
        memory, keys = self._memory, _row_keys(x).tolist()
        if new := {key: row for row, key in enumerate(keys) if key not in memory.rows}:
            memory.add(list(new), self._encode(x[list(new.values())]))
        output = th.stack([memory.rows[key] for key in keys])
        if memory.n_bytes > self.max_bytes:
            self._memory = None
        return output

    def _encode(self, rows: th.Tensor) -> th.Tensor:
        output = self.module(rows)
        if not isinstance(output, th.Tensor) or output.shape[:1] != rows.shape[:1]:
            raise ValueError(
                "CachedEncoder's module must return one tensor, with a row for each row of its input. "
                "Join several results with torch.cat, and split them afterwards."
            )
        return output


def _mixes_rows(module: nn.Module) -> bool:
    """Whether, in training mode, a row's result depends on chance or on the other rows."""
    if isinstance(module, nn.MultiheadAttention | nn.RNNBase):
        return module.dropout > 0
    return isinstance(module, _BatchNorm) or (isinstance(module, _DropoutNd) and module.p > 0)


def _joined_bytes(tensors: list[th.Tensor], device: th.device) -> th.Tensor:
    """Never empty. Joining converts all to the widest float, which holds a byte exactly, but not an integer."""
    parts = [one.flatten() if one.is_floating_point() else one.flatten().contiguous().view(th.uint8) for one in tensors]
    return th.cat([*parts, th.zeros(1, dtype=th.uint8, device=device)]).view(th.uint8)


def _row_keys(x: th.Tensor) -> np.ndarray:
    """Each row's bytes, as one value."""
    # contiguous() would leave the stride of a lone entry as it is, which view() refuses.
    rows = x.clone(memory_format=th.contiguous_format).view(len(x), -1).view(th.uint8).cpu().numpy()
    return rows.view(np.dtype((np.void, rows.shape[1])))[:, 0]


class _Memory:
    """Results by row, for one state of the module."""

    def __init__(self, state_bytes: th.Tensor, context: tuple[Any, ...]) -> None:
        self._state_bytes, self._context = state_bytes, context
        self.rows: dict[bytes, th.Tensor] = {}
        self.n_bytes = 0

    def is_for(self, state_bytes: th.Tensor, context: tuple[Any, ...]) -> bool:
        # By value: an edit through .data or through NumPy leaves no other sign. th.equal is several times slower.
        return context == self._context and not (state_bytes ^ self._state_bytes).max()

    def add(self, keys: list[bytes], results: th.Tensor) -> None:
        results = results.clone()  # they may be a view of something larger
        self.rows.update(zip(keys, results, strict=True))
        self.n_bytes += results.nbytes + len(keys) * (len(keys[0]) + ROW_OVERHEAD_BYTES)
