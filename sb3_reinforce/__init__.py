"""REINFORCE and the rest of Sutton and Barto's chapter 13, for Stable-Baselines3."""

from sb3_reinforce import envs
from sb3_reinforce.algorithms.actor_critic import ActorCritic, AverageRewardActorCritic
from sb3_reinforce.algorithms.all_actions import AllActionsPolicyGradient
from sb3_reinforce.algorithms.baseline_reinforce import BaselineREINFORCE
from sb3_reinforce.algorithms.reinforce import REINFORCE
from sb3_reinforce.estimators.baselines import Baseline
from sb3_reinforce.estimators.batch import Batch, Samples
from sb3_reinforce.policies import CachedEncoder, LinearPolicy, ObservationNormalizer, StateDependentStdPolicy
from sb3_reinforce.rollouts.buffer import Episode, MonteCarloRolloutBuffer

__version__ = "0.3.0"
__all__ = [
    "REINFORCE",
    "ActorCritic",
    "AllActionsPolicyGradient",
    "AverageRewardActorCritic",
    "Baseline",
    "BaselineREINFORCE",
    "Batch",
    "CachedEncoder",
    "Episode",
    "LinearPolicy",
    "MonteCarloRolloutBuffer",
    "ObservationNormalizer",
    "Samples",
    "StateDependentStdPolicy",
    "envs",
]
