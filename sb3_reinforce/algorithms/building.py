"""Building a policy, and choosing a learning rate that suits it."""

from functools import partial
from typing import Any

from torch import nn

from sb3_reinforce.policies.catalogue import is_maskable
from sb3_reinforce.policies.numpy_network import NumpyNetwork
from sb3_reinforce.policies.view import PolicyView

REFERENCE_WIDTH = 64
#: With no hidden layer, each weight has much further to go.
LINEAR_FACTOR = 10
MAX_CPU_WEIGHTS = 200_000
SHARING = "share_features_extractor"


def _constructor_parameters(policy: Any) -> dict[str, Any]:
    return type(policy)._get_constructor_parameters(policy) | {SHARING: policy.share_features_extractor}


def build_policy(model: Any) -> Any:
    """The model's policy, with no weight shared between actor and critic unless the user asked for that."""
    kwargs = dict(model.policy_kwargs)
    if not is_maskable(model.policy_class):
        kwargs["use_sde"] = model.use_sde
    build = partial(model.policy_class, model.observation_space, model.action_space, lambda _: 0.0, **kwargs)
    if SHARING in kwargs or kwargs.get("shared_lstm"):
        policy = build()
    else:
        try:
            policy = build(**{SHARING: False})
        except TypeError as error:
            if SHARING not in str(error):
                raise
            return build()  # a custom policy that decides for itself
    # SB3's policy.save() leaves this argument out, and policy.load() would then put the critic's extractor in the actor.
    policy._get_constructor_parameters = partial(_constructor_parameters, policy)
    return policy


def is_quicker_on_cpu(policy: Any) -> bool:
    actor = PolicyView(policy).actor
    return isinstance(actor, NumpyNetwork) and actor.size < MAX_CPU_WEIGHTS


def rate_for_width(rate: float, policy: Any) -> float:
    """``rate`` is for 64 hidden units. Adam moves every weight by about the rate, so wider layers get less."""
    last_layers = (policy.action_net, policy.value_net)
    widths = [
        module.out_features if isinstance(module, nn.Linear) else module.hidden_size
        for module in policy.modules()
        if isinstance(module, nn.Linear | nn.LSTM) and module not in last_layers
    ]
    return rate * REFERENCE_WIDTH / max(*widths, REFERENCE_WIDTH) if widths else rate * LINEAR_FACTOR
