"""A model's policy bound to its optimizers, for as long as none of them is replaced."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch as th
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from sb3_reinforce.estimators.weights import bind_weights
from sb3_reinforce.policies.network import Steps
from sb3_reinforce.policies.normalizer import ObservationNormalizer
from sb3_reinforce.policies.numpy_features import flattened
from sb3_reinforce.policies.view import PolicyView
from sb3_reinforce.ranks import Ranks


class Learner:
    def __init__(self, policy: Any, critic_optimizer: th.optim.Optimizer | None, q_net: nn.Linear | None) -> None:
        # The score must be that of the policy that acted, so dropout and batch norm stay in evaluation mode.
        policy.set_training_mode(False)
        self.view = view = PolicyView(policy, q_net)
        self.actor = bind_weights(view.actor, policy.optimizer, "policy")
        self.critic = None if critic_optimizer is None else bind_weights(view.critic, critic_optimizer, "critic")
        view.remember_layout()
        self._parameters = view.all_parameters()
        self._trainable = [parameter.requires_grad for parameter in self._parameters]
        modules = list(policy.modules())
        self._normalizers = [module for module in modules if isinstance(module, ObservationNormalizer)]
        self._batch_norms = [module for module in modules if isinstance(module, _NormBase) and module.track_running_stats]
        self._statistics = [buffer for module in self._normalizers + self._batch_norms for buffer in module.buffers()]
        self.has_input_statistics = bool(self._statistics)

    def is_current(self, policy: Any, critic_optimizer: th.optim.Optimizer | None) -> bool:
        return (
            self.view.describes(policy)
            and not policy.training
            and self._trainable == [parameter.requires_grad for parameter in self._parameters]
            and self.actor.is_current(policy.optimizer)
            and (self.critic is None or (critic_optimizer is not None and self.critic.is_current(critic_optimizer)))
        )

    def snapshot(self) -> Callable[[], None]:
        """A function that puts the weights, optimizers and input statistics back as they are now."""
        restorers = [weights.snapshot() for weights in (self.actor, self.critic) if weights is not None]
        copies = [buffer.clone() for buffer in self._statistics]

        def restore() -> None:
            for restorer in restorers:
                restorer()
            for buffer, copy in zip(self._statistics, copies, strict=True):
                buffer.copy_(copy)

        return restore

    def update_input_statistics(self, chunks: Iterable[Steps], ranks: Ranks) -> None:
        """Show observation normalisers and batch-norm layers the steps that were just learned from."""
        if not self.has_input_statistics:
            return
        moments = {normalizer: np.zeros((3, normalizer.features_dim)) for normalizer in self._normalizers}
        for steps in chunks:
            for normalizer in self._normalizers:
                moments[normalizer] += normalizer.moments(self._inputs_of(normalizer, steps))
            if self._batch_norms and len(steps.actions) > 1:
                self._update_batch_norms(steps)
        for normalizer, total in moments.items():
            normalizer.update(ranks.sum(total))
        if ranks.count > 1:
            for buffer in (buffer for layer in self._batch_norms for buffer in layer.buffers()):
                buffer.copy_(th.as_tensor(ranks.mean(buffer.cpu().numpy())))

    def _inputs_of(self, normalizer: ObservationNormalizer, steps: Steps) -> np.ndarray:
        policy = self.view.policy
        if normalizer in (policy.pi_features_extractor, policy.vf_features_extractor):
            return flattened(policy.observation_space, policy.normalize_images)(steps.observations)
        # It is a layer of the user's own network, so watch what reaches it.
        seen: list[th.Tensor] = []
        with normalizer.register_forward_pre_hook(lambda _, inputs: seen.append(normalizer.flatten(inputs[0]))):
            for network in (self.view.actor, self.view.critic):
                network.output(steps)
        return seen[0].cpu().numpy()

    def _update_batch_norms(self, steps: Steps) -> None:
        actor, critic = self.view.actor, self.view.critic
        try:
            for layer in self._batch_norms:
                layer.train()
            actor.output(steps)
            critic.output(steps)
        finally:
            for layer in self._batch_norms:
                layer.eval()
