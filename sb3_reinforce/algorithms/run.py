"""What a model holds only for the time being, and how the ranks of a data-parallel run keep in step."""

import io
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, override

import numpy as np
import torch as th
from stable_baselines3.common.logger import Logger

from sb3_reinforce.algorithms.arguments import refuse_if
from sb3_reinforce.estimators.earlier_states import EarlierStates
from sb3_reinforce.estimators.weights import Undo
from sb3_reinforce.networks import Learner
from sb3_reinforce.networks.prediction import Predictor
from sb3_reinforce.ranks import Ranks

FINISHED, STOPPED, FAILED = range(3)
COUNTERS = ("_n_updates", "_episode_num", "num_timesteps", "_num_timesteps_at_start", "_total_timesteps")


@dataclass
class Run:
    """None of this is saved."""

    ranks: Ranks = field(default_factory=Ranks)
    rng: np.random.Generator = field(default_factory=np.random.default_rng)
    learner: Learner | None = None
    predictor: Predictor | None = None
    #: The policy's widest hidden layer, and its number of weights.
    policy_size: tuple[int, int] = (0, 0)
    chooses_device: bool = False
    #: The ``learning_rate`` from which ``lr_schedule`` was made.
    scheduled_rate: Any = None
    #: Marks the last reset of the env that the model knows of.
    last_reset: Any = None
    earlier_states: EarlierStates = field(default_factory=EarlierStates)

    # Of the current call of learn()
    is_learning: bool = False
    use_masking: bool = True
    total_episodes: float = math.inf
    #: The topics of the warnings that have been given.
    said: set[str] = field(default_factory=set)

    # Of the current update
    is_updating: bool = False
    #: The steps that it learns from, and whether their inputs were measured before it.
    seen: Any = None
    measured_first: bool = False
    #: The steps of its batch over all ranks, and the share of this rank's that were dropped.
    batch_steps: int = 0
    dropped_fraction: float = 0.0
    #: The figures that it will log.
    report: dict[str, float] = field(default_factory=dict)
    #: An online learner's traces, and its notes of the current rollout.
    memory: Any = None
    rollout: Any = None

    @override
    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"learner": None, "predictor": None, "seen": None, "rollout": None}


class Progress(NamedTuple):
    """What an update changes in a model, besides its weights and optimizers."""

    model: Any

    def snapshot(self) -> Undo:
        undo_statistics, n_updates = self.model.running_statistics.snapshot(), self.model._n_updates

        def undo() -> None:
            undo_statistics()
            self.model._n_updates = n_updates

        return undo


def check_ranks(model: Any, ranks: Ranks) -> None:
    """Refuse what ranks cannot share, and leave the logs to the first."""
    refuse_if(
        ranks.count > 1 and model.get_vec_normalize_env() is not None,
        "Ranks cannot share VecNormalize's statistics. Remove it: the model scales observations and rewards by itself.",
    )
    refuse_if(np.ptp(ranks.each(model.n_envs)), "The ranks have different numbers of envs. Give each the same number.")
    if ranks.index:
        model.set_logger(Logger(None, []))


def start_alike(model: Any, ranks: Ranks) -> None:
    """Give every rank the first one's weights, statistics and counters."""
    if ranks.count == 1:
        return
    th.save(model.get_parameters(), content := io.BytesIO())
    counters = {name: getattr(model, name) for name in COUNTERS}
    weights, statistics, counters = ranks.from_first((content.getvalue(), model.running_statistics.state_dict(), counters))
    if ranks.index:
        model.set_parameters(th.load(io.BytesIO(weights), map_location=model.device, weights_only=True))
        model.running_statistics.load_state_dict(statistics)
        vars(model).update(counters)


def tally(ranks: Ranks, n_steps: int, n_episodes: int, outcome: int) -> tuple[int, int, bool]:
    """The steps and episodes of all ranks' rollouts, and whether all finished. Each must call this, or the others wait."""
    steps, episodes, outcomes = ranks.each([n_steps, n_episodes, outcome]).T
    if outcome != FAILED and outcomes.max() == FAILED:
        raise RuntimeError(f"Rank {outcomes.argmax()} raised an error while collecting. Read its output for the cause.")
    return int(steps.sum()), int(episodes.sum()), bool(outcomes.max() == FINISHED)
