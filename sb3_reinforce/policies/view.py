"""A policy taken apart into an actor network, a distribution and a critic network, on the quickest valid path."""

from functools import cached_property
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import nn

from sb3_reinforce.policies import catalogue, heads
from sb3_reinforce.policies.features import example_observation, extract
from sb3_reinforce.policies.linear import LinearPolicy
from sb3_reinforce.policies.network import Network, Observations, Steps, map_observations
from sb3_reinforce.policies.numpy_features import numpy_features
from sb3_reinforce.policies.numpy_network import ACTIVATIONS, Activation, NumpyNetwork
from sb3_reinforce.policies.recurrence import LstmState, run_one_step, run_over_episodes
from sb3_reinforce.policies.state_dependent_std import StateDependentStdPolicy
from sb3_reinforce.policies.torch_network import TorchFunction, TorchNetwork

STOCK_DISTRIBUTIONS = ("stable_baselines3.common.distributions", "sb3_contrib.common.maskable.distributions")


def _is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or "forward" in vars(module))


class PolicyView:
    """There are three paths, and the first that is certain to compute what the policy does is taken.

    1. NumPy, for exact stock types on the CPU.
    2. The policy's torch modules with our closed-form distributions, if it overrides no computing method.
    3. The policy's own ``forward``, ``evaluate_actions`` and ``predict_values``.

    :param policy: An actor-critic policy of SB3's or sb3-contrib's.
    :param q_net: A last layer for the critic with one output per action, in place of ``value_net``.
    """

    def __init__(self, policy: Any, q_net: nn.Linear | None = None) -> None:
        self.policy = policy
        self.q_net = q_net
        self.value_layer = policy.value_net if q_net is None else q_net
        self.device = policy.device
        self.recurrent = catalogue.is_recurrent(type(policy))
        self.maskable = catalogue.is_maskable(type(policy))
        self.custom = (
            catalogue.overrides(policy, catalogue.COMPUTING_METHODS)
            or _is_hooked(policy)
            or _is_hooked(policy.mlp_extractor)
            or not hasattr(policy.mlp_extractor, "forward_actor")
            or type(policy.action_dist).__module__ not in STOCK_DISTRIBUTIONS
        )
        #: Whether only the policy itself can sample an action.
        self.opaque = self.custom or getattr(policy, "use_sde", False)
        self.closed_form_head = self._closed_form_head()
        self.head = heads.Opaque() if self.opaque and q_net is None else self.closed_form_head
        self._actor_function: TorchFunction = self._actor_by_policy if self.opaque else self._actor_by_modules
        self._critic_function = self._critic_by_policy if self.custom and q_net is None else self._critic_by_modules
        self.actor: Network = self._numpy_actor() or TorchNetwork(self._actor_function, self._actor_parameters)
        self.remember_layout()

    @cached_property
    def critic(self) -> Network:
        network = None
        if isinstance(self.actor, NumpyNetwork):
            network = self._numpy(self.policy.vf_features_extractor, self.policy.mlp_extractor.value_net, self.value_layer)
        return network or TorchNetwork(self._critic_function, self._critic_parameters)

    def _closed_form_head(self) -> heads.Head:
        policy, space = self.policy, self.policy.action_space
        if isinstance(space, spaces.Discrete):
            return heads.Categorical(int(space.n), policy.min_action_prob if isinstance(policy, LinearPolicy) else 0.0)
        if isinstance(space, spaces.MultiDiscrete):
            return heads.MultiCategorical(space.nvec.tolist())
        size = get_action_dim(space)
        if isinstance(space, spaces.MultiBinary):
            return heads.MultiCategorical([2] * size) if self.maskable else heads.Bernoulli(size)
        state_dependent = isinstance(policy, LinearPolicy | StateDependentStdPolicy)
        return heads.Gaussian(size, policy.log_std_init if state_dependent else 0.0)

    def distribution(self, output: np.ndarray, steps: Steps) -> np.ndarray:
        """The actor's output, masked and prepared for the head's methods."""
        return self.head.prepare(heads.apply_masks(output, steps.masks) if self.head.takes_masks else output)

    # Noticing that the policy was changed under us

    def remember_layout(self) -> None:
        modules = [*self.policy.modules(), self.value_layer]
        self._tables = [table for m in modules for table in (m._modules, m._forward_hooks, m._forward_pre_hooks)]
        self._table_copies = [table.copy() for table in self._tables]
        self._tensor_tables = [table for m in modules for table in (m._parameters, m._buffers) if table]
        self._addresses = self._current_addresses()

    def _current_addresses(self) -> list[int]:
        return [tensor.data_ptr() for table in self._tensor_tables for tensor in table.values() if tensor is not None]

    def describes(self, policy: Any) -> bool:
        """False once a module or hook was added or replaced, or a weight moved in memory, as ``load_from_vector`` does."""
        return policy is self.policy and self._tables == self._table_copies and self._addresses == self._current_addresses()

    # Path 1

    @cached_property
    def _numpy_is_valid(self) -> bool:
        policy = self.policy
        parameters = [parameter for _, parameter in policy.named_parameters(remove_duplicate=False)]
        return (
            catalogue.is_stock(type(policy))
            and not (self.opaque or self.recurrent)
            and type(policy.mlp_extractor) is MlpExtractor
            and len(set(parameters)) == len(parameters)
            and all(p.requires_grad and p.is_cpu and p.dtype == th.float32 and not p._backward_hooks for p in parameters)
            and not any(map(_is_hooked, policy.modules()))
        )

    def _numpy_actor(self) -> NumpyNetwork | None:
        if not self._numpy_is_valid:
            return None
        policy = self.policy
        return self._numpy(
            policy.pi_features_extractor,
            policy.mlp_extractor.policy_net,
            policy.action_net,
            log_std=getattr(policy, "log_std", None),
            rows_per_step=int(policy.action_space.n) if getattr(policy, "action_features", None) else 1,
        )

    def _numpy(self, extractor: nn.Module, hidden: nn.Module, last: nn.Module, **options: Any) -> NumpyNetwork | None:
        features = numpy_features(extractor, self.policy.observation_space, self.policy.normalize_images)
        if features is None or type(hidden) is not nn.Sequential or type(last) is not nn.Linear:
            return None
        layers: list[tuple[nn.Linear, Activation | None]] = []
        for module in [*hidden, last]:
            if type(module) is nn.Linear:
                layers.append((module, None))
            elif type(module) in ACTIVATIONS and layers and layers[-1][1] is None:
                layers[-1] = (layers[-1][0], ACTIVATIONS[type(module)])
            else:
                return None
        return NumpyNetwork(features, layers, **options)

    # Path 2

    def to_torch(self, observations: Observations) -> Any:
        return map_observations(lambda part: th.as_tensor(part, device=self.device), observations)

    def _output_from(self, features: th.Tensor) -> th.Tensor:
        policy = self.policy
        output = policy.action_net(policy.mlp_extractor.forward_actor(features))
        if isinstance(self.head, heads.Categorical):
            return output.reshape(-1, self.head.size)
        if "log_std" in policy._parameters:
            return th.cat([output, policy.log_std.expand_as(output)], dim=1)
        return output

    def _features(self, steps: Steps, extractor: nn.Module, lstm: nn.LSTM | None) -> th.Tensor:
        features = extract(self.policy, extractor, self.to_torch(steps.observations))
        if lstm is None:
            return features
        assert steps.starts is not None
        return run_over_episodes(lstm, features, steps.starts)

    def _actor_by_modules(self, steps: Steps) -> th.Tensor:
        lstm = self.policy.lstm_actor if self.recurrent else None
        return self._output_from(self._features(steps, self.policy.pi_features_extractor, lstm))

    def _critic_by_modules(self, steps: Steps) -> th.Tensor:
        policy = self.policy
        if self.recurrent and policy.shared_lstm:
            features = self._features(steps, policy.vf_features_extractor, policy.lstm_actor).detach()
        else:
            features = self._features(steps, policy.vf_features_extractor, policy.lstm_critic if self.recurrent else None)
            if self.recurrent and policy.lstm_critic is None:
                features = policy.critic(features)
        return self.value_layer(policy.mlp_extractor.forward_critic(features))

    def recurrent_step(
        self, observations: Observations, state: LstmState | None, starts: np.ndarray
    ) -> tuple[np.ndarray, LstmState]:
        """The actor's output for one step of each row, and the LSTM's next state."""
        with th.no_grad():
            features = extract(self.policy, self.policy.pi_features_extractor, self.to_torch(observations))
            state = run_one_step(self.policy.lstm_actor, features, state, starts)
            return self._output_from(state[0][-1]).cpu().numpy(), state

    # Path 3

    def _mask_arguments(self, steps: Steps) -> dict[str, np.ndarray]:
        return {} if steps.masks is None else {"action_masks": steps.masks}

    def sample_by_policy(self, steps: Steps, greedy: bool) -> np.ndarray:
        observations = self.to_torch(steps.observations)
        with th.no_grad():
            if self.custom:
                actions = self.policy(observations, *([True] if greedy else []), **self._mask_arguments(steps))[0]
            else:
                actions = self.policy.get_distribution(observations).get_actions(deterministic=greedy)
        actions = actions.cpu().numpy().reshape(len(actions), -1)
        return actions[:, 0] if isinstance(self.policy.action_space, spaces.Discrete) else actions

    def _actor_by_policy(self, steps: Steps) -> th.Tensor:
        observations = self.to_torch(steps.observations)
        if self.q_net is not None:
            return self.policy.get_distribution(observations, **self._mask_arguments(steps)).distribution.logits
        actions = th.as_tensor(steps.actions, device=self.device)
        if self.custom:
            _, log_prob, entropy = self.policy.evaluate_actions(observations, actions, **self._mask_arguments(steps))
        else:
            distribution = self.policy.get_distribution(observations)
            log_prob, entropy = distribution.log_prob(actions), distribution.entropy()
        return th.stack([log_prob, -log_prob if entropy is None else entropy], dim=1)

    def _critic_by_policy(self, steps: Steps) -> th.Tensor:
        return self.policy.predict_values(self.to_torch(steps.observations)).reshape(-1, 1)

    # Whose weights are whose

    def all_parameters(self) -> list[nn.Parameter]:
        return [*self.policy.parameters(), *([] if self.q_net is None else self.q_net.parameters())]

    @cached_property
    def reached_parameters(self) -> tuple[set[nn.Parameter], set[nn.Parameter]]:
        """The trainable weights that the actor's output depends on, and those that the critic's does."""
        policy = self.policy
        actions = example_observation(policy.action_space)
        actions = actions if isinstance(policy.action_space, spaces.Discrete) else actions.reshape(1, -1).astype(np.float32)
        probe = Steps(example_observation(policy.observation_space), actions, None, np.ones(1, dtype=bool))
        trainable = [parameter for parameter in self.all_parameters() if parameter.requires_grad]

        def reached(function: TorchFunction) -> set[nn.Parameter]:
            with th.enable_grad():
                total = function(probe).sum()
            if not total.requires_grad:
                return set()
            gradients = th.autograd.grad(total, trainable, allow_unused=True)
            return {parameter for parameter, gradient in zip(trainable, gradients, strict=True) if gradient is not None}

        if policy.training:
            policy.set_training_mode(False)
        found = reached(self._actor_function), reached(self._critic_function)
        with th.no_grad():  # SB3's distribution keeps its last graph, and a policy that holds one cannot be deep-copied
            self._actor_function(probe)
        return found

    # A weight that the probe missed may serve other inputs, so only the other side's own are left out.

    def _actor_parameters(self) -> list[nn.Parameter]:
        actor, critic = self.reached_parameters
        return [p for p in self.policy.parameters() if p.requires_grad and (p in actor or p not in critic)]

    def _critic_parameters(self) -> list[nn.Parameter]:
        actor, critic = self.reached_parameters
        return [p for p in self.all_parameters() if p.requires_grad and (p in critic or p not in actor)]
