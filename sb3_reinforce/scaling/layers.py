"""The layers through which a policy meets the env's units: those that read its observations or give its outputs."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.distributions import DiagGaussianDistribution, StateDependentNoiseDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from torch import nn

from sb3_reinforce.policies.catalogue import overrides
from sb3_reinforce.policies.linear import LinearPolicy
from sb3_reinforce.policies.methods import PolicyMethods
from sb3_reinforce.scaling.inputs import Prior
from sb3_reinforce.spaces.actions import WIDEST_RANGE, is_continuous, middles_and_half_ranges
from sb3_reinforce.spaces.observations import half_ranges, is_tabular, parts_of, sizes_of
from sb3_reinforce.spaces.steps import Steps

#: An unbounded input is taken to be computed from numbers of at least this size, and a bounded one from at most 1.
UNBOUNDED_MAGNITUDE = 1e-8
#: A one-hot input is scaled as if all states were equally likely, but by no more than this.
MAX_ONE_HOT_GAIN = 30


class Layer(NamedTuple):
    """W x + b, as a linear layer and the input side of an LSTM compute."""

    module: nn.Module
    weight: nn.Parameter
    bias: nn.Parameter | None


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
    with methods.differentiating(), ExitStack() as hooks:  # without gradients, a cache might skip them
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(hook))
        return [methods.log_prob_and_entropy(data)[0], *([methods.values(data)] if critic else [])]


def first_layers(methods: PolicyMethods, critic: bool) -> dict[str, Layer]:
    """Those whose input is seen to depend on no weight that learns, and so has the units of the observations."""
    layers = linear_layers(methods.policy)
    first: dict[nn.Module, bool] = {}

    def note(module: nn.Module, inputs: tuple[Any, ...]) -> None:
        first[module] = first.get(module, True) and bool(inputs) and th.is_tensor(inputs[0]) and not inputs[0].requires_grad

    # With a shared LSTM the critic reads the actor's output, detached.
    critic = critic and not getattr(methods.policy, "shared_lstm", False)
    with ExitStack() as hooks:
        for module in methods.policy.modules():  # the vectors beside an image are read as they are
            if type(module) is CombinedExtractor and nn.Flatten in map(type, module.extractors.values()):
                hooks.enter_context(module.register_forward_hook(lambda _, __, output: output.detach()))
        watch(methods, methods.example(), (layer.module for layer in layers.values()), note, critic)
    return {name: layer for name, layer in layers.items() if first.get(layer.module)}


def saturates(policy: nn.Module, layer: Layer) -> bool:
    """Whether its units' outputs are bounded, however large their inputs."""
    chains = [list(module) for module in policy.modules() if isinstance(module, nn.Sequential)]
    following = [after for chain in chains for one, after in pairwise(chain) if one is layer.module]
    return isinstance(layer.module, nn.LSTM) or any(isinstance(after, nn.Tanh | nn.Sigmoid) for after in following)


def prior_of(policy: Any, layer: Layer) -> Prior:
    """What the observation space says of a first layer's inputs, if they are as many as its numbers."""
    extractor, width = getattr(policy, "features_extractor", None), layer.weight.shape[1]
    columns = []
    for key, part in parts_of(policy.observation_space).items():
        if type(extractor) is CombinedExtractor and type(cnn := extractor.extractors[str(key)]) is NatureCNN:
            columns.append(np.broadcast_arrays(0, np.zeros(cnn.features_dim), 1, 0))
        elif type(extractor) in (CombinedExtractor, FlattenExtractor) and is_tabular(part):
            share = np.repeat(1 / sizes_of(part), sizes_of(part))
            columns.append(np.broadcast_arrays(0, share, np.maximum(share**0.5, 1 / MAX_ONE_HOT_GAIN), 0))
        else:
            half_range = half_ranges(part)
            magnitude = np.where(half_range < WIDEST_RANGE, half_range.clip(max=1), UNBOUNDED_MAGNITUDE)
            columns.append(np.broadcast_arrays(1, 0, 0, magnitude))
    table = np.concatenate(columns, axis=1, dtype=np.float64)
    if table.shape[1] != width:
        table = np.repeat([[1], [0], [0], [UNBOUNDED_MAGNITUDE]], width, axis=1)
    return Prior(table[0] == 1, *table[1:])


def inputs_of(methods: PolicyMethods, layers: dict[str, Layer], steps: Steps, critic: bool) -> dict[str, np.ndarray]:
    """What each of ``layers`` is given for ``steps``: shape (rows, inputs)."""
    seen: dict[nn.Module, list[th.Tensor]] = {layer.module: [] for layer in layers.values()}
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
        is_continuous(space)
        and isinstance(policy, ActorCriticPolicy)
        and not isinstance(policy, LinearPolicy)  # the book's, with no bias and all weights at zero
        and not overrides(policy, ("forward", "evaluate_actions", "get_distribution", "_get_action_dist_from_latent"))
        and distribution in (DiagGaussianDistribution, StateDependentNoiseDistribution)
        and not policy.squash_output
        and type(policy.action_net) is nn.Linear
        and policy.action_net.bias is not None
    ):
        return None
    return middles_and_half_ranges(space)
