"""A model's policy bound to its optimizers and to whichever shortcuts it allows, for as long as none of them is replaced."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_reinforce.estimators.batch import Samples
from sb3_reinforce.estimators.gradients import Network, Pass
from sb3_reinforce.estimators.step_rules import MeanDivergence
from sb3_reinforce.estimators.weights import Undo, Weights, follow_replacements, snapshot
from sb3_reinforce.networks.acting import Actor, policy_actor
from sb3_reinforce.networks.autograd import AutogradDivergence, AutogradNetwork
from sb3_reinforce.policies import CachedEncoder
from sb3_reinforce.ranks import Ranks
from sb3_reinforce.scaling.scaling import Scaling
from sb3_reinforce.shortcuts import stock
from sb3_reinforce.shortcuts.acting import QuickActor
from sb3_reinforce.shortcuts.flat_optimizer import FlatWeights, VectorWeights
from sb3_reinforce.shortcuts.numpy_network import NumpyNetwork
from sb3_reinforce.shortcuts.numpy_policy import NumpyActor
from sb3_reinforce.shortcuts.one_hot import OneHotFeatures
from sb3_reinforce.spaces.steps import Steps
from sb3_reinforce.threads import OneThread, on_one_thread

#: An actor with fewer weights is quicker on one thread, unless it applies them many times to each observation.
FEW_WEIGHTS = 100_000
#: Fewer rows than this never wake a pool, so they are spared the cost of limiting it.
MANY_ROWS = 16
MAX_CPU_WEIGHTS = 200_000
REUSING_MODULES = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention, CachedEncoder)


class Learner:
    """
    :param per_step: Whether the actor moves at every step, and so needs a quick optimizer as the critic does.
    :param scaled: Whether steps are taken in standardised coordinates.
    """

    def __init__(self, policy: Any, critic_optimizer: Any, q_net: nn.Linear | None, per_step: bool, scaled: bool) -> None:
        # The gradient must be that of the policy that acted, so dropout and batch norm stay in evaluation mode.
        policy.set_training_mode(False)
        self.methods = methods = stock.methods_of(policy, q_net)
        follow_replacements(policy.optimizer, list(policy.parameters()))
        if critic_optimizer is not None:
            follow_replacements(critic_optimizer, methods.all_parameters())
        self.actor: Network = self._numpy_actor() or AutogradNetwork(
            methods, self._log_prob_and_entropy, methods.parameters[0]
        )
        quick = self.actor.network if isinstance(self.actor, NumpyActor) else self.actor
        self.actor_weights = _bind(quick, policy.optimizer, "policy", per_step)
        self._critic_optimizer = critic_optimizer
        if critic_optimizer is not None:
            self.critic_weights = _bind(self.critic, critic_optimizer, "critic", True)
        # Binding may have moved the weights in memory, so what depends on their place comes after it.
        self.quick_actor = QuickActor.of(methods)
        self._layout = stock.Layout(policy, q_net)
        self._parameters = methods.all_parameters()
        self._states = list(map(_state_of, self._parameters))
        self._buffers = list(policy.buffers())
        few = sum(parameter.numel() for parameter in self.actor.parameters) < FEW_WEIGHTS
        #: Whether a pass through the actor costs little.
        self._is_small = few and not any(isinstance(module, REUSING_MODULES) for module in policy.modules())
        #: Whether its gradients are taken in NumPy.
        self.is_quick = isinstance(quick, NumpyNetwork)
        networks = [quick] if critic_optimizer is None else [quick, self.critic]
        #: Whether neither network writes out its one-hot inputs.
        self.looks_up_observations = all(isinstance(getattr(one, "features", None), OneHotFeatures) for one in networks)
        trained = {weight for network in networks for weight in network.parameters}
        quick_inputs = {one.parameters[0]: one.features for one in networks if isinstance(one, NumpyNetwork)}
        self.scaling = Scaling(methods, trained, critic_optimizer is not None, scaled, quick_inputs)

    def _numpy_actor(self) -> NumpyActor | None:
        network, form = stock.numpy_actor(self.methods), stock.closed_form(self.methods)
        return NumpyActor(network, form) if network and form and stock.can_differentiate(network, self.methods) else None

    def _log_prob_and_entropy(self, data: Steps) -> th.Tensor:
        return th.stack(self.methods.log_prob_and_entropy(data), dim=1)

    @cached_property
    def critic(self) -> Network:
        network = stock.numpy_critic(self.methods)
        if network and stock.can_differentiate(network, self.methods):
            return network
        return AutogradNetwork(self.methods, self.methods.values, self.methods.parameters[1])

    def noise(self, rng: np.random.Generator, n_envs: int) -> Iterator[np.ndarray] | None:
        """For ``player``. None where torch's generator is used."""
        return None if self.quick_actor is None else self.quick_actor.noise(rng, n_envs)

    def player(self, noise: Any, greedy: bool, n_envs: int, sde_sample_freq: int, memories: np.ndarray | None) -> Actor:
        """What chooses the actions for one stretch of play. An LSTM starts from ``memories``, if they are given."""
        if self.quick_actor is None:
            return self.with_threads(policy_actor(self.methods, greedy, n_envs, sde_sample_freq, memories), n_envs)
        return self.with_threads(self.quick_actor.for_play(None if greedy else noise, memories), n_envs)

    def pull_gradient(self, pull: Callable[[np.ndarray], np.ndarray], steps: Steps, done: Any = None) -> np.ndarray | float:
        """The gradient, summed over ``steps``, that has the slope ``pull(means)`` at the actions' means.

        :param done: A pass of the actor over these steps, if one has been made.
        """
        forward: Pass
        if isinstance(self.actor, NumpyActor):
            forward = (done or self.actor.forward_pass(steps)).network_pass
        else:
            forward = AutogradNetwork(self.methods, self.methods.means, self.actor.parameters).forward_pass(steps)
        slope = pull(forward.output[:, : steps.actions.shape[1]])
        if not np.count_nonzero(slope):
            return 0.0
        return forward.gradient(np.pad(slope, [(0, 0), (0, forward.output.shape[1] - slope.shape[1])]))

    def threads(self) -> AbstractContextManager[None]:
        """Enter this around work on the networks. The env and callbacks keep the process's threads."""
        return OneThread() if self._is_small else nullcontext()

    def with_threads(self, function: Callable[..., Any], n_rows: int) -> Callable[..., Any]:
        """The same for a function that is called at every step."""
        return on_one_thread(function) if self._is_small and n_rows >= MANY_ROWS else function

    def is_current(self, policy: Any, critic_optimizer: th.optim.Optimizer | None) -> bool:
        return (
            self._layout.describes(policy)
            and not policy.training
            and self._states == list(map(_state_of, self._parameters))
            and self.actor_weights.is_current(policy.optimizer)
            and (critic_optimizer is None or self.critic_weights.is_current(critic_optimizer))
        )

    def snapshot(self) -> Undo:
        optimizers = [optimizer for optimizer in (self.actor_weights.optimizer, self._critic_optimizer) if optimizer]
        weights = {id(weight): weight for weight in (*self._parameters, *self._optimized())}
        return snapshot([*weights.values(), *self._buffers], optimizers)

    def _optimized(self) -> list[nn.Parameter]:
        return [parameter for group in self.actor_weights.optimizer.param_groups for parameter in group["params"]]

    def samples(self, steps: Steps, advantages: np.ndarray, returns: np.ndarray) -> Samples:
        data = self.methods.to_torch(steps)
        of_policy, of_critic = (
            th.as_tensor(part.astype(np.float32), device=self.methods.device) for part in (advantages, returns)
        )
        return Samples(
            data.observations, data.actions, data.action_masks, data.episode_starts, of_policy, of_critic, data.memories
        )

    def backpropagate(self, loss_of: Callable[[Samples], th.Tensor], chunks: Iterable[Samples]) -> float:
        """Leave the gradient of the chunks' summed loss in each weight's ``grad``, and return that loss."""
        for parameter in (*self._parameters, *self._optimized()):
            parameter.grad = None
        total = 0.0
        with self.methods.differentiating():
            for data in chunks:
                loss = loss_of(data)
                if not isinstance(loss, th.Tensor) or loss.numel() != 1:
                    raise ValueError("policy_loss must return a tensor with one number: the sum over the rows. Add .sum().")
                if self.actor.parameters:
                    loss.backward()
                total += loss.item()
        return total

    def stock_gradient(self, chunks: Iterable[tuple[Steps, np.ndarray]], ent_coef: float) -> tuple[float, np.ndarray]:
        """The stock ``policy_loss`` of steps with their advantages, and its uphill gradient, without a graph."""
        loss, gradient = 0.0, None
        for steps, advantages in chunks:
            forward = self.actor.forward_pass(steps)
            coefficients = np.empty((len(advantages), 2 if ent_coef else 1), np.float32)
            coefficients[:, 0], coefficients[:, 1:] = advantages, ent_coef
            loss -= float(np.vdot(coefficients, forward.output[:, : coefficients.shape[1]]))
            gradient = forward.gradient(coefficients) if gradient is None else gradient + forward.gradient(coefficients)
        return loss, np.asarray(gradient)

    def weights_with_gradient(self, ranks: Ranks) -> Weights:
        """The actor's; and any others of its optimizer that the loss reached, such as those of an auxiliary head."""
        own = set(self.actor.parameters)
        others = [parameter for parameter in self._optimized() if parameter not in own]
        reached = ranks.sum(np.array([parameter.grad is not None for parameter in others], dtype=np.float32))
        if not reached.any():
            return self.actor_weights
        extra = [parameter for parameter, count in zip(others, reached, strict=True) if count]
        return Weights([*self.actor.parameters, *extra], self.actor_weights.optimizer, "policy")

    def divergence(self, sample: list[Steps], ranks: Ranks) -> MeanDivergence:
        actor = self.actor
        chunks: list[Any] = [
            actor.forward_pass(steps)
            if isinstance(actor, NumpyActor)
            else AutogradDivergence(self.methods, actor.parameters, steps)
            for steps in sample
        ]
        return MeanDivergence(chunks, sum(len(steps.actions) for steps in sample), ranks)


def is_quicker_on_cpu(policy: Any) -> bool:
    actor = stock.numpy_actor(stock.methods_of(policy))
    return actor is not None and actor.size < MAX_CPU_WEIGHTS


def _state_of(weight: nn.Parameter) -> tuple[Any, ...]:
    return weight.requires_grad, not weight._backward_hooks, not weight._post_accumulate_grad_hooks


def _bind(network: Network, optimizer: th.optim.Optimizer, whose: str, per_step: bool) -> Weights:
    if not isinstance(network, NumpyNetwork):
        return Weights(network.parameters, optimizer, whose)
    return (FlatWeights if per_step and FlatWeights.suits(network, optimizer) else VectorWeights)(network, optimizer, whose)
