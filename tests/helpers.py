"""Small envs, recorders and shorthands that several test files use."""

from copy import deepcopy
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_reinforce import REINFORCE, ActorCritic, AllActionsPolicyGradient, AverageRewardActorCritic, BaselineREINFORCE

MONTE_CARLO = [REINFORCE, BaselineREINFORCE, AllActionsPolicyGradient]
ONLINE = [ActorCritic, AverageRewardActorCritic]
ALL = MONTE_CARLO + ONLINE
VECTOR = spaces.Box(-1, 1, (3,), np.float32)
IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
TWO_FORCES = spaces.Box(-1, 1, (2,), np.float32)
THREE_CHOICES = spaces.Discrete(3)


class SubclassedPolicy(ActorCriticPolicy):
    """Not a stock type, so it runs through its torch modules."""


class OverridingPolicy(ActorCriticPolicy):
    """Runs through its own forward and evaluate_actions."""

    def forward(self, obs, deterministic=False):
        return super().forward(obs, deterministic)


class Wander(gym.Env):
    """Random observations, rewards that depend on the action, and episodes that both terminate and hit a time limit."""

    def __init__(self, observation_space=VECTOR, action_space=THREE_CHOICES, end_chance=0.2, limit=5):
        self.observation_space, self.action_space = deepcopy(observation_space), deepcopy(action_space)
        self.end_chance, self.limit = end_chance, limit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(np.asarray(action, self.action_space.dtype))
        self.t += 1
        reward = float(np.float32(np.sum(action) + self.np_random.normal()))
        return self.observation_space.sample(), reward, self.np_random.random() < self.end_chance, self.t >= self.limit, {}


class MaskedWander(Wander):
    """Refuses any action that its mask forbids. Each choice has ``n_legal`` legal values."""

    def __init__(self, *args, n_legal=2, **kwargs):
        super().__init__(*args, **kwargs)
        space = self.action_space
        binary = isinstance(space, spaces.MultiBinary)
        self.sizes = [2] * space.n if binary else [space.n] if isinstance(space, spaces.Discrete) else space.nvec
        self.n_legal = n_legal

    def _draw(self):
        self.legal = [self.np_random.permutation(size) < self.n_legal for size in self.sizes]

    def action_masks(self):
        return np.concatenate(self.legal)

    def reset(self, **kwargs):
        result = super().reset(**kwargs)
        self._draw()
        return result

    def step(self, action):
        assert all(legal[int(choice)] for legal, choice in zip(self.legal, np.ravel(action), strict=True))
        self._draw()
        return super().step(action)


def wander(n_envs=1, env_class=Wander, **kwargs):
    return make_vec_env(env_class, n_envs, env_kwargs=kwargs)


def quick(algorithm, policy="MlpPolicy", env=None, **kwargs):
    """A seeded model with small batches."""
    if algorithm in MONTE_CARLO and not {"n_episodes", "group_size"} & kwargs.keys():
        kwargs.setdefault("n_steps", 16)
    return algorithm(policy, wander() if env is None else env, **{"seed": 0, "device": "cpu", **kwargs})


def textbook(algorithm, policy, env, learning_rate, policy_kwargs=(), **kwargs):
    """The settings under which a class makes exactly the book's updates."""
    if algorithm in MONTE_CARLO:
        kwargs.setdefault("normalize_advantage", False)
        if "n_steps" not in kwargs:
            kwargs.setdefault("n_episodes", 1)
    if algorithm is BaselineREINFORCE:
        kwargs.setdefault("n_critic_epochs", 1)
    policy_kwargs = dict(policy_kwargs, optimizer_class=th.optim.SGD)
    return algorithm(policy, env, learning_rate, max_grad_norm=None, policy_kwargs=policy_kwargs, **{"seed": 0, **kwargs})


def weights(model):
    return th.nn.utils.parameters_to_vector(model.policy.parameters()).detach().cpu().numpy().copy()


def randomise(module, scale=0.5, seed=1):
    generator = th.Generator().manual_seed(seed)
    for parameter in module.parameters():
        parameter.data.copy_(scale * th.randn(parameter.shape, generator=generator))


def whole_state(model):
    """Everything that learning changes, in a form that np.testing.assert_equal compares."""

    def plain(value):
        if isinstance(value, dict):
            return {key: plain(part) for key, part in value.items() if key != "param_groups"}
        return value.cpu().numpy().copy() if th.is_tensor(value) else deepcopy(value)

    return plain(model.get_parameters()), model.running_statistics.state_dict(), getattr(model, "average_reward", None)


class Step(NamedTuple):
    observation: np.ndarray
    action: np.ndarray
    reward: float
    successor: np.ndarray
    terminated: bool
    truncated: bool


class Tape(BaseCallback):
    """Records every step as ``rollouts[i][t][env]``, and stops after ``n_rollouts``."""

    def __init__(self, n_rollouts=None):
        super().__init__()
        self.n_rollouts, self.rollouts, self.finished = n_rollouts, [], 0

    def _on_rollout_start(self):
        if self.finished != self.n_rollouts:
            self.rollouts.append([])

    def _on_rollout_end(self):
        self.finished += 1

    def _on_step(self):
        if self.finished == self.n_rollouts:
            return False
        row = []
        for env, (done, info) in enumerate(zip(self.locals["dones"], self.locals["infos"], strict=True)):
            cut = bool(done and info["TimeLimit.truncated"])
            successor = info["terminal_observation"] if done else self.locals["new_obs"][env]
            action, reward = self.locals["actions"][env].copy(), float(self.locals["rewards"][env])
            row.append(Step(self.model._last_obs[env].copy(), action, reward, successor.copy(), done and not cut, cut))
        self.rollouts[-1].append(row)
        return True


def episodes_of(rollout, env):
    """One env's finished episodes."""
    episodes = [[]]
    for row in rollout:
        episodes[-1].append(row[env])
        if row[env].terminated or row[env].truncated:
            episodes.append([])
    return episodes[:-1]


class Actions(BaseCallback):
    def __init__(self):
        super().__init__()
        self.taken = []

    def _on_step(self):
        self.taken.append(self.locals["actions"].copy())
        return True
