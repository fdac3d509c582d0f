"""All that a model has learned besides its weights and its optimizers' state."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from typing import Any, get_args

import numpy as np

from sb3_reinforce.estimators.overflow import Overflow
from sb3_reinforce.estimators.time_limits import TimeLimits
from sb3_reinforce.estimators.trends import Deadline, MeanByTimestep
from sb3_reinforce.scaling.inputs import InputScale
from sb3_reinforce.scaling.returns import ReturnScale
from sb3_reinforce.scaling.running import RunningMean


@dataclass
class Statistics:
    """Each field is replaced and never edited, so a shallow copy is a snapshot."""

    #: Whether the policy has yet to meet its first batch.
    is_new: bool = True
    #: By the name of the first layer that reads them.
    inputs: dict[str, InputScale] = field(default_factory=dict)
    returns: ReturnScale = field(default_factory=ReturnScale)
    mean_by_timestep: MeanByTimestep = field(default_factory=MeanByTimestep)
    deadline: Deadline = field(default_factory=Deadline)
    time_limits: TimeLimits = field(default_factory=TimeLimits)
    #: E[|grad v|^2], for ``critic_learning_rate="auto"``.
    value_gradient_square: RunningMean = field(default_factory=RunningMean)
    overflow: Overflow = field(default_factory=Overflow)
    #: Of the natural gradient's length.
    step_square: RunningMean = field(default_factory=RunningMean)
    #: The book's Rbar.
    average_reward: float = 0.0

    def snapshot(self) -> Callable[[], None]:
        before = vars(self).copy()
        return lambda: vars(self).update(before)

    def follow_rewards(self, reward_size: float, pace: float) -> float:
        """Shrink all that is in the rewards' units, if they have shrunk. Returns the factor."""
        self.returns, factor = self.returns.following(reward_size, pace)
        if factor < 1:
            self.mean_by_timestep = replace(self.mean_by_timestep, means=factor * self.mean_by_timestep.means)
            self.deadline = replace(self.deadline, pay=self.deadline.pay.times(factor))
            self.average_reward *= factor
        return factor

    def spread(self, gradient: np.ndarray, norm_of: Callable[[np.ndarray], float], decay: float) -> np.ndarray:
        self.overflow, now = self.overflow.spread(gradient, norm_of, decay)
        return now

    def state_dict(self) -> dict[str, Any]:
        """Plain numbers and arrays, which name no class of ours."""
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(_rebuilt(Statistics, state)))


def _rebuilt(kind: Any, state: Any) -> Any:
    """The inverse of ``asdict``. A field that is missing gets its default."""
    if is_dataclass(kind) and isinstance(kind, type):
        return kind(**{one.name: _rebuilt(one.type, state[one.name]) for one in fields(kind) if one.name in state})
    if isinstance(state, dict):
        return {name: _rebuilt(get_args(kind)[1], part) for name, part in state.items()}
    return state
