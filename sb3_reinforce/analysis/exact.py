"""A policy's exact value and gradient on a finite env, by linear solves.

The env needs a transition table as in Gymnasium's toy-text envs: ``P[state][action]`` lists
``(probability, next_state, reward, terminated)``, and ``initial_state_distrib`` is the start distribution. The
observation of a state is its index, unless the env has an ``observation_of(state)`` method. Time limits and action
masks are no part of the table.
"""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces, wrappers
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecCheckNan, VecEnv, VecEnvWrapper, VecMonitor, VecVideoRecorder

# The solves are dense: this many states take 800 MB.
MAX_STATES = 10_000
#: Layers that only watch, or cut episodes short. A subclass is as harmless if it overrides none of ``PLAYING_METHODS``.
HARMLESS = (
    *(gym.Wrapper, wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker, wrappers.RecordEpisodeStatistics),
    *(wrappers.RecordVideo, wrappers.RenderCollection, wrappers.HumanRendering),
    *(Monitor, DummyVecEnv, VecMonitor, VecCheckNan, VecVideoRecorder),
)
PLAYING_METHODS = ("step", "step_async", "step_wait", "reset")
#: Where the envs live whose ``step`` is known to follow their table.
TABULAR_MODULES = ("gymnasium.envs.toy_text.", "sb3_reinforce.envs.")


class NoTableError(ValueError):
    """The env is not one whose exact values can be computed."""


def _plays_as(env: Any, kind: type) -> bool:
    """Whether ``env`` is a ``kind`` that steps and resets by that class's own methods."""
    names = [name for name in PLAYING_METHODS if hasattr(kind, name)]
    return isinstance(env, kind) and all(
        getattr(getattr(env, name), "__func__", None) is getattr(kind, name) for name in names
    )


def _core(env: Any, maskable: bool) -> Any:
    """The env under its wrappers. Whatever is not known to leave the table true is refused."""
    if maskable and not isinstance(env, VecEnv) and hasattr(env, "action_masks"):
        raise NoTableError("The transition table does not say which actions are masked. Use an unmasked policy.")
    if isinstance(env, gym.Wrapper | VecEnvWrapper | DummyVecEnv):
        # Our monitors only watch too, and importing RL Zoo replaces Gymnasium's TimeLimit with one of its own.
        module = type(env).__module__
        known = (isinstance(env, Monitor) and module.startswith("sb3_reinforce.")) or module == "rl_zoo3.gym_patches"
        if not any(_plays_as(env, kind) for kind in (*HARMLESS, *[type(env)] * known)):
            raise NoTableError(f"{type(env).__name__} may change what the transition table says. Pass env= without it.")
        if not isinstance(env, DummyVecEnv):
            return _core(env.env if isinstance(env, gym.Wrapper) else env.venv, maskable)
        first, *others = (_core(one, maskable) for one in env.envs)
        if any(
            one.P != first.P or not np.array_equal(one.initial_state_distrib, first.initial_state_distrib) for one in others
        ):
            raise NoTableError("The envs have different transition tables. Pass one of them as env=.")
        return first
    if not (hasattr(env, "P") and hasattr(env, "initial_state_distrib") and len(env.P) <= MAX_STATES):
        raise NoTableError(
            f"Exact values need an env with a transition table P, of at most {MAX_STATES:,} states, and an "
            f"initial_state_distrib. {env} is not one. Pass env=, such as FrozenLake-v1 or ShortCorridor-v0."
        )
    # An env with a table of its own vouches for it. One that inherits a table and plays otherwise does not.
    stock = next((kind for kind in type(env).__mro__ if kind.__module__.startswith(TABULAR_MODULES)), None)
    if (stock and not _plays_as(env, stock)) or getattr(env, "fickle_passenger", False):
        raise NoTableError(
            f"{type(env).__name__} may not follow its transition table: it has its own step() or reset(), or a fickle "
            "passenger. Pass env= without that."
        )
    return env


