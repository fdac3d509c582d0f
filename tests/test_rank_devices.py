"""Which device a rank computes on and exchanges through. CUDA and the process group are stand-ins."""

import numpy as np
import pytest
import torch as th
import torch.distributed as dist

from sb3_reinforce.ranks import FEW_VALUES, Ranks


@pytest.fixture
def current(monkeypatch):
    """Rank 6 of 8, the third on a machine with four GPUs. Holds the current GPU's index."""
    current = [0]
    monkeypatch.setenv("LOCAL_RANK", "2")
    for name, value in dict(is_initialized=True, get_world_size=8, get_rank=6, get_backend="undefined").items():
        monkeypatch.setattr(dist, name, lambda value=value: value)
    monkeypatch.setattr(th.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(th.cuda, "current_device", lambda: current[0])
    monkeypatch.setattr(th.cuda, "set_device", lambda device: current.__setitem__(0, device.index))
    return current


@pytest.mark.parametrize(
    ("asked", "before", "given", "after"),
    [("cuda", 0, "cuda:2", 2), ("cuda", 3, "cuda:3", 3), ("cuda:1", 0, "cuda:1", 1), ("cpu", 0, "cpu", 0)],
)
def test_a_rank_takes_its_own_gpu_unless_the_script_chose_one(current, asked, before, given, after):
    current[0] = before
    assert (Ranks().claim_device(th.device(asked)), current[0]) == (th.device(given), after)


@pytest.mark.parametrize(("config", "expected"), [("cuda:nccl", "cuda:2"), ("cpu:gloo,cuda:nccl", "cpu"), ("cpu:gloo", "cpu")])
def test_ranks_exchange_on_a_device_that_the_group_takes(current, monkeypatch, config, expected):
    used = []
    monkeypatch.setattr(dist, "get_backend_config", lambda: config)
    for collective in ("all_reduce", "all_to_all_single"):
        monkeypatch.setattr(dist, collective, lambda *tensors, async_op: th.futures.collect_all([]))
    monkeypatch.setattr(dist, "broadcast_object_list", lambda box, src, device: used.append(device))
    monkeypatch.setattr(th, "tensor", lambda values, device: used.append(device) or th.from_numpy(values))
    Ranks().sum(np.ones(2))
    Ranks().sum(np.ones(FEW_VALUES))
    Ranks().from_first("anything")
    assert used == [th.device(expected)] * 3
