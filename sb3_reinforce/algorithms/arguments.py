"""The constructors' arguments: passing them on, describing them, and refusing those that are unknown or out of range."""

import inspect
import math
import re
from annotationlib import Format
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from functools import cache
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from sb3_reinforce.estimators.baselines import Baseline
from sb3_reinforce.rollouts.buffer import MonteCarloRolloutBuffer

#: For arguments of other algorithms, and of our other classes: the nearest thing here.
EQUIVALENTS = {
    "clip_range": "there is no ratio to clip; nearest: natural_gradient=True with target_kl, on the REINFORCE classes",
    "clip_range_vf": "values are not clipped; nearest: max_grad_norm",
    "n_epochs": "the policy takes one step per batch; nearest: BaselineREINFORCE's n_critic_epochs",
    "batch_size": "there are no minibatches; nearest: n_steps or n_episodes",
    "gae_lambda": "it needs a critic and a batch; nearest: BaselineREINFORCE, or ActorCritic's actor_lambda and critic_lambda",
    "whole_episodes": "only a critic can stand in for the rest of an episode; nearest: BaselineREINFORCE",
    "vf_coef": "a critic has its own optimizer; nearest: critic_learning_rate",
    "use_rms_prop": "nearest: policy_kwargs=dict(optimizer_class=torch.optim.RMSprop)",
    "rms_prop_eps": "nearest: policy_kwargs=dict(optimizer_kwargs=dict(eps=...))",
    "target_kl": "it only sizes the step of natural_gradient=True, on the REINFORCE classes",
    "normalize_advantage": "an online learner has no batch to standardise",
    "rollout_buffer_class": "only a subclass of MonteCarloRolloutBuffer fits, on the Monte-Carlo classes",
    "rollout_buffer_kwargs": "an online learner has no buffer",
    "gamma": "the average-reward form does not discount; nearest: ActorCritic",
    "n_steps": "it updates after every step; nearest: actor_lambda and critic_lambda",
    "alpha": "the step size is learning_rate",
    "net_arch": "it belongs in policy_kwargs=dict(net_arch=...)",
    "baseline": "nearest: BaselineREINFORCE",
    "critic_learning_rate": "there is no critic; nearest: BaselineREINFORCE",
}


@cache
def _signature(algorithm: Any) -> dict[str, inspect.Parameter]:
    # A subclass's annotations may use names that only a type checker imports.
    signature = inspect.signature(algorithm.__init__, annotation_format=Format.FORWARDREF)
    return dict(list(signature.parameters.items())[1:])


def accepted_arguments(algorithm: type) -> set[str]:
    """The constructor's arguments, following a subclass's ``**kwargs`` up to a constructor that spells them all out."""
    names: set[str] = set()
    for base in algorithm.__mro__:
        names |= {name for name, parameter in _signature(base).items() if parameter.kind is not parameter.VAR_KEYWORD}
        if base.__module__.startswith("sb3_reinforce.") and "_init_setup_model" in _signature(base):
            break
    return names


def taken_by(parent: type, arguments: dict[str, Any]) -> dict[str, Any]:
    """Those of a constructor's ``locals()`` that it passes on to ``parent``."""
    return {name: arguments[name] for name in accepted_arguments(parent) if name in arguments}


def documented[Algorithm: type](algorithm: Algorithm) -> Algorithm:
    """Complete a class's docstring: each argument gets the ``:param`` of the nearest class that describes it."""
    docs = "\n".join(base.__doc__ or "" for base in algorithm.__mro__)
    entries = (re.search(rf"^:param {name}: .*(\n    .*)*", docs, re.MULTILINE) for name in _signature(algorithm))
    algorithm.__doc__ = docs.partition(":param")[0] + "\n".join(entry[0] for entry in entries if entry)
    return algorithm


def are_stock(model: Any, methods: Iterable[Any]) -> bool:
    """Whether none of these has been replaced: in a subclass, on the model, or on our class itself."""
    return all(getattr(getattr(model, method.__name__), "__func__", None) is method for method in methods)


def refuse_arguments(algorithm: type, names: Iterable[str]) -> None:
    def advice(name: str) -> str:
        similar = get_close_matches(name, accepted_arguments(algorithm), n=1, cutoff=0.8)
        return EQUIVALENTS.get(name) or (f"did you mean {similar[0]}?" if similar else "it has no meaning for this class")

    if lines := [f"\n  {name}: {advice(name)}" for name in names]:
        raise TypeError(f"{algorithm.__name__} does not take these arguments. Delete them:{''.join(lines)}")


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


