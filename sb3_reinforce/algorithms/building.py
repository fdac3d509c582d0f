"""Building a policy, and choosing a learning rate that suits it."""

from functools import partial
from typing import Any

import torch as th
from torch import nn

from sb3_reinforce.policies import catalogue
from sb3_reinforce.policies.handover import mark_extractors
from sb3_reinforce.policies.methods import PolicyMethods
from sb3_reinforce.policies.steps import Steps
from sb3_reinforce.shortcuts import stock

REFERENCE_WIDTH = 64
#: With no hidden layer, each weight has much further to go.
LINEAR_FACTOR = 10
MAX_CPU_WEIGHTS = 200_000
SHARING = "share_features_extractor"
#: The real rates are set once the policy's width is known. Some optimizers refuse to be built with 0.
PLACEHOLDER_RATE = 1e-3


def _constructor_parameters(policy: Any) -> dict[str, Any]:
    return type(policy)._get_constructor_parameters(policy) | {SHARING: policy.share_features_extractor}


def build_policy(model: Any) -> Any:
    """The model's policy. Actor and critic get a features extractor each, unless the user or the policy says otherwise."""
    kwargs = dict(model.policy_kwargs)
    if not catalogue.is_maskable(model.policy_class):
        kwargs["use_sde"] = model.use_sde
    build = partial(model.policy_class, model.observation_space, model.action_space, lambda _: PLACEHOLDER_RATE, **kwargs)
    if SHARING in kwargs or kwargs.get("shared_lstm"):
        policy = build()
    else:
        try:
            policy = build(**{SHARING: False})
        except TypeError as error:
            if SHARING not in str(error):
                raise
            policy = build()
        # A custom forward() may be written for SB3's default of one extractor.
        if catalogue.overrides(policy) and not _runs(policy) and _runs(shared := build()):
            policy = shared
    if hasattr(policy, SHARING):
        # SB3's policy.save() leaves this argument out, and policy.load() would then put the critic's extractor in the actor.
        policy._get_constructor_parameters = partial(_constructor_parameters, policy)
        if not policy.share_features_extractor:
            policy._register_state_dict_hook(mark_extractors)
    return policy


def weights_set_by_constructor(model: Any, policy: Any) -> set[str]:
    """The names of those that a class of the user's loaded or set: they come out the same under another seed."""
    extractor = getattr(policy, "features_extractor_class", None)
    if catalogue.is_stock(type(policy)) and getattr(extractor, "__module__", "").startswith(
        ("stable_baselines3.", "sb3_reinforce.")
    ):
        return set()
    with th.random.fork_rng(devices=[]):
        th.default_generator.manual_seed(th.initial_seed() ^ 1)
        twin = dict(build_policy(model).named_parameters())
    return {
        name for name, weight in policy.named_parameters() if weight.any() and name in twin and th.equal(weight, twin[name])
    }


@th.no_grad()
def _runs(policy: Any) -> bool:
    policy.set_training_mode(False)
    methods = PolicyMethods(policy)
    try:
        methods.act(Steps.example(policy.observation_space, policy.action_space), None, greedy=False)
        methods.log_prob_and_entropy(methods.example())
        methods.values(methods.example())
    except TypeError, AttributeError:
        return False
    return True


def is_quicker_on_cpu(policy: Any) -> bool:
    actor = stock.numpy_actor(stock.methods_of(policy))
    return actor is not None and actor.size < MAX_CPU_WEIGHTS


def rate_for_width(rate: float, policy: Any) -> float:
    """``rate`` is for 64 hidden units. Adam moves every weight by about the rate, so wider layers get less."""
    last_layers = [getattr(policy, name, None) for name in ("action_net", "value_net")]
    layers = [module for module in policy.modules() if module is not policy and list(module.parameters(recurse=False))]
    hidden = [layer for layer in layers if layer not in last_layers]
    if not hidden:
        return rate * LINEAR_FACTOR
    widths = [layer.out_features if layer in hidden else layer.in_features for layer in layers if isinstance(layer, nn.Linear)]
    widths += [layer.hidden_size for layer in layers if isinstance(layer, nn.RNNBase)]
    return rate * REFERENCE_WIDTH / max([*widths, REFERENCE_WIDTH])
