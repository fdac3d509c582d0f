"""Train with the packaged RL Zoo hyperparameters, and report final scores and cost. Finished runs are kept and reused."""

import argparse
import contextlib
import io
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from joblib import Parallel, delayed
from matplotlib.figure import Figure
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks import cost_of_solving, print_header, print_row
from sb3_reinforce.analysis import EpisodeRecorder, Run, moving_average
from sb3_reinforce.zoo.registration import Manager, register

MUJOCO = ["HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Swimmer-v5", "Ant-v5"]
N_EVALUATIONS = 20


def train(settings: str, env_id: str, seed: int, folder: Path) -> dict[str, np.ndarray]:
    path = folder / f"{settings}_{env_id}_{seed}.npz"
    if not path.exists():
        register()
        algo, config = ("baseline_reinforce", "natural") if settings == "natural" else (settings, None)
        with tempfile.TemporaryDirectory() as logs, contextlib.redirect_stdout(io.StringIO()):
            manager = Manager(argparse.Namespace(), algo, env_id, logs, seed=seed, eval_freq=0, verbose=0, config=config)
            model, _ = manager.setup_experiment()
            recorder, began = EpisodeRecorder(), time.process_time()
            model.learn(manager.n_timesteps, recorder)
            seconds = time.process_time() - began
            deterministic, _ = evaluate_policy(model, model.get_env(), N_EVALUATIONS)
        np.savez(path, cpu_seconds=seconds, deterministic=deterministic, **vars(recorder.run))
    return dict(np.load(path))


def reached(runs: list[Run], env_id: str) -> str:
    """How many runs met Gymnasium's threshold for the env, and the median run's steps if it did."""
    if env_id in MUJOCO or (threshold := gym.spec(env_id).reward_threshold) is None:
        return ""
    steps = [cost_of_solving(run, threshold)[1] for run in runs]
    median = f", median {np.median(steps):,.0f} steps" if np.isfinite(np.median(steps)) else ""
    return f"{threshold:g}: {np.isfinite(steps).sum()} of {len(runs)}{median}"


def draw(ax, title: str, curves: dict[str, list[Run]]) -> None:
    """Every run by itself: they are too few for a confidence band."""
    for colour, (name, runs) in enumerate(curves.items()):
        for run in runs:
            (line,) = ax.plot(run.steps, moving_average(run.scores, 100), f"C{colour}", linewidth=1)
        line.set_label(name)
    ax.set(title=title, xlabel="Steps", ylabel="Mean of the last 100 episodes")
    ax.grid(alpha=0.25)
    ax.legend()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    choices = ["reinforce", "baseline_reinforce", "actor_critic", "natural"]
    parser.add_argument("--settings", nargs="+", choices=choices, default=["baseline_reinforce"])
    parser.add_argument("--envs", nargs="+", default=MUJOCO)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(50, 55))
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--output", type=Path, default=Path("runs/zoo_scores"))
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)

    figure = Figure(figsize=(13, 3.6 * -(-len(args.envs) // 3)), dpi=100, layout="constrained")
    print_header(
        "Env", "Settings", "Steps", "Last 100 episodes, by seed", "Deterministic, median", "Reached the threshold", "CPU s"
    )
    for index, env_id in enumerate(args.envs, 1):
        curves = {}
        for settings in args.settings:
            results = Parallel(args.jobs)(delayed(train)(settings, env_id, seed, args.output) for seed in args.seeds)
            runs = curves[settings] = [
                Run(result["scores"], result["steps"], result["seconds"], int(result["n_early"])) for result in results
            ]
            finals = [run.scores[-100:].mean() for run in runs]
            print_row(
                env_id,
                settings,
                f"{runs[0].steps[-1] / 1e6:.2f}M",
                ", ".join(f"{final:.0f}" for final in finals),
                f"{np.median([result['deterministic'] for result in results]):.0f}",
                reached(runs, env_id),
                f"{np.median([result['cpu_seconds'] for result in results]):.0f}",
            )
        draw(figure.add_subplot(-(-len(args.envs) // 3), 3, index), env_id, curves)
    figure.savefig(args.output / "curves.png")


if __name__ == "__main__":
    main()
