"""Our policies and features extractor, and the views that act and differentiate through any policy."""

from sb3_reinforce.policies.linear import LinearPolicy
from sb3_reinforce.policies.normalizer import ObservationNormalizer
from sb3_reinforce.policies.state_dependent_std import StateDependentStdPolicy

__all__ = ["LinearPolicy", "ObservationNormalizer", "StateDependentStdPolicy"]
