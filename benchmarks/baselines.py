"""What each baseline buys: the gradient's variance at one policy, times the steps that it costs, against no baseline."""

from benchmarks import print_header, print_row
from examples.knapsack import Knapsack
from sb3_reinforce import REINFORCE, BaselineREINFORCE
from sb3_reinforce.analysis import gradient_report

N_EPISODES, N_BATCHES, WARMUP = 8, 300, 300
#: The env, the policy, gamma, and how long that policy is trained before it is frozen.
TASKS = {
    "Corridor": (lambda: "ShortCorridor-v0", "LinearPolicy", 1.0, 0),
    "CartPole": (lambda: "CartPole-v1", "MlpPolicy", 0.99, 4000),
    "Knapsack": (Knapsack, "MaskableMlpPolicy", 1.0, 50_000),
}
BASELINES = {
    "none": dict(baseline=0.0),
    "`value`": dict(),
    "`leave_one_out`": dict(baseline="leave_one_out"),
    "`leave_one_out`, `group_size=8`": dict(baseline="leave_one_out", group_size=8),
    "the same, `reward_to_go=False`": dict(baseline="leave_one_out", group_size=8, reward_to_go=False),
    "`greedy`": dict(baseline="greedy"),
    "`greedy`, `group_size=8`": dict(baseline="greedy", group_size=8),
}


def cost_of_noise(make_env, policy, gamma, frozen, settings):
    critic = {} if settings else dict(critic_learning_rate=0.1 if policy == "LinearPolicy" else 0.02, n_critic_epochs=5)
    model = BaselineREINFORCE(
        policy, make_env(), n_episodes=N_EPISODES, gamma=gamma, normalize_advantage=False, seed=1, **settings, **critic
    )
    model.policy.load_state_dict(frozen.policy.state_dict())
    variance = gradient_report(model, N_BATCHES, warmup_batches=WARMUP if critic else 0).variance
    model.learning_rate = model.lr_schedule = lambda _: 0.0
    return variance * sum(model.learn(1).num_timesteps for _ in range(50))


def main():
    columns = []
    for make_env, policy, gamma, steps in TASKS.values():
        frozen = REINFORCE(policy, make_env(), gamma=gamma, seed=0).learn(steps)
        costs = [cost_of_noise(make_env, policy, gamma, frozen, settings) for settings in BASELINES.values()]
        columns.append([f"{cost / costs[0]:.2g}" for cost in costs])
    print_header("Baseline", *TASKS)
    for row in zip(BASELINES, *columns, strict=True):
        print_row(*row)


if __name__ == "__main__":
    main()
