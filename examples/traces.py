"""Section 13.5: one-step actor-critic beside n-step returns and eligibility traces, on the corridor with its state shown."""

import argparse
from functools import partial
from pathlib import Path

import gymnasium as gym
import torch as th

from sb3_reinforce import ActorCritic
from sb3_reinforce.analysis import plot_curves, run_seeds

VARIANTS = {"one-step": {}, "4-step": dict(n_steps=4), "traces, lambda = 0.8": dict(actor_lambda=0.8, critic_lambda=0.8)}


def make_model(settings: dict, seed: int) -> ActorCritic:
    env = gym.make("sb3_reinforce:ShortCorridor-v0", observe_state=True)
    sgd = dict(optimizer_class=th.optim.SGD)
    return ActorCritic(
        "LinearPolicy", env, 0.02, critic_learning_rate=0.05, gamma=1.0, policy_kwargs=sgd, seed=seed, **settings
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=40)
    parser.add_argument("--jobs", type=int, default=-1)
    parser.add_argument("--output", type=Path, default=Path("runs/traces"))
    args = parser.parse_args()
    curves = {
        name: run_seeds(partial(make_model, settings), args.runs, 100_000, max_episodes=200, n_jobs=args.jobs)
        for name, settings in VARIANTS.items()
    }
    title = f"Actor-critic on the corridor, mean of {args.runs} runs"
    plot_curves(curves, window=10, threshold=-3, threshold_label="optimum", title=title, path=args.output / "traces.png")
    print(f"Plot: {args.output / 'traces.png'}")


if __name__ == "__main__":
    main()
