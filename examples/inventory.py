"""A task of your own, from start to end: write the env, train, compare with a simple rule, and export to ONNX."""

import argparse
from importlib.util import find_spec
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env

from sb3_reinforce import BaselineREINFORCE

STEPS = 800_000
N_EVALUATIONS = 10
#: The years on which the policy and the rule are compared. They played no part in choosing the best model.
TEST_SEEDS = range(10_000, 10_100)


class Inventory(gym.Env):
    """Order three products each week for a year. Orders arrive after two weeks. Both stock and lost sales cost money."""

    #: For each product its stock, its two orders on the way and its forecast demand; then the week.
    observation_space = spaces.Box(0, np.inf, (13,))
    #: How much of each product to order.
    action_space = spaces.Box(0, 200, (3,))

    DEMAND = np.array([40.0, 80.0, 120.0])
    HOLDING_COST = np.array([1, 0.8, 0.5])
    SHORTAGE_COST = np.array([12.0, 9.0, 6.0])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.week, self.phase = 0, self.np_random.integers(52)
        self.stock, self.orders = self.np_random.uniform(100, 400, 3), [self.DEMAND, self.DEMAND]
        return self._observe(), {}

    def step(self, action):
        available, self.orders = self.stock + self.orders[0], [self.orders[1], np.array(action, float)]
        demand = self.np_random.gamma(16, self._forecast() / 16)
        sold = np.minimum(demand, available)
        self.stock, self.week = available - sold, self.week + 1
        cost = self.HOLDING_COST @ self.stock + self.SHORTAGE_COST @ (demand - sold)
        return self._observe(), -float(cost), False, self.week == 52, {}

    def _forecast(self):
        return self.DEMAND * (1 + 0.3 * np.sin(2 * np.pi * (self.week + self.phase) / 52))

    def _observe(self):
        return np.concatenate([self.stock, *self.orders, self._forecast(), [self.week]]).astype(np.float32)


def base_stock(observation):
    """The rule to compare with: top stock and open orders up to 3.6 weeks of forecast demand."""
    stock, first, second, forecast = observation[:12].reshape(4, 3)
    return np.clip(3.6 * forecast - stock - first - second, 0, 200)


def play(act):
    """The mean score of ``act`` over the test years, and the observations that it met."""
    env, total, observations = Inventory(), 0.0, []
    for seed in TEST_SEEDS:
        observation, _ = env.reset(seed=seed)
        over = False
        while not over:
            observations.append(observation)
            observation, reward, _, over, _ = env.step(act(observation))
            total += reward
    return total / len(TEST_SEEDS), np.array(observations)


def train(steps, seed, output):
    """Returns the model that did best in the evaluations."""
    # An order has had its effect within a few weeks. A low gamma keeps the noise of later weeks out of its return.
    # The week is observed and the year is the whole task, so nothing follows its time limit.
    settings = dict(natural_gradient=True, gamma=0.8, bootstrap_truncated=False)
    model = BaselineREINFORCE("MlpPolicy", Inventory(), seed=seed, tensorboard_log=str(output), **settings)
    every = max(steps // N_EVALUATIONS, 1)
    evaluation_env = make_vec_env(Inventory, 10, seed=seed + 1000)
    callbacks = [
        EvalCallback(evaluation_env, n_eval_episodes=100, eval_freq=every, best_model_save_path=str(output)),
        CheckpointCallback(every, str(output / "checkpoints")),
    ]
    model.learn(steps, callbacks)
    return BaselineREINFORCE.load(output / "best_model", device="cpu")


class Deployed(th.nn.Module):
    """``predict(deterministic=True)`` as a module, for an ``MlpPolicy`` with ``Box`` or ``Discrete`` actions."""

    def __init__(self, model):
        super().__init__()
        self.policy, self.space = model.policy, model.action_space
        if isinstance(self.space, spaces.Box):
            self.low, self.high = th.tensor(self.space.low).float(), th.tensor(self.space.high).float()

    def forward(self, observations):
        # The policy's own forward() builds a distribution, whose argument checks cannot be exported.
        features = self.policy.pi_features_extractor(observations)
        output = self.policy.action_net(self.policy.mlp_extractor.forward_actor(features))
        if not isinstance(self.space, spaces.Box):
            return output.argmax(dim=1)
        actions = output.clamp(self.low, self.high)
        return actions.round() if np.issubdtype(self.space.dtype, np.integer) else actions


def export(model, path):
    example = th.zeros(2, *model.observation_space.shape)  # with one row, that number would be taken for fixed
    names = dict(input_names=["observations"], output_names=["actions"])
    options = dict(dynamic_shapes=[{0: "rows"}], external_data=False, verbose=False)
    th.onnx.export(Deployed(model).eval(), (example,), path, **names, **options)


def check_export(model, path, observations):
    import onnxruntime  # here, so that the env can be imported without it

    exported = onnxruntime.InferenceSession(str(path))
    for rows in (1, 7, 1000):
        (actions,) = exported.run(None, {"observations": observations[:rows]})
        expected, _ = model.predict(observations[:rows], deterministic=True)
        np.testing.assert_allclose(actions, expected, atol=0.02)  # float32's rounding: 1e-4 of the range
        print(f"A batch of {rows}: the export is within {np.abs(actions - expected).max():.1g} of predict")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("runs/inventory"))
    args = parser.parse_args()
    if not (find_spec("onnxscript") and find_spec("onnxruntime")):  # said now, and not after a minute of training
        parser.error("the export needs two more packages: pip install onnxscript onnxruntime")

    model = train(args.steps, args.seed, args.output)
    learned, observations = play(lambda observation: model.predict(observation, deterministic=True)[0])
    rule, _ = play(base_stock)
    print(f"Over {len(TEST_SEEDS)} unseen years the policy scores {learned:,.0f}, and the base-stock rule {rule:,.0f}")

    path = args.output / "policy.onnx"
    export(model, path)
    check_export(model, path, observations)
    print(f"Export: {path}\nLogs: tensorboard --logdir {args.output}")


if __name__ == "__main__":
    main()
