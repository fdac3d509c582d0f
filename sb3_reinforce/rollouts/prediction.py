"""``predict`` on the paths that learning acts on."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_reinforce.policies.catalogue import overrides
from sb3_reinforce.policies.heads import apply_masks
from sb3_reinforce.policies.network import Observations, Steps, all_finite, map_observations
from sb3_reinforce.policies.view import PolicyView
from sb3_reinforce.rollouts.acting import action_translator
from sb3_reinforce.rollouts.masks import checked_masks

State = tuple[np.ndarray, ...] | None


class TorchNoise:
    """Torch's global generator, which SB3's ``predict`` also draws from. Evaluating never disturbs learning's noise."""

    @staticmethod
    def gumbel(size: tuple[int, ...]) -> np.ndarray:
        return -np.log(th.empty(size, dtype=th.float64).exponential_().numpy())

    @staticmethod
    def standard_normal(size: tuple[int, ...]) -> np.ndarray:
        return th.randn(size).numpy()


class Predictor:
    """Gives what ``policy.predict`` gives, without building torch distributions."""

    def __init__(self, policy: Any) -> None:
        self.view = view = PolicyView(policy)
        self._by_policy = view.opaque or overrides(policy, ("predict", "_predict", "obs_to_tensor"))
        self._takes_masks = view.maskable or (view.recurrent and view.head.takes_masks)
        self._translate = action_translator(policy)
        self._shape = policy.observation_space.shape
        self._discrete = isinstance(policy.observation_space, spaces.Discrete)

    def _as_rows(self, observation: Any) -> tuple[Observations, bool]:
        """The observations with a batch axis, and whether they came with one."""
        if type(observation) is np.ndarray and observation.flags.c_contiguous:
            if observation.shape == self._shape:
                return observation[None], False
            if observation.shape[1:] == self._shape and observation.ndim:
                return observation, True
        elif self._discrete and isinstance(observation, int | np.integer):
            return np.array([observation]), False
        tensors, vectorized = self.view.policy.obs_to_tensor(observation)
        return map_observations(lambda tensor: tensor.cpu().numpy(), tensors), vectorized

    def __call__(
        self, observation: Any, state: State, episode_start: Any, deterministic: bool, masks: Any
    ) -> tuple[np.ndarray, State]:
        view, head = self.view, self.view.head
        if masks is not None and not self._takes_masks:
            raise ValueError("This policy does not use action_masks. Train with 'MaskableMlpPolicy' or 'MlpLstmPolicy'.")
        # SB3 explains the mistake of passing the (observation, info) tuple from reset().
        if self._by_policy or type(observation) is tuple:
            extra = {} if masks is None else {"action_masks": masks}
            return view.policy.predict(observation, state, episode_start, deterministic, **extra)
        if view.policy.training:
            view.policy.set_training_mode(False)
        rows, vectorized = self._as_rows(observation)
        if not all_finite(rows):
            raise ValueError("predict() was given a NaN or infinite observation. Fix the env or the code that made it.")
        if view.recurrent:
            memory: Any = state and tuple(th.as_tensor(part, dtype=th.float32, device=view.device) for part in state)
            starts = np.array(False if episode_start is None else episode_start, dtype=bool, ndmin=1)
            output, memory = view.recurrent_step(rows, memory, starts)
            state = tuple(part.cpu().numpy() for part in memory)
        else:
            output = view.actor.output(Steps(rows))
        if masks is not None:
            output = apply_masks(output, checked_masks(masks, head, len(output)))
        actions = head.choose(output, None if deterministic else head.noise(TorchNoise, (len(output),)))
        if self._translate:
            actions = self._translate(actions, rows)
        return (actions if vectorized else actions.squeeze(0)), state
