"""Gymnasium's vector envs and EnvPool: no reset step enters an episode or a trace."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecCheckNan

from sb3_reinforce import REINFORCE, ActorCritic, AverageRewardActorCritic, BaselineREINFORCE
from tests.helpers import ALL, IMAGE, VECTOR, MaskedWander, Tape, Wander, quick, randomise, textbook, wander, weights
from tests.test_update_rules import Book


@pytest.mark.parametrize("algorithm", ALL)
@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.DISABLED])
def test_same_step_resets_learn_exactly_as_a_vec_env_does(algorithm, mode):
    ours, stock = (
        quick(algorithm, env=env).learn(90) for env in (SyncVectorEnv([Wander] * 3, autoreset_mode=mode), wander(3))
    )
    np.testing.assert_array_equal(weights(ours), weights(stock))
    np.testing.assert_allclose(*([(e["r"], e["l"]) for e in model.ep_info_buffer] for model in (ours, stock)), atol=1e-5)


class Clock(gym.Env):
    """Observes its own t, and pays t + 1 for the step from it."""

    observation_space = spaces.Box(0, 9, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.full(1, self.t, np.float32), self.t, self.np_random.random() < 0.3, self.t == 4, {"t": self.t}


@pytest.mark.parametrize("n_envs", [1, 4])
@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_episodes_hold_no_reset_step(n_envs, mode):
    model = quick(BaselineREINFORCE, env=SyncVectorEnv([Clock] * n_envs, copy=False, autoreset_mode=mode), n_steps=12)
    for _ in range(4):
        batch = model.learn(1, reset_num_timesteps=False).rollout_buffer.get()
        np.testing.assert_array_equal(batch.observations[:, 0], batch.timesteps)
        np.testing.assert_array_equal(batch.rewards, batch.timesteps + 1)
        assert all(final == 4 for final in batch.final_observations.values())
        assert all(12 <= made < 16 for made in np.bincount(batch.episode_envs, batch.episode_lengths))
    assert all(episode["r"] == sum(range(episode["l"] + 1)) for episode in model.ep_info_buffer)


@pytest.mark.parametrize("n_envs", [1, 3])
def test_traces_hold_no_reset_step(n_envs):
    settings = dict(actor_lambda=0.5, critic_lambda=0.5, gamma=0.9, critic_learning_rate=0.05, discount_gradient=True)
    model = textbook(ActorCritic, "LinearPolicy", SyncVectorEnv([Wander] * n_envs), 0.05, **settings)
    randomise(model.policy)
    book, traces, times = Book(model), [0] * n_envs, [0] * n_envs
    model.learn(90, tape := Tape())
    for row in tape.rollouts[0]:
        change = 0
        for env, step in enumerate(row):
            if times[env] >= 0:
                value = book.v(step.observation)
                traces[env] = 0.45 * traces[env] + book.gradient(value) + 0.9 ** times[env] * book.score(step)
                change += 0.05 * (step.reward + 0.9 * book.v_next(step) - value.item()) * traces[env] / n_envs
            times[env] += 1
            if step.terminated or step.truncated:
                traces[env], times[env] = 0, -1
        book.move(change)
    np.testing.assert_allclose(weights(model), weights(book), atol=1e-5)


@pytest.mark.parametrize(("algorithm", "settings"), [(ActorCritic, dict(n_steps=3)), (AverageRewardActorCritic, {})])
def test_one_update_is_made_for_each_real_step(algorithm, settings):
    model = quick(algorithm, env=SyncVectorEnv([lambda: Wander(end_chance=0)]), **settings).learn(60)
    assert model._n_updates == 50


def test_an_lstm_starts_afresh_after_the_reset_step():
    starts = []
    model = quick(REINFORCE, "MlpLstmPolicy", SyncVectorEnv([Clock] * 2))
    model.learn(40, lambda *_: starts.append((model._last_obs[:, 0] == 0, model._last_episode_starts)) or True)
    assert all(flagged[first].all() for first, flagged in starts)


@pytest.mark.parametrize(
    ("policy", "make", "settings"),
    [
        ("MaskableMlpPolicy", MaskedWander, dict(baseline="leave_one_out", group_size=2)),
        ("MlpLstmPolicy", Wander, {}),
        ("CnnPolicy", lambda: Wander(IMAGE), {}),
        ("MultiInputPolicy", lambda: Wander(spaces.Dict(image=IMAGE, vector=VECTOR)), {}),
    ],
)
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_worker_processes_learn_as_one_process_does(policy, make, settings, mode):
    envs = SyncVectorEnv([make] * 2, autoreset_mode=mode), AsyncVectorEnv([make] * 2, context="fork", autoreset_mode=mode)
    here, there = (quick(BaselineREINFORCE, policy, env, **settings).learn(40) for env in envs)
    there.env.close()
    np.testing.assert_array_equal(weights(here), weights(there))


def test_gymnasiums_vector_wrappers_apply_and_sb3s_are_refused():
    wrappers = gym.wrappers.vector
    env = wrappers.NormalizeReward(wrappers.RecordEpisodeStatistics(gym.make_vec("CartPole-v1", 3)))
    model = quick(REINFORCE, env=env).learn(100)
    assert set(model.rollout_buffer.rewards) != {1.0} and {e["r"] / e["l"] for e in model.ep_info_buffer} == {1.0}
    listed, keyed = (quick(REINFORCE, env=wrap(SyncVectorEnv([Clock] * 2))) for wrap in (wrappers.DictInfoToList, lambda x: x))
    np.testing.assert_array_equal(weights(listed.learn(40)), weights(keyed.learn(40)))
    with pytest.raises(ValueError, match="SB3's wrappers"):
        quick(REINFORCE, env=VecCheckNan(gym.make_vec("CartPole-v1", 3)))


def envpool_cartpoles(**kwargs):
    return pytest.importorskip("envpool").make("CartPole-v1", env_type="gymnasium", num_envs=8, **kwargs)


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize("make", [lambda: gym.make_vec("CartPole-v1", 8), envpool_cartpoles], ids=["gymnasium", "envpool"])
def test_native_cartpoles_are_learned_saved_and_evaluated(make, tmp_path):
    model = REINFORCE("MlpPolicy", make(), seed=0).learn(80_000)
    assert set(model.rollout_buffer.rewards) == {1.0}  # a reset step pays 0
    assert all(episode["r"] == episode["l"] for episode in model.ep_info_buffer)
    model.save(tmp_path / "model")
    loaded = REINFORCE.load(tmp_path / "model", make())
    assert evaluate_policy(loaded, loaded.get_env(), 8)[0] > 150


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_what_envpool_cannot_do_is_refused():
    with pytest.raises(ValueError, match="cannot be reseeded"):
        BaselineREINFORCE("MlpPolicy", envpool_cartpoles(), baseline="greedy")
    with pytest.raises(ValueError, match="asynchronous"):
        REINFORCE("MlpPolicy", envpool_cartpoles(batch_size=4))
