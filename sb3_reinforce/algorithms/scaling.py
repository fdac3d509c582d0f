"""Making learning independent of the env's units, while the policy stays SB3's own and speaks in those units."""

import warnings
import zlib
from collections.abc import Container
from functools import cached_property
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_reinforce.estimators.networks import Network
from sb3_reinforce.estimators.normalization import Statistics
from sb3_reinforce.estimators.scales import Footing, InputMoments, RewardSize
from sb3_reinforce.estimators.units import EnvUnits, Units
from sb3_reinforce.policies import StateDependentStdPolicy, layers
from sb3_reinforce.policies.methods import PolicyMethods
from sb3_reinforce.policies.steps import Steps
from sb3_reinforce.ranks import Ranks
from sb3_reinforce.shortcuts.numpy_network import NumpyNetwork
from sb3_reinforce.shortcuts.one_hot import OneHotRows

#: Each sigma starts at a share of its ``Box``'s half-range. The noise of many actions adds up, so they divide this total
#: among them, within these limits.
TOTAL_SIGMA, SIGMA_LIMITS = 2.4, (0.3, 0.6)
WIDEST_SIGMA = 5
#: Log sigma has much further to go than any one weight, so its steps are this many times longer.
LOG_SIGMA_STEP = 4.0
#: A few steps show less than the inputs' range. After this many, a first layer starts at half its usual size.
HALF_SIZE_STEPS = 64
#: Rewards that fall by this factor at once belong to another task, and what is known of their size is forgotten.
REWARD_DROP = 10
REWARD_STATISTICS = ("advantage_square", "recent_advantage_square", "return_by_timestep", "target_square")


def fingerprints(policy: nn.Module, already_set: Container[str] = ()) -> dict[str, int]:
    """A checksum of each weight, to tell later whether anyone has set it. A matrix that is ``already_set`` gets none."""
    named = ((name, weight) for name, weight in policy.named_parameters() if name not in already_set or weight.ndim < 2)
    return {name: zlib.crc32(weight.detach().cpu().float().numpy().tobytes()) for name, weight in named}


@th.no_grad()
def start_in_action_range(policy: Any, keep_sigma: bool) -> None:
    """Read a new policy's last layer as being in half-ranges about the middle of a ``Box``."""
    if (action_range := layers.action_range(policy)) is None:
        return
    middle, half_range = (th.as_tensor(part, dtype=th.float32) for part in action_range)
    share = float(np.clip(TOTAL_SIGMA / len(middle), *SIGMA_LIMITS))
    layer, log_sigma = policy.action_net, (share * half_range).log()
    layer.weight[: len(middle)] *= half_range[:, None]
    layer.bias[: len(middle)] = layer.bias[: len(middle)] * half_range + middle
    if keep_sigma:
        return
    if isinstance(policy, StateDependentStdPolicy):
        layer.bias[len(middle) :] += log_sigma
    elif isinstance(policy.log_std, nn.Parameter) and not policy.log_std.any():
        policy.log_std.add_(log_sigma if policy.log_std.shape[-1] == len(log_sigma) else log_sigma.mean())


def warn_of_wide_sigma(policy: Any) -> None:
    action_range, log_std = layers.action_range(policy), getattr(policy, "log_std", None)
    if action_range and log_std is not None and log_std.min().exp().item() > WIDEST_SIGMA * action_range[1].max():
        warnings.warn(
            "log_std_init is in the env's units, and is so wide for these bounds that nearly every action will be clipped. "
            "Delete it, and sigma starts at a share of the range.",
            stacklevel=2,
        )


