"""A time limit is an ending where the observation foretells it, and only there."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from stable_baselines3.common.env_util import make_vec_env

from sb3_reinforce import ActorCritic, AverageRewardActorCritic, BaselineREINFORCE
from tests.helpers import textbook

pytestmark = pytest.mark.filterwarnings("ignore:.*foretells the time limit")
LENGTH, VALUE, GAMMA = 12, 100.0, 0.5
#: What is observed at step t of an episode that drew a number, and whether that is a clock.
READINGS = {
    "seconds": (lambda t, drawn: 1800 * t, True),
    "time left": (lambda t, drawn: 1 - t / LENGTH, True),
    "date": (lambda t, drawn: 1.7e9 + 3600 * t, True),
    "held": (lambda t, drawn: min(t, LENGTH - 1), True),
    "noisy": (lambda t, drawn: t + 0.3 * np.sin(1e3 * drawn * t), True),
    "last step": (lambda t, drawn: t >= LENGTH - 1, True),
    "hour of the day": (lambda t, drawn: t % 5, False),
    "any starting date": (lambda t, drawn: 100 * drawn + t, False),
    "any speed": (lambda t, drawn: drawn * t, False),
    "settling": (lambda t, drawn: 0.5**t, False),
    "constant": (lambda t, drawn: 7, False),
}


class Timed(gym.Env):
    """Pays nothing, and is cut after ``LENGTH`` steps."""

    action_space = spaces.Discrete(2)

    def __init__(self, reading, as_dict=False):
        self.reading, self.as_dict, box = reading, as_dict, spaces.Box(-np.inf, np.inf, (2,))
        self.observation_space = spaces.Dict(first=spaces.Discrete(3), second=box) if as_dict else box

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.drawn = 0, self.np_random.random()
        return self._observe(), {}

    def step(self, action):
        self.t += 1
        return self._observe(), 0.0, False, self.t == LENGTH, {}

    def _observe(self):
        vector = np.float32([self.np_random.normal(), self.reading(self.t, self.drawn)])
        return dict(first=1, second=vector) if self.as_dict else vector


def with_constant_critic(algorithm, env, **settings):
    policy = "MultiInputPolicy" if isinstance(getattr(env, "observation_space", None), spaces.Dict) else "MlpPolicy"
    model = textbook(algorithm, policy, env, 0.0, critic_learning_rate=0.0, gamma=GAMMA, **settings)
    model.policy.value_net.weight.data.zero_()
    model.policy.value_net.bias.data.fill_(VALUE)
    return model


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize(("reading", "is_clock"), READINGS.values(), ids=READINGS)
def test_a_batch_is_bootstrapped_unless_it_shows_a_clock(reading, is_clock, as_dict):
    batch = with_constant_critic(BaselineREINFORCE, Timed(reading, as_dict), n_episodes=16).learn(1).rollout_buffer.get()
    np.testing.assert_allclose(batch.returns[batch.episode_ends], 0 if is_clock else GAMMA * VALUE)


def test_bootstrapping_can_still_be_asked_for():
    model = with_constant_critic(BaselineREINFORCE, Timed(READINGS["seconds"][0]), bootstrap_truncated=True)
    assert model.learn(1).rollout_buffer.returns[-1] == GAMMA * VALUE


@pytest.mark.parametrize("next_step_resets", [False, True])
@pytest.mark.parametrize(("reading", "is_clock"), READINGS.values(), ids=READINGS)
def test_online_targets_are_bootstrapped_unless_the_episodes_show_a_clock(reading, is_clock, next_step_resets):
    env = SyncVectorEnv([lambda: Timed(reading)] * 2) if next_step_resets else make_vec_env(lambda: Timed(reading), 2)
    model, targets = with_constant_critic(ActorCritic, env), []
    update = model._update
    model._update = lambda *arguments: (targets.append(arguments[2]), update(*arguments))
    model.learn(total_episodes=16).learn(total_episodes=2)
    np.testing.assert_allclose(targets[-1], 0 if is_clock else GAMMA * VALUE)
    np.testing.assert_allclose(targets[-2], GAMMA * VALUE)


@pytest.mark.parametrize("algorithm", [BaselineREINFORCE, ActorCritic, AverageRewardActorCritic])
@pytest.mark.parametrize("given", [None, True, False])
def test_one_message_names_the_input_and_the_argument_unless_that_was_given(algorithm, given):
    model = algorithm("MultiInputPolicy", Timed(READINGS["seconds"][0], as_dict=True), bootstrap_truncated=given, seed=0)
    with warnings.catch_warnings(record=True, action="always") as caught:
        model.learn(600).learn(600)
    assert [one.filename for one in caught] == [__file__] * (given is None)
    assert all("observation['second'][1]" in str(one.message) and "bootstrap_truncated" in str(one.message) for one in caught)


@pytest.mark.parametrize(("reading", "given"), [("seconds", True), ("constant", False)])
def test_online_the_argument_settles_it(reading, given):
    model, targets = with_constant_critic(ActorCritic, Timed(READINGS[reading][0]), bootstrap_truncated=given), []
    model._update = lambda *arguments: targets.append(arguments[2])
    model.learn(total_episodes=16).learn(total_episodes=1)
    assert targets[-1] == given * GAMMA * VALUE


@pytest.mark.parametrize("env", ["Pendulum-v1", "MountainCar-v0", "Taxi-v4"])
def test_envs_without_a_clock_raise_no_alarm(env):
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = BaselineREINFORCE("MlpPolicy", gym.make(env), seed=0).learn(15_000)
    assert model.running_statistics.time_limits.clock is None
