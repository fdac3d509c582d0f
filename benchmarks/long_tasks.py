"""``natural_gradient=True`` on long episodes, endless tasks and batched simulators."""

import argparse
import io
import resource
import time
from functools import partial

import gymnasium as gym
import numpy as np
from joblib import Parallel, delayed
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks import print_header, print_row, trials
from benchmarks.hard_cases import Battery
from benchmarks.scaling import Treadmill
from examples.batched import Carts
from sb3_reinforce import BaselineREINFORCE


def strong(env, seed, policy="MlpPolicy"):
    return BaselineREINFORCE(policy, env, natural_gradient=True, seed=seed, device="cpu")


def battery(seed):
    model = strong(Battery(), seed, "MultiInputPolicy").learn(1_000_000)
    return evaluate_policy(model, make_vec_env(Battery, 3, trials.EVALUATION_SEED), 3)[0]


def carts(limit, seed):
    return trials.carts(partial(strong, seed=seed), 1_000_000, limit)


def pendulum(n_calls, reloads, seed):
    make_env = partial(gym.make, "Pendulum-v1")
    model = strong(make_env(), seed)
    for _ in range(n_calls):
        model.learn(120 * 1024 // n_calls)
        if reloads:
            model.save(file := io.BytesIO())
            model = BaselineREINFORCE.load(file, make_env(), device="cpu")
    return trials.score_of(model, make_env)


ROWS = {
    "`Battery`, 1M steps": battery,
    "1,024 `Carts`, 1M steps": partial(carts, 500),
    "The same, endless": partial(carts, None),
    "Pendulum, 122,880 steps": partial(pendulum, 1, False),
    "The same in twenty calls of `learn`": partial(pendulum, 20, False),
    "The same in four, each saved and loaded": partial(pendulum, 4, True),
}


def timed(trial, seed):
    began = time.process_time()
    return trial(seed), time.process_time() - began


def scores(args):
    print_header("Task", "Median", "By seed", "CPU s")
    for name, trial in ROWS.items():
        seeds = range(args.first_seed, args.first_seed + args.seeds)
        results, seconds = np.transpose(Parallel(args.jobs)(delayed(timed)(trial, seed) for seed in seeds))
        print_row(name, f"{np.median(results):.1f}", ", ".join(f"{one:.0f}" for one in results), f"{np.median(seconds):.0f}")


def memory(_):
    """The process's peak, which grows only if the long run needs more than its first tenth did."""
    print_header("One endless episode", "Steps", "Peak MB after a tenth", "At the end")
    for name, env, steps in (("One env", Treadmill(np.inf), 10**7), ("4,096 `Carts`", Carts(4096, None), 10**7)):
        model, peaks = BaselineREINFORCE("MlpPolicy", env, whole_episodes=False, seed=0, device="cpu"), []
        for share in (0.1, 0.9):
            model.learn(share * steps, reset_num_timesteps=False)
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
        print_row(name, f"{steps:,}", *peaks)


if __name__ == "__main__":
    parts = {"scores": scores, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    parts[arguments.part](arguments)
