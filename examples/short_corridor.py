"""Sutton and Barto's example 13.1, figure 13.1 and figure 13.2."""

import argparse
from pathlib import Path

import numpy as np
from joblib import Parallel, delayed
from matplotlib.figure import Figure

from sb3_reinforce import REINFORCE, BaselineREINFORCE
from sb3_reinforce.analysis import exact_score, plot_curves, run_side_by_side

BEST_P = 2 - 2**0.5
#: By label: the policy's step size, and the critic's if there is one.
BOOK = {
    "alpha = 2^-12": (2**-12, None),
    "alpha = 2^-13": (2**-13, None),
    "alpha = 2^-14": (2**-14, None),
    "baseline, alpha = 2^-9, critic 2^-6": (2**-9, 2**-6),
}
DECIMAL = {
    "alpha = 2e-3": (2e-3, None),
    "alpha = 2e-4": (2e-4, None),
    "alpha = 2e-5": (2e-5, None),
    "baseline, alpha = 2e-3, critic 2e-2": (2e-3, 2e-2),
}


def value_of(p: float) -> float:
    """J of the policy that goes right with probability p."""
    weights = np.log([[1 - p], [p]])
    return exact_score(REINFORCE("LinearPolicy", "ShortCorridor-v0", gamma=1.0, policy_kwargs=dict(initial_weights=weights)))


def draw_values(path: Path) -> None:
    ax = Figure(figsize=(7, 4), dpi=110, layout="constrained").subplots()
    grid = np.linspace(0.02, 0.98, 97)
    ax.plot(grid, [value_of(p) for p in grid], color="0.2")
    for name, p in (("epsilon-greedy left", 0.05), ("best", BEST_P), ("epsilon-greedy right", 0.95)):
        ax.plot(p, value_of(p), "o", label=f"{name}: J({p:.3g}) = {value_of(p):.1f}")
    ax.set(xlabel="p, the probability of right", ylabel="J(p)", ylim=(-100, -5), title="Example 13.1: the short corridor")
    ax.legend(loc="lower center")
    ax.grid(alpha=0.25)
    ax.figure.savefig(path)


def learn(rates: tuple[float, float | None], n_runs: int, n_episodes: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The scores of independent runs that start at p = 0.05, and each run's final p."""
    scores, weights = run_side_by_side(
        REINFORCE if rates[1] is None else BaselineREINFORCE,
        "ShortCorridor-v0",
        n_runs,
        n_episodes,
        learning_rate=rates[0],
        critic_learning_rate=rates[1],
        initial_weights=[[1.47], [-1.47]],
        min_action_prob=0.05,
        seed=seed,
    )
    return scores, np.clip(0.5 + 0.5 * np.tanh((weights[:, 1, 0] - weights[:, 0, 0]) / 2), 0.05, 0.95)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--decimal", action="store_true", help="use the step sizes of popular reproductions")
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=-1)
    parser.add_argument("--output", type=Path, default=Path("runs/short_corridor"))
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    draw_values(args.output / "example_13_1.png")

    settings = DECIMAL if args.decimal else BOOK
    jobs = (delayed(learn)(rates, args.runs, args.episodes, seed) for seed, rates in enumerate(settings.values()))
    curves = {}
    for name, (scores, p) in zip(settings, Parallel(args.jobs, return_as="generator")(jobs), strict=True):
        print(f"{name}: mean of the last 100 episodes {scores[:, -100:].mean():.1f}, median final p {np.median(p):.3f}")
        curves[name] = scores
    names = list(curves)
    for number, subject, shown in ((1, "REINFORCE", names[:3]), (2, "REINFORCE with and without a baseline", names[1::2])):
        plot_curves(
            {name: curves[name] for name in shown},
            threshold=value_of(BEST_P),
            threshold_label="optimum",
            title=f"Figure 13.{number}: {subject}, mean of {args.runs} runs",
            path=args.output / f"figure_13_{number}.png",
        )
    print(f"Figures are in {args.output}")


if __name__ == "__main__":
    main()
