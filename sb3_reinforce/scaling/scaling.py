"""Making learning independent of the env's units, while the policy stays SB3's own and speaks in those units."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import nn

from sb3_reinforce.policies.methods import PolicyMethods
from sb3_reinforce.ranks import Ranks
from sb3_reinforce.scaling import conversion, layers
from sb3_reinforce.scaling.actions import ActionScale
from sb3_reinforce.scaling.inputs import InputScale, Prior
from sb3_reinforce.scaling.normalizers import Normalizers
from sb3_reinforce.scaling.units import EnvUnits, Units
from sb3_reinforce.spaces.steps import Steps

#: Log sigma has much further to go than any one weight, so its steps are this many times longer.
LOG_SIGMA_STEP = 10.0

type InputScales = dict[str, InputScale]


class Experience(NamedTuple):
    """The steps of a rollout."""

    #: All of them, and some.
    chunks: Iterable[Steps]
    sample: list[Steps]
    n_steps: int
    #: How many episodes began in them.
    n_episodes: int


class Scaling:
    """
    :param trained: The weights that learn.
    :param has_critic: Whether the critic's are among them.
    :param enabled: Whether inputs and actions are scaled. The critic's output is whenever it is given a unit.
    :param quick_inputs: For some first layers' weights, what gives their inputs without running the policy.
    """

    def __init__(
        self,
        methods: PolicyMethods,
        trained: set[nn.Parameter],
        has_critic: bool,
        enabled: bool,
        quick_inputs: dict[nn.Parameter, Callable[[Any], np.ndarray]],
    ) -> None:
        self._methods, self._trained, self._has_critic, self._quick_inputs = methods, trained, has_critic, quick_inputs
        self.enabled, self.normalizers = enabled, Normalizers(methods)
        self._value_layer = layers.value_layer(methods) if has_critic else None
        action_range = layers.action_range(methods.policy) if enabled else None
        self.actions = ActionScale(methods.policy, *action_range) if action_range else None

    @cached_property
    def _first_layers(self) -> dict[str, layers.Layer]:
        found = layers.first_layers(self._methods, self._has_critic)
        return {name: layer for name, layer in found.items() if layer.weight in self._trained}

    @cached_property
    def _scaled_layers(self) -> dict[str, tuple[layers.Layer, Prior, bool]]:
        """Each with what is known of its inputs, and whether it saturates."""
        policy, found = self._methods.policy, self._first_layers if self.enabled else {}
        return {name: (one, layers.prior_of(policy, one), layers.saturates(policy, one)) for name, one in found.items()}

    def awaits(self, scales: InputScales) -> bool:
        """Whether some layer's inputs have yet to be measured."""
        return any(self._scale_of(name, scales) is None for name in self._scaled_layers)

    def _scale_of(self, name: str, scales: InputScales) -> InputScale | None:
        scale = scales.get(name)
        return scale if scale and len(scale.centre) == self._first_layers[name].weight.shape[1] else None

    def measure(self, scales: InputScales, seen: Experience, ranks: Ranks, is_new: bool) -> tuple[InputScales, bool]:
        """Returns the scales once they have seen these steps, and whether the policy was converted to the env's units.

        :param is_new: Whether these are the first steps that the policy has learned from.
        """
        judges = is_new and (self.enabled or bool(self.normalizers))
        is_drawn, drawn = ranks.from_first(self._drawn(seen.sample[0])) if judges else (False, [])
        self.normalizers.update(seen.chunks, ranks, converting=is_drawn)
        if not self._scaled_layers:
            return scales, is_drawn
        n_steps, n_episodes = ranks.sum(np.array([seen.n_steps, seen.n_episodes])).tolist()
        measured = {name: layer for name, (layer, prior, _) in self._scaled_layers.items() if prior.measured.any()}
        inputs, scales = self._inputs(measured, seen.sample), dict(scales)
        for name, (layer, prior, saturates) in self._scaled_layers.items():
            rows = ranks.joined(inputs[name][:, prior.measured]) if name in inputs else np.zeros((1, 0))
            scale = self._scale_of(name, scales) or InputScale(*np.zeros((3, len(prior.centre))))
            scales[name] = scale = scale.joined_by(rows, n_steps, n_episodes, prior, centred=layer.bias is not None)
            if name in drawn:
                conversion.convert(layer, scale.centre, scale.gains(len(layer.weight), saturates, prior), n_steps)
        return scales, is_drawn

    def _drawn(self, steps: Steps) -> tuple[bool, list[str]]:
        """Whether the actor is as it was drawn at random, and the first layers of either network that are."""
        policy, (actor, critic), first = self._methods.policy, self._methods.parameters, self._first_layers
        inputs = layers.inputs_of(self._methods, first, steps, self._has_critic) if conversion.has_preferences(policy) else {}
        unsuited = {name for name in first if name not in inputs or not conversion.suits(first[name], inputs[name])}
        actors = {name for name in first if first[name].weight in set(actor)}
        suited = conversion.has_preferences(policy) and not unsuited & actors
        is_drawn = not (suited or conversion.was_trained_or_loaded(policy, actor))
        critics = set() if conversion.was_trained_or_loaded(policy, critic) else first.keys() - actors
        return is_drawn, sorted(actors | critics if is_drawn else critics & unsuited)

    def _inputs(self, wanted: dict[str, layers.Layer], sample: list[Steps]) -> dict[str, np.ndarray]:
        quick = {name: self._quick_inputs.get(layer.weight) for name, layer in wanted.items()}
        if all(quick.values()):
            parts = [{name: read(steps.observations) for name, read in quick.items() if read} for steps in sample]
        else:
            parts = [layers.inputs_of(self._methods, wanted, steps, self._has_critic) for steps in sample]
        return {name: np.concatenate([part[name] for part in parts if name in part]) for name in parts[0]}

    def units(self, parameters: list[nn.Parameter], scales: InputScales, value_unit: float = 1.0) -> Units:
        """The coordinates in which ``parameters`` take their next step."""
        factors: dict[Any, Any] = {}
        centres, own, policy = [], set(parameters), self._methods.policy
        for name, (layer, prior, saturates) in self._scaled_layers.items():
            if layer.weight in own and (scale := self._scale_of(name, scales)):
                factors[layer.weight] = scale.gains(len(layer.weight), saturates, prior)
                centres += [] if layer.bias is None else [(layer.weight, layer.bias, scale.centre)]
        outputs: list[tuple[Any, np.ndarray]] = []
        if value_unit != 1 and self._value_layer is not None:
            outputs.append((self._value_layer, np.array([value_unit])))
        if self.actions is not None and policy.action_net.weight in own:
            unit = self.actions.mean_units()
            outputs.append((policy.action_net, np.concatenate([unit, np.ones(policy.action_net.out_features - len(unit))])))
            if (share := self.actions.hidden_unit(policy.action_net.weight)) < 1:
                factors |= {
                    weight: share * factors.get(weight, 1) for weight in own.difference(policy.action_net.parameters())
                }
            factors[getattr(policy, "log_std", None)] = LOG_SIGMA_STEP
        for last, unit in outputs:
            factors[last.weight], factors[last.bias] = unit[:, None] * factors.get(last.weight, 1), unit
        return Units(parameters, factors, centres) if own & factors.keys() else EnvUnits()

    @th.no_grad()
    def level_critic(self, value: float) -> None:
        """Make the critic predict this everywhere, if it can."""
        if self._value_layer is not None and self._value_layer.bias is not None:
            self._value_layer.weight.zero_()
            self._value_layer.bias.fill_(value)

    @th.no_grad()
    def shrink_critic(self, factor: float) -> None:
        for weight in self._value_layer.parameters() if self._value_layer else ():
            weight.mul_(factor)
