"""A simulator of your own that steps a thousand copies at once in NumPy, and a policy for it in a few seconds."""

import argparse

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from sb3_reinforce import BaselineREINFORCE


class Carts(VectorEnv):
    """Many 20 kg carts in gusts, each to be held at 0. With ``limit=None`` no episode ends."""

    # The step that ends an episode returns the next one's first observation, and has the last one in its info.
    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012
    single_observation_space = spaces.Box(-np.inf, np.inf, (2,))  # place and speed
    single_action_space = spaces.Box(-100, 100, (1,))  # newtons

    def __init__(self, num_envs=1024, limit=500):
        self.num_envs, self.limit = num_envs, limit
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.state = 0, self.np_random.uniform([-10, -2], [10, 2], (self.num_envs, 2))
        return np.float32(self.state), {}

    def step(self, actions):
        (place, speed), force, self.t = self.state.T, actions[:, 0], self.t + 1
        speed += 0.05 * ((force + self.np_random.normal(0, 40, self.num_envs)) / 20 - 0.1 * speed)
        place += 0.05 * speed
        rewards = -0.05 * (place**2 + 0.1 * speed**2 + 1e-4 * force**2)
        truncated, info = np.full(self.num_envs, self.t == self.limit), {}
        if self.t == self.limit:
            info = {"final_obs": np.float32(self.state), "_final_obs": truncated}
            self.reset()
        return np.float32(self.state), rewards, np.zeros(self.num_envs, bool), truncated, info


def damped_spring(observations):
    return np.clip(observations @ [[-100.0], [-80.0]], -100, 100)


def score(act):
    """The mean of one episode of 256 unseen carts."""
    env, total = Carts(256), 0.0
    observations, _ = env.reset(seed=10**6)
    for _ in range(env.limit):
        observations, rewards, *_ = env.step(act(observations))
        total += rewards.mean()
    return total


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    model = BaselineREINFORCE("MlpPolicy", Carts(), natural_gradient=True, seed=0).learn(parser.parse_args().steps)
    print(f"The policy scores {score(lambda rows: model.predict(rows, deterministic=True)[0]):.1f}.")
    print(f"A damped spring scores {score(damped_spring):.1f}.")
