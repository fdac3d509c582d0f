"""Refusing arguments that are unknown or out of range."""

import inspect
import math
from annotationlib import Format
from collections.abc import Iterable
from difflib import get_close_matches
from functools import cache
from numbers import Integral, Real
from typing import Any

import numpy as np

#: For arguments of other algorithms, and of our other classes: the nearest thing here.
EQUIVALENTS = {
    "clip_range": "there is no ratio to clip; nearest: natural_gradient=True with target_kl, on the REINFORCE classes",
    "clip_range_vf": "values are not clipped; nearest: max_grad_norm",
    "n_epochs": "the policy takes one step per batch; nearest: BaselineREINFORCE's n_critic_epochs",
    "batch_size": "there are no minibatches; nearest: n_steps or n_episodes",
    "gae_lambda": "it needs a critic and a batch; nearest: BaselineREINFORCE, or ActorCritic's actor_lambda and critic_lambda",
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


def refuse_arguments(algorithm: type, names: Iterable[str]) -> None:
    def advice(name: str) -> str:
        similar = get_close_matches(name, accepted_arguments(algorithm), n=1, cutoff=0.8)
        return EQUIVALENTS.get(name) or (f"did you mean {similar[0]}?" if similar else "it has no meaning for this class")

    if lines := [f"\n  {name}: {advice(name)}" for name in names]:
        raise TypeError(f"{algorithm.__name__} does not take these arguments. Delete them:{''.join(lines)}")


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def require(model: Any, name: str, valid: bool, expected: str) -> None:
    if not valid:
        value = getattr(model, name)
        hint = " That is text: in YAML, write 0.001 or !!float 1e-3." if isinstance(value, str) and value[:1].isdigit() else ""
        raise ValueError(f"{name.lstrip('_')} must be {expected}, not {value!r}.{hint}")


def require_fraction(model: Any, *names: str) -> None:
    for name in names:
        value = getattr(model, name)
        require(model, name, is_number(value) and 0 <= value <= 1, "a number from 0 to 1")


def require_positive(model: Any, *names: str, optional: bool = False) -> None:
    for name in names:
        value = getattr(model, name)
        valid = optional if value is None else (is_number(value) or value == math.inf) and value > 0
        require(model, name, valid, "a number above 0" + optional * ", or None")


def require_count(model: Any, *names: str, optional: bool = False) -> None:
    for name in names:
        value = getattr(model, name)
        valid = optional if value is None else is_number(value) and isinstance(value, Integral) and int(value) >= 1
        require(model, name, valid, "an integer of at least 1")


def require_flag(model: Any, *names: str) -> None:
    for name in names:
        require(model, name, isinstance(getattr(model, name), bool | np.bool_), "True or False")


def require_rate(model: Any, name: str, *words: str) -> None:
    value = getattr(model, name)
    valid = value is None or callable(value) or (value >= 0 if is_number(value) else value in words)
    require(model, name, valid, " or ".join(["a number of at least 0", "a schedule", *map(repr, words)]))


def refuse_if(conflict: Any, reason: str) -> None:
    if conflict:
        raise ValueError(reason)
