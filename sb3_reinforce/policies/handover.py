"""Keeping the actor's features extractor when a policy that has two hands its weights to one that has one.

A default PPO lists its one extractor under the actor's name and under the critic's, so its ``state_dict`` has our keys.
``load_state_dict`` would copy both of ours into it, the critic's last, and nothing on our side is called but the tensors.
"""

import warnings
from collections import OrderedDict
from typing import Any, override

import torch as th
from torch import nn

ACTOR, CRITIC = "pi_features_extractor.", "vf_features_extractor."


class _Handed(th.Tensor):
    """An ordinary tensor, except that the critic's will not be copied over the actor's."""

    is_actors: bool
    #: Shared by the two: where the actor's was last copied to.
    destination: list[th.Tensor]

    @classmethod
    @override
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if function is th.Tensor.copy_ and isinstance(source := args[1], cls):
            if source.is_actors:
                source.destination[:] = args[:1]
            elif source.destination and source.destination.pop() is args[0]:
                warnings.warn(
                    "The receiving policy has one features extractor, so it was given the actor's, and its values are off "
                    "until it trains. For the critic's too, build it with policy_kwargs=dict(share_features_extractor=False).",
                    stacklevel=2,
                )
                return args[0]
        with th._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
        if function is th.Tensor.detach:  # nn.Parameter() requires that it keeps the type
            return _handed(result, args[0].is_actors, args[0].destination)
        return result

    @override
    def __setattr__(self, name: str, value: Any) -> None:
        if name != "_is_param":
            return super().__setattr__(name, value)
        # load_state_dict(assign=True) is making a weight of the actor's.
        self.destination[:] = [self]
        vars(self).clear()
        self.__class__ = nn.Parameter  # type: ignore[assignment]

    @override
    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(th.Tensor).__reduce_ex__(protocol)

    @override
    def __deepcopy__(self, memo: dict[int, Any]) -> th.Tensor:
        return _handed(self.clone(), self.is_actors, memo.setdefault(id(self.destination), []))


class _AlwaysCopied(dict[str, Any]):
    """A module's metadata, by which ``assign=True`` copies all the same. Only a copy reveals where a tensor goes."""

    @override
    def get(self, key: str, default: Any = None) -> Any:
        return False if key == "assign_to_params_buffers" else super().get(key, default)

    @override
    def __reduce_ex__(self, protocol: Any) -> Any:
        return OrderedDict(self).__reduce_ex__(protocol)


def _handed(tensor: th.Tensor, is_actors: bool, destination: list[th.Tensor]) -> _Handed:
    marked = tensor.as_subclass(_Handed)
    marked.is_actors, marked.destination = is_actors, destination
    return marked


def mark_extractors(policy: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """A ``state_dict`` hook."""
    tables = getattr(state, "_metadata", {})
    tables.update({name: _AlwaysCopied(table) for name, table in tables.items() if f"{name}.".startswith(prefix + CRITIC)})
    for actors in [key for key in state if key.startswith(prefix + ACTOR)]:
        critics = actors.replace(ACTOR, CRITIC, 1)
        if type(state[actors]) is th.Tensor and type(state.get(critics)) is th.Tensor:
            destination: list[th.Tensor] = []
            state[actors], state[critics] = (
                _handed(state[actors], True, destination),
                _handed(state[critics], False, destination),
            )
