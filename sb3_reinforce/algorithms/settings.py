"""Every default, from the arguments and from facts that are known before the first step."""

import math
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple, override

from stable_baselines3.common.type_aliases import Schedule

#: The actor's and the critic's rates, for Adam and 64 hidden units, and the most by which a larger batch raises each.
BATCH_RATES = (5e-3, 4), (3e-3, 2)
#: The policy follows q and nothing else, so q must keep ahead of it.
ALL_ACTIONS_RATES = (1.25e-3, 4), (9e-3, 2)
#: A stepwise update takes hundreds of optimizer steps on each batch.
STEPWISE_RATES = (1e-4, 1), (1e-3, 1)
NATURAL_RATES = (0.0, 1), (3e-3, 1)
#: More envs make the critic's step surer, but the actor must not outrun it.
ONLINE_RATES = (1.5e-4, 1), (1e-3, 4)
#: Beyond this many, Adam's steps all point one way for as long as the envs are in one phase, so the actor's rate falls.
MANY_ENVS = 100
#: Adam moves every weight by about the rate, so wider layers get less. With none hidden, each weight has further to go.
REFERENCE_WIDTH, LINEAR_FACTOR = 64, 10
#: The envs share a batch of this many steps. No rank plays less, or exchanges would take most of its time.
BATCH_STEPS = 512
#: However many envs share a batch of fixed length, each makes this many steps, or the returns would be all critic.
SHORTEST_PIECE = 16
MAX_KL, MAX_KL_GROWTH = 0.002, 16
#: Only an outlier is clipped online. Adam would remember its square for ten thousand steps, and hardly move.
ONLINE_MAX_GRAD_NORM = 1000.0
#: Above this, as with a CNN, a whole pass of the critic would cost more than all the rest of the run.
LARGE_CRITIC_WEIGHTS = 1_000_000
#: Long natural steps find a good policy and short ones refine it. After this many, the strong setting's KL has halved.
KL_HALVING_UPDATES = 100
#: Until about so many updates, it holds sigma up with an entropy bonus of this size.
EXPLORING_UPDATES, SIGMA_BONUS = 150, 0.025
NO_ARGUMENTS = ("local_floor", "critic_minibatch_size", "default_kl", "adapts_steps", "fisher_rows", "is_strong")


class Natural(NamedTuple):
    """The defaults that go with ``natural_gradient=True``."""

    batch_steps: int
    gae_lambda: float
    target_kl: float
    cg_damping: float


WITHOUT_CRITIC = Natural(2048, 1.0, 0.01, 0.1)
FOR_BOXES = Natural(1024, 0.95, 0.04, 0.2)
#: A soft-max that is driven to certainty in states that it rarely meets never explores them again.
FOR_CHOICES = Natural(1024, 0.97, 0.015, 2.0)
#: The first layer is a table whose entries are seen rarely, and damping would hold them still.
FOR_TABLES = Natural(2048, 0.97, 0.015, 0.03)


class Facts(NamedTuple):
    algorithm: str
    continuous_actions: bool
    tabular_observations: bool
    n_envs: int
    n_ranks: int
    #: Whether the baseline is a critic of the reward to go that stays fixed over a batch.
    can_bootstrap: bool
    #: Whether an argument or a subclass may rely on them.
    expects_whole_episodes: bool
    #: Plain SGD is how the book's own updates are asked for.
    plain_sgd: bool
    #: That of the widest hidden layer; 0 if there is none.
    width: int
    n_weights: int


@dataclass(frozen=True)
class Settings:
    """Most are named for the arguments that they complete. Those that do not apply to a class are None."""

    auto_scale: bool
    gamma: float
    learning_rate: float | Schedule | None
    critic_learning_rate: float | Schedule | Literal["auto"] | None
    n_steps: int
    reward_learning_rate: float | Schedule | None = None
    gae_lambda: float | None = None
    whole_episodes: bool | None = None
    normalize_advantage: bool | str | None = None
    #: See ``LocalNormalizer``.
    local_floor: float | None = None
    n_critic_epochs: float | None = None
    critic_minibatch_size: int | None = None
    max_kl: float | None = None
    #: Whether ``max_kl`` and ``target_kl`` are ours, and so may follow the batch and the number of updates.
    default_kl: bool = False
    #: Whether a large gradient is spread over later steps, and sigma may be narrowed by more than that KL.
    adapts_steps: bool = False
    #: Whether the step is the strong setting's own. See ``docs/baseline_reinforce.md``.
    is_strong: bool = False
    target_kl: float | Schedule | None = None
    fisher_rows: int = 4096
    cg_max_steps: int | None = None
    cg_damping: float | None = None

    @override
    def __str__(self) -> str:
        """Those that are arguments."""
        values = {one.name: getattr(self, one.name) for one in fields(self) if one.name not in NO_ARGUMENTS}
        return ", ".join(f"{name}={value}" for name, value in values.items() if value is not None)


