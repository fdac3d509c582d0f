"""Which policies exist, and how far each is stock. sb3-contrib is imported only when one of its names is asked for."""

import sys
from typing import Any

from stable_baselines3.common.policies import (
    ActorCriticCnnPolicy,
    ActorCriticPolicy,
    BasePolicy,
    MultiInputActorCriticPolicy,
)

from sb3_reinforce.extras import import_extra
from sb3_reinforce.policies.linear import LinearPolicy
from sb3_reinforce.policies.state_dependent_std import StateDependentStdPolicy

ALIASES: dict[str, type[BasePolicy]] = {
    "MlpPolicy": ActorCriticPolicy,
    "CnnPolicy": ActorCriticCnnPolicy,
    "MultiInputPolicy": MultiInputActorCriticPolicy,
    "LinearPolicy": LinearPolicy,
    "StateDependentStdPolicy": StateDependentStdPolicy,
}
MASKABLE = "sb3_contrib.common.maskable.policies"
RECURRENT = "sb3_contrib.common.recurrent.policies"
CONTRIB_ALIASES = {
    "MaskableMlpPolicy": (MASKABLE, "MaskableActorCriticPolicy"),
    "MaskableCnnPolicy": (MASKABLE, "MaskableActorCriticCnnPolicy"),
    "MaskableMultiInputPolicy": (MASKABLE, "MaskableMultiInputActorCriticPolicy"),
    "MlpLstmPolicy": (RECURRENT, "RecurrentActorCriticPolicy"),
    "CnnLstmPolicy": (RECURRENT, "RecurrentActorCriticCnnPolicy"),
    "MultiInputLstmPolicy": (RECURRENT, "RecurrentMultiInputActorCriticPolicy"),
}
#: The methods that decide what a policy computes from its modules.
COMPUTING_METHODS = (
    *("forward", "evaluate_actions", "predict_values", "get_distribution", "predict", "_predict", "obs_to_tensor"),
    *("extract_features", "_get_action_dist_from_latent", "_process_sequence"),
)
_DISTRIBUTIONS = ("stable_baselines3.common.distributions", "sb3_contrib.common.maskable.distributions")


def contrib_policy(name: str) -> type[BasePolicy]:
    module, class_name = CONTRIB_ALIASES[name]
    return getattr(import_extra(module, "contrib"), class_name)


def _descends_from(policy_class: type, alias: str) -> bool:
    return CONTRIB_ALIASES[alias][0] in sys.modules and issubclass(policy_class, contrib_policy(alias))


def is_maskable(policy_class: type) -> bool:
    return _descends_from(policy_class, "MaskableMlpPolicy")


def is_recurrent(policy_class: type) -> bool:
    return _descends_from(policy_class, "MlpLstmPolicy")


def uncompiled(policy: Any) -> Any:
    """The policy inside ``torch.compile``'s wrapper."""
    return policy._modules.get("_orig_mod", policy)


def is_stock_distribution(distribution: Any) -> bool:
    return type(distribution).__module__ in _DISTRIBUTIONS and not any(map(callable, vars(distribution).values()))


def is_stock(policy_class: type) -> bool:
    return policy_class in ALIASES.values() or policy_class.__module__ in (MASKABLE, RECURRENT)


def overrides(policy: Any, methods: tuple[str, ...] = COMPUTING_METHODS) -> bool:
    """Whether the user replaced any of ``methods``, in a subclass or on the object."""
    stock = next((base for base in type(policy).__mro__ if is_stock(base)), None)
    return stock is None or any(
        name in vars(policy) or getattr(type(policy), name, None) is not getattr(stock, name, None) for name in methods
    )
