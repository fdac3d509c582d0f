"""Reading the zips of earlier formats."""

from typing import Any

import numpy as np

from sb3_reinforce.algorithms.settings import ONLINE_MAX_GRAD_NORM
from sb3_reinforce.scaling.running import GOLDEN_RATIO, Reservoir

#: What formats 1 and 2 saved of one run, or for mechanisms that are gone.
DROPPED = (
    "average_reward",
    "_initial_fingerprints",
    "_dropped_fraction",
    "_batch_steps",
    "_measured",
    "_warned_of_few_updates",
)


def migrated(saved: dict[str, Any]) -> dict[str, Any]:
    """A zip's unpickled entries as the current format has them. With these, the model goes on learning as it did."""
    if saved["format_version"] < 2:
        # Its optimizers' state is in the env's units.
        batch_only = {"max_kl": None, "_n_steps": saved["n_steps"]} if "n_episodes" in saved else {}
        saved = {"auto_scale": False} | batch_only | saved
    if saved["format_version"] < 3:
        if "ActorCritic" in saved["algorithm"] and saved["auto_scale"]:  # which clipped without saying so
            saved = saved | {"max_grad_norm": saved["max_grad_norm"] or ONLINE_MAX_GRAD_NORM}
        if saved["algorithm"] == "BaselineREINFORCE":
            saved = {"whole_episodes": True} | saved
        saved = saved | {"running_statistics": _statistics(saved.get("running_statistics", {}), saved)}
    return saved


def _statistics(old: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """``Statistics.state_dict()`` from the ``running_statistics`` of formats 1 and 2."""

    def mean(key: str) -> dict[str, float]:
        return dict(zip(("total", "weight"), old.get(key, (0.0, 0.0)), strict=True))

    uses_advantages = "advantage_square" in old and saved["algorithm"] != "AllActionsPolicyGradient"
    square = mean("advantage_square" if uses_advantages else "target_square")
    finished, squares, n_steps = old.get("reward_size", ((), 0.0, 0.0))
    reward_size = max(finished, default=(squares / max(n_steps, 1)) ** 0.5)
    if "ActorCritic" in saved["algorithm"] and reward_size:  # the unit was three times that
        square = {"total": (3 * reward_size) ** 2, "weight": 1.0}
    tables = {key.removeprefix("inputs of "): table for key, table in old.items() if key.startswith("inputs of ")}
    return {
        "is_new": False,
        "inputs": {name: _input_scale(*table) for name, table in tables.items()},
        "returns": {"square": square, "recent_square": mean("recent_advantage_square"), "reward_size": reward_size},
        "mean_by_timestep": dict(zip(("means", "counts"), old.get("return_by_timestep", np.zeros((2, 0))), strict=True)),
        "value_gradient_square": mean("value_gradient_square"),
        "average_reward": saved.get("average_reward", 0.0),
    }


def _input_scale(
    centre: np.ndarray, second: np.ndarray, _: np.ndarray, settled: np.ndarray, count: np.ndarray
) -> dict[str, Any]:
    spread = np.where(second > (1e-6 * centre) ** 2 + 1e-28, second**0.5, 0) * settled
    # Readings with those moments, which real ones replace little by little.
    uniform = 12**0.5 * (np.arange(512) * GOLDEN_RATIO % 1 - 0.5)
    readings = {"rows": Reservoir().joined_by(centre + np.outer(uniform, spread)).rows}
    counts = {"n_episodes": np.inf, "n_steps": int(count[0])}
    return {"centre": centre, "spread": spread, "usual_spread": spread, "readings": readings} | counts
