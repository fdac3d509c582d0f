"""The running statistics inside a policy: those of observation normalisers and batch-norm layers.

Only an update may change the policy. So when statistics move, the weights that follow them make up for it; and where no
weights can, the statistics stay those of the first batch.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import numpy as np
import torch as th
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from sb3_reinforce.policies.methods import PolicyMethods
from sb3_reinforce.policies.normalizer import ObservationNormalizer
from sb3_reinforce.ranks import Ranks
from sb3_reinforce.scaling.layers import Layer, linear_layers, watch
from sb3_reinforce.spaces.steps import Steps


class Normalizers:
    def __init__(self, methods: PolicyMethods) -> None:
        self._methods, modules = methods, list(methods.policy.modules())
        self._normalizers = [module for module in modules if isinstance(module, ObservationNormalizer)]
        self._batch_norms: list[Any] = [one for one in modules if isinstance(one, _NormBase) and one.track_running_stats]

    def __bool__(self) -> bool:
        return bool(self._normalizers or self._batch_norms)

    @cached_property
    def _readers(self) -> dict[nn.Module, list[Layer]]:
        """For each normaliser whose output goes to linear layers with a bias and nowhere else: those layers."""
        layers = {layer.module: layer for layer in linear_layers(self._methods.policy).values() if layer.bias is not None}
        outputs: list[tuple[nn.Module, th.Tensor]] = []
        readers: dict[nn.Module, dict[nn.Module, Layer]] = {normalizer: {} for normalizer in self._normalizers}

        def mark(normalizer: nn.Module, _: Any, output: th.Tensor) -> th.Tensor:
            outputs.append((normalizer, output.detach().requires_grad_()))
            return outputs[-1][1]

        def cut(module: nn.Module, inputs: tuple[Any, ...]) -> Any:
            for normalizer, output in outputs:
                if inputs[0].data_ptr() == output.data_ptr() and inputs[0].shape[-1] == output.shape[-1]:
                    readers[normalizer][module] = layers[module]
                    return inputs[0].detach(), *inputs[1:]

        with self._methods.differentiating(), ExitStack() as hooks:
            for normalizer in self._normalizers:
                hooks.enter_context(normalizer.register_forward_hook(mark))
            total: Any = sum(output.sum() for output in watch(self._methods, self._methods.example(), layers, cut))
            leaks = th.autograd.grad(total, [output for _, output in outputs], allow_unused=True)
        leaking = {normalizer for (normalizer, _), leak in zip(outputs, leaks, strict=True) if leak is not None}
        return {normalizer: list(found.values()) for normalizer, found in readers.items() if normalizer not in leaking}

    @th.no_grad()
    def update(self, chunks: Iterable[Steps], ranks: Ranks, converting: bool) -> None:
        """Show them the steps that were just learned from.

        :param converting: The policy is being converted to the env's units, so there is none to keep yet.
        """
        if not self:
            return
        # One that has seen nothing passes its input on as it is, and so it stays for weights that were made to read that.
        normalizers = [one for one in self._normalizers if (one in self._readers if one.count else converting)]
        fresh = {one for one in self._batch_norms if converting and not one.num_batches_tracked}
        batch_norms = [one for one in self._batch_norms if one in fresh or (one.affine and one.weight.requires_grad)]
        moments = {normalizer: np.zeros((3, normalizer.features_dim)) for normalizer in normalizers}
        before = [(layer.running_mean.clone(), (layer.running_var + layer.eps).sqrt()) for layer in batch_norms]
        for steps in chunks:
            inputs: dict[Any, Any] = {}
            with ExitStack() as undo:
                for layer in batch_norms:
                    undo.callback(layer.train(len(steps.actions) > 1).eval)
                    undo.callback(setattr, layer, "momentum", layer.momentum)
                    layer.momentum = 1.0 if layer in fresh else layer.momentum
                watch(self._methods, self._methods.to_torch(steps), normalizers, inputs.__setitem__)
            for normalizer, (observations,) in inputs.items():
                moments[normalizer] += normalizer.moments(normalizer.flatten(observations).detach().cpu().numpy())
        for normalizer, total in moments.items():
            _update_normalizer(normalizer, ranks.sum(total), self._readers[normalizer] if normalizer.count else [])
        for layer, (mean, std) in zip(batch_norms, before, strict=True):
            for buffer in layer.buffers() if ranks.count > 1 else ():
                buffer.copy_(th.as_tensor(ranks.mean(buffer.cpu().numpy())))
            if layer not in fresh:
                layer.bias += layer.weight * (layer.running_mean - mean) / std
                layer.weight *= (layer.running_var + layer.eps).sqrt() / std


def _update_normalizer(normalizer: ObservationNormalizer, moments: np.ndarray, readers: list[Layer]) -> None:
    mean, std = normalizer.mean.clone(), normalizer.std.clone()
    normalizer.update(moments)
    # A rare one-hot state is clipped, for which no weight can make up; and any scale tells its two values apart.
    frozen = th.as_tensor(normalizer.one_hot, device=mean.device) & bool(readers)
    normalizer.mean[frozen], normalizer.std[frozen] = mean[frozen], std[frozen]
    # Weights never learned anything of a feature that was constant, and must not be magnified when it first varies.
    varied = frozen | (std**2 > 2 * normalizer.epsilon)
    for _, weight, bias in readers:
        bias.add_(weight @ ((normalizer.mean - mean) / std * varied))  # type: ignore[union-attr]
        weight.mul_(normalizer.std / std * varied)
