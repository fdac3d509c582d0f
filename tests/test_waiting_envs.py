"""What becomes of an env that has played its share of a batch before the others."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import VecMonitor

from sb3_reinforce import REINFORCE, BaselineREINFORCE
from sb3_reinforce.algorithms import budget
from tests.helpers import TWO_FORCES, VECTOR, MaskedWander, SubclassedPolicy, Wander, quick, wander

SETUPS = [
    ("MlpPolicy", {}, {}),
    (SubclassedPolicy, {}, {}),
    ("MlpLstmPolicy", {}, {}),
    ("MaskableMlpPolicy", dict(env_class=MaskedWander), {}),
    ("MultiInputPolicy", dict(observation_space=spaces.Dict(a=VECTOR, b=spaces.Discrete(2))), {}),
    ("MlpPolicy", dict(action_space=TWO_FORCES), dict(use_sde=True)),
]


class Keeping(REINFORCE):
    def train(self):
        self.batches = [*getattr(self, "batches", ()), self.rollout_buffer.get()]
        super().train()


@pytest.mark.parametrize(("policy", "env_settings", "settings"), SETUPS)
def test_a_dummy_vec_env_makes_only_the_steps_that_are_learned_from(policy, env_settings, settings):
    env = wander(4, **env_settings)
    model = Keeping(policy, env, n_steps=6, seed=0, **settings).learn(100)
    for index, monitor in enumerate(env.envs):
        learned = np.concatenate([batch.episode_lengths[batch.episode_envs == index] for batch in model.batches])
        assert monitor.get_episode_lengths() == learned.tolist()
        assert monitor.get_total_steps() == learned.sum()
    assert model.num_timesteps == sum(map(len, model.batches))


def test_monitor_files_hold_the_episodes_that_were_learned_from(tmp_path):
    model = Keeping("MlpPolicy", make_vec_env("CartPole-v1", 8, monitor_dir=tmp_path), seed=0).learn(2000)
    assert sorted(load_results(tmp_path).r) == sorted(score for batch in model.batches for score in batch.episode_scores)


@given(st.integers(2, 5), st.integers(0, 1000))
def test_a_callback_gets_an_entry_for_every_env_and_nothing_from_a_waiting_one(n_envs, seed):
    env, rewards, n_episodes = wander(n_envs), [], []

    def note(names, _):
        assert {len(names[name]) for name in ("actions", "new_obs", "rewards", "dones", "infos", "values")} == {n_envs}
        rewards.append(names["rewards"].copy())
        n_episodes.append([names["dones"].sum(), sum("episode" in info for info in names["infos"])])
        return True

    batch = quick(REINFORCE, env=env, n_episodes=2, seed=seed).learn(1, note).rollout_buffer.get()
    np.testing.assert_allclose(np.sum(rewards, axis=0), batch.episode_scores.reshape(n_envs, 2).sum(axis=1), atol=1e-5)
    assert np.sum(n_episodes, axis=0).tolist() == [2 * n_envs] * 2


def test_the_progress_bar_counts_the_steps_that_were_made(monkeypatch):
    counts = []
    monkeypatch.setattr(budget.tqdm, "update", lambda _, count: counts.append(count))
    model = quick(REINFORCE, env=wander(8), n_episodes=1).learn(200, progress_bar=True)
    assert sum(counts) == model.num_timesteps


def rows_seen_while_acting(env):
    """And the model, after one batch."""
    model, rows = quick(BaselineREINFORCE, env=env, n_episodes=1), []
    model.policy.action_net.register_forward_hook(lambda _, __, output: rows.append(len(output)))
    model.learn(0)
    model._learner  # noqa: B018  building it runs an example through the network
    rows.clear()
    model.collect_rollouts(model.env, model._init_callback(None), model.rollout_buffer, None)
    return sum(rows), model


@pytest.mark.parametrize("make", [lambda: make_vec_env("CartPole-v1", 16), lambda: gym.make_vec("CartPole-v1", 16)])
def test_the_network_skips_waiting_envs(make):
    n_rows, model = rows_seen_while_acting(make())
    batch = model.rollout_buffer.get()
    assert n_rows == len(batch) < 16 * batch.episode_lengths.max()


@pytest.mark.parametrize(
    "make",
    [
        lambda: VecMonitor(make_vec_env(Wander, 16)),
        lambda: gym.make_vec("CartPole-v1", 16, "sync"),
        lambda: gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec("CartPole-v1", 16)),
    ],
)
@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
def test_a_waiting_env_whose_play_could_be_recorded_follows_the_policy(make):
    n_rows, model = rows_seen_while_acting(make())
    assert n_rows == 16 * model.rollout_buffer.get().episode_lengths.max()


def test_a_batched_env_reports_no_episode_of_a_waiting_row():
    scores = []

    def note(names, _):
        scores.extend(info["episode"]["r"] for info in names["infos"] if "episode" in info)
        return True

    model = quick(REINFORCE, env=gym.make_vec("CartPole-v1", 32), n_episodes=1)
    assert sorted(model.learn(1, note).rollout_buffer.get().episode_scores) == sorted(scores)
