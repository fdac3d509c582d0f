"""What SB3's users do every day, around the collection loop and the zip."""

import importlib
import io
import sys
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecCheckNan

from sb3_reinforce import REINFORCE, ActorCritic, BaselineREINFORCE, ObservationNormalizer
from sb3_reinforce.analysis import EpisodeRecorder
from tests.helpers import ALL, IMAGE, VECTOR, Wander, quick, wander, weights
from tests.test_collection import Keeper
from tests.test_vector_envs import Clock


@pytest.mark.parametrize("n_envs", [8, 256, 4096])
def test_the_logged_mean_is_true_for_any_number_of_envs(n_envs):
    recorder = EpisodeRecorder(stop_at=-9)
    model = REINFORCE("LinearPolicy", gym.make_vec("ShortCorridor-v0", n_envs), 0.0, seed=0).learn(4000, recorder)
    # At p = 0.5 a walk takes 12 steps, with a standard deviation of 9.6.
    assert np.mean([episode["l"] for episode in model.ep_info_buffer]) == pytest.approx(12, abs=3)
    assert recorder.run.scores.mean() == pytest.approx(-12, abs=2)


@pytest.mark.parametrize("wrap", [lambda env: env, VecCheckNan])
@pytest.mark.parametrize("n_envs", [1, 3])
def test_evaluating_in_the_training_env_splices_no_episode(wrap, n_envs):
    keeper = Keeper()
    model = quick(BaselineREINFORCE, env=wrap(make_vec_env(Clock, n_envs)), baseline=keeper, n_steps=6)
    model.learn(600, EvalCallback(model.get_env(), eval_freq=23, verbose=0))
    model.get_env().reset()
    model.get_env().step(np.zeros(n_envs, int))
    model.learn(1, reset_num_timesteps=False)
    assert len(keeper.batches) > 10
    for batch in keeper.batches:
        np.testing.assert_array_equal(batch.observations[:, 0], batch.timesteps)
        np.testing.assert_array_equal(batch.rewards, batch.timesteps + 1)
    with pytest.raises(ValueError, match="an env of its own"):
        model.learn(600, EvalCallback(model.get_env(), eval_freq=2, verbose=0))


def test_evaluating_in_the_bare_training_env_splices_no_episode():
    env, keeper = Clock(), Keeper()
    quick(BaselineREINFORCE, env=env, baseline=keeper, n_steps=6).learn(600, [EvalCallback(env, eval_freq=23, verbose=0)])
    assert len(keeper.batches) > 10
    assert all(np.array_equal(batch.rewards, batch.timesteps + 1) for batch in keeper.batches)


def test_an_online_learner_never_pairs_a_state_with_another_episodes_reward():
    class Checking(ActorCritic):
        def _learn_from(self, transition, learner):
            pairs.append((transition[0].item() + 1, transition[3].item()))
            return super()._learn_from(transition, learner)

    pairs, model = [], quick(Checking, env=make_vec_env(Clock))
    model.learn(200, EvalCallback(model.get_env(), eval_freq=7, verbose=0))
    assert len(pairs) > 150 and all(expected == paid for expected, paid in pairs)


def test_a_group_whose_reset_swallows_the_seed_is_refused():
    class CarriesOn(gym.Wrapper):
        def reset(self, *, seed=None, options=None):
            return self.env.reset()

    model = quick(BaselineREINFORCE, env=CarriesOn(gym.make("CartPole-v1")), baseline="leave_one_out", group_size=2)
    before = weights(model)
    with pytest.raises(ValueError, match="depend on the one before"):
        model.learn(1)
    np.testing.assert_array_equal(weights(model), before)


@pytest.mark.parametrize("settings", [dict(group_size=2), dict(n_episodes=2)])
def test_the_lives_of_one_atari_game_are_no_group(settings):
    with pytest.raises(ValueError, match="terminal_on_life_loss=False"):
        BaselineREINFORCE("CnnPolicy", make_atari_env("ale_py:BreakoutNoFrameskip-v4"), baseline="leave_one_out", **settings)


@pytest.mark.parametrize("algorithm", [REINFORCE, ActorCritic])
@pytest.mark.parametrize("moment", ["_on_step", "_on_rollout_start", "_on_rollout_end"])
def test_set_env_from_a_callback_takes_effect(algorithm, moment):
    def switch(callback):
        if callback.model.get_env() is not second and callback.model.num_timesteps > 2:
            callback.model.set_env(second)
        return True

    second = wander(end_chance=0, limit=7)
    model = quick(algorithm, env=wander(end_chance=0, limit=3), stats_window_size=1000)
    model.learn(300, type("Curriculum", (BaseCallback,), {"_on_step": lambda _: True, moment: switch})())
    lengths = [episode["l"] for episode in model.ep_info_buffer]
    assert lengths == sorted(lengths) and set(lengths) == {3, 7}


@pytest.mark.parametrize("algorithm", [BaselineREINFORCE, ActorCritic])
@pytest.mark.parametrize("actor_rate", [dict(learning_rate=0.0), dict(lr_schedule=lambda _: 0.0)])
def test_both_rates_follow_a_callback(algorithm, actor_rate):
    def freeze(*_):
        if model.num_timesteps == 210:
            vars(model).update(actor_rate, critic_learning_rate=0.0)
            seen.append(weights(model))
        return True

    model, seen = quick(algorithm), []
    np.testing.assert_array_equal(weights(model.learn(300, freeze)), seen[0])


