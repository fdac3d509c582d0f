"""Two ranks with gloo on loopback."""

import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.distributed_script import VARIANTS

pytestmark = pytest.mark.xdist_group("distributed")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    variables = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE="2")
    variables["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    command, root = [sys.executable, "-m", "tests.distributed_script", folder], Path(__file__).parents[1]
    processes = [subprocess.Popen(command, cwd=root, env=os.environ | variables | {"RANK": rank}) for rank in "01"]
    try:
        assert [process.wait(150) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return folder


@pytest.fixture
def ranks(folder):
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in (0, 1)]


@pytest.mark.parametrize("name", VARIANTS)
def test_ranks_collect_differently_and_stay_identical(ranks, name):
    states, totals, own_steps, first_observations = zip(*(rank[name] for rank in ranks), strict=True)
    np.testing.assert_equal(*states)
    assert totals == (sum(own_steps),) * 2
    assert not np.array_equal(*first_observations)


def test_the_update_is_the_mean_of_the_ranks_gradients(ranks):
    expected = 0
    for _, rollout in (rank["sgd"] for rank in ranks):
        for t, (step,) in enumerate(rollout):
            to_go = sum(later.reward for (later,) in rollout[t:])
            expected += 0.1 * to_go * np.outer(np.eye(3)[step.action] - 1 / 3, step.observation) / 2
    np.testing.assert_allclose(ranks[1]["sgd"][0], expected, atol=1e-6)


def test_short_and_long_arrays_are_summed_on_every_rank(ranks):
    for total in (total for rank in ranks for total in rank["sums"]):
        np.testing.assert_array_equal(total, 3 * np.arange(len(total)))


def test_the_default_batch_is_shared_but_gives_each_rank_at_least_512_steps(ranks):
    assert ranks[0]["n_steps"] == [512 / 2, 2048 / 4]  # each has two envs


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux names and schedules threads so")
def test_gloos_polling_thread_is_held_back_only_while_learning(ranks):
    assert ranks[0]["schedulers"] == [{os.SCHED_OTHER}, {os.SCHED_BATCH}, {os.SCHED_OTHER}]


def test_unequal_numbers_of_envs_are_refused(ranks):
    assert all("different numbers of envs" in rank["unequal"] for rank in ranks)


def test_only_rank_0_writes(folder):
    first, second = ([file.name for file in (folder / f"rank{rank}").rglob("*.*")] for rank in (0, 1))
    assert any(name.endswith(".zip") for name in first) and any("tfevents" in name for name in first)
    assert second == []


def test_a_stop_on_one_rank_stops_all(ranks):
    np.testing.assert_equal(ranks[0]["stop"], ranks[1]["stop"])
    assert 100 <= ranks[0]["stop"][0] < 150


def test_an_error_or_a_death_on_one_rank_is_an_error_on_the_other(ranks):
    assert "Rank 1 raised an error" in ranks[0]["error"] and "NaN" in ranks[1]["error"]
    assert "lost contact" in ranks[0]["death"]


def test_per_step_learners_refuse_to_be_shared(ranks):
    assert all("one process" in message for message in ranks[0]["refused"])


def test_vec_normalize_is_refused(ranks):
    assert all("cannot share VecNormalize" in rank["vec_normalize"] for rank in ranks)


def test_a_budget_of_episodes_is_shared(ranks):
    assert [rank["episodes"] for rank in ranks] == [10, 10]  # 18, rounded up to a multiple of four envs


def test_every_rank_carries_on_from_rank_0s_count(ranks):
    assert ranks[0]["resumed"] == ranks[1]["resumed"] >= 5100
