"""Adding our algorithms to RL Zoo's tables."""

from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import yaml
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from rl_zoo3.utils import ALGOS, SimpleLinearSchedule

from sb3_reinforce import REINFORCE, ActorCritic, BaselineREINFORCE, ObservationNormalizer
from sb3_reinforce.zoo.search import convert_hyperparams, sample_hyperparams

ALGORITHMS: dict[str, Any] = {"reinforce": REINFORCE, "baseline_reinforce": BaselineREINFORCE, "actor_critic": ActorCritic}
HYPERPARAMS = Path(__file__).parent / "hyperparams"


def _as_number(value: Any) -> Any:
    """YAML reads 1e-3 as text."""
    with suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value


class Manager(ExperimentManager):
    """For our algorithms: the packaged hyperparameters by default, and ``lin_`` schedules for our own arguments."""

    def __init__(self, args: Any, algo: str, *others: Any, config: str | None = None, **options: Any) -> None:
        if config is None and algo in ALGORITHMS:
            config = str(HYPERPARAMS / f"{algo}.yml")
        elif config == "natural" and algo in ALGORITHMS:
            if algo != "baseline_reinforce":
                raise ValueError("The packaged natural-gradient settings are for --algo baseline_reinforce.")
            config = str(HYPERPARAMS / "baseline_reinforce_natural.yml")
        super().__init__(args, algo, *others, config=config, **options)  # type: ignore[misc]
        if self.env_name.gym_id.startswith("ShortCorridor"):
            self.deterministic_eval = False

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        try:
            hyperparams, saved = super().read_hyperparameters()
        except AttributeError as error:
            raise ValueError(f"{self.config} holds no settings. It must map env ids to their hyperparameters.") from error
        except (UnicodeDecodeError, yaml.YAMLError) as error:
            raise ValueError(
                f"{self.config} is not valid YAML in UTF-8. Correct it, or save it again as UTF-8: {error}"
            ) from None
        if not hyperparams.get("policy"):
            raise ValueError(f"{self.config} names no policy for {self.env_name.gym_id}. Add a line such as policy: MlpPolicy")
        return hyperparams, saved

    def _preprocess_hyperparams(self, hyperparams: dict[str, Any]) -> Any:
        if self.algo in ALGORITHMS:
            hyperparams = {name: _as_number(value) for name, value in hyperparams.items()}
            # A choice on the command line replaces the file's other way of saying the same thing.
            chosen = self.custom_hyperparams or {}
            for given, replaced in (
                ("n_episodes", "n_steps"),
                ("n_steps", "n_episodes"),
                ("natural_gradient", "learning_rate"),
            ):
                if chosen.get(given) and replaced not in chosen:
                    hyperparams.pop(replaced, None)
            for name in ("critic_learning_rate", "target_kl"):
                if (text := str(hyperparams.get(name))).startswith("lin_"):
                    hyperparams[name] = SimpleLinearSchedule(float(text.removeprefix("lin_")))
        return super()._preprocess_hyperparams(hyperparams)

    def objective(self, trial: Any) -> float:
        if self.algo in ALGORITHMS:  # what is worth searching depends on the settings that stay fixed
            HYPERPARAMS_SAMPLER[self.algo] = partial(sample_hyperparams, self.algo, self._hyperparams)
        return super().objective(trial)


def register() -> None:
    """Call this before ``rl_zoo3.train.train()`` or ``rl_zoo3.enjoy.enjoy()`` in a script of your own."""
    ALGOS.update(ALGORITHMS)
    HYPERPARAMS_SAMPLER.update({name: partial(sample_hyperparams, name, {}) for name in ALGORITHMS})
    HYPERPARAMS_CONVERTER.update(dict.fromkeys(ALGORITHMS, convert_hyperparams))
    vars(import_module("rl_zoo3.train"))["ExperimentManager"] = Manager
    # A file's policy_kwargs is evaluated among this module's names.
    vars(import_module("rl_zoo3.exp_manager"))["ObservationNormalizer"] = ObservationNormalizer
