"""What a policy computes, by its own methods. This is the definition to which every shortcut is held."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import CategoricalDistribution, MultiCategoricalDistribution
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn

from sb3_reinforce.policies import catalogue
from sb3_reinforce.policies.recurrence import lstm_states, over_episodes
from sb3_reinforce.spaces.observations import Nested, Observations, map_observations, refuse_outside
from sb3_reinforce.spaces.steps import Steps

#: Finite, so that an illegal action's p * ln p is 0 and not NaN.
ILLEGAL_LOGIT = -1e30


def torch_distributions(distribution: Any) -> list[th.distributions.Distribution]:
    """The independent torch distributions inside one of SB3's or sb3-contrib's."""
    parts = getattr(distribution, "distributions", None) or distribution.distribution
    return parts if isinstance(parts, list) else [parts]


def _masked(distribution: Any, masks: th.Tensor) -> Any:
    parts: Any = torch_distributions(distribution)
    logits = th.cat([part.logits for part in parts], dim=1).masked_fill(~masks, ILLEGAL_LOGIT)
    if hasattr(distribution, "action_dims"):
        return MultiCategoricalDistribution(distribution.action_dims).proba_distribution(logits)
    return CategoricalDistribution(distribution.action_dim).proba_distribution(logits)


class PolicyMethods:
    """Calls a policy as A2C, MaskablePPO or RecurrentPPO would. ``data`` is ``Steps`` of tensors, from ``to_torch``.

    :param q_net: A last layer for the critic with one output per action, in place of ``value_net``.
    :param stock: If so, ``get_distribution`` agrees with ``forward`` and ``evaluate_actions``, and spares the critic's pass.
    """

    def __init__(self, policy: Any, q_net: nn.Linear | None = None, stock: bool = False) -> None:
        self._forward, self.policy, self.q_net = policy, catalogue.uncompiled(policy), q_net
        self.stock, self.device = stock, self.policy.device
        self.recurrent = catalogue.is_recurrent(type(self.policy))
        self.maskable = catalogue.is_maskable(type(self.policy))
        choices = isinstance(self.policy.action_space, spaces.Discrete | spaces.MultiDiscrete)
        self.takes_masks = self.maskable or (self.recurrent and choices)
        # The same numbers in the order in which a CPU convolves them quickest. A CNN of the user's might call view().
        extractors = {type(getattr(self.policy, f"{part}_features_extractor", None)) for part in ("pi", "vf")}
        self._channels_last = stock and extractors == {NatureCNN} and self.device.type == "cpu"

    def observation_tensors(self, observations: Observations) -> Nested[th.Tensor]:
        refuse_outside(self.policy.observation_space, observations)
        return map_observations(lambda part: th.as_tensor(part, device=self.device), observations)

    def to_torch(self, steps: Steps) -> Steps:
        def tensor(values: Any, dtype: th.dtype | None = None) -> Any:
            return None if values is None else th.as_tensor(values, dtype=dtype, device=self.device)

        observations, starts = self.observation_tensors(steps.observations), tensor(steps.episode_starts, th.float32)
        return Steps(observations, tensor(steps.actions), tensor(steps.action_masks), starts, tensor(steps.memories))

    def act(self, steps: Steps, states: Any, greedy: bool) -> tuple[np.ndarray, Any]:
        """Flat actions for one step of each env, and a recurrent policy's next ``states``. The first are None."""
        data = self.to_torch(steps)
        options = {"deterministic": True} if greedy else {}
        if self.recurrent and states is None:
            states = lstm_states(self._memories(data, len(data.episode_starts)))
        with th.no_grad():
            if self._by_distribution(data):
                distribution, states = self.distribution(data, states)
                actions = distribution.get_actions(**options)
            elif self.recurrent:
                actions, _, _, states = self._forward(data.observations, states, data.episode_starts, **options)
            else:
                actions = self._forward(data.observations, **options, **self._mask_argument(data))[0]
        flat = actions.cpu().numpy().reshape(len(actions), -1)
        return (flat[:, 0] if isinstance(self.policy.action_space, spaces.Discrete) else flat), states

    @th.no_grad()
    def memories_after(self, steps: Steps) -> np.ndarray:
        """Those of a recurrent policy once it has seen episodes that are all of one length."""
        data = self.to_torch(steps)
        states = lstm_states(self._memories(data, int(steps.episode_starts.sum())))
        states = self._forward(data.observations, states, 0 * data.episode_starts, deterministic=True)[-1]
        return th.stack([*states.pi, *states.vf]).permute(2, 0, 1, 3).cpu().numpy()

    def distribution(self, data: Steps, states: Any = None) -> tuple[Any, Any]:
        """The masked action distribution, and a recurrent policy's states, of which the actor's have moved on."""
        if self.recurrent:
            distribution, memory = self.policy.get_distribution(data.observations, states.pi, data.episode_starts)
            states = states._replace(pi=memory)
        elif self.stock:
            distribution = self.policy.get_distribution(self._quickest_order(data.observations))
        else:
            return self.policy.get_distribution(data.observations, **self._mask_argument(data)), None
        # sb3-contrib's recurrent policies take no masks, and its maskable ones let an illegal logit above 1e8 through.
        return (distribution if data.action_masks is None else _masked(distribution, data.action_masks)), states

    def _quickest_order(self, observations: Any) -> Any:
        return observations.contiguous(memory_format=th.channels_last) if self._channels_last else observations

    def log_prob_and_entropy(self, data: Steps) -> tuple[th.Tensor, th.Tensor]:
        if not self.recurrent:
            return self._evaluate(data, None)
        both = self._by_row(lambda padded, states: th.stack(self._evaluate(padded, states), dim=1), data)
        return both[:, 0], both[:, 1]

    def _evaluate(self, data: Steps, states: Any) -> tuple[th.Tensor, th.Tensor]:
        if self._by_distribution(data):
            distribution, _ = self.distribution(data, states)
            log_prob, entropy = distribution.log_prob(data.actions), distribution.entropy()
        elif self.recurrent:
            _, log_prob, entropy = self.policy.evaluate_actions(data.observations, data.actions, states, data.episode_starts)
        else:
            _, log_prob, entropy = self.policy.evaluate_actions(data.observations, data.actions, **self._mask_argument(data))
        # A column would broadcast against the advantages. Without a formula for the entropy, A2C estimates it so too.
        return log_prob.reshape(-1), (-log_prob if entropy is None else entropy).reshape(-1)

    def probabilities(self, data: Steps) -> th.Tensor:
        """pi(a | s) for every ``Discrete`` action."""
        return self._by_row(lambda rows, states: self.distribution(rows, states)[0].distribution.probs, data)

    def means(self, data: Steps) -> th.Tensor:
        """Those of a ``Box``'s actions."""
        return self._by_row(lambda rows, states: self.distribution(rows, states)[0].distribution.mean, data)

    def values(self, data: Steps) -> th.Tensor:
        """v(s) as a column; with a ``q_net``, q(s, a) for every action."""
        return self._by_row(self._values, data)

    def _values(self, data: Steps, states: Any) -> th.Tensor:
        arguments = (states.vf, data.episode_starts) if self.recurrent else ()
        if self.q_net is None:
            return self.policy.predict_values(self._quickest_order(data.observations), *arguments).reshape(-1, 1)
        latents = []
        with self.policy.value_net.register_forward_pre_hook(lambda _, inputs: latents.append(inputs[0])):
            self.policy.predict_values(data.observations, *arguments)
        return self.q_net(latents[0])

    def _by_row(self, method: Callable[[Steps, Any], th.Tensor], data: Steps) -> th.Tensor:
        if not self.recurrent:
            return method(data, None)
        return over_episodes(method, data, self._memories(data, int(data.episode_starts.sum())))

    def _by_distribution(self, data: Steps) -> bool:
        return self.stock or (self.recurrent and data.action_masks is not None)

    def _mask_argument(self, data: Steps) -> dict[str, th.Tensor]:
        return {} if data.action_masks is None else {"action_masks": data.action_masks}

    def _memories(self, data: Steps, n_episodes: int) -> th.Tensor:
        n_layers, _, width = self.policy.lstm_hidden_state_shape
        return th.zeros(n_episodes, 4, n_layers, width, device=self.device) if data.memories is None else data.memories

    @contextmanager
    def differentiating(self) -> Iterator[None]:
        """Enter this around a forward pass that will be differentiated."""
        # SB3's distribution keeps its last graph, and a policy that holds one cannot be deep-copied.
        held = getattr(getattr(self.policy, "action_dist", None), "__dict__", {})
        before, cudnn = dict(held), th.backends.cudnn.enabled
        try:
            if self._has_rnn:  # cuDNN's have no gradient in evaluation mode, which is the mode that acted
                th.backends.cudnn.enabled = False
            with th.enable_grad():
                yield
        finally:
            if self._has_rnn:
                th.backends.cudnn.enabled = cudnn
            held.clear()
            held.update(before)

    @cached_property
    def _has_rnn(self) -> bool:
        return any(isinstance(module, nn.RNNBase) for module in self.policy.modules())

    def example(self) -> Steps:
        return self.to_torch(Steps.example(self.policy.observation_space, self.policy.action_space))

    def all_parameters(self) -> list[nn.Parameter]:
        return [*self.policy.parameters(), *([] if self.q_net is None else self.q_net.parameters())]

    @property
    def shares_weights(self) -> bool:
        return bool(set.intersection(*self._reached))

    @property
    def parameters(self) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
        """The actor's trainable weights, and the critic's. One that the example missed may serve other inputs."""
        actor, critic = self._reached
        return (
            [
                weight
                for weight in self.policy.parameters()
                if weight.requires_grad and (weight in actor or weight not in critic)
            ],
            [weight for weight in self.all_parameters() if weight.requires_grad and (weight in critic or weight not in actor)],
        )

    @cached_property
    def _reached(self) -> tuple[set[nn.Parameter], set[nn.Parameter]]:
        """The weights that the actor's output for an example depends on, and those that the critic's does."""
        trainable = [parameter for parameter in self.all_parameters() if parameter.requires_grad]

        def reached(output: th.Tensor) -> set[nn.Parameter]:
            if not output.requires_grad:
                return set()
            gradients = th.autograd.grad(output.sum(), trainable, allow_unused=True)
            return {parameter for parameter, gradient in zip(trainable, gradients, strict=True) if gradient is not None}

        with self.differentiating():
            return reached(self.log_prob_and_entropy(self.example())[0]), reached(self.values(self.example()))
