"""Learning curves."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from sb3_reinforce.analysis.seeds import Run, moving_average
from sb3_reinforce.extras import import_extra

if TYPE_CHECKING:  # public signatures quote it, or inspect.signature() would fail to find it
    from matplotlib.axes import Axes
    from matplotlib.legend import Legend

X_LABELS = {"episodes": "Episode", "steps": "Steps", "seconds": "Seconds"}
GRID_POINTS = 500
N_RESAMPLES = 2000
# Resampled means are held for this many points of a curve at a time, so memory does not grow with its length.
POINTS_AT_ONCE = 256


def _new_axes() -> Axes:
    # Without pyplot, no backend is chosen and no figure lingers.
    return import_extra("matplotlib.figure", "analysis").Figure(figsize=(7, 4.5), dpi=110, layout="constrained").subplots()


def _reference_line(ax: Axes, height: float | None, label: str) -> dict[str, Any]:
    if height is None:
        return {}
    return {f"{label} ({height:.4g})": ax.axhline(height, color="0.3", linestyle="--", linewidth=1)}


def _legend(ax: Axes, lines: list[Any]) -> Legend:
    """Below the axes, where it covers no curve; but inside them if the figure has no layout engine to make room."""
    placeholders = ["-"] * len(lines)
    figure: Any = ax.figure
    if figure.get_layout_engine() is None:
        return ax.legend(lines, placeholders)
    # The padding, in font sizes, clears the tick labels and the axis label at any height of the axes.
    return ax.legend(lines, placeholders, loc="upper center", bbox_to_anchor=(0.5, 0), borderaxespad=3.5, ncols=2)


def _finish(ax: Axes, lines: dict[str, Any], x: str, title: str, path: Any) -> Axes:
    ax.set(xlabel=X_LABELS[x], ylabel="Score")
    ax.grid(alpha=0.25)
    # Names are shown as typed: matplotlib would read dollar signs as mathematics.
    ax.set_title(title, parse_math=False)
    for text, name in zip(_legend(ax, list(lines.values())).get_texts(), lines, strict=True):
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
    ax: "Axes | None" = None,  # noqa: UP037
    threshold_label: str = "threshold",
) -> "Axes":  # noqa: UP037
    """Each episode's score and their moving average.

    :param scores: A ``Run``, or one score for each episode.
    :param window: The number of episodes in the moving average.
    :param threshold: Draw a dashed reference line at this score.
    :param title: Shown above the plot.
    :param path: Save the figure here.
    :param ax: Draw here, as in ``plt.gca()`` to show the plot with pyplot.
    :param threshold_label: The reference line's name in the legend, such as ``"optimum"``.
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
    return _finish(ax, lines | _reference_line(ax, threshold, threshold_label), "episodes", title, path)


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


def _bootstrap_interval(scores: np.ndarray, confidence: float) -> np.ndarray:
    """The lower and upper bound of the mean over runs, at each point, from the percentiles of resampled means."""
    n_runs, n_points = scores.shape
    # A generator of its own draws the same band every time, and leaves the global one alone.
    counts = np.random.default_rng(0).multinomial(n_runs, np.full(n_runs, 1 / n_runs), N_RESAMPLES)
    shares, tail = counts / n_runs, (1 - confidence) / 2
    bounds = np.empty((2, n_points))
    for start in range(0, n_points, POINTS_AT_ONCE):
        points = slice(start, start + POINTS_AT_ONCE)
        bounds[:, points] = np.quantile(shares @ scores[:, points], [tail, 1 - tail], axis=0)
    # Rounding alone could put a mean of equal scores above them.
    return bounds.clip(scores.min(axis=0), scores.max(axis=0))


def plot_curves(
    curves: Mapping[str, Sequence[Run] | np.ndarray],
    x: str = "episodes",
    window: int = 1,
    confidence: float = 0.95,
    threshold: float | None = None,
    title: str = "",
    path: str | os.PathLike[str] | None = None,
    ax: "Axes | None" = None,  # noqa: UP037
    threshold_label: str = "threshold",
) -> "Axes":  # noqa: UP037
    """For each name, the mean over its runs with a confidence band for that mean.

    The band is a percentile bootstrap over whole runs, so it never leaves the range of the scores. ``threshold``,
    ``threshold_label``, ``title``, ``path`` and ``ax`` are as in ``plot_scores``.

    :param curves: For each name, a list of ``Run`` or an array of shape (runs, episodes).
    :param x: ``"episodes"``, ``"steps"`` or ``"seconds"``.
    :param window: Smooth each run over this many episodes first.
    :param confidence: The band's level. The band is too narrow below about ten runs.
    """
    if x not in X_LABELS or not 0 < confidence < 1:
        raise ValueError(f"x must be one of {', '.join(X_LABELS)}, and confidence between 0 and 1; not {x!r}, {confidence}.")
    ax = ax or _new_axes()
    lines = {}
    for name, runs in curves.items():
        grid, scores = _on_one_grid(list(runs), x, window)
        (lines[name],) = ax.plot(grid, scores.mean(axis=0), linewidth=1.3)
        if len(scores) > 1:
            lower, upper = _bootstrap_interval(scores, confidence)
            ax.fill_between(grid, lower, upper, color=lines[name].get_color(), alpha=0.2, linewidth=0)
    return _finish(ax, lines | _reference_line(ax, threshold, threshold_label), x, title, path)
