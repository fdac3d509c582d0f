"""Which spaces are accepted."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_reinforce.spaces.observations import parts_of

SIMPLE_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class SpaceError(ValueError, NotImplementedError, AssertionError):
    """An unsupported space. SB3 raises each of these types for one such case or another, and callers catch them."""


def _check_space(space: Any, role: str) -> None:
    transform = f"gymnasium.wrappers.Transform{role.title()}"
    if not isinstance(space, SIMPLE_SPACES):
        cure = "Flatten it with gymnasium.wrappers.FlattenObservation" if role == "observation" else f"Map it with {transform}"
        raise SpaceError(
            f"The {role} space {space} is not supported: only Box, Discrete, MultiDiscrete and MultiBinary are, "
            f"and one level of Dict for observations. {cure}."
        )
    if np.any(getattr(space, "start", 0)):
        raise SpaceError(f"The {role} space {space} does not start at 0, which SB3 assumes. Shift it with {transform}.")
    flat_only = spaces.MultiDiscrete if role == "observation" else (spaces.MultiDiscrete, spaces.MultiBinary)
    if isinstance(space, flat_only) and len(space.shape) != 1:
        raise SpaceError(f"Multi-dimensional {space} {role} space is not supported. Flatten it with {transform}.")


def check_spaces(observation_space: spaces.Space, action_space: spaces.Space) -> None:
    for part in parts_of(observation_space).values():
        _check_space(part, "observation")
    _check_space(action_space, "action")
    if isinstance(action_space, spaces.Box) and not action_space.is_bounded():
        raise SpaceError(f"Continuous action space must have a finite lower and upper bound, unlike {action_space}. Set them.")
