"""The short corridor, registered with Gymnasium on import."""

from gymnasium import register

from sb3_reinforce.envs.corridor import ShortCorridorContinuingEnv, ShortCorridorEnv
from sb3_reinforce.envs.vector_corridor import TIME_LIMIT, ShortCorridorVectorEnv

register(
    "ShortCorridor-v0",
    entry_point="sb3_reinforce.envs:ShortCorridorEnv",
    vector_entry_point="sb3_reinforce.envs:ShortCorridorVectorEnv",
    max_episode_steps=TIME_LIMIT,
)
register("ShortCorridorContinuing-v0", entry_point="sb3_reinforce.envs:ShortCorridorContinuingEnv")

__all__ = ["ShortCorridorContinuingEnv", "ShortCorridorEnv", "ShortCorridorVectorEnv"]
