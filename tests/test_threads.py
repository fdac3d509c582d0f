"""A small network is kept to one thread. Everything else in the process keeps its own."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch as th
from threadpoolctl import threadpool_info, threadpool_limits

from sb3_reinforce import REINFORCE, ActorCritic, BaselineREINFORCE
from sb3_reinforce.threads import OneThread
from tests.helpers import IMAGE, quick, wander, weights


def counts():
    return {th.get_num_threads(), *(pool["num_threads"] for pool in threadpool_info())}


@pytest.fixture(autouse=True)
def two_threads():
    th.get_num_threads()  # torch sizes its pool at its first use
    with threadpool_limits(2):
        if counts() != {2}:
            pytest.skip("a pool of this machine cannot have two threads")
        yield
        assert counts() == {2}


class Watching(REINFORCE):
    def policy_loss(self, data):
        self.seen = counts()
        return super().policy_loss(data)


@pytest.mark.parametrize(
    ("policy", "env_settings", "net_arch", "expected"),
    [("MlpPolicy", {}, [64, 64], 1), ("MlpPolicy", {}, [512, 512], 2), ("CnnPolicy", dict(observation_space=IMAGE), [], 2)],
)
def test_only_a_small_networks_update_is_limited(policy, env_settings, net_arch, expected):
    model = Watching(policy, wander(**env_settings), n_steps=8, policy_kwargs=dict(net_arch=net_arch), device="cpu")
    assert model.learn(1).seen == {expected}


@pytest.mark.parametrize("algorithm", [REINFORCE, ActorCritic])
def test_with_many_envs_acting_is_limited_and_callbacks_are_not(algorithm):
    model, in_network, in_callback = quick(algorithm, env=wander(16)), set(), set()
    model.policy.action_net.register_forward_hook(
        lambda _, __, output: in_network.update(counts() if len(output) == 16 else ())
    )
    model.learn(32, lambda *_: in_callback.update(counts()) or True)
    assert (in_network, in_callback) == ({1}, {2})


def test_an_error_in_the_update_gives_the_threads_back():
    model = quick(REINFORCE)
    model.policy_loss = lambda data: 1 / 0
    with pytest.raises(ZeroDivisionError):
        model.learn(1)
    assert counts() == {2}


def test_ctrl_c_while_the_threads_are_being_given_back_gives_them_back(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(OneThread, "__exit__", interrupt)
    with pytest.raises(KeyboardInterrupt):
        quick(REINFORCE).learn(1)
    assert counts() == {2}


def test_a_seed_gives_the_same_weights_with_any_threads():
    def learned():
        return weights(quick(BaselineREINFORCE, env=wander(64), n_steps=32).learn(1).learn(1))

    with threadpool_limits(1):
        alone = learned()
    np.testing.assert_array_equal(learned(), alone)


def test_after_learning_another_thread_can_limit_the_pools():
    program = """
import threading, threadpoolctl, sb3_reinforce

def blas_threads():
    return {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"}

def limit():
    with threadpoolctl.threadpool_limits(1):
        print(blas_threads())

print(blas_threads())
sb3_reinforce.REINFORCE("MlpPolicy", "CartPole-v1").learn(1)
threading.Thread(target=limit).start()
"""
    variables = os.environ | {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2"}
    assert subprocess.check_output([sys.executable, "-c", program], env=variables, text=True).split() == ["{2}", "{1}"]
