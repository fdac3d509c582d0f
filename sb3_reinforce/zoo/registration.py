"""Adding our algorithms to RL Zoo's tables."""

from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, override

import yaml
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from rl_zoo3.utils import ALGOS, SimpleLinearSchedule

from sb3_reinforce import REINFORCE, ActorCritic, BaselineREINFORCE, ObservationNormalizer
from sb3_reinforce.envs import TIME_LIMIT
from sb3_reinforce.zoo.search import convert_hyperparams, sample_hyperparams

ALGORITHMS: dict[str, Any] = {"reinforce": REINFORCE, "baseline_reinforce": BaselineREINFORCE, "actor_critic": ActorCritic}
HYPERPARAMS = Path(__file__).parent / "hyperparams"


def _from_text(value: Any) -> Any:
    """YAML reads 1e-3 as text, and people quote numbers and flags."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        number = float(value)
        return int(number) if number.is_integer() else number
    return {"true": True, "false": False}.get(value.strip().lower(), value)


def _readable_by_zoo(config: str, folder: Path) -> str:
    """RL Zoo knows YAML by a lower-case ending, and reads it in the locale's encoding. Any other gets a plain copy."""
    path = Path(config)
    if path.suffix.lower() in (".yml", ".yaml") and not (path.read_bytes().isascii() and path.suffix.islower()):
        (copy := folder / f"{path.stem}.yml").write_text(yaml.safe_dump(yaml.safe_load(path.read_bytes()), sort_keys=False))
        return str(copy)
    if path.is_file() and path.suffix not in (".yml", ".yaml", ".py"):
        raise ValueError(f"RL Zoo reads only files that end in .yml, .yaml or .py. Rename {config}.")
    return config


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

    @override
    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        hyperparams, saved = self._read_file()
        if self.algo in ALGORITHMS:
            hyperparams = self._checked({name: _from_text(value) for name, value in hyperparams.items()})
            # RL Zoo would evaluate without the file's env_kwargs.
            self.eval_env_kwargs = self.eval_env_kwargs or hyperparams.get("env_kwargs") or {}
        if self.env_name.gym_id == "ShortCorridorContinuing-v0":  # an evaluation waits for episodes to end
            limit = {"max_episode_steps": TIME_LIMIT}
            hyperparams["env_kwargs"] = limit | (hyperparams.get("env_kwargs") or self.env_kwargs)
            self.eval_env_kwargs = limit | self.eval_env_kwargs
        saved.update(hyperparams)  # which enjoy reads
        return hyperparams, saved

    def _read_file(self) -> tuple[dict[str, Any], dict[str, Any]]:
        config = self.config
        try:
            with TemporaryDirectory() as folder:
                self.config = _readable_by_zoo(config, Path(folder))
                try:
                    return super().read_hyperparameters()
                finally:
                    self.config = config
        except AttributeError as error:
            raise ValueError(f"{self.config} holds no settings. It must map env ids to their hyperparameters.") from error
        except KeyError as error:
            if error.args != ("atari",):
                raise
            raise ValueError(f"{self.config} needs an entry named atari or {self.env_name.gym_id}. Add one.") from None
        except yaml.YAMLError as error:
            raise ValueError(
                f"{self.config} is not valid YAML in UTF-8. Correct it, or save it again as UTF-8: {error}"
            ) from None

    def _checked(self, hyperparams: dict[str, Any]) -> dict[str, Any]:
        if not hyperparams.get("policy"):
            raise ValueError(f"{self.config} names no policy for {self.env_name.gym_id}. Add a line such as policy: MlpPolicy")
        if self.n_timesteps > 0:  # from the command line
            hyperparams.setdefault("n_timesteps", self.n_timesteps)
        for name in ("n_timesteps", *(name for name in ("n_envs", "frame_stack") if name in hyperparams)):
            value = hyperparams.get(name)
            if not isinstance(value, int | float) or value < 1 or value % 1:
                raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}. Set it in {self.config}.")
            hyperparams[name] = int(value)
        return hyperparams

    @override
    def _preprocess_hyperparams(self, hyperparams: dict[str, Any]) -> Any:
        if self.algo in ALGORITHMS:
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

    @override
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
