"""Showing how much of a budget is spent, and saying when a budget is too small."""

import math
from typing import Any, override

from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ProgressBarCallback
from tqdm.rich import tqdm

#: A run should make this many updates, or one for each ``STEPS_PER_UPDATE`` if that is fewer: a trial run is no mistake.
ENOUGH_UPDATES = 20
STEPS_PER_UPDATE = 1100


class BudgetProgressBar(ProgressBarCallback):
    """SB3's bar counts a step for every env, though a waiting one makes none; and it cannot count episodes."""

    @override
    def _on_training_start(self) -> None:
        model: Any = self.model
        by_episode = model._run.total_episodes < math.inf
        self._counter, total = (
            ("_episode_num", model._run.total_episodes) if by_episode else ("num_timesteps", model._total_timesteps)
        )
        self._shown = getattr(model, self._counter)
        self.pbar = tqdm(total=total - self._shown, unit="episode" if by_episode else "it")

    @override
    def _on_step(self) -> bool:
        spent = getattr(self.model, self._counter)
        self.pbar.update(spent - self._shown)
        self._shown = spent
        return True

    @override
    def _on_training_end(self) -> None:
        self._on_step()
        super()._on_training_end()


def with_progress_bar(callback: BaseCallback) -> BaseCallback:
    """``callback`` has been initialised, and must not be again."""
    both = CallbackList([BudgetProgressBar()])
    both.init_callback(callback.model)
    both.callbacks.insert(0, callback)
    return both


def too_few_updates(n_updates: float, n_steps: float, batch_steps: int, waits: bool) -> str:
    """What to tell of a run that will make ``n_updates`` in ``n_steps``; nothing, if they are enough.

    :param waits: Whether it is the wait for whole episodes that makes a batch long.
    """
    if n_updates >= min(ENOUGH_UPDATES, n_steps / STEPS_PER_UPDATE):
        return ""
    cure = "use BaselineREINFORCE with whole_episodes=False" if waits else "use fewer envs, or lower n_steps or n_episodes"
    return (
        f"This run makes too few updates to learn much (about {n_updates:.0f}): the policy moves once for each batch, "
        f"which takes {batch_steps:,} steps. For 100 updates, raise total_timesteps to {100 * batch_steps:,}; or {cure}."
    )
