"""How soon the defaults reach a given score: the mean of the last 100 training episodes, over seeds not tuned on."""

import argparse
import subprocess
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from sb3_contrib import TRPO, MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks import cost_of_solving, print_header, print_row
from benchmarks.tasks import Catch
from examples import cartpole, knapsack, short_corridor
from sb3_reinforce import REINFORCE, ActorCritic, AllActionsPolicyGradient, BaselineREINFORCE
from sb3_reinforce.analysis import run_seeds

NATURAL = dict(natural_gradient=True)
WINDOWS = [(91, 110), (191, 210), (491, 510), (901, 1000)]
#: Mean returns from an independent simulation of 2,000 runs, with the standard error of a mean of 100.
CORRIDOR_REFERENCE = [
    [(-21.7, 0.8), (-16.3, 0.7), (-12.8, 0.4), (-12.1, 0.3)],
    [(-31.4, 0.8), (-21.7, 0.5), (-14.6, 0.3), (-12.4, 0.2)],
    [(-44.5, 1.0), (-32.1, 0.7), (-19.8, 0.4), (-15.0, 0.1)],
    [(-12.3, 0.3), (-12.1, 0.2), (-12.0, 0.2), (-12.0, 0.1)],
    [(-30.4, 2.0), (-29.6, 2.1), (-28.9, 2.1), (-27.8, 1.9)],
    [(-23.9, 0.8), (-17.6, 0.6), (-13.2, 0.5), (-12.0, 0.2)],
    [(-63.6, 1.2), (-53.0, 1.1), (-36.2, 0.7), (-25.9, 0.3)],
    [(-12.2, 0.2), (-12.1, 0.2), (-12.1, 0.2), (-12.0, 0.1)],
]


def make_model(algorithm, env_id, n_envs, settings, seed):
    env = env_id if n_envs == 1 else make_vec_env(env_id, n_envs)
    return algorithm("MlpPolicy", env, seed=seed, device="cpu", **settings)


def reach(algorithm, env_id, score, budget, seeds, jobs, n_envs=1, settings=(), carry_on=False):
    """The runs, and the episodes, steps and seconds that each needed: infinite where the budget was not enough."""
    make = partial(make_model, algorithm, env_id, n_envs, dict(settings))
    runs = run_seeds(make, seeds, budget, n_jobs=jobs, progress_bar=False, stop_at=None if carry_on else score)
    return runs, *np.transpose([cost_of_solving(run, score) for run in runs])


def scores(args):
    print_header("Class", "Env", "Score", "Within", "Seeds", "Median steps", "Most steps", "Lowest score at 200,000")
    for algorithm, env_id, n_envs, score, limit, carry_on in [
        (REINFORCE, "CartPole-v1", 1, 475, 120_000, True),
        (BaselineREINFORCE, "CartPole-v1", 1, 475, 120_000, True),
        (REINFORCE, "CartPole-v1", 8, 475, 200_000, False),
        (BaselineREINFORCE, "CartPole-v1", 8, 475, 200_000, False),
        (BaselineREINFORCE, "Acrobot-v1", 1, -100, 120_000, False),
        (ActorCritic, "CartPole-v1", 1, 475, 200_000, False),
        (AllActionsPolicyGradient, "CartPole-v1", 1, 475, 400_000, False),
    ]:
        runs, _, steps, _ = reach(
            algorithm, env_id, score, max(limit, 200_000), args.seeds, args.jobs, n_envs, carry_on=carry_on
        )
        lowest = f"{min(run.scores[-100:].mean() for run in runs):.0f}" if carry_on else ""
        counts = f"{limit:,}", f"{np.sum(steps <= limit)} of {args.seeds}", f"{np.median(steps):,.0f}", f"{steps.max():,.0f}"
        print_row(algorithm.__name__, env_id + f" x {n_envs}" * (n_envs > 1), score, *counts, lowest)
    _, episodes, _, _ = reach(REINFORCE, "CartPole-v1", 195, 200_000, args.seeds, args.jobs, settings=cartpole.TUTORIAL)
    print(f"\nThe tutorial recipe reaches 195 in a median of {np.median(episodes):.0f} episodes.")


def sbx_costs(python, *arguments):
    command = [python, Path(__file__).with_name("sbx_ppo.py"), *map(str, arguments)]
    return np.loadtxt(subprocess.check_output(command, text=True).splitlines(), ndmin=2).T


