"""Learn tic-tac-toe by playing against a frozen copy of the policy, with illegal moves masked."""

import argparse

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback

from sb3_reinforce import BaselineREINFORCE

LINES = np.array([[0, 1, 2], [3, 4, 5], [6, 7, 8], [0, 3, 6], [1, 4, 7], [2, 5, 8], [0, 4, 8], [2, 4, 6]])
STEPS = 500_000
BATCHES_PER_COPY = 10
# Without a large entropy bonus, the policy settles on its favourite moves before it has learned every block.
SETTINGS = dict(
    ent_coef=0.25,
    gamma=1.0,
    gae_lambda=1.0,
    n_steps=1024,
    natural_gradient=True,
    target_kl=0.03,
    cg_damping=0.1,
    n_critic_epochs=8,
)
# Two good players repeat a few drawn games, so this share of the copy's moves is random, to reach other positions.
RANDOM_MOVES = 0.15


class TicTacToe(gym.Env):
    """One step is the learner's move and the opponent's reply. A win pays 1, and a loss -1.

    :param opponent: The model to play against. Without one, every reply is random.
    :param learner_starts: By default a coin decides for each game.
    """

    #: The cells of whoever is to move, then the other player's, so that one policy can play either side.
    observation_space = spaces.Box(0, 1, (18,))
    action_space = spaces.Discrete(9)

    def __init__(self, opponent=None, learner_starts=None):
        self.opponent, self.learner_starts = opponent, learner_starts

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.own, self.other = np.zeros((2, 9), dtype=bool)
        learner_starts = self.np_random.random() < 0.5 if self.learner_starts is None else self.learner_starts
        if not learner_starts:
            self._reply()
        return observe(self.own, self.other), {}

    def action_masks(self):
        return ~(self.own | self.other)

    def step(self, action):
        if not self.action_masks()[action]:
            raise ValueError(f"Cell {action} is taken.")
        self.own[action] = True
        reward = 1.0 if has_line(self.own) else 0.0
        if not reward and self.action_masks().any():
            self._reply()
            reward = -1.0 if has_line(self.other) else 0.0
        over = bool(reward) or not self.action_masks().any()
        return observe(self.own, self.other), reward, over, False, {}

    def _reply(self):
        free = self.action_masks()
        if self.opponent is None or self.np_random.random() < RANDOM_MOVES:
            cells = np.flatnonzero(free)
            cell = cells[self.np_random.integers(len(cells))]
        else:
            cell, _ = self.opponent.predict(observe(self.other, self.own), action_masks=free)
        self.other[cell] = True


def observe(mover, waiter):
    return np.concatenate([mover, waiter], dtype=np.float32)


def has_line(cells):
    return cells[LINES].all(axis=1).any()


class RefreshOpponent(BaseCallback):
    """Copies the learner's weights into the opponent between batches, so that no game changes opponent halfway."""

    def __init__(self, opponent):
        super().__init__()
        self.opponent, self.n_batches = opponent, 0

    def _on_rollout_start(self):
        if self.n_batches % BATCHES_PER_COPY == 0:
            self.opponent.policy.load_state_dict(self.model.policy.state_dict())
        self.n_batches += 1

    def _on_step(self):
        return True


def train(steps, seed):
    frozen = BaselineREINFORCE("MaskableMlpPolicy", TicTacToe())
    model = BaselineREINFORCE("MaskableMlpPolicy", TicTacToe(frozen), seed=seed, **SETTINGS)
    return model.learn(steps, RefreshOpponent(frozen))


def against_random(model, learner_starts, n_games):
    """The shares of games that the deterministic policy wins and loses."""
    env, scores = TicTacToe(learner_starts=learner_starts), []
    for seed in range(n_games):
        observation, _ = env.reset(seed=seed)
        over = False
        while not over:
            action, _ = model.predict(observation, action_masks=env.action_masks(), deterministic=True)
            observation, reward, over, _, _ = env.step(action)
        scores.append(reward)
    return scores.count(1) / n_games, scores.count(-1) / n_games


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--games", type=int, default=2000, help="against the random player, on each side")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    model = train(args.steps, args.seed)
    for side, learner_starts in (("first", True), ("second", False)):
        wins, losses = against_random(model, learner_starts, args.games)
        print(f"Moving {side} against a random player, it wins {wins:.1%} and loses {losses:.1%} of {args.games:,} games")


if __name__ == "__main__":
    main()
