"""What an env's step may return, and what callbacks find in the env afterwards."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from sb3_reinforce import REINFORCE, ActorCritic, AverageRewardActorCritic
from tests.helpers import Wander, quick, wander, weights


@pytest.mark.parametrize("algorithm", [REINFORCE, ActorCritic])
def test_a_callback_finds_the_step_in_the_dummy_vec_envs_buffers(algorithm):
    env, endings = wander(2), []

    def compare(names, _):
        ours = [names[name] for name in ("rewards", "dones", "infos", "clipped_actions")]
        np.testing.assert_equal([env.buf_rews, env.buf_dones, env.buf_infos, env.actions], ours)
        endings.append(names["dones"])
        return True

    quick(algorithm, env=env).learn(40, compare)
    assert np.any(endings) and not np.all(endings)


def paying(shape):
    return lambda: gym.wrappers.TransformReward(Wander(), lambda reward: np.full(shape, reward) if shape else reward)


PATHS = {
    "env": lambda make: make(),
    "monitor": lambda make: Monitor(make()),
    "dummy": lambda make: DummyVecEnv([make] * 2),
    "make_vec_env": lambda make: make_vec_env(make, 2),
    "wrapped": lambda make: VecNormalize(DummyVecEnv([make] * 2)),
    "subproc": lambda make: SubprocVecEnv([make] * 2, "fork"),
    "sync": lambda make: SyncVectorEnv([make, lambda: Monitor(make())]),
    "async": lambda make: AsyncVectorEnv([make] * 2, context="fork", autoreset_mode=AutoresetMode.SAME_STEP),
}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("algorithm", [REINFORCE, AverageRewardActorCritic])
def test_a_reward_of_shape_one_is_learned_as_its_number_is(algorithm, path):
    models = [quick(algorithm, env=PATHS[path](paying(shape))).learn(30) for shape in ((), (1,))]
    for model in models:
        model.env.close()
    np.testing.assert_array_equal(*map(weights, models))
    np.testing.assert_array_equal(*([episode["r"] for episode in model.ep_info_buffer] for model in models))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("shape", [(2,), (1, 1)])
def test_a_reward_of_any_other_shape_is_named(shape, path):
    model = quick(REINFORCE, env=PATHS[path](paying(shape)))
    with pytest.raises(ValueError, match=rf"reward must be one number.* shape \({shape[0]},"):
        model.learn(30)
    model.env.close()


def test_a_monitor_keeps_its_env_and_counts_as_sb3s_does():
    ours, stock = Monitor(inner := Wander()), Monitor(Wander())
    quick(REINFORCE, env=ours)
    for monitor in (ours, stock):
        for seed in range(5):
            monitor.reset(seed=seed)
            while not any(monitor.step(1)[2:4]):
                pass
        with pytest.raises(RuntimeError, match="needs reset"):
            monitor.step(1)
    assert ours.env is inner
    for name in ("get_episode_rewards", "get_episode_lengths", "get_total_steps"):
        assert getattr(ours, name)() == getattr(stock, name)()
