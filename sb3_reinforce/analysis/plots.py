"""Learning curves."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from sb3_reinforce.analysis.seeds import Run, moving_average
from sb3_reinforce.extras import import_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes

X_LABELS = {"episodes": "Episode", "steps": "Steps", "seconds": "Seconds"}
GRID_POINTS = 500


def _new_axes() -> "Axes":
    # Without pyplot, no backend is chosen and no figure lingers.
    return import_extra("matplotlib.figure", "analysis").Figure(figsize=(7, 4), dpi=110, layout="constrained").subplots()


def _finish(ax: "Axes", lines: dict[str, Any], x: str, threshold: float | None, title: str, path: Any) -> "Axes":
    if threshold is not None:
        lines = lines | {f"threshold ({threshold:.4g})": ax.axhline(threshold, color="0.3", linestyle="--", linewidth=1)}
    ax.set(xlabel=X_LABELS[x], ylabel="Score")
    ax.grid(alpha=0.25)
    # Names are shown as typed: matplotlib would read dollar signs as mathematics.
    ax.set_title(title, parse_math=False)
    for text, name in zip(ax.legend(lines.values(), ["-"] * len(lines)).get_texts(), lines, strict=True):
        text.set(text=name, parse_math=False)
    if path is not None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        ax.figure.savefig(path)  # type: ignore[union-attr]
    return ax


def plot_scores(
    scores: Run | ArrayLike,
    window: int = 100,
    threshold: float | None = None,
    title: str = "",
    path: str | os.PathLike[str] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Each episode's score and their moving average, against the threshold.

    :param path: Save the figure here.
    :param ax: Draw here, as in ``plt.gca()`` to show the plot with pyplot.
    """
    values = scores.scores if isinstance(scores, Run) else np.asarray(scores, dtype=np.float64)
    if values.ndim != 1 or not len(values):
        raise ValueError(f"scores must hold one number for each of one or more episodes, not shape {values.shape}.")
    ax = ax or _new_axes()
    episodes = np.arange(1, len(values) + 1)
    lines = {
        "episode": ax.plot(episodes, values, color="C0", alpha=0.35, linewidth=0.8)[0],
        f"mean of the last {window}": ax.plot(episodes, moving_average(values, window), color="C1", linewidth=2)[0],
    }
    return _finish(ax, lines, "episodes", threshold, title, path)


def _on_one_grid(runs: Sequence[Any], x: str, window: int) -> tuple[np.ndarray, np.ndarray]:
    """The smoothed runs, over the stretch that all of them cover."""
    scores = [moving_average(getattr(run, "scores", run), window) for run in runs]
    if not scores or not min(map(len, scores)):
        raise ValueError("Every curve needs at least one run, and every run one finished episode. Train for longer.")
    if x == "episodes":
        length = min(map(len, scores))
        return np.arange(1, length + 1), np.array([curve[:length] for curve in scores])
    if not all(isinstance(run, Run) for run in runs):
        raise ValueError(f"x={x!r} needs Run objects, from run_seeds or an EpisodeRecorder. Bare scores have x='episodes'.")
    clocks = [getattr(run, x) for run in runs]
    grid = np.linspace(max(clock[0] for clock in clocks), min(clock[-1] for clock in clocks), GRID_POINTS)
    return grid, np.array([np.interp(grid, clock, curve) for clock, curve in zip(clocks, scores, strict=True)])


def plot_curves(
    curves: Mapping[str, Sequence[Run] | np.ndarray],
    x: str = "episodes",
    window: int = 1,
    confidence: float = 0.95,
    threshold: float | None = None,
    title: str = "",
    path: str | os.PathLike[str] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """For each name, the mean over its runs with a confidence band for that mean.

    :param curves: For each name, a list of ``Run`` or an array of shape (runs, episodes).
    :param x: ``"episodes"``, ``"steps"`` or ``"seconds"``.
    :param window: Smooth each run over this many episodes first.
    :param confidence: The band's level, by the normal approximation. It is too narrow below about ten runs.
    """
    if x not in X_LABELS or not 0 < confidence < 1:
        raise ValueError(f"x must be one of {', '.join(X_LABELS)}, and confidence between 0 and 1; not {x!r}, {confidence}.")
    ax = ax or _new_axes()
    lines = {}
    for name, runs in curves.items():
        grid, scores = _on_one_grid(list(runs), x, window)
        mean = scores.mean(axis=0)
        (lines[name],) = ax.plot(grid, mean, linewidth=1.3)
        if len(scores) > 1:
            margin = NormalDist().inv_cdf(0.5 + confidence / 2) * scores.std(axis=0, ddof=1) / len(scores) ** 0.5
            ax.fill_between(grid, mean - margin, mean + margin, color=lines[name].get_color(), alpha=0.2, linewidth=0)
    return _finish(ax, lines, x, threshold, title, path)