@dataclass
class _Chain:
    """The Markov chain of a policy. The table's entries are laid flat."""

    states: np.ndarray
    actions: np.ndarray
    chances: np.ndarray
    successors: np.ndarray
    rewards: np.ndarray
    continues: np.ndarray
    start: np.ndarray
    #: pi(a | s), with its autograd graph.
    policy: th.Tensor

    @classmethod
    def of(cls, model: BaseAlgorithm, env: Any, needs_rewards: bool = True) -> _Chain:
        if needs_rewards and getattr(model, "reward_hook", None) is not None:
            raise NoTableError("The transition table does not hold the reward_hook's rewards. Set model.reward_hook = None.")
        env = model.get_env() if env is None else gym.make(env) if isinstance(env, str) else env
        core = _core(env, hasattr(getattr(model.policy, "action_dist", None), "apply_masking"))
        if not isinstance(model.action_space, spaces.Discrete) or hasattr(model.policy, "lstm_actor"):
            raise NoTableError("Exact values need Discrete actions and a policy without memory.")
        if core.observation_space != model.observation_space or core.action_space != model.action_space:
            raise NoTableError(f"The spaces of {core} are not the model's. Pass the env that it was made for.")
        n_states = len(core.P)
        entries = [(s, a, *outcome) for s in range(n_states) for a in range(len(core.P[s])) for outcome in core.P[s][a]]
        states, actions, chances, successors, rewards, ended = map(np.array, zip(*entries, strict=True))
        observations = np.array([getattr(core, "observation_of", int)(state) for state in range(n_states)])
        policy: Any = model.policy
        policy.set_training_mode(False)
        tensor = policy.obs_to_tensor(observations)[0]
        with th.enable_grad():
            pi = policy.get_distribution(tensor).distribution.logits.cpu().double().softmax(dim=1)
        with th.no_grad():
            greedy, _, log_prob = (part.cpu() for part in policy(tensor, deterministic=True))
        if not th.allclose(pi[th.arange(n_states), greedy], log_prob.double().exp(), atol=1e-4):
            raise NoTableError("The policy's forward() does not act by its get_distribution(). Override that to match.")
        start = np.asarray(core.initial_state_distrib, dtype=np.float64)
        return cls(states, actions, chances, successors, rewards, ~ended.astype(bool), start, pi)

    def step(self) -> tuple[np.ndarray, np.ndarray]:
        """The matrix of moves that do not end the episode, and each state's expected reward."""
        flow = self.policy.detach().numpy()[self.states, self.actions] * self.chances
        moves = np.zeros((len(self.start), len(self.start)))
        np.add.at(moves, (self.states, self.successors), flow * self.continues)
        return moves, np.bincount(self.states, flow * self.rewards)

    def solve(self, gamma: float) -> tuple[np.ndarray, np.ndarray]:
        """v and eta."""
        if not 0 <= gamma <= 1:
            raise ValueError(f"gamma must be a number from 0 to 1, not {gamma!r}.")
        moves, rewards = self.step()
        system = np.eye(len(moves)) - gamma * moves
        try:
            values, lifetimes = np.linalg.solve(system, np.stack([rewards, np.ones(len(moves))], axis=1)).T
            finite = 0 < lifetimes.min() <= lifetimes.max() < 1e13
        except np.linalg.LinAlgError:
            finite = False
        if not finite:
            raise NoTableError("Some episodes never end under this policy. Use gamma < 1, or exact_average_reward().")
        return values, np.linalg.solve(system.T, self.start)


def _gamma(model: Any, gamma: float | None) -> float:
    return model.gamma if gamma is None else gamma


def exact_values(model: BaseAlgorithm, env: Any = None, gamma: float | None = None) -> np.ndarray:
    """v(s) for each state, from the env's transition table ``P`` and its ``initial_state_distrib``.

    Time limits are no part of the table. Whatever else could make it untrue is refused with a ``ValueError``:

    - a wrapper with its own ``step`` or ``reset``, other than Gymnasium's and SB3's monitors, recorders, checkers and
      ``TimeLimit``;
    - a subclass of a toy-text env or corridor with its own ``step`` or ``reset``, Taxi's ``fickle_passenger``, or a
      ``VecEnv`` of different tables;
    - a ``reward_hook``, action masks, a recurrent policy, or a ``forward`` that disagrees with ``get_distribution``.

    :param model: Any SB3 actor-critic model with ``Discrete`` actions.
    :param env: An env of up to 10,000 states, or its id. By default the model's.
    :param gamma: The discount factor. By default the model's.
    """
    return _Chain.of(model, env).solve(_gamma(model, gamma))[0]


def state_visitation(model: BaseAlgorithm, env: Any = None, gamma: float | None = None) -> np.ndarray:
    """eta(s) = sum_k gamma^k Pr(S_k = s). Divided by its sum, it is the on-policy distribution mu.

    ``model``, ``env`` and ``gamma`` are as in ``exact_values``.
    """
    return _Chain.of(model, env, needs_rewards=False).solve(_gamma(model, gamma))[1]


def exact_score(model: BaseAlgorithm, env: Any = None, gamma: float | None = None) -> float:
    """J: the expected return from the start. ``model``, ``env`` and ``gamma`` are as in ``exact_values``."""
    chain = _Chain.of(model, env)
    return float(chain.start @ chain.solve(_gamma(model, gamma))[0])


def exact_gradient(model: BaseAlgorithm, env: Any = None, gamma: float | None = None) -> dict[str, np.ndarray]:
    """grad J = sum_s eta(s) sum_a q(s, a) grad pi(a | s), by the name of each of the actor's weights.

    Where ``min_action_prob`` binds, this is what the floored grad ln pi estimates, which is not the derivative of J.
    ``model``, ``env`` and ``gamma`` are as in ``exact_values``.
    """
    chain, gamma = _Chain.of(model, env), _gamma(model, gamma)
    values, visits = chain.solve(gamma)
    q = np.zeros(chain.policy.shape)
    returns = chain.rewards + gamma * chain.continues * values[chain.successors]
    np.add.at(q, (chain.states, chain.actions), chain.chances * returns)
    named = {name: weight for name, weight in model.policy.named_parameters() if weight.requires_grad}
    gradients = th.autograd.grad(chain.policy, list(named.values()), th.as_tensor(visits[:, None] * q), allow_unused=True)
    return {name: part.cpu().double().numpy() for name, part in zip(named, gradients, strict=True) if part is not None}


def exact_average_reward(model: BaseAlgorithm, env: Any = None) -> float:
    """The long-run reward per step. A termination leads back to the start.

    ``model`` and ``env`` are as in ``exact_values``.
    """
    chain = _Chain.of(model, env)
    moves, rewards = chain.step()
    moves += np.outer(1 - moves.sum(axis=1), chain.start)
    # Discounted visits tend to the long-run distribution as gamma nears 1, also where the chain has separate parts.
    visits = np.linalg.solve(np.eye(len(moves)) - (1 - 1e-10) * moves.T, chain.start)
    return float(visits @ rewards / visits.sum())
