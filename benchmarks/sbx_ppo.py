"""Prints the steps and seconds that SBX's PPO needs for a score. learning.py runs it in an environment of its own.

Arguments: env id, score, budget of steps, number of seeds. Only the first seed pays for JAX's compilation.
"""

import math
import sys
import time

from sbx import PPO


def race(env_id, score, budget, seed):
    model, began = PPO("MlpPolicy", env_id, seed=seed), time.perf_counter()

    def unsolved(step, _):
        recent = model.ep_info_buffer
        return not (step["dones"][0] and len(recent) == 100 and sum(episode["r"] for episode in recent) >= 100 * score)

    model.learn(budget, unsolved)
    return (model.num_timesteps, time.perf_counter() - began) if model.num_timesteps < budget else (math.inf, math.inf)


if __name__ == "__main__":
    for seed in range(int(sys.argv[4])):
        print(*race(sys.argv[1], float(sys.argv[2]), int(sys.argv[3]), seed))