class Rule(NamedTuple):
    holds: Callable[[Any], Any]
    expected: str

    def or_else(self, *values: Any) -> Rule:
        def holds(value: Any) -> Any:
            return (isinstance(value, str | None) and value in values) or self.holds(value)

        return Rule(holds, " or ".join([self.expected, *map(repr, values)]))


def one_of(*values: Any) -> Rule:
    return Rule(values.__contains__, " or ".join(map(repr, values)))


FLAG = Rule(lambda value: isinstance(value, bool | np.bool_), "True or False")
FRACTION = Rule(lambda value: is_number(value) and 0 <= value <= 1, "a number from 0 to 1")
POSITIVE = Rule(lambda value: (is_number(value) or value == math.inf) and value > 0, "a number above 0")
COUNT = Rule(lambda value: is_number(value) and isinstance(value, Integral) and int(value) >= 1, "an integer of at least 1")
NOT_NEGATIVE = Rule(lambda value: is_number(value) and value >= 0, "a number of at least 0")


def _scheduled(rule: Rule) -> Rule:
    return Rule(lambda value: callable(value) or rule.holds(value), f"{rule.expected} or a schedule").or_else(None)


#: By the attribute that holds the argument.
RULES = {
    **dict.fromkeys(["use_sde", "discount_gradient", "stepwise", "reward_to_go", "natural_gradient"], FLAG),
    **dict.fromkeys(["auto_scale", "bootstrap_truncated", "whole_episodes"], FLAG.or_else(None)),
    **dict.fromkeys(["actor_lambda", "critic_lambda"], FRACTION),
    **dict.fromkeys(["gamma", "gae_lambda"], FRACTION.or_else(None)),
    **dict.fromkeys(["episode_step_limit", "buffer_memory_limit"], POSITIVE),
    **dict.fromkeys(["max_grad_norm", "cg_damping"], POSITIVE.or_else(None)),
    **dict.fromkeys(["_n_steps", "n_episodes", "group_size", "n_critic_epochs", "cg_max_steps"], COUNT.or_else(None)),
    "learning_rate": _scheduled(NOT_NEGATIVE),
    "critic_learning_rate": _scheduled(NOT_NEGATIVE).or_else("auto"),
    "reward_learning_rate": _scheduled(FRACTION),
    "target_kl": _scheduled(POSITIVE),
    "max_kl": POSITIVE.or_else("auto", None),
    "_stats_window_size": COUNT,
    "ent_coef": NOT_NEGATIVE,
    "sde_sample_freq": Rule(is_number, "a number of steps, or -1"),
    "reward_hook": Rule(callable, "a function of an Episode").or_else(None),
    "rollout_buffer_class": Rule(lambda kind: not foreign_buffer(kind), "a subclass of MonteCarloRolloutBuffer"),
    "baseline": Rule(lambda value: is_number(value) or isinstance(value, Baseline), "a number or a Baseline object").or_else(
        "value", "leave_one_out", "greedy"
    ),
}


def foreign_buffer(kind: Any) -> list[str]:
    """The argument's name if ``kind`` is a buffer of another algorithm's; otherwise nothing."""
    fits = kind is None or (isinstance(kind, type) and issubclass(kind, MonteCarloRolloutBuffer))
    return [] if fits else ["rollout_buffer_class"]


def own_values(model: Any) -> dict[str, Any]:
    """The attributes that hold our class's arguments. A subclass may use the other names as it likes."""
    ours = next(base for base in type(model).__mro__ if base.__module__.startswith("sb3_reinforce."))
    return {name: value for name, value in vars(model).items() if name.lstrip("_") in _signature(ours)}


def refuse_values(values: dict[str, Any], rules: dict[str, Rule] = RULES) -> None:
    for name, rule in rules.items():
        if name in values and not rule.holds(value := values[name]):
            is_text = isinstance(value, str) and value[:1].isdigit()
            hint = " That is text: in YAML, write 0.001 or !!float 1e-3." if is_text else ""
            raise ValueError(f"{name.lstrip('_')} must be {rule.expected}, not {value!r}.{hint}")


def refuse_if(conflict: Any, reason: str) -> None:
    if conflict:
        raise ValueError(reason)
