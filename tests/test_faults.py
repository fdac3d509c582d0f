"""Bad input is named, and nothing is lost."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_reinforce import (
    REINFORCE,
    ActorCritic,
    AllActionsPolicyGradient,
    AverageRewardActorCritic,
    Baseline,
    BaselineREINFORCE,
    ObservationNormalizer,
)
from tests.helpers import (
    ALL,
    IMAGE,
    MONTE_CARLO,
    THREE_CHOICES,
    TWO_FORCES,
    VECTOR,
    OverridingPolicy,
    Wander,
    quick,
    wander,
    weights,
    whole_state,
)


class Faulty(Wander):
    """Does ``fault`` to the second step of an episode, once it is set."""

    fault = None

    def step(self, action):
        result = list(super().step(action))
        if self.fault and self.t == 2:
            self.fault(result)
        return tuple(result)


class Watch(BaseCallback):
    """Keeps the model's state as it was before the last step's updates."""

    def _on_rollout_start(self):
        self._on_step()

    def _on_step(self):
        self.state = whole_state(self.model)
        return True


@pytest.mark.parametrize("algorithm", ALL)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["observation", "reward"])
@pytest.mark.parametrize(
    ("policy", "action_space"), [("MlpPolicy", THREE_CHOICES), ("MlpPolicy", TWO_FORCES), (OverridingPolicy, THREE_CHOICES)]
)
def test_a_non_finite_value_is_named_and_never_used(algorithm, bad, name, policy, action_space):
    env = Faulty(action_space=THREE_CHOICES if algorithm is AllActionsPolicyGradient else action_space, end_chance=0)
    model = quick(algorithm, policy, env, policy_kwargs=dict(features_extractor_class=ObservationNormalizer, net_arch=[4]))
    model.learn(20)
    env.fault = lambda result: result.__setitem__(*((0, result[0] * bad) if name == "observation" else (1, bad)))
    with pytest.raises(ValueError, match=f"NaN or infinite {name}"):
        model.learn(20, watch := Watch(), reset_num_timesteps=False)
    np.testing.assert_equal(whole_state(model), watch.state)
    env.fault = None
    assert np.isfinite(weights(model.learn(20, reset_num_timesteps=False))).all()
    assert np.isfinite([episode["r"] for episode in model.ep_info_buffer]).all()


class Poisonable(FlattenExtractor):
    """Its output is always finite; its gradient is NaN on demand."""

    def __init__(self, observation_space):
        super().__init__(observation_space)
        self.knob, self.poisoned = th.nn.Parameter(th.ones(1)), False

    def forward(self, observations):
        return observations * self.knob + ((0 * self.knob).sqrt() if self.poisoned else 0)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        *[(algorithm, {}) for algorithm in ALL],
        *[(BaselineREINFORCE, {name: True}) for name in ("stepwise", "natural_gradient")],
    ],
)
@pytest.mark.parametrize("whose", ["policy", "critic"])
def test_a_nan_gradient_undoes_the_whole_update(algorithm, settings, whose):
    model = quick(algorithm, policy_kwargs=dict(features_extractor_class=Poisonable), **settings).learn(20)
    whose = "policy" if algorithm is REINFORCE else whose
    extractor = model.policy.pi_features_extractor if whose == "policy" else model.policy.vf_features_extractor
    extractor.poisoned, before = True, whole_state(model)
    with pytest.raises(ValueError, match=f"{whose}'s gradient is NaN"):
        model.learn(20)
    np.testing.assert_equal(whole_state(model), before)
    extractor.poisoned = False
    assert np.isfinite(weights(model.learn(20))).all()


def test_ctrl_c_inside_an_update_undoes_it():
    class Interrupting(Baseline):
        def predict(self, batch):
            return np.zeros(len(batch))

        def fit(self, batch, returns):
            raise KeyboardInterrupt

    model = quick(BaselineREINFORCE).learn(40)
    model.baseline, before = Interrupting(), whole_state(model)
    with pytest.raises(KeyboardInterrupt):
        model.learn(40)
    np.testing.assert_equal(whole_state(model), before)


@pytest.mark.parametrize("algorithm", ALL)
@pytest.mark.parametrize("cause", [KeyboardInterrupt, RuntimeError, None])
@pytest.mark.parametrize("reload", [False, True])
def test_after_a_stop_in_mid_episode_no_half_episode_is_trained_on(algorithm, cause, reload, tmp_path):
    def fault(_):
        raise cause

    env = Faulty(end_chance=0)
    model = quick(algorithm, env=env).learn(20)
    if cause:
        env.fault = fault
        with pytest.raises(cause):
            model.learn(20, reset_num_timesteps=False)
        env.fault = None
    else:
        model.learn(20, lambda *_: env.t != 2, reset_num_timesteps=False)
    assert env.t == 2
    model.save(tmp_path / "model")
    if reload:
        model = algorithm.load(tmp_path / "model", model.env, force_reset=False)
    clock = []
    model.learn(10, lambda *_: clock.append(env.t) or True, reset_num_timesteps=False)
    assert clock[:5] == [1, 2, 3, 4, 0]
    if algorithm in MONTE_CARLO:
        assert set(model.rollout_buffer.get().episode_lengths) == {5}


@pytest.mark.parametrize("algorithm", MONTE_CARLO)
def test_an_env_that_never_ends_is_refused(algorithm):
    model = quick(algorithm, env=wander(2, end_chance=0, limit=np.inf), episode_step_limit=50)
    before = weights(model)
    with pytest.raises(ValueError, match=r"episode_step_limit=50 .*whole_episodes=False.*AverageRewardActorCritic.*TimeLimit"):
        model.learn(10)
    assert model.num_timesteps == 100
    np.testing.assert_array_equal(weights(model), before)
    model.set_env(wander(2, end_chance=0, limit=50))
    assert model.learn(10).num_timesteps == 100


def test_the_default_limit_stops_the_continuing_corridor():
    with pytest.raises(ValueError, match="100,000 steps"):
        REINFORCE("LinearPolicy", "ShortCorridorContinuing-v0").learn()


def test_endless_images_are_refused_at_the_memory_limit():
    model = quick(REINFORCE, "CnnPolicy", Wander(IMAGE, end_chance=0, limit=np.inf), buffer_memory_limit=10**5)
    with pytest.raises(ValueError, match=r"buffer_memory_limit=100,000 bytes.*TimeLimit"):
        model.learn(10)
    assert model.rollout_buffer.size() == 0


@pytest.mark.parametrize("algorithm", ALL)
def test_one_message_lists_every_argument_to_delete(algorithm):
    ppo = dict(clip_range=0.2, n_epochs=10, batch_size=64, gae_lambda=0.95, vf_coef=0.5, target_kl=0.02, clip_range_vf=None)
    ppo |= dict(use_rms_prop=True, rollout_buffer_class=RolloutBuffer, n_steps=8, gamma=0.9, normalize_advantage=True)
    with pytest.raises(TypeError, match="nearest") as refusal:
        algorithm("MlpPolicy", "CartPole-v1", ent_coef=0.01, **ppo)
    listed = {line.split(":")[0].strip() for line in str(refusal.value).splitlines()[1:]}
    assert listed >= {"clip_range", "n_epochs", "batch_size", "vf_coef"}
    assert ("gae_lambda" in listed) == (algorithm is not BaselineREINFORCE)
    kept = {name: value for name, value in ppo.items() if name not in listed}
    assert algorithm("MlpPolicy", "CartPole-v1", ent_coef=0.01, **kept).learn(20).num_timesteps >= 20


@pytest.mark.parametrize(
    ("algorithm", "arguments", "message"),
    [
        (REINFORCE, dict(gamma=1.5), "gamma must be a number from 0 to 1"),
        (REINFORCE, dict(gamma=np.nan), "gamma"),
        (REINFORCE, dict(learning_rate=-1.0), "learning_rate"),
        (REINFORCE, dict(learning_rate="1e-3"), "YAML"),
        (REINFORCE, dict(n_steps=0), "n_steps"),
        (REINFORCE, dict(n_episodes=2.5), "n_episodes must be an integer"),
        (REINFORCE, dict(n_steps=4, n_episodes=2), "Delete one"),
        (REINFORCE, dict(max_grad_norm=0), "max_grad_norm"),
        (REINFORCE, dict(ent_coef="auto"), "ent_coef"),
        (REINFORCE, dict(stepwise="no"), "True or False"),
        (REINFORCE, dict(normalize_advantage="yes"), "normalize_advantage"),
        (REINFORCE, dict(normalize_advantage="group"), "needs groups"),
        (REINFORCE, dict(target_kl=0.01), "natural_gradient=True"),
        (REINFORCE, dict(natural_gradient=True, target_kl=-1), "target_kl"),
        (REINFORCE, dict(reward_hook=3), "reward_hook"),
        (REINFORCE, dict(use_sde=True), "continuous actions"),
        (BaselineREINFORCE, dict(baseline="mean"), "baseline must be"),
        (BaselineREINFORCE, dict(baseline=np.inf), "baseline must be"),
        (BaselineREINFORCE, dict(critic_learning_rate="fast"), "'auto'"),
        (BaselineREINFORCE, dict(n_critic_epochs=0), "n_critic_epochs"),
        (BaselineREINFORCE, dict(stepwise=True, n_critic_epochs=3), "Delete n_critic_epochs"),
        (BaselineREINFORCE, dict(baseline="leave_one_out", n_episodes=1), "group of one"),
        (BaselineREINFORCE, dict(baseline="leave_one_out", group_size=1), "group of one"),
        (BaselineREINFORCE, dict(baseline="leave_one_out", n_steps=64), "fixed episode count"),
        (BaselineREINFORCE, dict(baseline="greedy", group_size=2, n_episodes=3), "multiple of group_size"),
        (BaselineREINFORCE, dict(group_size=2), "no use of groups"),
        (ActorCritic, dict(actor_lambda=1.1), "actor_lambda"),
        (ActorCritic, dict(n_steps=3, critic_lambda=0.5), "Delete n_steps"),
        (AverageRewardActorCritic, dict(reward_learning_rate=-0.1), "reward_learning_rate"),
    ],
)
def test_bad_arguments_are_refused_by_the_constructor_and_by_load(algorithm, arguments, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        algorithm("LinearPolicy", "CartPole-v1", **arguments)
    algorithm("LinearPolicy", "CartPole-v1").save(tmp_path / "model")
    with pytest.raises(ValueError, match=message):
        algorithm.load(tmp_path / "model", **arguments)


def test_the_natural_gradient_takes_a_learning_rate_from_load_alone(tmp_path):
    with pytest.raises(ValueError, match="Delete learning_rate"):
        REINFORCE("MlpPolicy", "CartPole-v1", 1e-3, natural_gradient=True)
    quick(REINFORCE, natural_gradient=True).save(tmp_path / "model")
    model = REINFORCE.load(tmp_path / "model", wander(), learning_rate=0.0)
    assert not np.allclose(weights(model), weights(model.learn(20)))
    with pytest.raises(TypeError, match="clip_range"):
        REINFORCE.load(tmp_path / "model", clip_range=0.1)


@pytest.mark.parametrize("algorithm", ALL)
@pytest.mark.parametrize(
    ("observation_space", "action_space", "message"),
    [
        (VECTOR, spaces.Discrete(3, start=-1), "does not start at 0"),
        (spaces.Discrete(3, start=1), THREE_CHOICES, "does not start at 0"),
        (VECTOR, spaces.MultiDiscrete([2, 2], start=[0, 1]), "does not start at 0"),
        (spaces.Tuple([VECTOR, VECTOR]), THREE_CHOICES, "FlattenObservation"),
        (spaces.Dict(inner=spaces.Dict(a=VECTOR)), THREE_CHOICES, "FlattenObservation"),
        (spaces.Text(5), THREE_CHOICES, "not supported"),
        (VECTOR, spaces.Dict(a=THREE_CHOICES), "TransformAction"),
        (VECTOR, spaces.MultiBinary([2, 2]), "Multi-dimensional"),
        (VECTOR, spaces.Box(-np.inf, 1, (1,)), "finite"),
    ],
)
def test_unsupported_spaces(algorithm, observation_space, action_space, message):
    with pytest.raises(ValueError, match=message):
        algorithm("MlpPolicy", Wander(observation_space, action_space))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: AllActionsPolicyGradient("MlpPolicy", "Pendulum-v1"), "Discrete actions"),
        (lambda: ActorCritic("MlpLstmPolicy", "CartPole-v1"), "whole episodes"),
        (lambda: REINFORCE("StateDependentStdPolicy", "CartPole-v1"), "Box actions"),
        (lambda: REINFORCE("MLP", "CartPole-v1"), "Choose from MlpPolicy"),
        (lambda: REINFORCE("MlpPolicy", None), "env is None"),
        (lambda: REINFORCE("LinearPolicy", "CartPole-v1", policy_kwargs=dict(initial_weights=[[0], [0]])), r"\(2, 4\)"),
        (lambda: REINFORCE("LinearPolicy", "CartPole-v1", policy_kwargs=dict(min_action_prob=0.5)), "below 1/2"),
        (lambda: REINFORCE("LinearPolicy", "CartPole-v1", policy_kwargs=dict(net_arch=[8])), "net_arch"),
        (lambda: quick(REINFORCE).learn(-1), "total_timesteps"),
        (lambda: quick(REINFORCE).predict(np.full(3, np.nan)), "NaN"),
        (lambda: quick(REINFORCE, env=gym.make("FrozenLake-v1")).predict(-1), "outside the observation space"),
        (lambda: quick(REINFORCE, reward_hook=lambda episode: 1.0).learn(9), "one per step"),
        (
            lambda: quick(REINFORCE, reward_hook=lambda episode: episode.rewards * np.nan).learn(9),
            "reward_hook returned a NaN",
        ),
        (
            lambda: quick(BaselineREINFORCE, baseline=type("Short", (Baseline,), {"predict": lambda *_: [0]})()).learn(9),
            "shape",
        ),
        (lambda: quick(REINFORCE, learning_rate=lambda progress: progress - 0.5).learn(99), "schedule gave -"),
    ],
)
def test_other_mistakes(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("algorithm", ALL)
def test_no_rate_goes_negative_when_a_run_overshoots(algorithm):
    given = []

    def schedule(progress):
        given.append(progress)
        return 1e-3 * progress

    critic = {} if algorithm is REINFORCE else dict(critic_learning_rate=schedule)
    model = quick(algorithm, env=wander(3, end_chance=0), learning_rate=schedule, **critic).learn(70)
    assert model.num_timesteps > 70
    assert min(given) > 0 and any(progress < 1 for progress in given)
    assert model._current_progress_remaining == 0
