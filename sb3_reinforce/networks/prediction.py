"""``predict``, by the same means as learning acts."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_reinforce.shortcuts.acting import QuickActor
from sb3_reinforce.shortcuts.closed_forms import ClosedForm, apply_masks
from sb3_reinforce.shortcuts.stock import Layout, methods_of
from sb3_reinforce.spaces.actions import action_translator
from sb3_reinforce.spaces.masks import mask_checker
from sb3_reinforce.spaces.observations import Observations, all_finite, count_rows, map_observations, refuse_outside
from sb3_reinforce.spaces.steps import Steps

type State = tuple[np.ndarray, ...] | None


class TorchNoise:
    """Torch's global generator, which SB3's ``predict`` also draws from. Evaluating never disturbs learning's noise."""

    @staticmethod
    def gumbel(size: tuple[int, ...]) -> np.ndarray:
        return -np.log(th.empty(size, dtype=th.float64).exponential_().numpy())

    @staticmethod
    def standard_normal(size: tuple[int, ...]) -> np.ndarray:
        return th.randn(size).numpy()


class Predictor:
    """Gives what ``policy.predict`` gives, and also takes masks for a recurrent policy."""

    def __init__(self, policy: Any) -> None:
        self.layout, self._methods = Layout(policy), methods_of(policy)
        self._policy = policy = self._methods.policy
        self._quick = QuickActor.of(self._methods)
        self._check_masks = mask_checker(policy.action_space) if self._methods.takes_masks else None
        self._translate = action_translator(policy)
        self._integer_box = self._translate is not None and policy.action_space.dtype.kind in "iu"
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
        tensors, vectorized = self._policy.obs_to_tensor(observation)
        return map_observations(lambda tensor: tensor.cpu().numpy(), tensors), vectorized

    def __call__(
        self, observation: Any, state: State, episode_start: Any, deterministic: bool, masks: Any
    ) -> tuple[np.ndarray, State]:
        policy, methods, quick = self._policy, self._methods, self._quick
        if masks is not None and self._check_masks is None:
            raise ValueError("This policy does not use action_masks. Train with 'MaskableMlpPolicy' or 'MlpLstmPolicy'.")
        if type(observation) is tuple:  # SB3 explains the mistake of passing the (observation, info) from reset()
            policy.predict(observation)
        if policy.training:
            policy.set_training_mode(False)
        if quick is None and (masks is None or methods.maskable):
            if not isinstance(policy.observation_space, spaces.Box):  # pixels are spared a second conversion
                refuse_outside(policy.observation_space, self._as_rows(observation)[0])
            extra = {} if masks is None else {"action_masks": masks}
            actions, state = policy.predict(observation, state, episode_start, deterministic, **extra)
            return (actions.round().astype(policy.action_space.dtype) if self._integer_box else actions), state
        rows, vectorized = self._as_rows(observation)
        if not all_finite(rows):
            raise ValueError("predict() was given a NaN or infinite observation. Fix the env or the code that made it.")
        if masks is not None and self._check_masks is not None:
            masks = self._check_masks(masks, count_rows(rows))
        if methods.recurrent:
            actions, state = self._act_with_memory(rows, state, episode_start, deterministic, masks)
        else:
            assert quick is not None
            actions = _choose(quick.form, quick.output(rows), masks, deterministic)
        if self._translate:
            actions = self._translate(actions, rows)
        return (actions if vectorized else actions.squeeze(0)), state

    def _act_with_memory(
        self, rows: Observations, state: State, episode_start: Any, deterministic: bool, masks: Any
    ) -> tuple[np.ndarray, State]:
        memory: Any = state and tuple(th.as_tensor(part, dtype=th.float32, device=self._methods.device) for part in state)
        starts = np.full(count_rows(rows), False if episode_start is None else episode_start, dtype=bool)
        if self._quick is None:
            memories = memory and th.stack(2 * memory).permute(2, 0, 1, 3)
            actions, (memory, _) = self._methods.act(Steps(rows, None, masks, starts, memories), None, deterministic)
        else:
            output, memory = self._quick.output_with_memory(rows, memory, starts)
            actions = _choose(self._quick.form, output, masks, deterministic)
        return actions, tuple(part.cpu().numpy() for part in memory)


def _choose(form: ClosedForm, output: np.ndarray, masks: np.ndarray | None, deterministic: bool) -> np.ndarray:
    return form.choose(apply_masks(output, masks), None if deterministic else form.noise(TorchNoise, (len(output),)))
