"""The running statistics inside a policy: those of observation normalisers and batch-norm layers."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch as th
from torch.nn.modules.batchnorm import _NormBase

from sb3_reinforce.policies.methods import PolicyMethods
from sb3_reinforce.policies.normalizer import ObservationNormalizer
from sb3_reinforce.policies.steps import Steps
from sb3_reinforce.ranks import Ranks


class InputStatistics:
    def __init__(self, methods: PolicyMethods) -> None:
        self._methods, modules = methods, list(methods.policy.modules())
        self._normalizers = [module for module in modules if isinstance(module, ObservationNormalizer)]
        self._batch_norms = [module for module in modules if isinstance(module, _NormBase) and module.track_running_stats]

    def __bool__(self) -> bool:
        return bool(self._normalizers or self._batch_norms)

    @th.no_grad()
    def update(self, chunks: Iterable[Steps], ranks: Ranks) -> None:
        """Show them the steps that were just learned from."""
        if not self:
            return
        moments = {normalizer: np.zeros((3, normalizer.features_dim)) for normalizer in self._normalizers}
        for steps in chunks:
            inputs: dict[Any, Any] = {}
            with ExitStack() as undo:
                for normalizer in self._normalizers:
                    undo.enter_context(normalizer.register_forward_pre_hook(inputs.__setitem__))
                for layer in self._batch_norms:
                    undo.callback(layer.train(len(steps.actions) > 1).eval)
                data = self._methods.to_torch(steps)
                self._methods.log_prob_and_entropy(data)
                self._methods.values(data)
            for normalizer, (observations,) in inputs.items():
                moments[normalizer] += normalizer.moments(normalizer.flatten(observations).cpu().numpy())
        for normalizer, total in moments.items():
            normalizer.update(ranks.sum(total))
        if ranks.count > 1:
            for buffer in (buffer for layer in self._batch_norms for buffer in layer.buffers()):
                buffer.copy_(th.as_tensor(ranks.mean(buffer.cpu().numpy())))
