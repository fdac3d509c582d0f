"""A policy seen as an actor and a critic with flat gradients. This is the one door to ``shortcuts``."""

from sb3_reinforce.networks.learner import Learner
from sb3_reinforce.shortcuts.lean_step import LeanStepper

__all__ = ["LeanStepper", "Learner"]
