"""The layers through which a policy meets the env's units: those that read its observations or give its outputs."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import DiagGaussianDistribution, StateDependentNoiseDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import CombinedExtractor
from torch import nn

from sb3_reinforce.policies.cached_encoder import CachedEncoder
from sb3_reinforce.policies.catalogue import overrides
from sb3_reinforce.policies.linear import LinearPolicy
from sb3_reinforce.policies.methods import PolicyMethods
from sb3_reinforce.policies.steps import Steps

#: Bounds wider than this only stand in for none.
WIDEST_RANGE = 1e12


class Layer(NamedTuple):
    """W x + b, as a linear layer and the input side of an LSTM compute."""

    module: nn.Module
    weight: nn.Parameter
    bias: nn.Parameter | None
    #: Those of a first layer's inputs that a CNN computes, as beside the vectors of a ``Dict`` that also has an image.
    learned_inputs: np.ndarray | None = None


def linear_layers(policy: nn.Module) -> dict[str, Layer]:
    """By name, those whose weights all learn."""
    layers = {}
    for name, module in policy.named_modules():
        if type(module) in (nn.Linear, nn.LSTM):
            keys = ("weight", "bias") if type(module) is nn.Linear else ("weight_ih_l0", "bias_ih_l0")
            weight, bias = map(module._parameters.get, keys)
            if weight is not None and weight.requires_grad and (bias is None or bias.requires_grad):
                layers[name] = Layer(module, weight, bias)
    return layers


def watch(
    methods: PolicyMethods, data: Steps, modules: Iterable[nn.Module], hook: Callable[..., Any], critic: bool = True
) -> list[th.Tensor]:
    """Run the actor, and the critic if asked, with a forward pre-hook on ``modules``. Returns their outputs."""
    # Without gradients, a CachedEncoder would skip its layers.
    cached = any(isinstance(module, CachedEncoder) for module in methods.policy.modules())
    with methods.differentiating() if cached else nullcontext(), ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(hook))
        return [methods.log_prob_and_entropy(data)[0], *([methods.values(data)] if critic else [])]


def first_layers(methods: PolicyMethods, critic: bool) -> dict[str, Layer]:
    """Those whose input is seen to depend on no weight that learns, and so has the units of the observations."""
    layers = linear_layers(methods.policy)
    first: dict[nn.Module, bool] = {}

    columns: dict[nn.Module, np.ndarray | None] = {}
    combined: list[tuple[th.Tensor, np.ndarray]] = []

    def cut(extractor: Any, _: Any, output: th.Tensor) -> th.Tensor:
        parts = [(part, extractor._observation_space[key]) for key, part in extractor.extractors.items()]
        kinds = [
            np.full(getattr(part, "features_dim", spaces.flatdim(space)), type(part) is not nn.Flatten)
            for part, space in parts
        ]
        combined.append((output, np.concatenate(kinds)))
        return output.detach()

    def note(module: nn.Module, inputs: tuple[Any, ...]) -> None:
        given = inputs[0] if inputs and th.is_tensor(inputs[0]) else None
        first[module] = first.get(module, True) and given is not None and not given.requires_grad
        columns[module] = next(
            (kinds for output, kinds in combined if first[module] and output.data_ptr() == inputs[0].data_ptr()), None
        )

    # With a shared LSTM the critic reads the actor's output, detached.
    critic = critic and not getattr(methods.policy, "shared_lstm", False)
    with methods.differentiating(), ExitStack() as hooks:
        for module in methods.policy.modules():
            if (
                type(module) is CombinedExtractor
                and list(module.parameters())
                and nn.Flatten in map(type, module.extractors.values())
            ):
                hooks.enter_context(module.register_forward_hook(cut))
        watch(methods, methods.example(), (layer.module for layer in layers.values()), note, critic)
    return {
        name: layer._replace(learned_inputs=columns[layer.module]) for name, layer in layers.items() if first.get(layer.module)
    }


def inputs_of(methods: PolicyMethods, layers: dict[str, Layer], steps: Steps, critic: bool) -> dict[str, np.ndarray]:
    """What each of ``layers`` is given for ``steps``: shape (rows, inputs)."""
    seen: dict[nn.Module, list[th.Tensor]] = {layer.module: [] for layer in layers.values()}
    with th.no_grad():
        watch(methods, methods.to_torch(steps), seen, lambda module, inputs: seen[module].append(inputs[0].detach()), critic)
    return {
        name: th.cat([part.reshape(-1, layer.weight.shape[1]) for part in seen[layer.module]]).cpu().numpy()
        for name, layer in layers.items()
        if seen[layer.module]
    }


def value_layer(methods: PolicyMethods) -> nn.Linear | None:
    """The critic's last layer, if it is certain to give the values."""
    if methods.q_net is not None:
        return methods.q_net
    layer = None if overrides(methods.policy, ("predict_values",)) else methods.policy.value_net
    return layer if type(layer) is nn.Linear and all(weight.requires_grad for weight in layer.parameters()) else None


def action_range(policy: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """The middle and the half-range of each ``Box`` action, if ``action_net`` is certain to give their means."""
    space, distribution = policy.action_space, type(getattr(policy, "action_dist", None))
    if not (
        isinstance(space, spaces.Box)
        and isinstance(policy, ActorCriticPolicy)
        and not isinstance(policy, LinearPolicy)  # the book's, with no bias and all weights at zero
        and not overrides(policy, ("forward", "evaluate_actions", "get_distribution", "_get_action_dist_from_latent"))
        and distribution in (DiagGaussianDistribution, StateDependentNoiseDistribution)
        and not policy.squash_output
        and type(policy.action_net) is nn.Linear
        and policy.action_net.bias is not None
    ):
        return None
    low, high = space.low.ravel().astype(np.float64), space.high.ravel().astype(np.float64)
    bounded = (high > low) & (high - low < WIDEST_RANGE)
    return np.where(bounded, (high + low) / 2, np.clip(0, low, high)), np.where(bounded, (high - low) / 2, 1)
