"""The defaults on tasks in raw units, in other units, and under strain, over seeds not tuned on."""

import argparse

import gymnasium as gym
import numpy as np
import torch as th
from joblib import Parallel, delayed
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from benchmarks import print_header, print_row
from benchmarks.tasks import Dial, Inventory, Market, Rescaled, Shock, Spot, Thermostat
from sb3_reinforce import REINFORCE, ActorCritic, BaselineREINFORCE
from sb3_reinforce.analysis import EpisodeRecorder, moving_average

BOTH = (REINFORCE, BaselineREINFORCE)
EVALUATION_SEED = 10**6


def over_seeds(args, function, *arguments, count=5):
    seeds = range(args.first_seed, args.first_seed + count)
    return np.array(Parallel(args.jobs)(delayed(function)(*arguments, seed) for seed in seeds))


def cartpole():
    return Monitor(gym.make("CartPole-v1"))


def deterministic_score(model, make_env, n_episodes=100):
    return evaluate_policy(model, make_vec_env(make_env, 10, EVALUATION_SEED), n_episodes)[0]


def final_score(algorithm, make_env, steps, settings, seed):
    return deterministic_score(algorithm("MlpPolicy", make_env(), seed=seed, **settings).learn(steps), make_env)


def raw(args):
    def cell(*arguments):
        scores = over_seeds(args, final_score, *arguments)
        return " ".join(
            text.format(f"{value:,.0f}" if abs(value) > 999 else f"{value:.3g}")
            for text, value in (("{}", np.median(scores)), ("({})", scores.min()))
        )

    tasks = {"`Market`": Market, "`Thermostat`": Thermostat, "`Spot`": Spot}
    tasks |= {
        f"`Dial` in [{low}, {high}]": lambda low=low, high=high: Dial(low, high)
        for low, high in ((5, 35), (-2000, 2000), (-0.01, 0.01))
    }
    print_header("Task", "Steps", "`REINFORCE`", "`BaselineREINFORCE`")
    for name, make_env in tasks.items():
        print_row(name, "100,000", *(cell(algorithm, make_env, 100_000, {}) for algorithm in BOTH))
    print_row("`Inventory`", "300,000", "", cell(BaselineREINFORCE, Inventory, 300_000, {}))
    print_row(
        "`Inventory`, `natural_gradient=True`",
        "400,000",
        "",
        cell(BaselineREINFORCE, Inventory, 400_000, dict(natural_gradient=True)),
    )


def steps_to(score, window, algorithm, make_env, seed):
    recorder = EpisodeRecorder(stop_at=score, window=window)
    algorithm("MlpPolicy", make_env(), seed=seed).learn(200_000, recorder)
    return np.inf if (end := recorder.run.solved_at(score, window)) is None else recorder.run.steps[end]


def ratios(args, algorithm, score, window, variants, count):
    """The median steps on the first variant, and each other's median over that."""
    medians = [np.median(over_seeds(args, steps_to, score, window, algorithm, make, count=count)) for make in variants]
    return f"{medians[0]:,.0f}", *(f"{median / medians[0]:.2f}" for median in medians[1:])


def units(args):
    shift, scale = np.array([3000, -5, 0.1, 0]), np.array([50, 0.01, 1e-3, 1e4])
    tasks = {
        "CartPole, 475": (475, 100, [cartpole, lambda: Rescaled(cartpole(), shift, scale)], cartpole),
        "`Dial`, -0.6": (
            -0.6,
            100,
            [lambda: Monitor(Dial(-1, 1)), lambda: Rescaled(Monitor(Dial(100, 5000)), 3000, 50)],
            lambda: Monitor(Dial(-1, 1)),
        ),
    }
    print_header("Task and score", "Class", "Steps", "Other observations and bounds", "Rewards x 1e-6", "Rewards x 1e6")
    for name, (score, window, variants, plain) in tasks.items():
        variants += [lambda factor=factor, plain=plain: Rescaled(plain(), reward_scale=factor) for factor in (1e-6, 1e6)]
        for algorithm in (*BOTH, ActorCritic):
            print_row(name, f"`{algorithm.__name__}`", *ratios(args, algorithm, score, window, variants, 5))


def shocks(args):
    changes = [
        lambda reward, step: -1e5 if step == 1500 else reward,
        lambda reward, step: reward * (1000 if step <= 2000 else 1),
    ]
    variants = [cartpole, *(lambda change=change: Shock(cartpole(), change) for change in changes)]
    print_header("Class", "Steps to 475", "One reward of -1e5 at step 1,500", "Rewards x 1,000 for 2,000 steps")
    for algorithm in (*BOTH, ActorCritic):
        print_row(f"`{algorithm.__name__}`", *ratios(args, algorithm, 475, 100, variants, 5))


def lowest_after_solving(algorithm, seed):
    algorithm("MlpPolicy", cartpole(), seed=seed).learn(1_000_000, recorder := EpisodeRecorder())
    return np.nan if (end := recorder.run.solved_at(475)) is None else moving_average(recorder.run.scores, 100)[end:].min()


def lowest_after_cloning(algorithm, seed):
    def expert(observations):
        return (observations @ np.float32([0.1, 0.3, 3, 1]) > 0).astype(np.int64)

    model, env = algorithm("MlpPolicy", cartpole(), seed=seed), make_vec_env(cartpole, 50, seed)
    seen = [env.reset()]
    for step in range(100):  # with some wrong moves, so that the clone sees how to recover
        seen.append(env.step(expert(seen[-1]) ^ (step % 7 == 0))[0])
    observations, optimizer = np.concatenate(seen), th.optim.Adam(model.policy.parameters(), 3e-3)
    for rows in np.random.default_rng(seed).integers(len(observations), size=(300, 256)):
        optimizer.zero_grad()
        distribution = model.policy.get_distribution(th.tensor(observations[rows]))
        (-distribution.log_prob(th.tensor(expert(observations[rows]))).mean()).backward()
        optimizer.step()
    model.learn(callback=(recorder := EpisodeRecorder()))
    return moving_average(recorder.run.scores, 5)[4:].min()


def after_200_episodes(algorithm, seed):
    return deterministic_score(algorithm("MlpPolicy", cartpole(), seed=seed).learn(total_episodes=200), cartpole)


def counts(args, *rows):
    print_header("CartPole, 10 seeds", "Bar", "`REINFORCE`", "`BaselineREINFORCE`")
    for name, bar, function in rows:
        results = [over_seeds(args, function, algorithm, count=10) for algorithm in BOTH]
        print_row(name, bar, *(f"{np.sum(scores >= bar)} of 10; worst {scores.min():.0f}" for scores in results))


def steadiness(args):
    counts(
        args,
        ("The lowest 100-episode mean after reaching 475, in 1M steps", 450, lowest_after_solving),
        ("The deterministic score after `learn(total_episodes=200)`", 490, after_200_episodes),
    )


def cloning(args):
    counts(args, ("The lowest 5-episode mean when a cloned expert learns on", 400, lowest_after_cloning))


def main():
    parts = {"raw": raw, "units": units, "shocks": shocks, "steadiness": steadiness, "cloning": cloning}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    parts[args.part](args)


if __name__ == "__main__":
    main()