def test_a_loop_of_save_load_and_learn_plays_fresh_episodes_and_repeats():
    def starts():
        model, seen = REINFORCE("LinearPolicy", "CartPole-v1", seed=0), []
        for _ in range(4):
            batch = model.learn(1).rollout_buffer.get()
            seen += map(tuple, batch.observations[batch.first_steps])
            model.save(file := io.BytesIO())
            model = REINFORCE.load(file, "CartPole-v1")
        return seen

    assert (first := starts()) == starts() and len(set(first)) == len(first)


@pytest.mark.parametrize("part", [lambda model: model, lambda model: model.policy])
def test_a_hook_that_refers_to_the_model_is_not_saved_with_a_stale_copy(part, tmp_path):
    model = quick(REINFORCE)
    model.reward_hook = lambda episode, held=part(model): episode.rewards  # noqa: B008
    with pytest.raises(ValueError, match=r"exclude=\['reward_hook'\]"):
        model.save(tmp_path / "model")
    model.save(tmp_path / "model", exclude=["reward_hook"])
    assert REINFORCE.load(tmp_path / "model").reward_hook is None


def test_a_zip_whose_schedules_module_is_gone(tmp_path, monkeypatch):
    (tmp_path / "my_schedules.py").write_text("def falling(progress):\n    return 1e-3 * progress\n")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        quick(REINFORCE, learning_rate=importlib.import_module("my_schedules").falling).learn(20).save(tmp_path / "model")
    del sys.modules["my_schedules"]
    with pytest.raises(ImportError, match=r"'my_schedules'.*learning_rate="):
        REINFORCE.load(tmp_path / "model")
    model = REINFORCE.load(tmp_path / "model", wander(), learning_rate=0.5).learn(1)
    assert model.logger.name_to_value["train/learning_rate"] == 0.5


def test_a_normalizer_exported_at_two_rows_runs_at_five():
    normalizer = ObservationNormalizer(VECTOR)
    normalizer.mean += 1
    rows = th.rand(5, 3)
    exported = th.export.export(normalizer, (rows[:2].clone(),), dynamic_shapes=[{0: th.export.Dim.DYNAMIC}]).module()
    th.testing.assert_close(exported(rows), rows - 1)


@pytest.mark.parametrize("algorithm", [REINFORCE, BaselineREINFORCE])
def test_a_cnn_passes_from_and_to_a_default_ppo(algorithm, tmp_path):
    def logits(model):
        return model.policy.get_distribution(frames).distribution.logits

    ppo = PPO("CnnPolicy", wander(observation_space=IMAGE), n_steps=8, batch_size=8, n_epochs=1).learn(8)
    frames = ppo.policy.obs_to_tensor(ppo.get_env().reset())[0]
    ppo.save(tmp_path / "ppo")
    model = quick(algorithm, "CnnPolicy", wander(observation_space=IMAGE))
    model.set_parameters(tmp_path / "ppo", exact_match=False)
    th.testing.assert_close(logits(model), logits(ppo))
    with pytest.warns(UserWarning, match="given the actor's"):
        ppo.policy.load_state_dict(model.learn(40).policy.state_dict())
    th.testing.assert_close(logits(ppo), logits(model))


@pytest.mark.parametrize("wrap", [lambda env: env, VecCheckNan])
def test_monitors_that_allow_no_early_reset(wrap):
    keeper, env = Keeper(), wrap(DummyVecEnv([lambda: Monitor(Clock(), allow_early_resets=False)] * 3))
    quick(BaselineREINFORCE, env=env, baseline=keeper, n_steps=5).learn(400)
    assert len(keeper.batches) > 10
    for batch in keeper.batches:
        np.testing.assert_array_equal(batch.observations[:, 0], batch.timesteps)
        assert all(5 <= made < 9 for made in np.bincount(batch.episode_envs, batch.episode_lengths, 3))


@pytest.mark.parametrize("spaces_", [(spaces.Discrete(100_000), spaces.Discrete(2)), (VECTOR, spaces.Discrete(100_000))])
def test_a_chunk_counts_the_one_hot_and_the_logits(spaces_):
    class Watching(REINFORCE):
        def policy_loss(self, data):
            sizes.append(len(data.actions))
            return super().policy_loss(data)

    sizes, model = [], Watching("MlpPolicy", Wander(*spaces_), n_steps=100, policy_kwargs=dict(net_arch=[2]))
    tracemalloc.start()
    try:
        model.learn(1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert max(sizes) * 100_000 <= 2**21 and peak < 150e6


@pytest.mark.parametrize("algorithm", ALL)
def test_evaluating_between_two_calls_is_not_mistaken_for_training(algorithm):
    model = quick(algorithm, env=make_vec_env(Clock, 2)).learn(20)
    evaluate_policy(model, model.get_env(), 3)
    model.get_env().step(np.zeros(2, int))
    seen = []
    model.learn(1, lambda local, _: seen.append(local["rewards"].copy()) or True, reset_num_timesteps=False)
    np.testing.assert_array_equal(seen[0], [1, 1])
