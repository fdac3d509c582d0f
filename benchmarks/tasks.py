"""Small tasks written as users write them: in their own units, with no wrapper."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from examples.inventory import Inventory as Inventory  # the benchmarks import every task from here


class Market(gym.Env):
    """A price that falls back to 3,000: go long below it and short above. The best score is about 1."""

    observation_space = spaces.Box(0, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.price = 0, 3000 + 50 * self.np_random.normal()
        return np.array([self.price, self.price]), {}

    def step(self, action):
        before, self.t = self.price, self.t + 1
        self.price = 3000 + 0.5 * (before - 3000) + 43.3 * self.np_random.normal()
        return np.array([self.price, before]), (2 * int(action) - 1) * (self.price - before) / 1000, self.t == 50, False, {}


class Thermostat(gym.Env):
    """Hold 37 to 39 degrees. The bounds are far wider than what is seen. The best score is about 58."""

    observation_space = spaces.Box(-100, 200, (1,))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.degrees = 0, 38 + int(self.np_random.integers(-3, 4))
        return np.float32([self.degrees]), {}

    def step(self, action):
        self.t, self.degrees = self.t + 1, self.degrees + int(action) - 1
        return np.float32([self.degrees]), 1.0 if 37 <= self.degrees <= 39 else -1.0, self.t == 60, self.t == 60, {}


class Catch(gym.Env):
    """From four stacked Atari-sized frames, move a paddle under a falling ball. A catch pays 1, and a miss -1."""

    observation_space = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = spaces.Discrete(3)
    CELLS, CELL = 7, 12

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.height, self.ball, self.paddle = 0, int(self.np_random.integers(self.CELLS)), self.CELLS // 2
        self.frames = np.zeros(self.observation_space.shape, np.uint8)
        return self._observe(), {}

    def step(self, action):
        self.height, self.paddle = self.height + 1, min(max(self.paddle + int(action) - 1, 0), self.CELLS - 1)
        landed = self.height == self.CELLS - 1
        return self._observe(), landed * (1.0 if self.ball == self.paddle else -1.0), landed, False, {}

    def _observe(self):
        cells = np.zeros((1, self.CELLS, self.CELLS), np.uint8)
        cells[0, self.height, self.ball] = cells[0, -1, self.paddle] = 255
        self.frames = np.concatenate([self.frames[1:], cells.repeat(self.CELL, 1).repeat(self.CELL, 2)])
        return self.frames


class Dial(gym.Env):
    """Each of 10 steps pays minus the miss, as a share of the range. The middle scores -1, and the best is 0."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, low=5.0, high=35.0):
        self.action_space, self.low, self.span = spaces.Box(low, high, (1,)), low, high - low

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._observe(), {}

    def step(self, action):
        miss, self.t = abs((float(action[0]) - self.low) / self.span - 0.5 - 0.2 * self.hint), self.t + 1
        return self._observe(), -miss, self.t == 10, False, {}

    def _observe(self):
        self.hint = self.np_random.uniform(-1, 1)
        return np.float32([self.hint])


class Spot(gym.Env):
    """One-step episodes: find (0.7, 0.3) in the unit square."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Box(0, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), -float(np.hypot(*(action - [0.7, 0.3]))), True, False, {}


class Rescaled(gym.Wrapper):
    """The same task in other units: ``shift + scale * observation``, and ``reward_scale * reward``."""

    def __init__(self, env, shift=0.0, scale=1.0, reward_scale=1.0):
        super().__init__(env)
        self.shift, self.scale, self.reward_scale = shift, scale, reward_scale
        self.observation_space = spaces.Box(-np.inf, np.inf, env.observation_space.shape)

    def reset(self, **kwargs):
        observation, info = self.env.reset(**kwargs)
        return np.float32(self.shift + self.scale * observation), info

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return np.float32(self.shift + self.scale * observation), self.reward_scale * reward, *rest


class Shock(gym.RewardWrapper):
    """Pays ``change(reward, step)``, with steps counted over all episodes."""

    def __init__(self, env, change):
        super().__init__(env)
        self.change, self.steps = change, 0

    def reward(self, reward):
        self.steps += 1
        return self.change(reward, self.steps)
