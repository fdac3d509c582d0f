"""What works around PPO works around every class here."""

import csv
import json

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3 import PPO
from stable_baselines3.common import callbacks
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecCheckNan,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecVideoRecorder,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_reinforce import REINFORCE, AllActionsPolicyGradient, BaselineREINFORCE, ObservationNormalizer
from sb3_reinforce.shortcuts.numpy_policy import NumpyActor
from tests.helpers import ALL, IMAGE, MONTE_CARLO, ONLINE, TWO_FORCES, OverridingPolicy, Tape, Wander, quick, wander, weights

every_class = pytest.mark.parametrize("algorithm", ALL)


@every_class
def test_stock_callbacks(algorithm, tmp_path):
    every_n = callbacks.CheckpointCallback(1, str(tmp_path), "event")
    stock = [
        callbacks.CheckpointCallback(25, str(tmp_path), save_vecnormalize=True),
        callbacks.EvalCallback(VecNormalize(wander()), eval_freq=20, best_model_save_path=str(tmp_path), verbose=0),
        callbacks.EveryNTimesteps(60, every_n),
        callbacks.LogEveryNTimesteps(30),
    ]
    model = quick(algorithm, env=VecNormalize(wander(2))).learn(120, stock, progress_bar=True)
    assert stock[0].n_calls == model.num_timesteps / 2
    assert {"rl_model_50_steps.zip", "rl_model_vecnormalize_50_steps.pkl", "best_model.zip", "event_60_steps.zip"} <= {
        file.name for file in tmp_path.iterdir()
    }
    assert algorithm.load(tmp_path / "event_60_steps", wander(2)).num_timesteps == 60


@every_class
def test_stopping_callbacks(algorithm):
    def evaluation(**kwargs):
        return callbacks.EvalCallback(wander(), eval_freq=5, verbose=0, **kwargs)

    def stopped_at(callback):
        return quick(algorithm, env=wander(end_chance=0)).learn(10_000, callback).num_timesteps

    assert stopped_at(callbacks.StopTrainingOnMaxEpisodes(7)) == 35
    assert stopped_at(evaluation(callback_on_new_best=callbacks.StopTrainingOnRewardThreshold(-100))) == 5
    assert stopped_at(evaluation(callback_after_eval=callbacks.StopTrainingOnNoModelImprovement(1))) < 200


@every_class
def test_every_logger_format_gets_the_last_update(algorithm, tmp_path, capsys):
    model = quick(
        algorithm, env=wander(action_space=gym.spaces.Discrete(2) if algorithm is AllActionsPolicyGradient else TWO_FORCES)
    )
    model.set_logger(configure(str(tmp_path), ["stdout", "log", "csv", "json", "tensorboard"]))
    model.learn(50)
    expected = {"policy_loss", "entropy_loss", "learning_rate", "grad_norm"}
    expected |= {"value_loss", "explained_variance", "critic_grad_norm"} if algorithm is not REINFORCE else set()
    expected |= {"episodes_per_update", "dropped_fraction"} if algorithm in MONTE_CARLO else set()
    expected |= {"std"} if algorithm is not AllActionsPolicyGradient else set()
    expected = {f"train/{name}" for name in expected} | {"rollout/ep_rew_mean", "rollout/ep_len_mean", "time/fps"}
    events = EventAccumulator(str(tmp_path)).Reload()
    assert {events.Scalars(tag)[-1].step for tag in expected} == {model.num_timesteps}
    last_json = json.loads((tmp_path / "progress.json").read_text().splitlines()[-1])
    *_, last_csv = csv.DictReader((tmp_path / "progress.csv").read_text().splitlines())
    assert last_json["train/n_updates"] == int(last_csv["train/n_updates"]) == model._n_updates
    assert "grad_norm" in capsys.readouterr().out and "grad_norm" in (tmp_path / "log.txt").read_text()


@every_class
def test_tensorboard_runs_are_named_for_the_class(algorithm, tmp_path):
    quick(algorithm, tensorboard_log=str(tmp_path)).learn(20).learn(20, reset_num_timesteps=False).learn(20)
    assert sorted(folder.name for folder in tmp_path.iterdir()) == [f"{algorithm.__name__}_{n}" for n in (1, 2)]


@every_class
def test_subprocesses_and_vec_monitor_give_the_same_weights(algorithm):
    plain = quick(algorithm, env=VecCheckNan(wander(2))).learn(60)  # under a wrapper, waiting envs are stepped too
    other = quick(algorithm, env=VecMonitor(SubprocVecEnv([Wander] * 2, start_method="fork"))).learn(60)
    other.env.close()
    np.testing.assert_array_equal(weights(plain), weights(other))
    assert [episode["l"] for episode in plain.ep_info_buffer] == [episode["l"] for episode in other.ep_info_buffer]


