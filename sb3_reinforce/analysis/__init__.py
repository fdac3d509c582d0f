"""Exact values and gradients, an estimator's bias and variance, many seeds, and plots."""

from sb3_reinforce.analysis.exact import exact_average_reward, exact_gradient, exact_score, exact_values, state_visitation
from sb3_reinforce.analysis.plots import plot_curves, plot_scores
from sb3_reinforce.analysis.seeds import EpisodeRecorder, Run, moving_average, run_seeds
from sb3_reinforce.analysis.side_by_side import run_side_by_side
from sb3_reinforce.analysis.variance import GradientReport, gradient_report

__all__ = [
    "EpisodeRecorder",
    "GradientReport",
    "Run",
    "exact_average_reward",
    "exact_gradient",
    "exact_score",
    "exact_values",
    "gradient_report",
    "moving_average",
    "plot_curves",
    "plot_scores",
    "run_seeds",
    "run_side_by_side",
    "state_visitation",
]
