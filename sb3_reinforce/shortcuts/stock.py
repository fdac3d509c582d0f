"""Which shortcuts a policy allows. Each is taken only for exact stock types, of the policy and of its distribution."""

from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import nn

from sb3_reinforce.policies import LinearPolicy, StateDependentStdPolicy, catalogue
from sb3_reinforce.policies.methods import PolicyMethods
from sb3_reinforce.shortcuts.closed_forms import Bernoulli, Categorical, ClosedForm, Gaussian, MultiCategorical
from sb3_reinforce.shortcuts.numpy_features import Features, numpy_features
from sb3_reinforce.shortcuts.numpy_network import ACTIVATIONS, Activation, NumpyNetwork

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
#: Those that torch calls for every module.
GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in HOOKS]


def _hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    return [getattr(module, name) for name in HOOKS]


def is_hooked(module: nn.Module) -> bool:
    return any(_hook_tables(module)) or any(GLOBAL_HOOKS) or "forward" in vars(module)


def is_plain(weight: nn.Parameter) -> bool:
    """Whether it learns, nothing waits for its gradient, and no other process holds its memory."""
    return weight.requires_grad and not (weight._backward_hooks or weight._post_accumulate_grad_hooks or weight.is_shared())


def is_exactly_stock(policy: Any) -> bool:
    """Whether its methods are SB3's, sb3-contrib's or ours. The modules that they call may still be the user's."""
    return (
        catalogue.is_stock(type(policy))
        and not catalogue.overrides(policy)
        and type(policy.mlp_extractor) is MlpExtractor
        and not (is_hooked(policy) or is_hooked(policy.mlp_extractor))
        and catalogue.is_stock_distribution(policy.action_dist)
    )


def methods_of(policy: Any, q_net: nn.Linear | None = None) -> PolicyMethods:
    return PolicyMethods(policy, q_net, stock=is_exactly_stock(catalogue.uncompiled(policy)))


def log_std_of(policy: Any) -> th.Tensor | None:
    """What a stock Gaussian policy appends to its last layer's output."""
    fixed = isinstance(policy.action_space, spaces.Box) and type(policy) not in (LinearPolicy, StateDependentStdPolicy)
    return policy.log_std if fixed else None


def closed_form(methods: PolicyMethods) -> ClosedForm | None:
    if not methods.stock:
        return None
    policy, distribution = methods.policy, methods.policy.action_dist
    match type(distribution).__name__:
        case "CategoricalDistribution" | "MaskableCategoricalDistribution":
            return Categorical(distribution.action_dim, policy.min_action_prob if type(policy) is LinearPolicy else 0.0)
        case "MultiCategoricalDistribution" | "MaskableMultiCategoricalDistribution" | "MaskableBernoulliDistribution":
            return MultiCategorical(distribution.action_dims)
        case "BernoulliDistribution":
            return Bernoulli(distribution.action_dims)
        case "DiagGaussianDistribution" if log_std_of(policy) is None:
            return Gaussian(distribution.action_dim, policy.log_std_init)
        case "DiagGaussianDistribution" if policy.log_std.shape == (distribution.action_dim,):
            return Gaussian(distribution.action_dim)
    return None


def numpy_actor(methods: PolicyMethods, features: Features | None = None) -> NumpyNetwork | None:
    """The network whose output the closed form takes.

    :param features: Stands in for the extractor, which then need not be stock. Such a network is only good for acting.
    """
    if closed_form(methods) is None or not _numpy_can_read(methods):
        return None
    policy = methods.policy
    rows_per_step = spaces.flatdim(policy.action_space) if type(policy) is LinearPolicy and policy.action_features else 1
    features = features or _stock_features(policy, policy.pi_features_extractor)
    modules = policy.mlp_extractor.policy_net, policy.action_net
    return _numpy_network(methods, features, *modules, log_std_of(policy), rows_per_step)


def numpy_critic(methods: PolicyMethods) -> NumpyNetwork | None:
    if not (methods.stock and _numpy_can_read(methods)):
        return None
    policy = methods.policy
    features = _stock_features(policy, policy.vf_features_extractor)
    return _numpy_network(methods, features, policy.mlp_extractor.value_net, methods.q_net or policy.value_net)


def _numpy_can_read(methods: PolicyMethods) -> bool:
    return all(parameter.is_cpu and parameter.dtype == th.float32 for parameter in methods.all_parameters())


def _stock_features(policy: Any, extractor: nn.Module) -> Features | None:
    hooked = any(map(is_hooked, extractor.modules()))
    return None if hooked else numpy_features(extractor, policy.observation_space, policy.normalize_images)


def _numpy_network(
    methods: PolicyMethods,
    features: Features | None,
    hidden: nn.Module,
    last: nn.Module,
    log_std: Any = None,
    rows_per_step: int = 1,
) -> NumpyNetwork | None:
    if features is None or methods.recurrent or type(hidden) is not nn.Sequential or type(last) is not nn.Linear:
        return None
    if any(is_hooked(module) for part in (hidden, last) for module in part.modules()):
        return None
    layers: list[tuple[nn.Linear, Activation | None]] = []
    for module in [*hidden, last]:
        if type(module) is nn.Linear:
            layers.append((module, None))
        elif type(module) in ACTIVATIONS and layers and layers[-1][1] is None:
            layers[-1] = (layers[-1][0], ACTIVATIONS[type(module)])
        else:
            return None
    return NumpyNetwork(features, layers, log_std, rows_per_step)


def can_differentiate(network: NumpyNetwork, methods: PolicyMethods) -> bool:
    """Whether NumPy's gradient is autograd's: every weight is plain, and used once."""
    everything = [parameter for _, parameter in methods.policy.named_parameters(remove_duplicate=False)]
    return all(map(is_plain, network.parameters)) and len(set(everything)) == len(everything)


class Layout:
    """Notices when a module, hook, method or distribution is added or replaced, or a weight moves in memory."""

    def __init__(self, policy: Any, q_net: nn.Module | None = None) -> None:
        self._policy = policy
        modules = [*policy.modules(), *([] if q_net is None else [q_net])]
        self._tables = [table for m in modules for table in (m._modules, *_hook_tables(m))] + GLOBAL_HOOKS
        self._copies = [table.copy() for table in self._tables]
        self._tensor_tables = [table for m in modules for table in (m._parameters, m._buffers) if table]
        self._attributes = vars(catalogue.uncompiled(policy))
        self._marks = self._current_marks()

    def _current_marks(self) -> list[Any]:
        addresses = [tensor.data_ptr() for table in self._tensor_tables for tensor in table.values() if tensor is not None]
        return [addresses, len(self._attributes), self._attributes.get("action_dist")]

    def describes(self, policy: Any) -> bool:
        return policy is self._policy and self._tables == self._copies and self._marks == self._current_marks()