def race(args):
    print_header("Env", "Score", "Algorithm", "Seeds", "Median steps", "Median seconds", "Against the fastest peer")
    for env_id, score, peers, ours in [
        ("CartPole-v1", 475, [PPO], [(REINFORCE, {}), (BaselineREINFORCE, {})]),
        ("Pendulum-v1", -250, [PPO, TRPO], [(BaselineREINFORCE, NATURAL)]),
    ]:
        task = env_id, score, 300_000
        costs = {peer.__name__: reach(peer, *task, args.peer_seeds, args.jobs)[2:] for peer in peers}
        if args.sbx_python:
            costs["SBX's PPO"] = sbx_costs(args.sbx_python, *task, args.peer_seeds)
        fastest, peer_names = min(np.median(seconds) for _, seconds in costs.values()), set(costs)
        for algorithm, settings in ours:
            name = algorithm.__name__ + ", natural gradient" * bool(settings)
            costs[name] = reach(algorithm, *task, args.seeds, args.jobs, settings=settings)[2:]
        for name, (steps, seconds) in costs.items():
            ratio = "" if name in peer_names else f"{fastest / np.median(seconds):.1f}x"
            print_row(env_id, score, name, len(steps), f"{np.median(steps):,.0f}", f"{np.median(seconds):.2f}", ratio)


def pixels(args):
    print_header("Class", "Catch after 25,000 steps, by seed", "Median seconds")
    for algorithm in (REINFORCE, BaselineREINFORCE):
        make = partial(make_catcher, algorithm)
        runs = run_seeds(make, args.peer_seeds, 25_000, n_jobs=args.jobs, progress_bar=False)
        finals = ", ".join(f"{run.scores[-100:].mean():.2f}" for run in runs)
        print_row(algorithm.__name__, finals, f"{np.median([run.seconds[-1] for run in runs]):.0f}")


def make_catcher(algorithm, seed):
    return algorithm("CnnPolicy", make_vec_env(Catch, 8), seed=seed, device="cpu")


def corridor(args):
    print_header(
        "Step sizes", *(f"{first}-{last}" for first, last in WINDOWS), "Worst gap, in standard errors", "Median final p"
    )
    settings = short_corridor.BOOK | short_corridor.DECIMAL
    for seed, ((name, rates), reference) in enumerate(zip(settings.items(), CORRIDOR_REFERENCE, strict=True)):
        returns, p = short_corridor.learn(rates, 100, 1000, seed)
        means = np.array([returns[:, first - 1 : last].mean() for first, last in WINDOWS])
        expected, errors = np.transpose(reference)
        print_row(
            name, *(f"{mean:.1f}" for mean in means), f"{(abs(means - expected) / errors).max():.1f}", f"{np.median(p):.3f}"
        )


class Checkpoints(BaseCallback):
    """The knapsack score on unseen instances every so many steps, with the training time that it took."""

    def __init__(self, interval):
        super().__init__()
        self.interval, self.rows, self.seconds = interval, [], 0.0

    def _on_training_start(self):
        self.resumed = time.perf_counter()

    def _on_step(self):
        return True

    def _on_rollout_start(self):
        if self.model.num_timesteps >= self.interval * (len(self.rows) + 1):
            self._on_training_end()

    def _on_training_end(self):
        self.seconds += time.perf_counter() - self.resumed
        achieved, optima = knapsack.evaluate(self.model)
        self.rows.append((self.seconds, 1 - achieved.mean() / optima.mean()))
        self.resumed = time.perf_counter()


def packing(args):
    print_header("Seed", "MaskablePPO's gap", "Its seconds", "Ours gets there in", "Ratio", "Our final gap", "Our seconds")
    for seed in range(args.peer_seeds):
        peer, ours = Checkpoints(np.inf), Checkpoints(50_000)
        MaskablePPO("MlpPolicy", knapsack.Knapsack(), gamma=1.0, seed=seed, device="cpu").learn(args.peer_steps, peer)
        knapsack.make_model(seed).learn(knapsack.STEPS, ours)
        ((seconds, gap),) = peer.rows
        needed = next((time for time, our_gap in ours.rows if our_gap <= gap), np.inf)
        final = f"{ours.rows[-1][1]:.1%}", f"{ours.rows[-1][0]:.0f}"
        print_row(seed, f"{gap:.1%}", f"{seconds:.0f}", f"{needed:.1f} s", f"{seconds / needed:.1f}x", *final)


def ppo_budget(args):
    """The time that the natural gradient is allowed on MuJoCo. PPO's cost per step is steady, so a short run is scaled up."""
    print_header("Env", "Seconds for 1M steps of PPO's defaults with VecNormalize")
    for env_id in ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Swimmer-v5", "Ant-v5"):
        model = PPO("MlpPolicy", VecNormalize(make_vec_env(partial(gym.make, env_id))), seed=0, device="cpu")
        began = time.perf_counter()
        steps = model.learn(20_000).num_timesteps
        print_row(env_id, f"{(time.perf_counter() - began) * 1e6 / steps:.0f}")


def main():
    parts = {
        "scores": scores,
        "race": race,
        "pixels": pixels,
        "corridor": corridor,
        "knapsack": packing,
        "ppo-budget": ppo_budget,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--peer-seeds", type=int, default=3)
    parser.add_argument("--peer-steps", type=int, default=300_000, help="MaskablePPO's budget on the knapsack")
    parser.add_argument("--sbx-python", help="the interpreter of an environment that has SBX")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    parts[args.part](args)


if __name__ == "__main__":
    main()
