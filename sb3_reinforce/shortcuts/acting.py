"""Choosing a stock policy's actions without building torch distributions."""

from collections.abc import Callable, Iterator
from itertools import chain, repeat
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_reinforce.policies.features import extract
from sb3_reinforce.policies.methods import PolicyMethods
from sb3_reinforce.policies.recurrence import lstm_states
from sb3_reinforce.shortcuts import stock
from sb3_reinforce.shortcuts.closed_forms import Categorical, ClosedForm, apply_masks
from sb3_reinforce.spaces.observations import Observations

NOISE_BLOCK_VALUES = 1024


class QuickActor:
    """In NumPy from where the modules are stock too, and up to there through the modules, as the stock methods call them."""

    def __init__(self, methods: PolicyMethods, form: ClosedForm) -> None:
        self._methods, self._policy, self.form = methods, methods.policy, form
        self._log_std = stock.log_std_of(self._policy)
        network = stock.numpy_actor(methods) or stock.numpy_actor(methods, self._features_in_numpy)
        #: What the closed form takes, for a policy without memory.
        self.output: Callable[[Observations], np.ndarray] = self._by_modules if network is None else network.forward

    @staticmethod
    def of(methods: PolicyMethods) -> QuickActor | None:
        form = stock.closed_form(methods)
        return None if form is None else QuickActor(methods, form)

    def _features(self, observations: Observations) -> th.Tensor:
        return extract(self._policy, self._policy.pi_features_extractor, self._methods.observation_tensors(observations))

    def _features_in_numpy(self, observations: Observations) -> np.ndarray:
        with th.no_grad():
            return self._features(observations).detach().float().numpy()

    def _output_from(self, features: th.Tensor) -> np.ndarray:
        output = self._policy.action_net(self._policy.mlp_extractor.policy_net(features))
        if self._log_std is not None:
            output = th.cat([output, self._log_std.expand_as(output)], dim=1)
        values = output.detach().float().cpu().numpy()
        return values.reshape(-1, self.form.size) if isinstance(self.form, Categorical) else values

    def _by_modules(self, observations: Observations) -> np.ndarray:
        with th.no_grad():
            return self._output_from(self._features(observations))

    def output_with_memory(self, observations: Observations, memory: Any, starts: np.ndarray) -> tuple[np.ndarray, Any]:
        with th.no_grad():
            memory = _lstm_step(self._policy.lstm_actor, self._features(observations), memory, starts)
            return self._output_from(memory[0][-1]), memory

    def noise(self, rng: np.random.Generator, n_envs: int) -> Iterator[np.ndarray]:
        """One step's noise at a time, drawn in blocks."""
        shape = max(1, NOISE_BLOCK_VALUES // (n_envs * self.form.size)), n_envs
        return chain.from_iterable(self.form.noise(rng, shape) for _ in repeat(None))

    def for_play(self, noise: Iterator[np.ndarray] | None, memories: np.ndarray | None = None) -> Callable[..., np.ndarray]:
        """See ``networks.acting.Actor``. Without ``noise`` it is greedy."""
        draw = (repeat(None) if noise is None else noise).__next__
        choose, output_of = self.form.choose, self.output
        memory = None if memories is None else lstm_states(th.as_tensor(memories, device=self._methods.device)).pi

        def act(observations: Observations, starts: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
            output = output_of(observations)
            if (drawn := draw()) is not None and len(drawn) != len(output):  # some envs are waiting
                drawn = drawn[: len(output)]
            return choose(output if masks is None else apply_masks(output, masks), drawn)

        def act_with_memory(observations: Observations, starts: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
            nonlocal memory
            output, memory = self.output_with_memory(observations, memory, starts)
            return choose(apply_masks(output, masks), draw())

        return act_with_memory if self._methods.recurrent else act


def _lstm_step(lstm: nn.LSTM, features: th.Tensor, memory: Any, starts: np.ndarray) -> tuple[th.Tensor, th.Tensor]:
    """The next (hidden, cell) state, forgetting the rows that start an episode."""
    if memory is None:
        memory = (features.new_zeros(lstm.num_layers, len(features), lstm.hidden_size),) * 2
    elif starts.any():
        keep = th.as_tensor(~starts, device=features.device)[None, :, None]
        memory = memory[0] * keep, memory[1] * keep
    if type(lstm) is not nn.LSTM or stock.is_hooked(lstm):
        return lstm(features[None], memory)[1]
    # The module reorders its weights on every call, which costs several times the step itself.
    layers = []
    for index, weights in enumerate(lstm.all_weights):
        layers.append(th.lstm_cell(features, (memory[0][index], memory[1][index]), *weights))
        features = layers[-1][0]
    hidden, cell = zip(*layers, strict=True)
    return th.stack(hidden), th.stack(cell)
