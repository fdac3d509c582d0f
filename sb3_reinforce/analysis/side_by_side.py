"""Many independent runs of a small linear learner, as one model with one set of weights for each env."""

from typing import Any, override

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from gymnasium.vector import VectorEnv, VectorObservationWrapper
from gymnasium.vector.utils import batch_space
from stable_baselines3.common.callbacks import BaseCallback


class _OwnBlock(VectorObservationWrapper):
    """Puts env i's observation in block i of a longer one, so that a linear policy gives it weights of its own."""

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        self.width = spaces.flatdim(env.single_observation_space)
        self.single_observation_space = spaces.Box(-np.inf, np.inf, (self.num_envs * self.width,), np.float32)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self._one_hot = isinstance(env.single_observation_space, spaces.Discrete)

    @override
    def observations(self, observations: Any) -> np.ndarray:
        n_envs = self.num_envs
        blocks = np.zeros((n_envs * n_envs, self.width), dtype=np.float32)
        blocks[:: n_envs + 1] = np.eye(self.width)[observations] if self._one_hot else observations.reshape(n_envs, -1)
        return blocks.reshape(n_envs, -1)


class _Scores(BaseCallback):
    def __init__(self, n_episodes: int) -> None:
        super().__init__()
        self.n_episodes = n_episodes
        self.rows: list[np.ndarray] = []

    @override
    def _on_rollout_end(self) -> None:
        self.rows.append(self.locals["rollout_buffer"].get().episode_scores)

    @override
    def _on_step(self) -> bool:
        return len(self.rows) < self.n_episodes


def run_side_by_side(
    algorithm: Any,
    env_id: str,
    n_runs: int,
    n_episodes: int,
    *,
    learning_rate: float,
    critic_learning_rate: float | None = None,
    initial_weights: Any = None,
    min_action_prob: float = 0.0,
    gamma: float = 1.0,
    discount_gradient: bool = True,
    stepwise: bool = True,
    seed: int | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Independent runs of the book's REINFORCE, with or without its baseline: a linear policy, SGD, one episode a batch.

    Each run has its own block of features, so no update of one run touches another's weights. The work of a step grows
    with the square of ``n_runs`` times the features, which suits up to a few hundred of those. ``initial_weights`` and
    ``min_action_prob`` are ``LinearPolicy``'s, for one run; ``gamma``, ``discount_gradient`` and ``stepwise`` are
    ``REINFORCE``'s.

    :param algorithm: ``REINFORCE`` or ``BaselineREINFORCE``.
    :param env_id: An env with ``Box`` or ``Discrete`` observations, best one with a vector entry point.
    :param n_runs: The number of runs.
    :param n_episodes: The episodes in each run.
    :param learning_rate: The policy's step size.
    :param critic_learning_rate: The critic's, which ``BaselineREINFORCE`` needs.
    :param seed: Seeds all the runs together.
    :return: The scores, of shape (runs, episodes), and the final weights, of shape (runs, actions, features).
    """
    env = _OwnBlock(gym.make_vec(env_id, n_runs))
    policy_kwargs = {"optimizer_class": th.optim.SGD, "min_action_prob": min_action_prob}
    if initial_weights is not None:
        policy_kwargs["initial_weights"] = np.tile(initial_weights, n_runs)
    # An update is averaged over envs, which the factor of n_runs undoes.
    rates = {"learning_rate": learning_rate * n_runs}
    if critic_learning_rate is not None:
        rates |= {"critic_learning_rate": critic_learning_rate * n_runs, "n_critic_epochs": 1}
    elif algorithm.algorithm == "BaselineREINFORCE":
        raise ValueError("BaselineREINFORCE needs a critic_learning_rate here: its default is meant for Adam.")
    model = algorithm(
        "LinearPolicy",
        env,
        n_episodes=1,
        gamma=gamma,
        discount_gradient=discount_gradient,
        stepwise=stepwise,
        normalize_advantage=False,
        max_grad_norm=None,
        policy_kwargs=policy_kwargs,
        seed=seed,
        device="cpu",
        **rates,
    )
    scores = _Scores(n_episodes)
    model.learn(np.inf, scores, log_interval=None)
    env.close()
    weights = model.policy.action_net.weight.detach().numpy()
    return np.transpose(scores.rows), weights.reshape(len(weights), n_runs, -1).transpose(1, 0, 2).copy()
