"""Our policies and modules, and how any policy is called."""

from sb3_reinforce.policies.cached_encoder import CachedEncoder
from sb3_reinforce.policies.linear import LinearPolicy
from sb3_reinforce.policies.normalizer import ObservationNormalizer
from sb3_reinforce.policies.state_dependent_std import StateDependentStdPolicy

__all__ = ["CachedEncoder", "LinearPolicy", "ObservationNormalizer", "StateDependentStdPolicy"]
