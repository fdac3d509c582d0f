"""Section 13.6: a task that never ends. The estimate of the reward rate follows the policy's exact rate up to 1/3."""

import argparse

import gymnasium as gym

from sb3_reinforce import AverageRewardActorCritic
from sb3_reinforce.analysis import exact_average_reward


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    args = parser.parse_args()
    model = AverageRewardActorCritic("MlpPolicy", gym.make("ShortCorridorContinuing-v0", observe_state=True), seed=0)
    for _ in range(10):
        model.learn(args.steps // 10, reset_num_timesteps=False)
        print(f"{model.num_timesteps:>7,} steps: estimate {model.average_reward:.4f}, exact {exact_average_reward(model):.4f}")


if __name__ == "__main__":
    main()
