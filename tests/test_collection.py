"""Which steps are learned from, and how envs are stepped."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecCheckNan

from sb3_reinforce import REINFORCE, Baseline, BaselineREINFORCE
from sb3_reinforce.rollouts.stepping import make_stepper
from tests.helpers import IMAGE, TWO_FORCES, VECTOR, Tape, episodes_of, quick, textbook, wander, weights


class Keeper(Baseline):
    def __init__(self):
        self.batches, self.calls = [], []

    def predict(self, batch):
        self.batches.append(batch)
        self.calls.append("predict")
        return np.zeros(len(batch))

    def fit(self, batch, returns):
        self.calls.append("fit")


@given(st.integers(1, 4), st.integers(1, 12), st.integers(0, 1000), st.booleans())
def test_a_batch_is_the_episodes_that_began_within_the_quota(n_envs, n_steps, seed, in_lockstep):
    keeper, tape, env = Keeper(), Tape(2), VecCheckNan(wander(n_envs)) if in_lockstep else wander(n_envs)
    model = quick(BaselineREINFORCE, "LinearPolicy", env, n_steps=n_steps, baseline=keeper, seed=seed)
    model.learn(10**6, tape)
    lengths = []
    for batch, rollout in zip(keeper.batches, tape.rollouts, strict=True):
        steps = []
        for env in range(n_envs):
            episodes = episodes_of(rollout, env)
            begun = np.cumsum([0, *map(len, episodes)])
            chosen = [episode for episode, start in zip(episodes, begun, strict=False) if start < n_steps]
            steps += [step for episode in chosen for step in episode]
            lengths += map(len, chosen)
        np.testing.assert_array_equal(batch.observations, [step.observation for step in steps])
        np.testing.assert_array_equal(batch.actions, [step.action for step in steps])
        np.testing.assert_array_equal(batch.rewards, [step.reward for step in steps])
        np.testing.assert_array_equal(batch.episode_ends, [step.terminated or step.truncated for step in steps])
        assert batch.nominal_size == n_envs * n_steps
    assert sorted(episode["l"] for episode in model.ep_info_buffer) == sorted(lengths)
    dropped = 1 - len(steps) / (n_envs * len(rollout)) if in_lockstep else 0
    assert model.logger.name_to_value["train/dropped_fraction"] == pytest.approx(dropped)
    assert keeper.calls == ["predict", "fit"] * 2


@pytest.mark.parametrize(("n_envs", "per_env"), [(1, 512), (8, 64), (600, 1)])
def test_the_default_batch_is_shared_among_envs(n_envs, per_env):
    keeper = Keeper()
    assert BaselineREINFORCE("LinearPolicy", wander(n_envs), baseline=keeper).learn(1).n_steps == per_env
    assert keeper.batches[0].nominal_size == n_envs * per_env


def test_one_env_is_reset_once_an_episode():
    class Counting(gym.Wrapper):
        resets = 0

        def reset(self, **kwargs):
            self.resets += 1
            return super().reset(**kwargs)

    env = Counting(gym.make("CartPole-v1"))
    model = quick(REINFORCE, env=env).learn(300)
    assert env.resets == len(model.ep_info_buffer) + 1


def test_frames_keep_their_dtype_and_actions_are_stored_unclipped():
    model = quick(REINFORCE, "CnnPolicy", wander(observation_space=IMAGE, action_space=TWO_FORCES)).learn(1)
    assert model.rollout_buffer.observations.dtype == np.uint8
    assert np.abs(model.rollout_buffer.actions).max() > 1


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
def test_chunks_do_not_change_the_update(policy, monkeypatch):
    def change():
        model = textbook(BaselineREINFORCE, policy, wander(2), 0.1, n_episodes=8)
        return weights(model) - weights(model.learn(1))

    whole = change()
    monkeypatch.setattr("sb3_reinforce.estimators.batch.MAX_CHUNK_ROWS", 3)
    np.testing.assert_allclose(change(), whole, atol=1e-6)


def test_an_env_that_ignores_its_seed_is_pointed_out():
    class Deaf(gym.Wrapper):
        def reset(self, *, seed=None, options=None):
            return self.env.reset()

    with pytest.warns(UserWarning, match="self.np_random"):
        quick(BaselineREINFORCE, env=Deaf(gym.make("CartPole-v1")), baseline="greedy", n_episodes=1).learn(1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("greedy", [False, True])
def test_a_group_shares_its_start_and_no_other_does(greedy):
    settings = dict(baseline="greedy" if greedy else "leave_one_out", group_size=3, n_episodes=6)
    model, starts = quick(BaselineREINFORCE, env=wander(2), **settings), []
    for _ in range(2):
        batch = model.learn(1).rollout_buffer.get()
        firsts = batch.observations[batch.first_steps].reshape(4, 3, -1)
        np.testing.assert_array_equal(firsts, firsts[:, :1].repeat(3, axis=1))
        starts += map(tuple, firsts[:, 0])
    assert len(set(starts)) == 8
    assert len(model.ep_info_buffer) == 12


def test_greedy_episodes_are_greedy_counted_as_steps_and_not_learned_from():
    model = textbook(BaselineREINFORCE, "MlpPolicy", wander(), 0.0, baseline="greedy", n_episodes=4)
    batch = model.learn(1).rollout_buffer.get()
    greedy = batch.greedy
    np.testing.assert_array_equal(greedy.actions, model.predict(greedy.observations, deterministic=True)[0])
    np.testing.assert_array_equal(greedy.observations[greedy.first_steps], batch.observations[batch.first_steps])
    assert (len(batch.episode_lengths), model.num_timesteps) == (4, len(batch) + len(greedy))


def test_the_reward_hook_is_learning_on_the_rewritten_rewards():
    def paid_at_the_end(episode):
        assert len(episode.observations) == len(episode.actions) == episode.info["episode"]["l"]
        return np.append(np.zeros(len(episode.rewards) - 1), episode.rewards.sum())

    class PaysAtTheEnd(gym.Wrapper):
        owed = 0.0

        def step(self, action):
            observation, reward, terminated, truncated, info = super().step(action)
            total = self.owed + reward
            self.owed = 0.0 if terminated or truncated else total
            return observation, total - self.owed, terminated, truncated, info

    hooked = quick(BaselineREINFORCE, env=gym.make("CartPole-v1"), reward_hook=paid_at_the_end).learn(200)
    wrapped = quick(BaselineREINFORCE, env=PaysAtTheEnd(gym.make("CartPole-v1"))).learn(200)
    np.testing.assert_array_equal(weights(hooked), weights(wrapped))


@pytest.mark.parametrize("moment", ["_on_step", "_on_rollout_end"])
def test_a_callbacks_edit_of_the_rewards_takes_effect(moment):
    def erase(callback):
        (callback.locals["rewards"] if moment == "_on_step" else callback.model.rollout_buffer.rewards)[:] = 0
        return True

    model = textbook(REINFORCE, "MlpPolicy", wander(), 0.1)
    before = weights(model)
    model.learn(30, type("Erase", (BaseCallback,), {"_on_step": lambda _: True, moment: erase})())
    np.testing.assert_array_equal(weights(model), before)


class Reusing(gym.Wrapper):
    """Hands out the same growing list in every info."""

    def __init__(self, env):
        super().__init__(env)
        self.info = {"history": []}

    def step(self, action):
        self.info["history"].append(int(action))
        return *super().step(action)[:4], dict(self.info)


@pytest.mark.parametrize("space", [VECTOR, spaces.Discrete(4), spaces.Dict(a=VECTOR, b=spaces.Discrete(2))])
def test_lean_stepping_returns_what_dummy_vec_env_does(space):
    def make():
        env = DummyVecEnv([lambda: Reusing(wander(observation_space=space).envs[0].unwrapped)] * 3)
        env.seed(0)
        env.reset()
        return env

    lean, stock, actions = make_stepper(make()).step, make().step, np.random.default_rng(0).integers(3, size=(30, 3))
    ours, theirs = list(map(lean, actions)), list(map(stock, actions))
    np.testing.assert_equal(ours, [(dict(step[0]) if isinstance(step[0], dict) else step[0], *step[1:]) for step in theirs])
    assert [part.dtype for part in ours[0][1:3]] == [part.dtype for part in theirs[0][1:3]]


def test_a_subclass_of_dummy_vec_env_is_stepped_through_its_own_methods():
    class Doubling(DummyVecEnv):
        def step_wait(self):
            observations, rewards, dones, infos = super().step_wait()
            return observations, 2 * rewards, dones, infos

    model = quick(REINFORCE, env=make_vec_env("CartPole-v1", vec_env_cls=Doubling)).learn(1)
    assert set(model.rollout_buffer.rewards) == {2.0}
