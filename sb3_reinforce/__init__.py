"""REINFORCE and the rest of Sutton and Barto's chapter 13, for Stable-Baselines3."""

from sb3_reinforce import envs
from sb3_reinforce.algorithms.actor_critic import ActorCritic, AverageRewardActorCritic
from sb3_reinforce.algorithms.all_actions import AllActionsPolicyGradient
from sb3_reinforce.algorithms.reinforce import REINFORCE, BaselineREINFORCE
from sb3_reinforce.estimators.baselines import Baseline
from sb3_reinforce.estimators.batch import Batch
from sb3_reinforce.policies import LinearPolicy, ObservationNormalizer, StateDependentStdPolicy
from sb3_reinforce.rollouts.buffer import Episode, MonteCarloRolloutBuffer

__version__ = "0.1.0"
__all__ = [
    "REINFORCE",
    "ActorCritic",
    "AllActionsPolicyGradient",
    "AverageRewardActorCritic",
    "Baseline",
    "BaselineREINFORCE",
    "Batch",
    "Episode",
    "LinearPolicy",
    "MonteCarloRolloutBuffer",
    "ObservationNormalizer",
    "StateDependentStdPolicy",
    "envs",
]

# A saved model names classes by module. Naming this one leaves their files free to move.
for _saved in (Baseline, LinearPolicy, MonteCarloRolloutBuffer, ObservationNormalizer, StateDependentStdPolicy):
    _saved.__module__ = __name__