def resolve(arguments: dict[str, Any], facts: Facts) -> Settings:
    """:param arguments: The model's, by name. Those that are None or missing get their defaults."""

    def given(name: str, default: Any) -> Any:
        return default if arguments.get(name) is None else arguments[name]

    online, natural = "ActorCritic" in facts.algorithm, given("natural_gradient", False)
    strong = natural and facts.algorithm == "BaselineREINFORCE"
    tuned = _strong_defaults(facts) if strong else WITHOUT_CRITIC
    actor_rate, critic_rate = _rates(facts, online, natural, given("stepwise", False))
    if online:
        actor_rate /= max(facts.n_envs / MANY_ENVS, 1) ** 0.5
    shared = {
        "auto_scale": given("auto_scale", not facts.plain_sgd),
        "gamma": given("gamma", 0.995 if strong else 0.99),
        "learning_rate": given("learning_rate", actor_rate or None),
        "critic_learning_rate": given("critic_learning_rate", None if facts.algorithm == "REINFORCE" else critic_rate),
    }
    if online:
        # Rbar must keep up with all the envs' steps, or its error would drive the critic.
        rate = given("reward_learning_rate", min(1e-3 * facts.n_envs, 0.3)) if "Average" in facts.algorithm else None
        return Settings(**shared, n_steps=arguments["n_steps"], reward_learning_rate=rate)

    batch_steps = max((tuned.batch_steps if natural else BATCH_STEPS) / facts.n_ranks, BATCH_STEPS)
    gae_lambda = given("gae_lambda", tuned.gae_lambda if facts.can_bootstrap else 1.0)
    whole_episodes = bool(given("whole_episodes", gae_lambda == 1 or facts.expects_whole_episodes))
    n_steps = given("_n_steps", max(math.ceil(batch_steps / facts.n_envs), 1 if whole_episodes else SHORTEST_PIECE))
    normalize = given("normalize_advantage", "local" if natural and gae_lambda < 1 else True)
    shared |= {
        "n_steps": n_steps,
        "gae_lambda": gae_lambda,
        "whole_episodes": whole_episodes,
        "normalize_advantage": normalize,
        # A walker must also learn from its stumbles, which a low floor all but ignores.
        "local_floor": (0.15 if facts.continuous_actions else 0.03) if normalize == "local" else None,
    }
    if facts.algorithm != "REINFORCE":
        epochs = _critic_epochs(facts, natural or gae_lambda < 1, normalize)
        if not whole_episodes:  # a batch that many envs have swollen needs no more steps of the critic
            epochs = max(min(epochs, round(epochs * batch_steps / (SHORTEST_PIECE * facts.n_envs))), min(epochs, 2))
        shared["n_critic_epochs"] = given("n_critic_epochs", epochs)
        size = 128 if natural else min(round(192 * facts.n_envs**0.5), 1024)  # more envs make a larger batch
        shared["critic_minibatch_size"] = size if normalize else None
    if natural:
        default_kl = arguments["target_kl"] is None
        return Settings(
            **shared,
            default_kl=default_kl,
            adapts_steps=default_kl and shared["auto_scale"],
            is_strong=default_kl and strong,
            target_kl=given("target_kl", tuned.target_kl),
            fisher_rows=Settings.fisher_rows if whole_episodes else tuned.batch_steps,
            cg_max_steps=given("cg_max_steps", 10),
            cg_damping=given("cg_damping", tuned.cg_damping),
        )
    if arguments["max_kl"] != "auto":
        return Settings(**shared, max_kl=arguments["max_kl"])
    max_kl = None if arguments["max_grad_norm"] is None else MAX_KL * min(_growth(facts), MAX_KL_GROWTH)
    adapts_steps = bool(max_kl and shared["auto_scale"]) and not arguments["stepwise"]
    return Settings(**shared, max_kl=max_kl, default_kl=True, adapts_steps=adapts_steps)


def _growth(facts: Facts) -> float:
    """A less noisy gradient bears a longer step. Each env plays at least one episode, and each rank a whole batch."""
    return facts.n_envs**0.5 * facts.n_ranks


def _rates(facts: Facts, online: bool, natural: bool, stepwise: bool) -> list[float]:
    choices = [
        (online, ONLINE_RATES),
        (natural, NATURAL_RATES),
        (stepwise, STEPWISE_RATES),
        (facts.algorithm == "AllActionsPolicyGradient", ALL_ACTIONS_RATES),
    ]
    rates = next((rates for applies, rates in choices if applies), BATCH_RATES)
    for_width = REFERENCE_WIDTH / max(facts.width, REFERENCE_WIDTH) if facts.width else LINEAR_FACTOR
    return [rate * min(_growth(facts), most) * for_width for rate, most in rates]


def _critic_epochs(facts: Facts, returns_lean_on_it: bool, normalize: bool | str) -> float:
    if facts.algorithm == "AllActionsPolicyGradient":
        return 3 if normalize else 1
    if returns_lean_on_it:
        return 4
    if not normalize:
        return 3
    return 0.25 if facts.n_weights > 2 * LARGE_CRITIC_WEIGHTS else 1


def _strong_defaults(facts: Facts) -> Natural:
    return FOR_TABLES if facts.tabular_observations else FOR_BOXES if facts.continuous_actions else FOR_CHOICES


# These follow the number of updates and not the budget, so that a run is the same however it is split into calls of learn().


def kl_share(n_updates: int) -> float:
    return 1 / (1 + n_updates / KL_HALVING_UPDATES)


def sigma_bonus(n_updates: int) -> float:
    return SIGMA_BONUS / (1 + (n_updates / EXPLORING_UPDATES) ** 2)
