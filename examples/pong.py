"""Pong from pixels, with frame differences and one hidden layer. It plots its scores and records a game.

It needs ``pip install ale-py moviepy``.
"""

import argparse
import time
from pathlib import Path

import ale_py
import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.monitor import Monitor
from torch import nn
from tqdm.auto import tqdm

from sb3_reinforce import BaselineREINFORCE
from sb3_reinforce.analysis import Run, plot_scores

gym.register_envs(ale_py)

COURT, COURT_SIZE, BACKGROUND = slice(34, 194), 160, 87
#: The picture that the policy sees. Heights matter more than widths.
ROWS, COLUMNS = 40, 20
STAY, UP, DOWN = 0, 2, 3
WINDOW = 20
STEPS, STEPS_WITHOUT_STICKY = 2_000_000, 600_000


def blur(n_cells):
    """A matrix that shares each pixel between the two nearest of ``n_cells``, so that a small move still shows."""
    pixels = (np.arange(COURT_SIZE) + 0.5) * n_cells / COURT_SIZE - 0.5
    return np.maximum(0, 1 - np.abs(pixels - np.arange(n_cells)[:, None]), dtype=np.float32)


class FrameDifferences(gym.Wrapper):
    """The shrunken court less half of the one before: that shows motion, and a paddle at rest stays visible."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = spaces.Box(-np.inf, np.inf, (ROWS * COLUMNS,))
        self.action_space = spaces.Discrete(3)
        self.to_rows, self.to_columns = blur(ROWS), blur(COLUMNS).T

    def reset(self, **kwargs):
        _, info = self.env.reset(**kwargs)  # the first frame has other colours
        self.picture = np.zeros(ROWS * COLUMNS, np.float32)
        return self.picture.copy(), info

    def step(self, action):
        frame, *rest = self.env.step((STAY, UP, DOWN)[action])
        objects = (frame[COURT] != BACKGROUND).astype(np.float32)
        before, self.picture = self.picture, (self.to_rows @ objects @ self.to_columns).ravel()
        return self.picture - before / 2, *rest


class Rallies(gym.Wrapper):
    """Each point ends an episode, so an action is judged by its own rally. The game goes on."""

    game_over = True

    def reset(self, *, seed=None, options=None):
        if self.game_over or seed is not None:
            self.observation, _ = self.env.reset(seed=seed)
        return self.observation, {}

    def step(self, action):
        self.observation, reward, terminated, truncated, info = self.env.step(action)
        self.game_over = terminated or truncated
        return self.observation, reward, terminated or reward != 0, truncated, info


def make_game(sticky, **kwargs):
    return gym.make("ALE/Pong-v5", obs_type="grayscale", repeat_action_probability=0.25 * sticky, **kwargs)


def train(n_steps, sticky, seed):
    """Returns the model, and the score of each game."""
    games = Monitor(FrameDifferences(make_game(sticky)))
    model = BaselineREINFORCE(
        "MlpPolicy",
        Rallies(games),
        natural_gradient=True,
        whole_episodes=True,
        n_steps=4096,
        gamma=0.99,
        gae_lambda=0.9,
        n_critic_epochs=3,
        normalize_advantage=True,
        target_kl=lambda progress_left: 0.005 + 0.02 * progress_left,
        cg_damping=0.3,
        policy_kwargs=dict(net_arch=[64], activation_fn=nn.ReLU),
        seed=seed,
    )
    scores, seconds, began = games.get_episode_rewards(), [], time.process_time()
    with tqdm(total=n_steps, unit="step", unit_scale=True) as bar:

        def follow(*_):
            if len(scores) > len(seconds):
                seconds.append(time.process_time() - began)
                bar.set_postfix_str(f"game {len(scores)}, mean of the last {WINDOW}: {np.mean(scores[-WINDOW:]):+.1f}")
                bar.update(games.get_episode_lengths()[-1])
            return True

        model.learn(n_steps, follow)
    return model, Run(np.array(scores), np.cumsum(games.get_episode_lengths()), np.array(seconds))


def record_game(model, sticky, folder):
    """Returns its score."""
    game = make_game(sticky, render_mode="rgb_array")
    with FrameDifferences(gym.wrappers.RecordVideo(game, folder, lambda _: True, name_prefix="pong", fps=30)) as env:
        observation, _ = env.reset(seed=2**30)
        score, done = 0.0, False
        while not done:
            observation, reward, terminated, truncated, _ = env.step(model.predict(observation)[0])
            score, done = score + reward, terminated or truncated
    return score


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-sticky", action="store_true", help="never repeat an action by chance: an easier, quicker game")
    parser.add_argument("--steps", type=int, help=f"by default {STEPS:,}, or {STEPS_WITHOUT_STICKY:,} with --no-sticky")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("runs/pong"))
    args = parser.parse_args()

    sticky = not args.no_sticky
    model, run = train(args.steps or (STEPS if sticky else STEPS_WITHOUT_STICKY), sticky, args.seed)
    if (game := run.solved_at(1 / WINDOW, WINDOW)) is not None:
        print(
            f"The mean of {WINDOW} games was first positive after {game + 1} games and {run.seconds[game]:.0f} s of CPU time."
        )
    print(f"It ends at {run.scores[-WINDOW:].mean():+.1f}, after {run.steps[-1]:,} steps and {run.seconds[-1]:.0f} s.")
    model.save(args.output / "model")
    title = f"BaselineREINFORCE on Pong, {'with' if sticky else 'without'} sticky actions"
    plot_scores(run, WINDOW, title=title, path=args.output / "scores.png")
    print(f"The recorded game ended {record_game(model, sticky, str(args.output / 'video')):+.0f}.")
    print(f"Plot: {args.output / 'scores.png'}\nVideo: {args.output / 'video'}")


if __name__ == "__main__":
    main()
