"""The one place where an env is stepped. Whole-episode and online learning both draw on it."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback, EvalCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, unwrap_vec_normalize

from sb3_reinforce.networks import Learner
from sb3_reinforce.rollouts.callback_locals import LastDecision
from sb3_reinforce.rollouts.cut import Cut
from sb3_reinforce.rollouts.stepping import make_stepper
from sb3_reinforce.rollouts.vector_env import GymVectorAdapter
from sb3_reinforce.spaces.actions import action_translator
from sb3_reinforce.spaces.masks import MASK_METHOD, mask_checker
from sb3_reinforce.spaces.observations import Observations, map_observations, take
from sb3_reinforce.spaces.steps import Steps

#: Observations, actions, masks, rewards, dones, infos, and the envs that only reset in this step (None if none did).
type Transition = tuple[Observations, np.ndarray, np.ndarray | None, np.ndarray, np.ndarray, Any, np.ndarray | None]


def reset_mark(env: VecEnv) -> Any:
    """An object that a ``VecEnv`` replaces whenever it is reset."""
    return getattr(env.unwrapped, "_seeds", None)


def _all_callbacks(callback: Any) -> Iterator[Any]:
    yield callback
    children = callback.callbacks if isinstance(callback, CallbackList) else []
    for child in (*children, getattr(callback, "callback", None), getattr(callback, "callback_on_new_best", None)):
        if callable(child) or isinstance(child, BaseCallback):
            yield from _all_callbacks(child)


def _members(env: Any) -> set[int]:
    core = env.unwrapped
    return {id(one.unwrapped) for one in core.envs} if isinstance(core, DummyVecEnv) else set()


class Interaction:
    """A model playing in an env. It keeps the model's ``num_timesteps`` and ``_last_obs``, and calls the callback.

    :param masked: Whether to ask the env for its action masks.
    """

    def __init__(
        self,
        model: Any,
        env: VecEnv,
        callback: BaseCallback,
        learner: Learner,
        rng: np.random.Generator,
        masked: bool,
        sde_sample_freq: int,
    ) -> None:
        self.model, self.env, self.callback, self.learner = model, env, callback, learner
        self.rng, self.masked, self.sde_sample_freq = rng, masked, sde_sample_freq
        self._noise: Iterator[np.ndarray] | None = None
        #: Set when a callback has reset the env, as evaluating in it does. The episodes under way are then lost.
        self.disturbed = False
        #: Where the envs stand in their episodes before the first step.
        self.cut = Cut.between_episodes(env.num_envs)
        #: The envs whose actions matter; None while that is all of them.
        self._playing: np.ndarray | None = None
        self.listening = type(callback) is not ConvertCallback or callback.callback is not None

    def reset(self, seed: int | None = None) -> None:
        if seed is not None:
            self.env.seed(seed)
        self.model._last_obs = self.env.reset()
        self.model._run.last_reset, self.disturbed = reset_mark(self.env), False
        self.model._last_episode_starts = np.ones(self.env.num_envs, dtype=bool)
        self.cut = Cut.between_episodes(self.env.num_envs)

    def wait(self, envs: list[int]) -> None:
        """The ``transitions`` under way need no more steps from these envs."""
        self.stepper.wait(envs)
        if not self.stepper.needs_waiting_actions:
            self._waiting[envs] = True
            self._playing = np.flatnonzero(~self._waiting)

    def raw_observations(self) -> Observations:
        """A copy of the latest, from before any ``VecNormalize``, whose moving statistics make one look like several."""
        normalizer = unwrap_vec_normalize(self.env)
        return map_observations(np.array, self.model._last_obs if normalizer is None else normalizer.get_original_obs())

    @cached_property
    def may_change_model(self) -> bool:
        """Whether any callback is other than SB3's own, which leave the policy and the optimizers alone."""
        return any(type(one).__module__ != BaseCallback.__module__ for one in _all_callbacks(self.callback))

    @cached_property
    def may_reset_early(self) -> bool:
        """False under ``Monitor(allow_early_resets=False)``."""
        return not self.env.has_attr("allow_early_resets") or all(self.env.get_attr("allow_early_resets"))

    def record_episodes(self, infos: list[dict[str, Any]]) -> None:
        """Count finished episodes in the logged statistics, given their last infos."""
        # A NaN score is about to be refused, and would spoil the mean for a hundred episodes.
        infos = [info for info in infos if "episode" not in info or math.isfinite(info["episode"]["r"])]
        self.model._update_info_buffer(infos, [True] * len(infos))

    def transitions(self, greedy: bool = False) -> Iterator[Transition]:
        """Step for as long as the caller asks. Ends, without yielding the last step, if the callback stops or disturbs it."""
        self.stepper = make_stepper(self.env, self.masked)
        self._waiting = np.zeros(self.env.num_envs, dtype=bool)
        self._playing = None
        return self._transitions(greedy)

    def _transitions(self, greedy: bool) -> Iterator[Transition]:
        model, env, callback, methods = self.model, self.env, self.callback, self.learner.methods
        n_envs = env.num_envs
        self._noise = self._noise or self.learner.noise(self.rng, n_envs)
        act = self.learner.player(self._noise, greedy, n_envs, self.sde_sample_freq, self.cut.memories)
        translate, step = action_translator(methods.policy), self.stepper.step
        check_masks = mask_checker(env.action_space) if self.masked else None
        adapter = env.unwrapped if isinstance(env.unwrapped, GymVectorAdapter) else None
        listening = self.listening
        decision = LastDecision(methods, n_envs, self.cut.memories)
        observations = map_observations(np.array, model._last_obs)
        starts: Any = model._last_episode_starts
        idle = masks = None
        actions: Any = None
        # An LSTM's memory and gSDE's noise have a row for every env.
        acts_for_all = methods.recurrent or getattr(methods.policy, "use_sde", False)
        # EvalCallback(env) puts a VecEnv of its own around the very env that we play in.
        others: list[Any] = [one.eval_env for one in _all_callbacks(callback) if isinstance(one, EvalCallback)]
        twins = [other for other in others if _members(other) & _members(env)]
        n_steps, marks = 0, [(one.unwrapped, reset_mark(one)) for one in (env, *twins)]
        while True:
            if adapter is not None:
                idle = adapter.idle
            if check_masks is not None:
                masks = check_masks(env.env_method(MASK_METHOD), n_envs, idle)
            if (playing := self._playing) is None or acts_for_all or actions is None:
                actions = act(observations, starts, masks)
            else:
                actions = actions.copy()
                actions[playing] = act(take(observations, playing), starts[playing], None if masks is None else masks[playing])
            if translate is not None:
                env_actions = translate(actions, observations)
            else:  # an env may edit an array that it is handed
                env_actions = actions if actions.ndim == 1 else actions.copy()
            new_observations, rewards, dones, infos = step(env_actions)
            paused = playing is not None and not self.stepper.steps_waiting_envs
            model.num_timesteps += len(playing) if paused else n_envs  # type: ignore[arg-type]
            if listening:
                decision.record(Steps(observations, actions, masks, starts))
                callback.update_locals(
                    {
                        "actions": actions,
                        "clipped_actions": env_actions,
                        "action_masks": masks,
                        "episode_starts": starts,
                        "new_obs": new_observations,
                        "rewards": rewards,
                        "dones": dones,
                        "infos": infos,
                        "n_steps": n_steps,
                        "last_decision": decision,
                    }
                )
                n_steps += 1
                if not callback.on_step():
                    return
                for core, mark in marks:
                    if getattr(core, "_seeds", None) is not mark:
                        self.disturbed = True
                        return
            model._last_obs = new_observations
            unbegun = self._waiting if paused else idle
            model._last_episode_starts = starts = dones if unbegun is None else dones | unbegun
            yield observations, actions, masks, rewards, dones, infos, idle
            observations = new_observations