class Scaling:
    """What is measured is kept in ``statistics``, which the model saves.

    :param networks: ``"actor"``, and ``"critic"`` if it is trained.
    :param enabled: Whether inputs and actions are scaled. The critic's output is whenever it is given a unit.
    """

    def __init__(self, methods: PolicyMethods, networks: dict[str, Network], enabled: bool) -> None:
        self._methods, self._networks, self.enabled = methods, networks, enabled
        self._value_layer = layers.value_layer(methods) if "critic" in networks else None
        self._action_range = layers.action_range(methods.policy) if enabled else None

    @cached_property
    def first_layers(self) -> dict[str, layers.Layer]:
        found = layers.first_layers(self._methods, "critic" in self._networks) if self.enabled else {}
        trained = {weight for network in self._networks.values() for weight in network.parameters}
        return {name: layer for name, layer in found.items() if layer.weight in trained}

    def units(self, parameters: list[nn.Parameter], statistics: Statistics, value_unit: float = 1.0) -> Units:
        """The coordinates in which ``parameters`` take their next step."""
        factors: dict[Any, Any] = {}
        centres, own, policy = [], set(parameters), self._methods.policy
        for name, layer in self.first_layers.items():
            if layer.weight in own and (moments := self._moments(statistics, name)):
                factors[layer.weight] = moments.gain
                centres += [] if layer.bias is None else [(layer.weight, layer.bias, moments.centre)]
            elif layer.weight in self._touched_weights(statistics):
                factors[layer.weight] = np.zeros(1)  # a step in unknown units could wreck it
        outputs: list[tuple[Any, Any]] = [(self._value_layer, np.array([value_unit]))] if value_unit != 1 else []
        if self._action_range is not None:
            half_range = self._action_range[1]
            for_sigmas = np.ones(policy.action_net.out_features - len(half_range))
            outputs.append((policy.action_net, np.concatenate([half_range, for_sigmas])))
            factors[getattr(policy, "log_std", None)] = LOG_SIGMA_STEP
        for last, unit in outputs:
            if last is not None:
                factors[last.weight], factors[last.bias] = unit[:, None] * factors.get(last.weight, 1), unit
        return Units(parameters, factors, centres) if own & factors.keys() else EnvUnits()

    def awaits_inputs(self, statistics: Statistics) -> bool:
        return any(self._moments(statistics, name) is None for name in self.first_layers)

    def _moments(self, statistics: Statistics, name: str) -> InputMoments | None:
        table, layer = statistics.get(f"inputs of {name}"), self.first_layers[name]
        if table is None or table.shape[1] != layer.weight.shape[1]:
            return None
        if layer.learned_inputs is not None:  # they pass for standardised already
            table = table.copy()
            table[:4, layer.learned_inputs] = np.array([0, 1, 1, 1])[:, None]
        return InputMoments(*table)

    def _touched_weights(self, statistics: Statistics, names: Container[str] = ("actor", "critic")) -> set[nn.Parameter]:
        touched = (name for name in self._networks if name not in names or not statistics.get(f"{name} is untouched"))
        return {weight for name in touched for weight in self._networks[name].parameters}

    def measure_inputs(
        self, statistics: Statistics, sample: list[Steps], n_episodes: int, ranks: Ranks, n_envs: int | None
    ) -> None:
        """:param n_episodes: How many episodes began in the steps that the sample is from."""
        if not self.first_layers:
            return
        if ranks.count == 1:  # several ranks have several episodes
            statistics["episodes measured"] = statistics.get("episodes measured", 0) + n_episodes
        lone = ranks.count == 1 and statistics["episodes measured"] <= 1
        for steps in sample:
            previous: Any = None
            for name, rows in self._inputs(steps).items():
                key, centred = f"inputs of {name}", self.first_layers[name].bias is not None
                # An actor and its critic mostly read the same numbers.
                if not (previous and previous[0] is rows and previous[1] is statistics.get(key) and previous[2] == centred):
                    moments = self._moments(statistics, name) or InputMoments(*np.zeros((5, rows.shape[1])))
                    previous = rows, statistics.get(key), centred, _joined(moments, rows, centred, n_envs, lone)
                statistics[key] = previous[3]
        if ranks.count > 1:
            keys = [f"inputs of {name}" for name in self.first_layers]
            pooled = np.array(InputMoments.pooled(ranks.each(np.hstack([statistics[key] for key in keys]))))
            edges = np.cumsum([statistics[key].shape[1] for key in keys[:-1]], dtype=int)
            statistics.update(zip(keys, np.hsplit(pooled, edges), strict=True))

    def _inputs(self, steps: Steps) -> dict[str, np.ndarray]:
        quick: list[Any] = [getattr(network, "network", network) for network in self._networks.values()]
        if not all(isinstance(network, NumpyNetwork) for network in quick):
            return layers.inputs_of(self._methods, self.first_layers, steps, "critic" in self._networks)
        rows = {network.parameters[0]: network.features(steps.observations) for network in quick}
        return {name: rows[layer.weight] for name, layer in self.first_layers.items()}

    def note_untouched(self, statistics: Statistics, initial: dict[str, int], names: tuple[str, ...]) -> None:
        """Before a network's first update, record whether its weights are still as they were drawn."""
        for name in (name for name in names if name in self._networks and f"{name} is untouched" not in statistics):
            own, now = set(self._networks[name].parameters), fingerprints(self._methods.policy)
            keys = [key for key, weight in self._methods.policy.named_parameters() if weight in own and key != "log_std"]
            untouched = all(now[key] == initial.get(key) for key in keys)
            statistics |= {f"{name} is untouched": untouched, f"{name} was set": not untouched}

    @th.no_grad()
    def read_initial_weights(self, statistics: Statistics, names: tuple[str, ...]) -> None:
        """Take an untouched network's first layer to have been drawn for standardised inputs, now that they are measured."""
        untouched = [name for name in names if statistics.get(f"{name} is untouched")]
        kept = self._touched_weights(statistics, names) if untouched else set()
        for name, (_, weight, bias, _) in self.first_layers.items() if untouched else ():
            if bias is None or weight in kept or not (moments := self._moments(statistics, name)):
                continue
            size = moments.count / (moments.count + HALF_SIZE_STEPS)
            gain, centre = weight.new_tensor((size * moments.gain).astype(np.float32)), moments.centre
            # An input of unknown scale starts with no weight. What it had goes to the bias, so that no unit starts dead.
            unknown = weight[:, gain == 0]
            bias.add_(unknown.sum(dim=1) / max(unknown.shape[1], 1) ** 0.5)
            weight.mul_(gain.to(weight.dtype))
            bias.sub_(bias.new_tensor((weight.detach().cpu().numpy() @ centre).astype(np.float32)))
        statistics.update({f"{name} is untouched": False for name in untouched})

    @th.no_grad()
    def shrink_outgrown_weights(self, statistics: Statistics, names: tuple[str, ...]) -> None:
        """Weights that were made for the jitter of an input at rest would swamp their layer when it moves."""
        spared = [name for name in self._networks if name not in names or statistics.get(f"{name} was set")]
        kept = {weight for name in spared for weight in self._networks[name].parameters}
        for name, layer in self.first_layers.items():
            if layer.weight in kept or not (moments := self._moments(statistics, name)):
                continue
            key, shape = f"footing of {name}", (len(Footing._fields), layer.weight.shape[1])
            table = statistics[key] if np.shape(statistics.get(key, ())) == shape else np.zeros(shape)
            if (columns := np.flatnonzero(Footing(*table).is_outdated(moments))).size:
                statistics[key] = table = table.copy()
                outdated = InputMoments(*(part[columns] for part in moments))
                table[:, columns] = _renew_footing(layer, columns, Footing(*table[:, columns]), outdated)

    @th.no_grad()
    def rescale_critic(self, factor: float, shift: float = 0.0) -> None:
        """Make the critic predict ``factor * v + shift``, as far as it can."""
        if (layer := self._value_layer) is not None:
            layer.weight.mul_(factor)
            if layer.bias is not None:
                layer.bias.mul_(factor).add_(shift)


