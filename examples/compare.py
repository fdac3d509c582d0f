"""Train ours beside PPO and A2C into one TensorBoard folder, and plot score against steps and against seconds."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure
from stable_baselines3 import A2C, PPO

from sb3_reinforce import REINFORCE, BaselineREINFORCE
from sb3_reinforce.analysis import EpisodeRecorder, plot_curves


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--output", type=Path, default=Path("runs/compare"))
    args = parser.parse_args()

    curves = {}
    for algorithm in (REINFORCE, BaselineREINFORCE, PPO, A2C):
        runs = curves[algorithm.__name__] = []
        for seed in range(args.seeds):  # one at a time, so that the seconds compare
            recorder = EpisodeRecorder()
            algorithm("MlpPolicy", args.env, seed=seed, device="cpu", tensorboard_log=str(args.output)).learn(
                args.steps, recorder
            )
            runs.append(run := recorder.run)
            print(f"{algorithm.__name__}, seed {seed}: {run.scores[-100:].mean():.0f} after {run.seconds[-1]:.1f} s")

    by_steps, by_seconds = Figure(figsize=(11, 4), dpi=110, layout="constrained").subplots(1, 2)
    title = f"{args.env}, mean of the last 100 episodes"
    plot_curves(curves, "steps", window=100, title=title, ax=by_steps)
    plot_curves(curves, "seconds", window=100, title=title, ax=by_seconds, path=args.output / "compare.png")
    print(f"Plot: {args.output / 'compare.png'}\nLogs: tensorboard --logdir {args.output}")


if __name__ == "__main__":
    main()