@every_class
def test_frame_stacking_is_learned_from_as_it_was_seen(algorithm):
    class Copying(VecFrameStack):
        def step_wait(self):
            observations, *rest = super().step_wait()
            return observations.copy(), *rest

    stacked, copied = (weights(quick(algorithm, env=kind(wander(2), 3)).learn(60)) for kind in (VecFrameStack, Copying))
    np.testing.assert_array_equal(stacked, copied)


@every_class
def test_a_real_atari_game(algorithm):
    env = VecFrameStack(make_atari_env("ale_py:BreakoutNoFrameskip-v4", 1, seed=0), 4)
    model = quick(
        algorithm, "CnnPolicy", env, ent_coef=0.01, policy_kwargs=dict(features_extractor_kwargs=dict(features_dim=16))
    )
    before = weights(model)
    assert not np.array_equal(weights(model.learn(120 if algorithm in MONTE_CARLO else 10)), before)
    assert env.action_space.contains(model.predict(env.reset())[0][0])


@every_class
def test_video_recording_and_evaluation(algorithm, tmp_path):
    env = VecVideoRecorder(make_vec_env("ShortCorridor-v0"), str(tmp_path), lambda step: step == 0, video_length=5)
    model = quick(algorithm, env=env).learn(20)
    env.close()
    assert [file.stat().st_size > 0 for file in tmp_path.glob("*.mp4")] == [True]
    assert -40 < evaluate_policy(model, make_vec_env("ShortCorridor-v0", seed=0), 20, deterministic=False)[0] < -3


class Reader(callbacks.BaseCallback):
    """Checks the locals that PPO computes eagerly against the policy itself."""

    state = None

    def _on_step(self):
        policy, observations, actions = self.model.policy, self.locals["obs_tensor"], th.tensor(self.locals["actions"])
        np.testing.assert_array_equal(observations, self.model._last_obs)
        memory = ()
        if hasattr(policy, "lstm_actor"):
            zeros = (th.zeros(1, 2, policy.lstm_output_dim),) * 2
            memory = (self.state or RNNStates(zeros, zeros), th.tensor(self.model._last_episode_starts).float())
            self.state = policy(observations, *memory)[3]
        values, log_probs, _ = policy.evaluate_actions(observations, actions, *memory)
        th.testing.assert_close(self.locals.get("log_probs"), log_probs)
        if self.model.q_net is None:
            th.testing.assert_close(self.locals["values"], values)
        return "values" in self.locals and self.locals["values"].shape == (2, 1)


@pytest.mark.parametrize(
    ("algorithm", "policy"),
    [*[(algorithm, "MlpPolicy") for algorithm in ALL], (BaselineREINFORCE, OverridingPolicy), (REINFORCE, "MlpLstmPolicy")],
)
def test_a_callback_can_read_values_and_log_probs(algorithm, policy):
    settings = dict(n_episodes=4) if algorithm in MONTE_CARLO else {}
    assert quick(algorithm, policy, wander(2), **settings).learn(20, [reader := Reader()]).num_timesteps >= 20
    assert reader.n_calls >= 10


def test_a_callback_that_reads_none_of_them_does_not_pay():
    model, calls = quick(REINFORCE), []
    model.policy.value_net.register_forward_hook(lambda *_: calls.append(1))
    model.learn(10, Tape())
    before = len(calls)
    assert model.learn(200, Tape()).num_timesteps >= 200 and len(calls) <= 2 * before <= 2


class Regularised(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 3)
        self.layers = th.nn.Sequential(ObservationNormalizer(observation_space), th.nn.BatchNorm1d(3), th.nn.Dropout(0.5))
        self.modes = set()

    def forward(self, observations):
        mode, features = (self.layers[1].training, self.layers[2].training), self.layers(2 * observations + 5)
        if features.requires_grad:
            features.register_hook(lambda _: self.modes.add(mode))
        return features


@every_class
def test_batch_norm_and_dropout_are_scored_as_they_acted(algorithm):
    model = quick(algorithm, policy_kwargs=dict(features_extractor_class=Regularised)).learn(100)
    normalizer, batch_norm, _ = model.policy.pi_features_extractor.layers
    assert model.policy.pi_features_extractor.modes == {(False, False)}
    assert batch_norm.running_mean.abs().min() > 0 and batch_norm.bias.abs().min() > 0
    np.testing.assert_allclose(normalizer.mean, 5, atol=0.5)


