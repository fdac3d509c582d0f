"""A ladder of policy-gradient methods, each adding one idea to the one before, compared over several seeds."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from sb3_reinforce import BaselineREINFORCE
from sb3_reinforce.analysis import plot_curves, run_seeds

# baseline=0 subtracts nothing from the return. The default REINFORCE would not do as a first rung: it centres its returns.
RUNGS = {
    "1. whole episode's return": dict(baseline=0, reward_to_go=False),
    "2. reward-to-go": dict(baseline=0),
    "3. learned baseline": dict(baseline="value"),
    "4. lambda-returns": dict(baseline="value", gae_lambda=0.9),
    "5. natural gradient": dict(baseline="value", gae_lambda=0.9, natural_gradient=True),
}
# Given to every rung, because the upper ones have other defaults for these.
SHARED = dict(n_steps=512, gamma=0.99, normalize_advantage=True, whole_episodes=True)
# The easy task tells the lower rungs apart, and the hard one the upper.
STEPS = {"CartPole-v1": 40_000, "Pendulum-v1": 120_000}
WINDOW = 20


def make_model(env_id: str, settings: dict, seed: int) -> BaselineREINFORCE:
    return BaselineREINFORCE("MlpPolicy", env_id, seed=seed, **SHARED, **settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--steps", type=int, help="for each run, in place of each task's own budget")
    parser.add_argument("--jobs", type=int, default=-1)
    parser.add_argument("--output", type=Path, default=Path("runs/ladder"))
    args = parser.parse_args()

    figure = Figure(figsize=(11, 4.8), dpi=110, layout="constrained")
    for ax, (env_id, steps) in zip(figure.subplots(1, len(STEPS)), STEPS.items(), strict=True):
        curves = {}
        for name, settings in RUNGS.items():
            runs = run_seeds(partial(make_model, env_id, settings), args.seeds, args.steps or steps, n_jobs=args.jobs)
            finals = [run.scores[-WINDOW:].mean() for run in runs]
            print(f"{env_id}, {name}: median final score {np.median(finals):.0f} ({min(finals):.0f} to {max(finals):.0f})")
            curves[name] = runs
        plot_curves(curves, x="steps", window=WINDOW, title=f"{env_id}, mean of {args.seeds} seeds", ax=ax)
    args.output.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.output / "ladder.png")
    print(f"Plot: {args.output / 'ladder.png'}")


if __name__ == "__main__":
    main()