def _renew_footing(layer: layers.Layer, columns: np.ndarray, before: Footing, moments: InputMoments) -> Footing:
    weights = layer.weight[:, columns]
    after, factor = before.renewed(moments, weights.norm(dim=0).cpu().numpy())
    shrunk = weights * weights.new_tensor(factor.astype(np.float32))
    layer.weight[:, columns] = shrunk.to(layer.weight.dtype)
    if layer.bias is not None:  # at rest, the layer gives what it gave
        layer.bias.add_((weights - shrunk) @ weights.new_tensor(before.centre.astype(np.float32)))
    return after


def _joined(moments: InputMoments, rows: np.ndarray | OneHotRows, *settings: Any) -> np.ndarray:
    """``moments.joined_by`` as a table. The empty columns of one-hot rows are never written out."""
    if not isinstance(rows, OneHotRows):
        return np.array(moments.joined_by(rows, *settings))
    table = np.array(moments.joined_by(np.zeros((1, rows.shape[1])), *settings, repeats=len(rows)))  # type: ignore[misc, arg-type]
    columns, occupied = rows.occupied()
    table[:, columns] = InputMoments(*(part[columns] for part in moments)).joined_by(occupied, *settings)
    return table


def reward_size(statistics: Statistics) -> RewardSize:
    return RewardSize(*statistics.get("reward_size", ()))


def measure_rewards(statistics: Statistics, rewards: np.ndarray, ranks: Ranks) -> bool:
    """Returns whether they have become so much smaller that the statistics were forgotten, and the critic should be too."""
    before = reward_size(statistics)
    after = before.joined_by(*ranks.sum(np.array([before.squares_of(rewards), len(rewards)])).tolist())
    statistics["reward_size"] = tuple(after)
    if shrunk := bool(before.finished) and after.value * REWARD_DROP < before.value:
        for name in REWARD_STATISTICS:
            statistics.pop(name, None)
    return shrunk