@every_class
def test_the_normalizer_is_frozen_during_a_batch_and_stays_fast(algorithm):
    class Counts(Tape):
        def _on_step(self):
            seen.setdefault(self.finished, set()).add(int(self.model.policy.pi_features_extractor.count))
            return super()._on_step()

    model, tape, seen = quick(algorithm, policy_kwargs=dict(features_extractor_class=ObservationNormalizer)), Counts(2), {}
    model.learn(10**6, tape)
    observations = np.array([row[0].observation for rollout in tape.rollouts for row in rollout])
    assert seen == {0: {0}, 1: {len(tape.rollouts[0])}, 2: {len(observations)}}
    for extractor in (model.policy.pi_features_extractor, model.policy.vf_features_extractor):
        standardised = (observations - observations.mean(axis=0)) / observations.std(axis=0)
        np.testing.assert_allclose(extractor(th.tensor(observations)), standardised, atol=1e-4)
    assert isinstance(model._learner.actor, NumpyActor)


@pytest.mark.parametrize("algorithm", ONLINE)
def test_ppos_clipping_is_pointed_out_to_online_learners(algorithm):
    with pytest.warns(UserWarning, match="Delete max_grad_norm"):
        quick(algorithm, max_grad_norm=0.5)


@every_class
@pytest.mark.filterwarnings("ignore:max_grad_norm")
def test_a_custom_optimizer_is_stepped_with_clipped_gradients(algorithm):
    norms = []

    class Spy(th.optim.AdamW):
        def step(self):
            norms.append(th.cat([p.grad.ravel() for p in self.param_groups[0]["params"] if p.grad is not None]).norm().item())
            super().step()

    model = quick(algorithm, policy_kwargs=dict(optimizer_class=Spy), max_grad_norm=1e-3).learn(60)
    assert len(norms) >= model._n_updates
    assert max(norms) == pytest.approx(1e-3, rel=1e-3)


@every_class
@pytest.mark.parametrize(("policy", "env"), [("MlpPolicy", {}), ("CnnPolicy", dict(observation_space=IMAGE))])
def test_weights_pass_from_and_to_ppo(algorithm, policy, env):
    def outputs(model):
        with th.no_grad():
            return model.policy.evaluate_actions(model.policy.obs_to_tensor(observations)[0], th.tensor([1]))

    observations = wander(**env).reset()
    ours, ppo = quick(algorithm, policy, wander(**env)), PPO(policy, wander(**env), n_steps=16, batch_size=16, n_epochs=1)
    ours.policy.load_state_dict(ppo.learn(16).policy.state_dict())
    th.testing.assert_close(outputs(ours), outputs(ppo))
    ppo = PPO(policy, DummyVecEnv([lambda: Wander(**env)]), policy_kwargs=dict(share_features_extractor=False))
    ppo.policy.load_state_dict(ours.learn(20).policy.state_dict())
    th.testing.assert_close(outputs(ours), outputs(ppo))


def test_ppos_optimizer_state_can_come_along():
    ppo = PPO("MlpPolicy", wander(), n_steps=16, batch_size=16, n_epochs=3).learn(16)
    model = quick(BaselineREINFORCE).learn(1)
    model.set_parameters(ppo.get_parameters(), exact_match=False)
    assert model.learn(1).policy.optimizer.state[model.policy.action_net.weight]["step"] == 4


@pytest.mark.parametrize("frequency", [-1, 2])
@pytest.mark.parametrize("squash", [False, True])
def test_gsde_gives_each_env_its_own_noise_for_the_stated_time(frequency, squash):
    still = gym.spaces.Box(1, 1 + 1e-6, (3,))
    env = wander(2, observation_space=still, action_space=TWO_FORCES, end_chance=0, limit=4)
    settings = dict(use_sde=True, sde_sample_freq=frequency, policy_kwargs=dict(squash_output=squash, log_std_init=-2))
    quick(BaselineREINFORCE, env=env, n_episodes=1, **settings).learn(1, tape := Tape())
    actions = np.array([[step.action for step in row] for row in tape.rollouts[0]])
    assert np.allclose(actions[0], actions[1], atol=1e-4) and not np.allclose(actions[:, 0], actions[:, 1], atol=1e-4)
    assert np.allclose(actions[1], actions[2], atol=1e-4) == (frequency == -1)


@pytest.mark.parametrize("n_envs", [1, 2])
def test_gsde_gives_each_episode_its_own_noise(n_envs):
    env = wander(n_envs, observation_space=gym.spaces.Box(1, 1 + 1e-6, (3,)), action_space=TWO_FORCES)
    batch = quick(BaselineREINFORCE, env=env, n_episodes=6, use_sde=True).learn(1).rollout_buffer.get()
    np.testing.assert_allclose(batch.actions[:, 0], batch.per_step(batch.actions[batch.first_steps, 0]), atol=1e-3)
    assert len(np.unique(batch.actions[batch.first_steps, 0].round(3))) == 6 * n_envs
