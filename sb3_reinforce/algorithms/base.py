"""What every algorithm shares: construction, ``learn``, ``predict``, ``save`` and ``load``."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy, deepcopy
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback, Schedule
from stable_baselines3.common.utils import FloatSchedule, update_learning_rate
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

from sb3_reinforce.algorithms import arguments as check
from sb3_reinforce.algorithms.building import PLACEHOLDER_RATE, build_policy, is_quicker_on_cpu, rate_for_width
from sb3_reinforce.algorithms.learner import Learner
from sb3_reinforce.algorithms.pickling import with_public_names
from sb3_reinforce.algorithms.saving import FORMAT_VERSION, check_zip, write_safely
from sb3_reinforce.estimators.normalization import Statistics
from sb3_reinforce.policies import catalogue
from sb3_reinforce.policies.methods import PolicyMethods
from sb3_reinforce.ranks import Ranks
from sb3_reinforce.rollouts.callback_locals import CallbackLocals
from sb3_reinforce.rollouts.interaction import Interaction
from sb3_reinforce.rollouts.masks import MASK_METHOD
from sb3_reinforce.rollouts.prediction import Predictor, State
from sb3_reinforce.rollouts.wrapping import prepare_env

Self = TypeVar("Self", bound="PolicyGradientAlgorithm")

# Ranks' seeds lie this far apart, since a VecEnv gives its envs consecutive ones.
RANK_SEED_STRIDE = 1_000_003


class PolicyGradientAlgorithm(OnPolicyAlgorithm):
    """The public classes describe the arguments."""

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = catalogue.ALIASES
    #: The public class's name, which a saved model records.
    algorithm: ClassVar[str]
    #: Whether the task may be one endless episode.
    _endless: ClassVar[bool] = False
    _has_critic: ClassVar[bool] = False

    critic_learning_rate: float | Schedule | str | None = None
    critic_optimizer: th.optim.Optimizer | None = None
    q_net: nn.Linear | None = None
    max_grad_norm: float | None  # type: ignore[assignment]
    learning_rate: float | Schedule | None  # type: ignore[assignment]
    _cached_learner: Learner | None = None
    _predictor: Predictor | None = None
    _use_masking = True
    _silent_rank = False
    _updating = False

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: Any,
        learning_rate: float | Schedule | None = None,
        *,
        n_steps: int | None = 1,
        gamma: float = 1.0,
        ent_coef: float,
        max_grad_norm: float | None,
        use_sde: bool,
        sde_sample_freq: int,
        rollout_buffer_class: Any = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        stats_window_size: int,
        tensorboard_log: str | None,
        policy_kwargs: dict[str, Any] | None,
        verbose: int,
        seed: int | None,
        device: th.device | str,
        _init_setup_model: bool,
    ) -> None:
        check.refuse_if(env is None and _init_setup_model, "env is None. Pass an env or its id; only load() can do without.")
        policy_kwargs = dict(policy_kwargs or {})  # SB3 would keep the caller's
        arguments: Any = check.taken_by(PolicyGradientAlgorithm, locals()) | {"_init_setup_model": False}
        super().__init__(**arguments, gae_lambda=1.0, vf_coef=0.0)
        self._device_is_ours_to_choose = device == "auto"
        self.running_statistics: Statistics = {}
        #: The figures that the current update will log.
        self._report: dict[str, float] = {}
        #: Whether the env must be reset before it is played again.
        self._needs_reset = False
        if _init_setup_model:
            self._setup_model()

    def _get_policy_from_name(self, policy_name: str) -> type[BasePolicy]:
        if policy_name in catalogue.CONTRIB_ALIASES:
            return catalogue.contrib_policy(policy_name)
        names = ", ".join([*self.policy_aliases, *catalogue.CONTRIB_ALIASES])
        check.refuse_if(policy_name not in self.policy_aliases, f"Policy {policy_name} unknown. Choose from {names}.")
        return self.policy_aliases[policy_name]

    @classmethod
    def _wrap_env(cls, env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:  # type: ignore[override]
        return super()._wrap_env(prepare_env(env, cls._endless), verbose, monitor_wrapper)

    # Setting up. load() overwrites the attributes and then calls _setup_model, so all checking happens there.

    def _check_arguments(self) -> None:
        check.require_rate(self, "learning_rate")
        check.require_rate(self, "critic_learning_rate", "auto")
        check.require(self, "ent_coef", check.is_number(self.ent_coef) and self.ent_coef >= 0, "a number of at least 0")
        check.require_positive(self, "max_grad_norm", optional=True)
        check.require_flag(self, "use_sde")
        check.require_count(self, "_stats_window_size")
        check.require(self, "sde_sample_freq", check.is_number(self.sde_sample_freq), "a number of steps, or -1")
        box = isinstance(self.action_space, spaces.Box)
        check.refuse_if(self.use_sde and not box, "gSDE can only be used with continuous actions. Delete use_sde.")
        check.refuse_if(
            box and catalogue.is_maskable(self.policy_class), "Action masks need discrete actions. Use 'MlpPolicy' for a Box."
        )
        check.refuse_if(
            self.use_sde and catalogue.is_recurrent(self.policy_class),
            "gSDE is not available with an LSTM policy. Delete use_sde.",
        )

    def _setup_model(self) -> None:
        self._ranks = Ranks()
        self._check_arguments()
        self.set_random_seed(self.seed)
        policy = build_policy(self)
        if self._device_is_ours_to_choose and self.device.type != "cpu" and is_quicker_on_cpu(policy):
            self.device = th.device("cpu")
        self.policy = policy.to(self.device)
        self._fill_in_learning_rates()
        self._setup_lr_schedule()
        if self._has_critic:
            # Like the policy's optimizer it lists every weight, and moves those that are given a gradient.
            optimizer_class: Any = self.policy.optimizer_class
            self.critic_optimizer = optimizer_class(
                self._critic_parameters(), lr=PLACEHOLDER_RATE, **self.policy.optimizer_kwargs
            )
        self._set_learning_rates()

    def _critic_parameters(self) -> list[nn.Parameter]:
        return list(self.policy.parameters())

    def _default_learning_rates(self) -> tuple[float | None, float]:
        """The actor's and the critic's, for 64 hidden units."""
        raise NotImplementedError

    def _fill_in_learning_rates(self) -> None:
        actor, critic = self._default_learning_rates()
        if self.learning_rate is None and actor is not None:
            self.learning_rate = rate_for_width(actor, self.policy)
        if self.critic_learning_rate is None and self._has_critic:
            self.critic_learning_rate = rate_for_width(critic, self.policy)

    def _setup_lr_schedule(self) -> None:
        rate = self.learning_rate
        self.lr_schedule = FloatSchedule(rate if callable(rate) else float(rate or 0.0))

    def _rate_now(self, schedule: float | Schedule) -> float:
        rate = float(schedule(self._current_progress_remaining) if callable(schedule) else schedule)
        if not 0 <= rate < np.inf:
            raise ValueError(
                f"A learning-rate schedule gave {rate}. It must stay at 0 or above as progress falls from 1 to 0."
            )
        return rate

    def _set_learning_rates(self) -> None:
        update_learning_rate(self.policy.optimizer, self._rate_now(self.lr_schedule))
        if self.critic_optimizer is not None and not isinstance(self.critic_learning_rate, str):
            update_learning_rate(self.critic_optimizer, self._rate_now(self.critic_learning_rate or 0.0))

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # Whole episodes overshoot the budget, which would turn a linear schedule negative.
        self._current_progress_remaining = max(0.0, 1.0 - num_timesteps / total_timesteps) if total_timesteps else 0.0

    def set_random_seed(self, seed: int | None = None) -> None:
        ranks = Ranks()
        if ranks.count > 1:  # the ranks must differ even if the script gave them one global seed
            seed = (int(np.random.randint(2**31) if seed is None else seed) + RANK_SEED_STRIDE * ranks.index) % 2**31
        super().set_random_seed(seed)
        # The env's generator has this very seed, and ours must not repeat its numbers.
        self._rng = np.random.default_rng([np.random.randint(2**31) if seed is None else seed, RANK_SEED_STRIDE])

    # Learning

    @property
    def _learner(self) -> Learner:
        if self._cached_learner is None or not self._cached_learner.is_current(self.policy, self.critic_optimizer):
            self._cached_learner = self._make_learner()
        return self._cached_learner

    def _make_learner(self) -> Learner:
        return Learner(self.policy, self.critic_optimizer, self.q_net, per_step=True)

    def _interaction(self, env: VecEnv, callback: BaseCallback, sde_sample_freq: int) -> Interaction:
        methods = self._learner.methods
        masked = self._use_masking and methods.takes_masks and (methods.maskable or env.has_attr(MASK_METHOD))
        check.refuse_if(
            masked and methods.recurrent and catalogue.overrides(methods.policy, ("forward", "evaluate_actions")),
            "An LSTM policy is masked through get_distribution(), which would skip its own forward() and "
            "evaluate_actions(). Override get_distribution() instead, or pass use_masking=False.",
        )
        return Interaction(self, env, callback, methods, self._learner.quick_actor, self._rng, masked, sde_sample_freq)

    @contextmanager
    def _one_update(self) -> Iterator[None]:
        """What surrounds ``train``. ``learn`` enters it too, so that it also surrounds a subclass's own."""
        if self._updating:
            yield
            return
        self._updating, self._report = True, {}
        try:
            with self._all_or_nothing():
                self._before_update()
                yield
                self._after_update()
        finally:
            self._updating = False
        self._log_update()

    def _before_update(self) -> None:
        self._set_learning_rates()

    def _after_update(self) -> None:
        """Let the running statistics see what was learned from."""
        raise NotImplementedError

    @contextmanager
    def _all_or_nothing(self, keep: bool = True) -> Iterator[None]:
        """An error or Ctrl-C inside leaves weights, optimizers and statistics as they were; so does ``keep=False``."""
        restore, statistics, finished = self._learner.snapshot(), dict(self.running_statistics), False
        try:
            with np.errstate(over="ignore", invalid="ignore"):  # a bad gradient gets an error of its own
                yield
            finished = True
        finally:
            if not (finished and keep):
                restore()
                self.running_statistics = statistics

    def _required_env(self) -> VecEnv:
        if self.env is None:
            raise ValueError("This model has no env. Pass env= to load(), or call set_env().")
        return self.env

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        env = self._required_env()
        check.refuse_if(
            self._use_masking
            and catalogue.is_maskable(type(catalogue.uncompiled(self.policy)))
            and not env.has_attr(MASK_METHOD),
            f"A maskable policy needs an env with an {MASK_METHOD}() method. Add one, or wrap the env in ActionMasker.",
        )
        self._cached_learner = None
        if Ranks().count != self._ranks.count:  # the process group was joined or left after the model was built
            self._ranks = Ranks()
            self.set_random_seed(self.seed)
        if self._ranks.index:
            self.set_logger(Logger(None, []))
        previous = self._last_obs
        result = super()._setup_learn(*args, **kwargs)
        if self._last_obs is not previous:
            self._on_env_reset()
        return result

    def _on_env_reset(self) -> None:
        self._needs_reset = False

    def learn(
        self: Self,
        total_timesteps: int = 100_000,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        use_masking: bool | None = None,
    ) -> Self:
        """Train for at least ``total_timesteps`` steps. The arguments are SB3's, and ``use_masking`` is MaskablePPO's."""
        valid = (check.is_number(total_timesteps) or total_timesteps == np.inf) and total_timesteps >= 0
        check.refuse_if(not valid, f"total_timesteps must be a number of at least 0, not {total_timesteps!r}.")
        check.refuse_if(
            use_masking and not PolicyMethods(self.policy).takes_masks,
            "This policy would ignore the masks. Use 'MaskableMlpPolicy' or one of its kin.",
        )
        self._use_masking = use_masking is None or use_masking
        tb_log_name = type(self).__name__ if tb_log_name is None else tb_log_name
        progress_bar = progress_bar and not Ranks().index
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        iteration, env, rollout_buffer = 0, self._required_env(), getattr(self, "rollout_buffer", None)
        shared = CallbackLocals(locals(), n_rollout_steps=self.n_steps)
        self._silent_rank = bool(self._ranks.index)
        try:
            callback.on_training_start(shared, globals())
            while self.num_timesteps < total_timesteps:
                if not self.collect_rollouts(env, callback, rollout_buffer, self.n_steps):  # type: ignore[arg-type]
                    break
                shared["iteration"] = iteration = iteration + 1
                self._update_current_progress_remaining(self.num_timesteps, total_timesteps)
                with self._one_update():
                    self.train()
                if log_interval and (iteration % log_interval == 0 or self.num_timesteps >= total_timesteps):
                    self._dump_update(iteration)
            callback.on_training_end()
        finally:
            self._silent_rank = False
        return self

    def _dump_update(self, iteration: int) -> None:
        # SB3 dumps before train(), and so never writes the last update. Its callbacks can read train/ values between
        # updates, so they are put back.
        kept = {key: value for key, value in self.logger.name_to_value.items() if key.startswith("train/")}
        excluded = self.logger.name_to_excluded.copy()
        self.dump_logs(iteration)
        self.logger.name_to_value.update(kept)
        self.logger.name_to_excluded.update({key: excluded[key] for key in kept})

    def _log_update(self) -> None:
        if isinstance(log_std := getattr(self.policy, "log_std", None), th.Tensor):
            self._report["std"] = log_std.detach().exp().mean().item()
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name, value in self._report.items():
            self.logger.record(f"train/{name}", value)

    def predict(
        self,
        observation: Any,
        state: State = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, State]:
        """As in SB3. ``action_masks`` is MaskablePPO's, and also works with an LSTM policy."""
        if self._predictor is None or not self._predictor.layout.describes(self.policy):
            self._predictor = Predictor(self.policy)
        return self._predictor(observation, state, episode_start, deterministic, action_masks)

    # Saving and loading

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cached_learner": None, "_predictor": None}

    def _excluded_save_params(self) -> list[str]:
        caches = ["_cached_learner", "_predictor", "_ranks", "_rng", "_silent_rank", "_use_masking", "lr_schedule"]
        caches += ["_device_is_ours_to_choose", "_baseline", "_report", "_updating"]
        return super()._excluded_save_params() + caches

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        extra = [name for name in ("critic_optimizer", "q_net") if getattr(self, name) is not None]
        return ["policy", "policy.optimizer", *extra], []

    def save(self, path: Any, exclude: Any = None, include: Any = None) -> None:
        """As in SB3, but a failure leaves any earlier file whole. During a data-parallel ``learn``, only rank 0 writes."""
        if self._silent_rank:
            return
        # A twin carries what only the zip needs, and leaves this model as it is.
        twin, content = copy(self), io.BytesIO()
        about = {
            "algorithm": self.algorithm,
            "format_version": FORMAT_VERSION,
            "state_dicts": self._get_torch_save_params()[0],
        }
        left_out = {*(exclude or ()), *self._excluded_save_params(), *about["state_dicts"]} - {*(include or ())}  # type: ignore[misc]
        vars(twin).update(
            {name: with_public_names(value) for name, value in vars(self).items() if name not in left_out}, **about
        )
        OnPolicyAlgorithm.save(twin, content, exclude, include)
        write_safely(path, content)

    @classmethod
    def load(  # type: ignore[override]
        cls: type[Self],
        path: Any,
        env: Any = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """As in SB3. ``kwargs`` replace saved arguments, and are checked as the constructor's are."""
        check.refuse_arguments(cls, [name for name in kwargs if name not in check.accepted_arguments(cls)])
        check_zip(path, cls.algorithm)
        if "stats_window_size" in kwargs:
            kwargs["_stats_window_size"] = kwargs.pop("stats_window_size")
        env = maybe_make_env(env, 0)
        return super().load(path, env, device, custom_objects, print_system_info, force_reset, **kwargs)

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto") -> None:
        """As in SB3, but parameters that do not fit leave the model as it was."""
        before: Any = deepcopy(self.get_parameters())
        try:
            super().set_parameters(load_path_or_dict, exact_match, device)
        except Exception:
            super().set_parameters(before, True, device)
            raise
