"""The mean of each estimator is the exact gradient.

The task is small enough to list every episode, so J is a finite sum through the policy's own torch methods, and
autograd differentiates it. The estimates are read off SGD's real updates, which are then undone.
"""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

from sb3_reinforce import REINFORCE, BaselineREINFORCE
from sb3_reinforce.rollouts.buffer import MonteCarloRolloutBuffer
from tests.helpers import randomise, textbook, weights

#: The reward by state and action. Action 0 ends the episode, as does the last state; the others move on.
REWARDS = np.array([[3.0, 0.5, -1.0], [-2.0, 1.0, 2.5], [4.0, -0.5, 1.5], [1.0, 6.0, -3.0]])
MASKS = np.array([[1, 1, 0], [1, 1, 1], [0, 1, 1], [1, 0, 1]], dtype=bool)
STARTS = (0, 1)
SMALL_LSTM = dict(lstm_hidden_size=3, net_arch=[])


class Ladder(gym.Env):
    observation_space = spaces.Discrete(4)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = STARTS[self.np_random.random() < 0.5]
        return self.state, {}

    def step(self, action):
        reward, done = REWARDS[self.state, action], action == 0 or self.state == 3
        self.state += not done
        return self.state, reward, bool(done), False, {}


class MaskedLadder(Ladder):
    def action_masks(self):
        return MASKS[self.state]


def exact_gradient(policy, gamma, masked):
    def value(state, memory):
        observation = th.tensor([state])
        if memory is None:
            logits = policy.get_distribution(observation).distribution.logits[0]
        else:
            distribution, memory = policy.get_distribution(observation, memory, th.zeros(1))
            logits = distribution.distribution.logits[0]
        legal = np.flatnonzero(MASKS[state] | (not masked))
        later = gamma * value(state + 1, memory) if state < 3 else 0.0
        return sum(
            p * (REWARDS[state, a] + (later if a else 0.0)) for p, a in zip(logits[legal].softmax(0), legal, strict=True)
        )

    memory = (th.zeros(policy.lstm_hidden_state_shape),) * 2 if hasattr(policy, "lstm_actor") else None
    score = sum(value(start, memory) for start in STARTS) / len(STARTS)
    parts = th.autograd.grad(score, list(policy.parameters()), materialize_grads=True)
    return th.cat([part.ravel() for part in parts]).numpy()


class Undo(BaseCallback):
    """Records each update of the actor and takes it back. The critic and the statistics go on learning."""

    def __init__(self, n_updates):
        super().__init__()
        self.n_updates, self.updates = n_updates, []

    def _on_training_start(self):
        named = self.model.policy.named_parameters()
        self.actor = {
            weight: weight.detach().clone() for name, weight in named if "value" not in name and "critic" not in name
        }
        self.is_actor = np.concatenate([np.full(w.numel(), w in self.actor) for w in self.model.policy.parameters()])
        self.start = weights(self.model)

    def _on_rollout_start(self):
        self.updates.append((weights(self.model) - self.start) * self.is_actor)
        for weight, start in self.actor.items():
            weight.data.copy_(start)

    def _on_step(self):
        return len(self.updates) < self.n_updates + 2


def error_in_standard_errors(algorithm, policy="LinearPolicy", n_envs=1, n_updates=1500, masked=False, size=True, **kwargs):
    """The distance of the mean update from the exact gradient, or from its direction, over the distance noise explains."""
    kwargs.setdefault("gamma", 1.0)
    if algorithm is BaselineREINFORCE and kwargs.get("baseline", "value") == "value":
        kwargs["critic_learning_rate"] = 0.02
    env = make_vec_env(MaskedLadder if masked else Ladder, n_envs)
    model = textbook(algorithm, policy, env, 1.0, discount_gradient=True, **kwargs)
    randomise(model.policy, scale=0.9 if "Lstm" in policy else 0.4)
    exact = exact_gradient(model.policy, kwargs["gamma"], masked)
    undo = Undo(n_updates)
    model.learn(10**9, undo, log_interval=None)
    updates = np.array(undo.updates[2:])  # the first batch may use its own statistics
    mean, noise = updates.mean(axis=0), np.sqrt(updates.var(axis=0).sum() / len(updates))
    assert np.linalg.norm(mean) > 12 * noise, "too few updates to tell"
    expected = exact if size else exact * abs(mean @ exact) / (exact @ exact)
    return np.linalg.norm(mean - expected) / noise


both_classes = pytest.mark.parametrize("algorithm", [REINFORCE, BaselineREINFORCE])
one_and_several_envs = pytest.mark.parametrize("n_envs", [1, 3])
both_gammas = pytest.mark.parametrize("gamma", [1.0, 0.7])
LIMIT = 2.5


@both_classes
@one_and_several_envs
@both_gammas
def test_with_n_episodes_the_mean_is_the_gradient(algorithm, n_envs, gamma):
    assert error_in_standard_errors(algorithm, n_envs=n_envs, gamma=gamma, n_episodes=6 // n_envs) < LIMIT


@both_classes
@one_and_several_envs
@pytest.mark.parametrize(("gamma", "normalize"), [(1.0, False), (0.7, True)])
def test_with_small_n_steps_the_mean_points_along_the_gradient(algorithm, n_envs, gamma, normalize):
    settings = dict(n_steps=2, normalize_advantage=normalize, n_updates=3600 // n_envs)
    assert error_in_standard_errors(algorithm, n_envs=n_envs, gamma=gamma, size=False, **settings) < LIMIT


@pytest.mark.parametrize(("settings", "size"), [(dict(n_episodes=1), True), (dict(n_steps=2), False)])
def test_these_tests_fail_when_the_loss_is_a_mean(monkeypatch, settings, size):
    def get_with_actual_size(buffer, get=MonteCarloRolloutBuffer.get):
        get(buffer).nominal_size = len(get(buffer))
        return get(buffer)

    monkeypatch.setattr(MonteCarloRolloutBuffer, "get", get_with_actual_size)
    assert error_in_standard_errors(REINFORCE, size=size, n_updates=3600, **settings) > LIMIT


with_baseline = partial(error_in_standard_errors, BaselineREINFORCE, n_updates=600)


@pytest.mark.parametrize(
    "settings",
    [
        dict(baseline=2.5, n_episodes=12),
        dict(baseline="leave_one_out", n_episodes=4, n_envs=3),
        dict(baseline="leave_one_out", group_size=2, n_episodes=12, gamma=0.7),
        dict(baseline="leave_one_out", group_size=3, n_episodes=6, n_envs=2, reward_to_go=False, gamma=0.7),
        dict(baseline="greedy", n_episodes=6, n_envs=2),
        dict(baseline="greedy", group_size=4, n_episodes=12, reward_to_go=False),
        dict(reward_to_go=False, n_episodes=12, gamma=0.7),
    ],
    ids=str,
)
def test_every_baseline_leaves_the_mean_alone(settings):
    assert with_baseline(**settings) < LIMIT


@pytest.mark.parametrize(
    ("policy", "masked", "policy_kwargs"),
    [
        ("MaskableMlpPolicy", True, dict(net_arch=[3])),
        ("MlpLstmPolicy", False, SMALL_LSTM),
        ("MlpLstmPolicy", True, SMALL_LSTM),
    ],
)
def test_masked_and_recurrent_means_are_the_gradient(policy, masked, policy_kwargs):
    assert with_baseline(policy, masked=masked, policy_kwargs=policy_kwargs, n_envs=8, n_episodes=4, n_updates=250) < LIMIT
