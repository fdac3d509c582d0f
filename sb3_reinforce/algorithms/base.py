"""What every algorithm shares: construction, ``learn`` and ``predict``."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Literal, Self, override

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback, Schedule
from stable_baselines3.common.utils import FloatSchedule, update_learning_rate
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

from sb3_reinforce.algorithms import arguments as check
from sb3_reinforce.algorithms.budget import with_progress_bar
from sb3_reinforce.algorithms.building import PLACEHOLDER_RATE, build_policy, size_of
from sb3_reinforce.algorithms.persistence import OUR_FILES, PersistentAlgorithm
from sb3_reinforce.algorithms.run import Progress, Run, check_ranks, start_alike
from sb3_reinforce.algorithms.settings import Facts, Settings, resolve
from sb3_reinforce.estimators.statistics import Statistics
from sb3_reinforce.estimators.weights import all_or_nothing
from sb3_reinforce.networks.learner import Learner, is_quicker_on_cpu
from sb3_reinforce.networks.prediction import Predictor, State
from sb3_reinforce.policies import catalogue
from sb3_reinforce.policies.methods import PolicyMethods
from sb3_reinforce.ranks import SEED_STRIDE, Ranks
from sb3_reinforce.rollouts.callback_locals import CallbackLocals
from sb3_reinforce.rollouts.interaction import Interaction, reset_mark
from sb3_reinforce.rollouts.wrapping import prepare_env
from sb3_reinforce.scaling.conversion import start_in_action_range
from sb3_reinforce.spaces.actions import is_continuous
from sb3_reinforce.spaces.masks import MASK_METHOD
from sb3_reinforce.spaces.observations import is_tabular
from sb3_reinforce.threads import quick_exchanges, restore_threads, thread_counts

DEFAULT_TIMESTEPS = 100_000
RATES = ("learning_rate", "critic_learning_rate", "reward_learning_rate")
#: The defaults that a model then shows as attributes, and saves.
FILLED_IN = ("auto_scale", "gamma", "gae_lambda", "normalize_advantage", *RATES)
BUDGETS = {
    "total_timesteps": check.Rule(lambda n: n == math.inf or check.NOT_NEGATIVE.holds(n), "a number of at least 0"),
    "total_episodes": check.Rule(
        lambda n: n is None or (check.is_number(n) and n >= 1 and n % 1 == 0), "a whole number of at least 1"
    ),
}


class PolicyGradientAlgorithm(PersistentAlgorithm):
    """
    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"``, ``"LinearPolicy"``, another name, or a class.
    :param env: A Gymnasium env or its id, an SB3 ``VecEnv``, a ``gymnasium.vector.VectorEnv`` or an EnvPool.
    :param learning_rate: The policy's, as a number or a schedule. By default it follows the network's width.
    :param critic_learning_rate: A number, a schedule, or ``"auto"`` for 0.1 / E[|grad v|^2].
    :param gamma: The discount factor.
    :param discount_gradient: Multiply step t's gradient by gamma^t, as Sutton and Barto do.
    :param auto_scale: Learn alike in any units of observation, action and reward. By default on, unless the optimizer is SGD.
    :param ent_coef: The coefficient of the entropy bonus.
    :param use_sde: Explore with SB3's state-dependent noise (gSDE).
    :param stats_window_size: The number of episodes behind the logged means.
    :param tensorboard_log: A folder for TensorBoard's logs.
    :param policy_kwargs: The policy's own arguments, such as ``net_arch`` and ``optimizer_class``.
    :param verbose: 1 prints the logs.
    :param seed: Seeds the weights, the actions and the env.
    :param device: ``"auto"`` takes a GPU if there is one, except for a small MLP, which is quicker on the CPU.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = catalogue.ALIASES
    _has_critic: ClassVar[bool] = False

    critic_learning_rate: float | Schedule | Literal["auto"] | None = None
    critic_optimizer: th.optim.Optimizer | None = None
    q_net: nn.Linear | None = None
    max_grad_norm: float | None  # type: ignore[assignment]
    learning_rate: float | Schedule | None  # type: ignore[assignment]
    bootstrap_truncated: bool | None = None
    gae_lambda = 1.0

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: Any,
        learning_rate: float | Schedule | None = None,
        *,
        n_steps: int | None = 1,
        gamma: float = 1.0,
        auto_scale: bool | None,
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
        self.auto_scale = arguments.pop("auto_scale")
        super().__init__(**arguments, gae_lambda=self.gae_lambda, vf_coef=0.0)
        self._run, self.running_statistics = Run(chooses_device=device == "auto"), Statistics()
        #: Whether the env must be reset before it is played again.
        self._needs_reset = False
        if _init_setup_model:
            self._setup_model()

    @override
    def _get_policy_from_name(self, policy_name: str) -> type[BasePolicy]:
        if policy_name in catalogue.CONTRIB_ALIASES:
            return catalogue.contrib_policy(policy_name)
        names = ", ".join([*self.policy_aliases, *catalogue.CONTRIB_ALIASES])
        check.refuse_if(policy_name not in self.policy_aliases, f"Policy {policy_name} unknown. Choose from {names}.")
        return self.policy_aliases[policy_name]

    @classmethod
    @override
    def _wrap_env(cls, env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:  # type: ignore[override]
        return super()._wrap_env(prepare_env(env), verbose, monitor_wrapper)

    # Setting up. load() overwrites the attributes and then calls _setup_model, so all checking happens there.

    def _check_arguments(self) -> None:
        check.refuse_values(check.own_values(self))
        box = is_continuous(self.action_space)
        check.refuse_if(self.use_sde and not box, "gSDE can only be used with continuous actions. Delete use_sde.")
        check.refuse_if(
            box and catalogue.is_maskable(self.policy_class), "Action masks need discrete actions. Use 'MlpPolicy' for a Box."
        )
        check.refuse_if(
            self.use_sde and catalogue.is_recurrent(self.policy_class),
            "gSDE is not available with an LSTM policy. Delete use_sde.",
        )

    @override
    def _setup_model(self) -> None:
        run = self._run
        if not self._lost():
            self._check_arguments()
        self.device = run.ranks.claim_device(self.device)
        self._seed_this_run()
        self.policy = policy = build_policy(self)
        run.policy_size = size_of(policy)
        self._fill_in_defaults()
        if self.auto_scale:
            start_in_action_range(policy, keep_sigma="log_std_init" in self.policy_kwargs)
        if run.chooses_device and self.device.type != "cpu" and is_quicker_on_cpu(policy):
            self.device = th.device("cpu")
        self.policy = policy.to(self.device)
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

    @property
    def _settings(self) -> Settings:
        """Resolved afresh, so that a callback may change an argument at any time."""
        kinds = is_continuous(self.action_space), is_tabular(self.observation_space)
        plain_sgd, run = isinstance(self.policy.optimizer, th.optim.SGD), self._run
        needs = self._can_bootstrap(), self._expects_whole_episodes()
        facts = Facts(self.algorithm, *kinds, self.n_envs, run.ranks.count, *needs, plain_sgd, *run.policy_size)
        return resolve(vars(self), facts)

    def _can_bootstrap(self) -> bool:
        return False

    def _expects_whole_episodes(self) -> bool:
        return True

    def _fill_in_defaults(self) -> None:
        settings = self._settings
        vars(self).update({name: getattr(settings, name) for name in FILLED_IN if vars(self).get(name, 0) is None})

    @override
    def _setup_lr_schedule(self) -> None:
        rate = self._run.scheduled_rate = self.learning_rate
        self.lr_schedule = FloatSchedule(rate if callable(rate) else float(rate or 0.0))

    def _rate_now(self, schedule: float | Schedule) -> float:
        rate = float(schedule(self._current_progress_remaining) if callable(schedule) else schedule)
        if not 0 <= rate < np.inf:
            raise ValueError(
                f"A learning-rate schedule gave {rate}. It must stay at 0 or above as progress falls from 1 to 0."
            )
        return rate

    def _set_learning_rates(self) -> None:
        if self.learning_rate is not self._run.scheduled_rate:  # a callback may set either it or lr_schedule
            self._setup_lr_schedule()
        update_learning_rate(self.policy.optimizer, self._rate_now(self.lr_schedule))
        if self.critic_optimizer is not None and not isinstance(self.critic_learning_rate, str):
            update_learning_rate(self.critic_optimizer, self._rate_now(self.critic_learning_rate or 0.0))

    @override
    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        spent = max(num_timesteps / total_timesteps if total_timesteps else 1.0, self._episode_num / self._run.total_episodes)
        # Whole episodes overshoot the budget, which would turn a linear schedule negative.
        self._current_progress_remaining = max(0.0, 1.0 - spent)

    def _has_budget_left(self) -> bool:
        return self.num_timesteps < self._total_timesteps and self._episode_num < self._run.total_episodes

    def _seed_this_run(self) -> None:
        """A model that is loaded to learn on must not replay the episodes that its seed gave before."""
        if self.seed is None or not self._n_updates:
            self.set_random_seed(self.seed)
        else:
            self.set_random_seed(int(np.random.default_rng([self.seed, self._n_updates]).integers(2**30)))

    @override
    def set_random_seed(self, seed: int | None = None) -> None:
        seed = Ranks().own_seed(seed)
        super().set_random_seed(seed)
        # The env's generator has this very seed, and ours must not repeat its numbers.
        self._run.rng = np.random.default_rng([np.random.randint(2**31) if seed is None else seed, SEED_STRIDE])

    # Learning

    @property
    def _learner(self) -> Learner:
        if self._run.learner is None or not self._run.learner.is_current(self.policy, self.critic_optimizer):
            self._run.learner = self._make_learner()
        return self._run.learner

    def _make_learner(self) -> Learner:
        return Learner(self.policy, self.critic_optimizer, self.q_net, per_step=True, scaled=bool(self.auto_scale))

    def _start_rollout(self, env: VecEnv, callback: BaseCallback, sde_sample_freq: int) -> Interaction:
        before = self.env
        callback.on_rollout_start()
        env = env if self.env is before else self._required_env()  # the callback called set_env
        if self._last_obs is None or (self._run.last_reset is not None and self._run.last_reset is not reset_mark(env)):
            self._needs_reset = True
        learner = self._learner
        methods = learner.methods
        masked = self._run.use_masking and methods.takes_masks and (methods.maskable or env.has_attr(MASK_METHOD))
        check.refuse_if(
            masked and methods.recurrent and catalogue.overrides(methods.policy, ("forward", "evaluate_actions")),
            "An LSTM policy is masked through get_distribution(), which would skip its own forward() and "
            "evaluate_actions(). Override get_distribution() instead, or pass use_masking=False.",
        )
        return Interaction(self, env, callback, learner, self._run.rng, masked, sde_sample_freq)

    @contextmanager
    def _one_update(self) -> Iterator[None]:
        """What surrounds ``train``. ``learn`` enters it too, so that it also surrounds a subclass's own."""
        if self._run.is_updating:
            yield
            return
        self._run.is_updating, self._run.report = True, {}
        try:
            with self._all_or_nothing():
                self._before_update()
                yield
                self._after_update()
        finally:
            self._run.is_updating = False
        self._log_update()

    def _before_update(self) -> None:
        self._set_learning_rates()

    def _after_update(self) -> None:
        """Let the running statistics see what was learned from."""
        raise NotImplementedError

    @contextmanager
    def _all_or_nothing(self, keep: bool = True) -> Iterator[None]:
        """An error or Ctrl-C inside leaves weights, optimizers and statistics as they were; so does ``keep=False``."""
        learner = self._learner
        # A bad gradient gets an error of its own.
        with (
            learner.threads(),
            np.errstate(over="ignore", invalid="ignore"),
            all_or_nothing([learner, Progress(self)], keep),
        ):
            yield

    def _say_once(self, topic: str, message: str) -> None:
        if topic not in self._run.said and not self._run.ranks.index:
            self._run.said.add(topic)
            warnings.warn(message, skip_file_prefixes=(*OUR_FILES, contextlib.__file__.removesuffix(".py")))

    def _required_env(self) -> VecEnv:
        if self.env is None:
            raise ValueError("This model has no env. Pass env= to load(), or call set_env().")
        return self.env

    def _env_to_learn_in(self) -> VecEnv:
        check.refuse_if(lost := self._lost(), f"This model cannot learn yet. {lost}")
        return self._required_env()

    @override
    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        env = self._env_to_learn_in()
        check.refuse_if(
            self._run.use_masking
            and catalogue.is_maskable(type(catalogue.uncompiled(self.policy)))
            and not env.has_attr(MASK_METHOD),
            f"A maskable policy needs an env with an {MASK_METHOD}() method. Add one, or wrap the env in ActionMasker.",
        )
        run = self._run
        run.learner = None
        if Ranks().count != run.ranks.count:  # the process group was joined or left after the model was built
            run.ranks = Ranks()
            self._seed_this_run()
        self._check_arguments()
        self._fill_in_defaults()
        check_ranks(self, run.ranks)
        previous = self._last_obs
        _, callback = super()._setup_learn(*args, **kwargs)
        if self._last_obs is not previous:
            run.last_reset = reset_mark(env)
            self._on_env_reset()
        start_alike(self, run.ranks)
        self.logger.info(f"Settings: {self._settings}")
        return self._total_timesteps, callback

    def _on_env_reset(self) -> None:
        self._needs_reset = False

    @override
    def learn(
        self,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        use_masking: bool | None = None,
        total_episodes: int | None = None,
    ) -> Self:
        """Train until a budget is spent. The other arguments are SB3's, and ``use_masking`` is MaskablePPO's.

        :param total_timesteps: At least this many steps; 100,000 unless ``total_episodes`` is given.
        :param total_episodes: This many whole episodes, rounded up to a multiple of the envs or of a group.
        """
        if total_timesteps is None:
            total_timesteps = DEFAULT_TIMESTEPS if total_episodes is None else math.inf  # type: ignore[assignment]
        budget: Any = total_timesteps
        check.refuse_values({"total_timesteps": budget, "total_episodes": total_episodes}, BUDGETS)
        check.refuse_if(
            use_masking and not PolicyMethods(self.policy).takes_masks,
            "This policy would ignore the masks. Use 'MaskableMlpPolicy', 'MaskableCnnPolicy' or 'MaskableMultiInputPolicy'.",
        )
        self._run.use_masking = use_masking is None or use_masking
        tb_log_name = type(self).__name__ if tb_log_name is None else tb_log_name
        self._run.total_episodes = total_episodes or math.inf  # the settings depend on whether there is such a budget
        try:
            total_timesteps, callback = self._setup_learn(budget, callback, reset_num_timesteps, tb_log_name)
        finally:
            self._run.total_episodes = math.inf
        if total_episodes:
            multiple = self._episode_multiple()
            self._run.total_episodes = self._episode_num + multiple * math.ceil(total_episodes / multiple)
        if progress_bar and not self._run.ranks.index:
            callback = with_progress_bar(callback)
        self._update_current_progress_remaining(self.num_timesteps, total_timesteps)
        iteration, rollout_buffer = 0, getattr(self, "rollout_buffer", None)
        shared = CallbackLocals(locals(), n_rollout_steps=self.n_steps, env=self.env)
        self._run.is_learning, threads = True, thread_counts()
        try:
            callback.on_training_start(shared, globals())
            with quick_exchanges(self._run.ranks.count):
                while self._has_budget_left():
                    # Read before the batch, so that the last update of a schedule that falls to 0 still counts.
                    self._update_current_progress_remaining(self.num_timesteps, total_timesteps)
                    shared["env"] = env = self._required_env()
                    if not self.collect_rollouts(env, callback, rollout_buffer, self.n_steps):  # type: ignore[arg-type]
                        break
                    shared["iteration"] = iteration = iteration + 1
                    with self._one_update():
                        self.train()
                    if log_interval and (iteration % log_interval == 0 or not self._has_budget_left()):
                        self._dump_update(iteration)
            self._update_current_progress_remaining(self.num_timesteps, total_timesteps)
            callback.on_training_end()
        except KeyboardInterrupt:  # it may have come while the threads were being limited or given back
            restore_threads(threads)
            raise
        finally:
            self._run.is_learning, self._run.total_episodes = False, math.inf
        return self

    def _episode_multiple(self) -> int:
        return self.n_envs * self._run.ranks.count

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
            self._run.report["std"] = log_std.detach().exp().mean().item()
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name, value in self._run.report.items():
            self.logger.record(f"train/{name}", value)

    @override
    def predict(
        self,
        observation: Any,
        state: State = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, State]:
        """As in SB3. ``action_masks`` is MaskablePPO's, and also works with an LSTM policy."""
        if self._run.predictor is None or not self._run.predictor.layout.describes(self.policy):
            self._run.predictor = Predictor(self.policy)
        return self._run.predictor(observation, state, episode_start, deterministic, action_masks)
