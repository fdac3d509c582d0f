"""``natural_gradient=True`` on the 18 proprioceptive tasks of DeepMind Control that the DreamerV3 paper reports."""

import argparse
from functools import partial

import envpool
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorWrapper
from joblib import Parallel, delayed

from benchmarks import print_header, print_row
from sb3_reinforce import BaselineREINFORCE

#: The defaults were tuned on the first of these.
HALVES = {
    "tuned on": [
        *("AcrobotSwingup", "CartpoleBalanceSparse", "CartpoleSwingup", "CheetahRun", "FingerSpin"),
        *("FingerTurnEasy", "HopperStand", "PendulumSwingup", "ReacherHard"),
    ],
    "unseen": [
        *("BallInCupCatch", "CartpoleBalance", "CartpoleSwingupSparse", "FingerTurnHard", "HopperHop"),
        *("ReacherEasy", "WalkerRun", "WalkerStand", "WalkerWalk"),
    ],
}
EPISODE_STEPS, EVALUATION_EPISODES = 500, 10


class AsInThePaper(VectorWrapper):
    """Each action lasts for two frames, and the readings are one vector. All episodes have 1,000 frames."""

    resetting = False

    def __init__(self, env):
        super().__init__(env)
        self.single_observation_space = spaces.Box(-np.inf, np.inf, (spaces.flatdim(env.single_observation_space),))

    def flattened(self, observations):
        return np.column_stack([*observations.values()]).astype(np.float32)

    def reset(self, **kwargs):
        self.resetting = False
        return self.flattened(self.env.reset()[0]), {}

    def step(self, actions):
        earlier = 0 if self.resetting else self.env.step(actions)[1]
        observations, rewards, terminated, truncated, _ = self.env.step(actions)
        self.resetting = truncated.any()
        return self.flattened(observations), earlier + rewards, terminated, truncated, {}


def make_env(task, n_envs, seed):
    return AsInThePaper(envpool.make_gymnasium(f"{task}-v1", num_envs=n_envs, seed=1000 * seed, num_threads=1))


def score_of(model, task):
    """The deterministic policy's mean."""
    env, total = make_env(task, EVALUATION_EPISODES, seed=10**5), 0.0
    observations, _ = env.reset()
    for _ in range(EPISODE_STEPS):
        observations, rewards, *_ = env.step(model.predict(observations, deterministic=True)[0])
        total += rewards.mean()
    return total


def trial(make_model, task, n_envs, steps, seed):
    return score_of(make_model(make_env(task, n_envs, seed)).learn(steps), task)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", type=int, default=16)
    parser.add_argument("--steps", type=int, default=250_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    make_model = partial(BaselineREINFORCE, "MlpPolicy", natural_gradient=True, seed=args.seed, device="cpu")
    print_header("Half", "Scores", "Mean")
    for half, tasks in HALVES.items():
        scores = Parallel(args.jobs)(delayed(trial)(make_model, task, args.envs, args.steps, args.seed) for task in tasks)
        print_row(
            half, ", ".join(f"{task} {score:.0f}" for task, score in zip(tasks, scores, strict=True)), f"{np.mean(scores):.0f}"
        )


if __name__ == "__main__":
    main()
