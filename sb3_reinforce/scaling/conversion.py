"""A new network's one conversion. Its weights were drawn for standardised numbers, and must speak in the env's units."""

import warnings
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_reinforce.policies import StateDependentStdPolicy
from sb3_reinforce.scaling.actions import initial_sigmas
from sb3_reinforce.scaling.layers import Layer, action_range

WIDEST_SIGMA = 5
#: A few steps show less than the inputs' range. After this many, a first layer starts at half its usual size.
HALF_SIZE_STEPS = 64
#: SB3 draws each row of a policy's last layer with a norm of 0.01, so that it starts with no preference.
NO_PREFERENCE = 0.011
#: A first layer suits its inputs if the median size of its units' outputs lies between these.
SUITABLE_SIZES = 0.02, 5.0
#: An initialisation writes to a weight a few times, and an optimizer once for each step.
TRAINED_VERSION = 16


@th.no_grad()
def start_in_action_range(policy: Any, keep_sigma: bool) -> None:
    """Read a last layer as being in half-ranges about the middle of a ``Box``, if it is as small as torch draws one."""
    if (found := action_range(policy)) is None:
        return
    layer, (middle, half_range) = policy.action_net, (th.from_numpy(part.astype(np.float32)) for part in found)
    if max(layer.weight.abs().max(), layer.bias.abs().max()) > layer.in_features**-0.5:
        return
    log_sigma, log_std = (
        half_range.new_tensor(initial_sigmas(found[1]).astype(np.float32)).log(),
        getattr(policy, "log_std", None),
    )
    layer.weight[: len(middle)] *= half_range[:, None]
    layer.bias[: len(middle)] = layer.bias[: len(middle)] * half_range + middle
    if isinstance(policy, StateDependentStdPolicy) and not keep_sigma:
        layer.bias[len(middle) :] += log_sigma
    elif isinstance(log_std, nn.Parameter) and not (keep_sigma or log_std.any()):
        log_std.add_(log_sigma if log_std.shape[-1] == len(log_sigma) else log_sigma.mean())
    if log_std is not None and log_std.min().exp() > WIDEST_SIGMA * half_range.max():
        warnings.warn(
            "log_std_init is in the env's units, and is so wide for these bounds that nearly every action will be clipped. "
            "Delete it, and sigma starts at a share of the range.",
            stacklevel=2,
        )


def note_loading(module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A ``load_state_dict`` pre-hook. Weights that were loaded are never converted."""
    if any(prefix + name in state for name in module._parameters):
        module.was_loaded = True


def _matrix(weight: th.Tensor) -> np.ndarray:
    return weight.detach().cpu().float().numpy().astype(np.float64)


def has_preferences(policy: Any) -> bool:
    """Whether the last layer has left the near-zero at which SB3 starts it."""
    if type(last := getattr(policy, "action_net", None)) is not nn.Linear:
        return True
    norms = np.linalg.norm(_matrix(last.weight), axis=1)
    if found := action_range(policy):
        norms = norms[: len(found[1])] / found[1]
    return bool(norms.max() > NO_PREFERENCE)


def suits(layer: Layer, inputs: np.ndarray) -> bool:
    """Whether its units are neither overdriven by these inputs nor deaf to them."""
    outputs = inputs @ _matrix(layer.weight).T + (0 if layer.bias is None else _matrix(layer.bias))
    sizes = np.mean(outputs**2, axis=0) ** 0.5
    return bool(SUITABLE_SIZES[0] < np.median(sizes) < SUITABLE_SIZES[1])


def was_trained_or_loaded(policy: nn.Module, weights: list[nn.Parameter]) -> bool:
    """Training on large raw inputs leaves a first layer as overdriven as a random one, so no batch can tell them apart."""
    loaded = any(getattr(module, "was_loaded", False) for module in policy.modules())
    return loaded or any(weight._version > TRAINED_VERSION for weight in weights)


@th.no_grad()
def convert(layer: Layer, centre: np.ndarray, gains: np.ndarray, n_steps: int) -> None:
    """Make the layer give for inputs in the env's units what it gave for standardised ones."""
    if layer.bias is None:
        return
    drawn = _matrix(layer.weight)
    weight = (drawn * gains * n_steps / (n_steps + HALF_SIZE_STEPS)).astype(np.float32)
    # An input of unknown scale starts with no weight. What it had goes to the bias, so that no unit starts dead.
    unknown = np.broadcast_to(gains == 0, drawn.shape)
    shift = drawn.sum(axis=1, where=unknown) / unknown.sum(axis=1).clip(min=1) ** 0.5 - weight @ centre
    layer.weight.copy_(th.from_numpy(weight))
    layer.bias.add_(layer.bias.new_tensor(shift.astype(np.float32)))
