"""Section 13.7: a normal policy with a linear mean and a log-linear sigma learns where precision matters."""

import argparse

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_reinforce import BaselineREINFORCE

TARGETS = (-1.0, 2.0)
COSTS = (10.0, 0.1)


class Darts(gym.Env):
    """One throw at one of two targets. A miss costs its square, times much in the first state and little in the second."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Box(-20, 20, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(2))
        return self.state, {}

    def step(self, action):
        return self.state, -COSTS[self.state] * (action.item() - TARGETS[self.state]) ** 2, True, False, {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60_000)
    args = parser.parse_args()
    bonus = 0.5
    model = BaselineREINFORCE("LinearPolicy", Darts(), 0.01, n_steps=64, ent_coef=bonus, normalize_advantage=False, seed=0)
    means, log_sigmas = model.learn(args.steps).policy.action_net.weight.detach().numpy()
    for state, (target, cost) in enumerate(zip(TARGETS, COSTS, strict=True)):
        # The best sigma maximises bonus * ln(sigma) - cost * sigma^2.
        sigma, best = np.exp(log_sigmas[state]), (bonus / (2 * cost)) ** 0.5
        print(f"state {state}: mean {means[state]:.2f} (best {target}), sigma {sigma:.2f} (best {best:.2f})")


if __name__ == "__main__":
    main()
