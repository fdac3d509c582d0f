"""Building a policy."""

from functools import partial
from typing import Any

import torch as th
from torch import nn

from sb3_reinforce.policies import catalogue
from sb3_reinforce.policies.handover import mark_extractors
from sb3_reinforce.policies.methods import PolicyMethods
from sb3_reinforce.scaling.conversion import note_loading
from sb3_reinforce.spaces.steps import Steps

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
    for module in policy.modules():
        if module._parameters:
            module.register_load_state_dict_pre_hook(note_loading)
    return policy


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


def size_of(policy: Any) -> tuple[int, int]:
    """Its widest hidden layer, or 0 if it has none; and its number of weights."""
    last_layers = [getattr(policy, name, None) for name in ("action_net", "value_net")]
    layers = [module for module in policy.modules() if module is not policy and list(module.parameters(recurse=False))]
    hidden = [layer for layer in layers if layer not in last_layers]
    widths = [layer.out_features if layer in hidden else layer.in_features for layer in layers if isinstance(layer, nn.Linear)]
    widths += [layer.hidden_size for layer in layers if isinstance(layer, nn.RNNBase)]
    return max(widths, default=1) if hidden else 0, sum(weight.numel() for weight in policy.parameters())
