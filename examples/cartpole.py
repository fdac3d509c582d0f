"""Solve CartPole with REINFORCE, plot the scores, evaluate, save and reload."""

import argparse
from pathlib import Path

import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_reinforce import REINFORCE, BaselineREINFORCE
from sb3_reinforce.analysis import EpisodeRecorder, plot_scores

#: What most tutorials teach. They call a mean of 195 solved.
TUTORIAL = dict(
    learning_rate=1e-3,
    n_episodes=1,
    normalize_advantage="batch",
    max_grad_norm=None,
    auto_scale=False,
    policy_kwargs=dict(net_arch=[128, 128], activation_fn=th.nn.ReLU, ortho_init=False),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--tutorial", action="store_true", help="use the recipe that tutorials teach")
    choice.add_argument("--baseline", action="store_true", help="use BaselineREINFORCE")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=300_000, help="give up after this many steps")
    parser.add_argument("--output", type=Path, default=Path("runs/cartpole"))
    args = parser.parse_args()

    algorithm = BaselineREINFORCE if args.baseline else REINFORCE
    settings, threshold = (TUTORIAL, 195) if args.tutorial else ({}, 475)
    model = algorithm("MlpPolicy", "CartPole-v1", seed=args.seed, tensorboard_log=str(args.output), **settings)
    recorder = EpisodeRecorder(stop_at=threshold)
    model.learn(args.steps, recorder, progress_bar=True)

    run = recorder.run
    verdict = "Not solved" if run.solved_at(threshold) is None else "Solved"
    print(f"{verdict} after {len(run.scores)} episodes, {model.num_timesteps:,} steps and {run.seconds[-1]:.1f} s")
    title = f"{algorithm.__name__} on CartPole-v1"
    plot_scores(run, threshold=threshold, threshold_label="solved", title=title, path=args.output / "scores.png")

    model.save(args.output / "model")
    reloaded = algorithm.load(args.output / "model")
    mean, spread = evaluate_policy(reloaded, make_vec_env("CartPole-v1", seed=args.seed + 1), n_eval_episodes=20)
    print(f"The reloaded model scores {mean:.1f} +/- {spread:.1f} over 20 episodes")
    print(f"Plot: {args.output / 'scores.png'}\nLogs: tensorboard --logdir {args.output}")


if __name__ == "__main__":
    main()
