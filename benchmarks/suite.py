"""Untuned tasks: the plain defaults, ``natural_gradient=True``, and SB3's PPO at its defaults in the same CPU time."""

import argparse
import time

import gymnasium as gym
import numpy as np
from joblib import Parallel, delayed
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback

from benchmarks import print_header, print_row
from benchmarks.tasks import Inventory
from sb3_reinforce import BaselineREINFORCE
from sb3_reinforce.analysis import EpisodeRecorder

TAXI = next(name for name in gym.registry if name.startswith("Taxi"))
#: Each task's steps, and its number of seeds.
TASKS = {
    "CartPole-v1": (100_000, 5),
    "Acrobot-v1": (150_000, 5),
    "Pendulum-v1": (120_000, 5),
    TAXI: (300_000, 5),
    "LunarLander-v3": (300_000, 10),
    "LunarLanderContinuous-v3": (500_000, 5),
    "Inventory": (300_000, 5),
    "BipedalWalker-v3": (1_000_000, 5),
    "Hopper-v5": (1_000_000, 3),
    "Walker2d-v5": (1_000_000, 3),
    "HalfCheetah-v5": (1_000_000, 3),
}


class CpuClock(BaseCallback):
    """Notes the CPU time at which each step was made, and stops at ``limit``."""

    def __init__(self, limit):
        super().__init__()
        self.limit, self.began, self.steps, self.seconds = limit, time.process_time(), [0], [0.0]

    def _on_rollout_start(self):
        self.steps.append(self.model.num_timesteps)
        self.seconds.append(time.process_time() - self.began)

    def _on_step(self):
        return self.seconds[-1] < self.limit


def make_env(task):
    return Inventory() if task == "Inventory" else gym.make(task)


def first_seed(task, natural_gradient):
    """The lowest that had not been tried when the defaults for such a task were last changed."""
    return 50 if natural_gradient or task in ("Walker2d-v5", "HalfCheetah-v5") else 20


def ours(task, natural_gradient, seed):
    model = BaselineREINFORCE("MlpPolicy", make_env(task), natural_gradient=natural_gradient, seed=seed, device="cpu")
    began = time.process_time()
    model.learn(TASKS[task][0])
    return np.mean([episode["r"] for episode in model.ep_info_buffer]), time.process_time() - began


def ppo(task, limits, seed):
    """Its score at each of ``limits`` seconds."""
    model, recorder = PPO("MlpPolicy", make_env(task), seed=seed, device="cpu"), EpisodeRecorder()
    model.learn(10**9, [recorder, clock := CpuClock(max(limits))])
    run = recorder.run
    return [run.scores[run.steps <= steps][-100:].mean() for steps in np.interp(limits, clock.seconds, clock.steps)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--peer-seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    parallel = Parallel(args.jobs)
    print_header("Task", "Steps", "Defaults", "CPU s", "PPO then", "`natural_gradient=True`", "By seed", "CPU s", "PPO then")
    for task in args.tasks:
        steps, n_seeds = TASKS[task]
        jobs = (delayed(ours)(task, flag, first_seed(task, flag) + seed) for flag in (True, False) for seed in range(n_seeds))
        natural, plain = np.reshape(parallel(jobs), (2, n_seeds, 2))
        limits = [np.median(results[:, 1]) for results in (plain, natural)]
        peer = np.median(parallel(delayed(ppo)(task, limits, seed) for seed in range(args.peer_seeds)), axis=0)
        by_seed = ", ".join(f"{score:.0f}" for score in natural[:, 0])
        cells = np.median(plain[:, 0]), limits[0], peer[0], np.median(natural[:, 0]), by_seed, limits[1], peer[1]
        print_row(task, f"{steps:,}", *(cell if isinstance(cell, str) else f"{cell:,.0f}" for cell in cells))


if __name__ == "__main__":
    main()
