"""Showing how much of a budget of episodes is spent, and saying when a budget is too small."""

import warnings
from typing import Any

from stable_baselines3.common.callbacks import ProgressBarCallback
from tqdm.rich import tqdm

#: A run should make this many updates, or one for each ``STEPS_PER_UPDATE`` if that is fewer: a trial run is no mistake.
ENOUGH_UPDATES = 20
STEPS_PER_UPDATE = 1000


class EpisodeProgressBar(ProgressBarCallback):
    def _on_training_start(self) -> None:
        model: Any = self.model
        self.pbar = tqdm(total=model._total_episodes - model._episode_num, unit="episode")
        self._shown = model._episode_num

    def _on_step(self) -> bool:
        self.pbar.update(self.model._episode_num - self._shown)
        self._shown = self.model._episode_num
        return True

    def _on_training_end(self) -> None:
        self._on_step()
        super()._on_training_end()


def warn_if_too_short(n_updates: float, n_steps: float, batch_steps: int, episode_steps: float, n_envs: int) -> bool:
    """Returns whether it warned of a run that will make ``n_updates`` in ``n_steps``."""
    if n_updates >= min(ENOUGH_UPDATES, n_steps / STEPS_PER_UPDATE):
        return False
    if episode_steps >= STEPS_PER_UPDATE:
        cause, cure = f"an episode lasts {episode_steps:,.0f} steps", "use ActorCritic, which updates at every step"
    else:
        cause, cure = f"a batch takes {batch_steps:,} steps", "use fewer envs" if n_envs > 8 else "lower n_steps or n_episodes"
    warnings.warn(
        f"This run makes too few updates to learn much (about {n_updates:.0f}): the policy moves once for each batch "
        f"of whole episodes, and {cause}. For 100 updates, raise total_timesteps to {100 * batch_steps:,}; or {cure}.",
        stacklevel=6,
    )
    return True
