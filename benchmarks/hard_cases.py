"""Ordinary envs on which a default could go wrong unnoticed. Each has a known best score."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Sign(gym.Env):
    """Say whether a reading is above its median: 1 a step if right, for 50 steps. Chance scores 25, the best 50.

    :param show: Turns a standard normal ``x`` and the generator into the observation. ``MISSING`` hides x, and then pays 1.
    """

    MISSING = -999.0
    action_space = spaces.Discrete(2)

    def __init__(self, show=lambda x, rng: [x], bound=np.inf, offset=0.0):
        self.show, self.offset = show, offset
        self.observation_space = spaces.Box(-bound, bound, (len(show(0.0, np.random.default_rng(0))),))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._observe(), {}

    def step(self, action):
        right, self.t = self.seen[0] == self.MISSING or action == (self.x > 0), self.t + 1
        return self._observe(), self.offset + float(right), False, self.t == 50, {}

    def _observe(self):
        self.x = self.np_random.normal()
        self.seen = np.float32(self.show(self.x, self.np_random))
        return self.seen.copy()


def with_gaps(x, rng):
    return [Sign.MISSING if rng.random() < 0.2 else x]


def heavy_tailed(x, rng):
    return [np.exp(3 * x)]


def with_round_off(x, rng):
    """Train on this, in bounds of 10, and play ``with_a_nudge``."""
    return [x, np.sin(np.pi * rng.integers(2))]


def with_a_nudge(x, rng):
    return [x, 0.05]


def with_bursts(x, rng):
    """A policy that was trained on the plain reading is already right for this."""
    return [100 * x if rng.random() < 0.3 else x]


CLOCKS = {
    "linear": lambda t, rng: [t],
    "held": lambda t, rng: [min(t, 19)],
    "noisy": lambda t, rng: [t + rng.normal(0, 0.1)],
    "one-hot": lambda t, rng: np.eye(20)[min(t, 19)],
}


class Invest(gym.Env):
    """Harvest the level, or raise it by 1. Step 20 ends the task, but sets ``truncated``. From step 0 the best is 110."""

    action_space = spaces.Discrete(2)

    def __init__(self, clock="linear", latest_start=0):
        self.clock, self.latest_start = CLOCKS[clock], latest_start
        self.observation_space = spaces.Box(-np.inf, np.inf, (1 + len(self.clock(0, np.random.default_rng(0))),))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.t = 1, int(self.np_random.integers(self.latest_start + 1))
        return self._observe(), {}

    def step(self, invest):
        reward, self.level, self.t = 0.0 if invest else float(self.level), self.level + int(invest), self.t + 1
        return self._observe(), reward, False, self.t == 20, {}

    def _observe(self):
        return np.float32([self.level, *self.clock(self.t, self.np_random)])


class Upkeep(gym.Env):
    """An endless task, cut short. Skipping upkeep pays 3 and then 0 for five steps; keeping it up pays 1, which is best."""

    observation_space, action_space = spaces.Box(0, np.inf, (2,)), spaces.Discrete(2)

    def __init__(self, speed=0.0, limit=20):
        self.speed, self.limit = speed, limit  # with a speed, the second input is an odometer

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = self.down = 0
        return np.zeros(2, np.float32), {}

    def step(self, skip):
        reward, self.down = (0.0, self.down - 1) if self.down else (3.0, 5) if skip else (1.0, 0)
        self.t += 1
        return np.float32([self.down, self.speed * self.t]), reward, False, self.t == self.limit, {}


class Aim(gym.Env):
    """Play the observed target, which is -0.5 or 0.5, in generous bounds. Always 0 scores 0.5, and the best 1."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, bound=1000.0):
        self.action_space = spaces.Box(-bound, bound, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target = self.np_random.choice([-0.5, 0.5])
        return np.float32([self.target]), {}

    def step(self, action):
        return np.float32([self.target]), 1 - abs(float(action[0]) - self.target), True, False, {}


class Gamble(gym.Env):
    """Action 0 pays nothing. Action 1 pays ``sign``, but once in 1,000 times -3,000 times that: -2 ``sign`` on average."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def __init__(self, sign=1.0):
        self.sign = sign

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, int(action) * self.sign * (-3000 if self.np_random.random() < 0.001 else 1), True, False, {}


class Shop(gym.Env):
    """Order for a demand of about 64 a week, for a year. Topping the stock up to 80 scores about -1,226."""

    observation_space = spaces.Box(0, np.inf, (1,))

    def __init__(self, most=500):
        self.action_space = spaces.Box(0, most, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.week, self.stock = 0, 0.0
        return np.float32([self.stock]), {}

    def step(self, action):
        left = self.stock + float(action[0]) - self.np_random.gamma(16, 4)
        self.week, self.stock = self.week + 1, max(left, 0)
        return np.float32([self.stock]), -self.stock - 5 * max(-left, 0), False, self.week == 52, {}


def _amount(low, high):
    return spaces.Box(low, high, (1,))


class Battery(gym.Env):
    """A house with solar panels and a battery, hour by hour for a year. The reward is minus the bill."""

    CAPACITY, EFFICIENCY, EXPORT_PRICE, HOURS = 13_500, 0.95, 0.04, 8760
    observation_space = spaces.Dict(
        charge=_amount(0, CAPACITY), sun=_amount(0, 8000), load=_amount(0, 8000), price=_amount(0, 2),
        hour=spaces.Discrete(24), day=_amount(0, 365),
    )  # fmt: skip
    action_space = _amount(-5000, 5000)  # watts into the battery

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng, (day, hour) = self.np_random, np.divmod(np.arange(self.HOURS + 1), 24)

        def peak(at, width):
            return np.exp(-((hour - at) ** 2) / width)

        season = 0.6 - 0.4 * np.cos(2 * np.pi * day / 365)
        sun = 6000 * np.sin((hour - 6) * np.pi / 12).clip(0) * season * rng.uniform(0.2, 1, 366)[day]
        load = (400 + 700 * peak(7.5, 3) + 1600 * peak(19, 6)) * rng.lognormal(0, 0.25, len(day))
        price = 0.22 - 0.08 * peak(3, 8) + 0.06 * peak(8, 3) + 0.22 * peak(19, 5)
        price *= rng.lognormal(0, 0.15, 366)[day] * rng.lognormal(0, 0.05, len(day))
        self.year, self.t, self.charge = np.float32([sun, load, price, day % 365]).T[:, :, None], 0, 5000.0
        return self._observe(), {}

    def step(self, action):
        sun, load, price, _ = self.year[self.t, :, 0].tolist()
        watts = min(max(float(action[0]), -self.charge * self.EFFICIENCY), (self.CAPACITY - self.charge) / self.EFFICIENCY)
        stored = watts * self.EFFICIENCY if watts > 0 else watts / self.EFFICIENCY
        self.charge, self.t = min(max(self.charge + stored, 0), self.CAPACITY), self.t + 1
        bought = (load - sun + watts) / 1000
        return self._observe(), -bought * (price if bought > 0 else self.EXPORT_PRICE), False, self.t == self.HOURS, {}

    def _observe(self):
        sun, load, price, day = self.year[self.t].copy()
        return dict(charge=np.float32([self.charge]), sun=sun, load=load, price=price, hour=self.t % 24, day=day)
