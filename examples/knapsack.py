"""A fresh knapsack problem in every episode, solved with action masks and a leave-one-out baseline."""

import argparse
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from matplotlib.figure import Figure

from sb3_reinforce import BaselineREINFORCE
from sb3_reinforce.analysis import EpisodeRecorder, plot_scores

N_ITEMS, CAPACITY, MAX_WEIGHT = 20, 250, 100
STEPS = 400_000
# Four instances an update, each played eight times. An item's worth is nearly linear in its value and weight, so the
# policy has no hidden layer.
SETTINGS = dict(baseline="leave_one_out", group_size=8, n_episodes=32, gamma=1.0, policy_kwargs=dict(net_arch=[]))


class Knapsack(gym.Env):
    """Each step packs one item that still fits and pays its value. The episode ends when none fits.

    Items are listed from the most valuable down. Packing in that order is a poor policy: weights matter as much.
    """

    observation_space = spaces.Box(-1, 1, (2 * N_ITEMS + 1,), np.float32)
    action_space = spaces.Discrete(N_ITEMS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        values, weights = self.np_random.random((2, N_ITEMS))
        self.values, self.weights = np.sort(values)[::-1], (weights * MAX_WEIGHT).astype(int) + 1
        self.room = CAPACITY
        self.legal = np.ones(N_ITEMS, dtype=bool)
        self.features = np.concatenate([2 * self.values - 1, 2 * self.weights / MAX_WEIGHT - 1, [1]], dtype=np.float32)
        return self.features.copy(), {}

    def action_masks(self):
        return self.legal

    def step(self, action):
        if not self.legal[action]:
            raise ValueError(f"Item {action} is packed already, or does not fit.")
        self.room -= self.weights[action]
        self.legal = self.legal & (self.weights <= self.room)
        self.legal[action] = False
        self.features[-1] = self.room / CAPACITY
        return self.features.copy(), self.values[action], not self.legal.any(), False, {}

    def optimum(self):
        """The best possible score, by dynamic programming over the room that is used."""
        best = np.zeros(CAPACITY + 1)
        for value, weight in zip(self.values, self.weights, strict=True):
            best[weight:] = np.maximum(best[weight:], best[:-weight] + value)
        return best[-1]


def evaluate(model, n_instances=1000):
    """The greedy policy's score and the optimum, on instances whose seeds lie above all that training can draw."""
    env, results = Knapsack(), []
    for seed in range(2**40, 2**40 + n_instances):
        observation, _ = env.reset(seed=seed)
        score, done = 0.0, False
        while not done:
            action, _ = model.predict(observation, action_masks=env.action_masks(), deterministic=True)
            observation, reward, done, _, _ = env.step(action)
            score += reward
        results.append((score, env.optimum()))
    return np.transpose(results)


def make_model(seed):
    return BaselineREINFORCE("MaskableMlpPolicy", Knapsack(), seed=seed, reward_to_go=False, **SETTINGS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("runs/knapsack"))
    args = parser.parse_args()

    recorder = EpisodeRecorder()
    model = make_model(args.seed).learn(args.steps, recorder, progress_bar=True)
    scores, optima = evaluate(model)
    verdict = f"{1 - scores.mean() / optima.mean():.1%} below the optimum on {len(scores):,} unseen instances"
    print(verdict)

    training, unseen = Figure(figsize=(11, 4.5), dpi=110, layout="constrained").subplots(1, 2)
    unseen.plot(optima, scores, ".", alpha=0.4, label="one instance")
    unseen.axline((optima.mean(), optima.mean()), slope=1, color="0.3", linestyle="--", linewidth=1, label="optimal")
    unseen.set(xlabel="Exact optimum", ylabel="The policy's score", title=verdict)
    unseen.legend()
    path = args.output / "knapsack.png"
    plot_scores(recorder.run, 4000, optima.mean(), "Training", path, training, threshold_label="mean optimum")
    print(f"Plot: {path}")


if __name__ == "__main__":
    main()
