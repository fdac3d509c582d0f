"""How time and memory grow, and what side-by-side runs give. Memory is read from Linux's /proc."""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3 import A2C

from benchmarks import print_header, print_row
from examples import short_corridor
from sb3_reinforce import REINFORCE, ActorCritic, AverageRewardActorCritic, BaselineREINFORCE

FRAME = (4, 84, 84)
MB = 2**20


class Treadmill(gym.Env):
    """Episodes of a fixed length that cost almost nothing."""

    action_space = spaces.Discrete(2)

    def __init__(self, length, images=False):
        self.length = length
        self.observation_space = spaces.Box(0, 255, FRAME, np.uint8) if images else spaces.Box(0, 1, (32,))
        self.observation = self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observation, {}

    def step(self, action):
        self.t += 1
        return self.observation, float(action), self.t >= self.length, False, {}


def megabytes(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1024


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def one_update(algorithm, length, n_steps, images):
    """Seconds, and megabytes at the peak beyond what a tiny batch needs."""
    policy = "CnnPolicy" if images else "MlpPolicy"
    algorithm(policy, Treadmill(8, images), n_steps=8, device="cpu").learn(1)
    model = algorithm(policy, Treadmill(length, images), n_steps=n_steps, device="cpu")
    before, began = megabytes("VmRSS"), time.perf_counter()
    model.learn(1)
    return time.perf_counter() - began, megabytes("VmHWM") - before


def growth():
    print_header("One update", "Episode length", "Steps", "Seconds", "Peak MB", "Raw observations, MB")
    for algorithm, length, n_steps, images in [
        (BaselineREINFORCE, 10_000, 10_000, False),
        (BaselineREINFORCE, 100_000, 100_000, False),
        (BaselineREINFORCE, 100, 100_000, False),
        (BaselineREINFORCE, 100, 1_000_000, False),
        (A2C, 1000, 1000, True),
        (BaselineREINFORCE, 1000, 1000, True),
        (BaselineREINFORCE, 10_000, 10_000, True),
    ]:
        seconds, peak = in_new_process(one_update, algorithm, length, n_steps, images)
        raw = n_steps * (np.prod(FRAME) if images else 32 * 4) / MB
        name = algorithm.__name__ + (", frames" if images else ", vectors")
        print_row(name, f"{length:,}", f"{n_steps:,}", f"{seconds:.2f}", f"{peak:.0f}", f"{raw:.0f}")
    print(f"\nEndless frames, with 300 MB of address space to spare: {in_new_process(endless_under_a_cap)}")


def endless_under_a_cap():
    REINFORCE("CnnPolicy", Treadmill(8, images=True), n_steps=8, device="cpu").learn(1)
    model = REINFORCE("CnnPolicy", Treadmill(np.inf, images=True), n_steps=8, device="cpu")
    resource.setrlimit(resource.RLIMIT_AS, (int((megabytes("VmSize") + 300) * MB), resource.RLIM_INFINITY))
    try:
        model.learn(1)
    except ValueError as error:
        model.set_env(Treadmill(8, images=True))
        return f"ValueError: {error} The model then learned for {model.learn(1).num_timesteps} steps on a finite env."


def resident_by_tenth(algorithm, env_id, steps, settings):
    model = algorithm("MlpPolicy", env_id, seed=0, device="cpu", **settings)
    return [model.learn(steps // 10, reset_num_timesteps=False) and megabytes("VmRSS") for _ in range(10)]


def leaks():
    print_header("Class", "Env", "Steps", "Resident MB after a tenth", "At the end")
    for algorithm, env_id, steps, settings in [
        (BaselineREINFORCE, "CartPole-v1", 5_000_000, {}),
        (ActorCritic, "CartPole-v1", 300_000, dict(actor_lambda=0.8, critic_lambda=0.8)),
        (AverageRewardActorCritic, "ShortCorridorContinuing-v0", 300_000, {}),
    ]:
        first, *_, last = in_new_process(resident_by_tenth, algorithm, env_id, steps, settings)
        print_row(algorithm.__name__, env_id, f"{steps:,}", f"{first:.1f}", f"{last:.1f}")


def plain_corridor_loop(alpha, alpha_w, n_episodes, rng):
    """The book's pseudocode in NumPy, one step at a time. Returns the number of steps."""

    def pi():
        odds = np.exp(theta - theta.max())
        return (odds / odds.sum()).clip(0.05, 0.95)

    theta, w, features, total = np.array([1.47, -1.47]), 0.0, np.eye(2), 0
    for _ in range(n_episodes):
        state, actions = 0, []
        while state < 3 and len(actions) < 1000:
            actions.append(int(rng.random() < pi()[1]))
            state = max(0, state + (1 if actions[-1] != (state == 1) else -1))
        for t, action in enumerate(actions):
            delta = t - len(actions) - w
            w += (alpha_w or 0) * delta
            theta += alpha * delta * (features[action] - pi())
        total += len(actions)
    return total


def corridor():
    print_header("Corridor figures, 100 runs", "Side by side, steps/s learned from", "Plain NumPy loop", "Ratio")
    totals = np.zeros(3)
    short_corridor.learn((0.0, None), 2, 1, seed=0)  # torch imports much when its first optimizer is made
    for name, rates in short_corridor.BOOK.items():
        began = time.perf_counter()
        steps = -short_corridor.learn(rates, 100, 1000, seed=0)[0].sum()
        middle = time.perf_counter()
        plain_steps = sum(plain_corridor_loop(*rates, 1000, np.random.default_rng(seed)) for seed in range(5))
        ours, plain = steps / (middle - began), plain_steps / (time.perf_counter() - middle)
        totals += steps, steps / ours, steps / plain
        print_row(name, f"{ours:,.0f}", f"{plain:,.0f}", f"{ours / plain:.1f}x")
    print_row("all four", f"{totals[0] / totals[1]:,.0f}", f"{totals[0] / totals[2]:,.0f}", f"{totals[2] / totals[1]:.1f}x")


def main():
    parts = {"growth": growth, "leaks": leaks, "corridor": corridor}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()


if __name__ == "__main__":
    main()
