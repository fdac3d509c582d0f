"""What each shortcut buys: a whole run's CPU time without it, over its time with it."""

import time
from contextlib import nullcontext
from unittest.mock import patch

from stable_baselines3.common.env_util import make_vec_env
from torch import nn

from benchmarks import print_header, print_row
from benchmarks.scaling import Treadmill
from benchmarks.suite import TAXI
from sb3_reinforce import REINFORCE, ActorCritic, BaselineREINFORCE
from sb3_reinforce.rollouts.stepping import LockstepStepper

ELU = dict(policy_kwargs=dict(activation_fn=nn.ELU))
NATURAL = dict(natural_gradient=True)


def without(name, replacement=None):
    return patch(f"sb3_reinforce.{name}", replacement or (lambda *_: None))


#: The shortcut, how to turn it off, and a run that it serves.
ROWS = [
    ("Acting in NumPy", without("shortcuts.stock.numpy_actor"), (REINFORCE, "MlpPolicy", "CartPole-v1", 20_000, {})),
    ("Closed-form sampling", without("shortcuts.acting.QuickActor.of"), (REINFORCE, "MlpPolicy", "CartPole-v1", 5000, ELU)),
    (
        "The LSTM's single step",
        without("shortcuts.acting._lstm_step", lambda lstm, x, memory, _: lstm(x[None], memory)[1]),
        (REINFORCE, "MlpLstmPolicy", "CartPole-v1", 3000, {}),
    ),
    (
        "The lean env step",
        without("rollouts.stepping.LeanStepper", LockstepStepper),
        (REINFORCE, "MlpPolicy", "CartPole-v1", 20_000, {}),
    ),
    (
        "NumPy gradients, online",
        without("shortcuts.stock.can_differentiate"),
        (ActorCritic, "MlpPolicy", "CartPole-v1", 1000, {}),
    ),
    (
        "NumPy Fisher products and critic",
        without("shortcuts.stock.can_differentiate"),
        (BaselineREINFORCE, "MlpPolicy", "Pendulum-v1", 40_000, NATURAL),
    ),
    (
        "The flat optimizer",
        without("shortcuts.flat_optimizer.FlatWeights.suits"),
        (ActorCritic, "MlpPolicy", "CartPole-v1", 2000, {}),
    ),
    (
        "Looking up one-hot inputs",
        without("shortcuts.one_hot.MIN_WIDTH", 10**9),
        (BaselineREINFORCE, "MlpPolicy", TAXI, 20_000, NATURAL),
    ),
    (
        "All that a stock CNN gets: no critic pass, channels-last order, closed-form sampling",
        without("shortcuts.stock.is_exactly_stock"),
        (REINFORCE, "CnnPolicy", "frames", 1024, {}),
    ),
]


def seconds_per_step(algorithm, policy, env_id, steps, settings):
    env = make_vec_env(lambda: Treadmill(16, images=True), 16) if env_id == "frames" else make_vec_env(env_id)
    model = algorithm(policy, env, seed=0, device="cpu", **settings).learn(1)
    began = time.process_time()
    model.learn(steps)
    return (time.process_time() - began) / model.num_timesteps


def main():
    print_header("Shortcut", "Run", "Times quicker")
    for name, turned_off, run in ROWS:
        times = []
        for context in (turned_off, nullcontext()):
            with context:
                times.append(min(seconds_per_step(*run) for _ in range(2)))
        print_row(name, f"`{run[0].__name__}`, `{run[1]}`, {run[2]}", f"{times[0] / times[1]:.2f}")


if __name__ == "__main__":
    main()
