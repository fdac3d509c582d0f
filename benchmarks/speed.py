"""Steps per second, updates included, beside the fastest SB3 peer, Tianshou's REINFORCE and the bare env.

The peers are given their quickest usual form: A2C with 256 steps per env and update, and the masked and recurrent PPOs
as they come.
"""

import argparse
import io
import subprocess
import sys
import tempfile
import time
import timeit
from dataclasses import dataclass, field
from pathlib import Path

import ale_py
import gymnasium as gym
import numpy as np
from gymnasium import spaces
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.callbacks import CheckpointCallback, StopTrainingOnMaxEpisodes
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack
from torch import nn

from benchmarks import print_header, print_row
from examples.gaussian import Darts
from examples.knapsack import Knapsack
from sb3_reinforce import REINFORCE, ActorCritic, AllActionsPolicyGradient, AverageRewardActorCritic, BaselineREINFORCE

gym.register_envs(ale_py)
BOTH = (REINFORCE, BaselineREINFORCE)
WIDE = dict(net_arch=[512, 512])


def dict_cartpole():
    env, half = gym.make("CartPole-v1"), spaces.Box(-np.inf, np.inf, (2,))
    return gym.wrappers.TransformObservation(env, lambda x: dict(cart=x[:2], pole=x[2:]), spaces.Dict(cart=half, pole=half))


class Ring(gym.Env):
    """Discrete states in a ring, with episodes of 100 steps."""

    action_space = spaces.Discrete(4)

    def __init__(self, n_states):
        self.n_states, self.observation_space = n_states, spaces.Discrete(n_states)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.state = 0, int(self.np_random.integers(self.n_states))
        return self.state, {}

    def step(self, action):
        self.t, self.state = self.t + 1, (self.state + int(action)) % self.n_states
        return self.state, float(self.state % 7 == 0), self.t == 100, False, {}


class SmallExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 32)
        self.layers = nn.Sequential(nn.Linear(observation_space.shape[0], 32), nn.ReLU())

    def forward(self, observations):
        return self.layers(observations)


CUSTOM = dict(features_extractor_class=SmallExtractor)
ENVS = {
    "one-step": Darts,
    "Dict CartPole": dict_cartpole,
    "knapsack": Knapsack,
    "20 states": lambda: Ring(20),
    "20,000 states": lambda: Ring(20_000),
}


@dataclass
class Case:
    algorithms: tuple
    env: str
    policy: str = "MlpPolicy"
    n_envs: int = 1
    policy_kwargs: dict = field(default_factory=dict)
    #: Ours gets Gymnasium's native vector env; SB3 cannot take one.
    native: bool = False
    #: With TensorBoard and two stock callbacks.
    logged: bool = False

    @property
    def name(self):
        policy = self.policy.removesuffix("Policy").replace("Mlp", "MLP ").strip()
        if self.policy_kwargs:
            policy = "MLP 512" if self.policy_kwargs is WIDE else "custom extractor"
        return f"{self.env} x {self.n_envs}{', make_vec' * self.native}, {policy}{', logged' * self.logged}"

    @property
    def online(self):
        return self.algorithms[0] in (ActorCritic, AverageRewardActorCritic)

    def make_env(self, ours):
        if self.env == "Breakout":
            return VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4", self.n_envs, seed=0), 4)
        if ours and self.native:
            return gym.make_vec(self.env, self.n_envs)
        return make_vec_env(ENVS.get(self.env, lambda: gym.make(self.env)), self.n_envs)

    def make_peer(self, **common):
        env, policy, policy_kwargs = self.make_env(ours=False), self.policy, dict(self.policy_kwargs)
        if "Lstm" in policy:
            return RecurrentPPO(policy, env, **common)
        if "Maskable" in policy:
            return MaskablePPO("MlpPolicy", env, **common)
        if policy == "LinearPolicy":
            policy, policy_kwargs = "MlpPolicy", dict(net_arch=[])
        return A2C(policy, env, n_steps=1 if self.online else 256, policy_kwargs=policy_kwargs, **common)


CASES = [
    Case((*BOTH, AllActionsPolicyGradient), "CartPole-v1"),
    Case(BOTH, "CartPole-v1", logged=True),
    Case(BOTH, "CartPole-v1", n_envs=8),
    Case(BOTH, "CartPole-v1", n_envs=256),
    Case(BOTH, "CartPole-v1", n_envs=256, native=True),
    Case(BOTH, "CartPole-v1", "LinearPolicy"),
    Case(BOTH, "CartPole-v1", policy_kwargs=WIDE),
    Case(BOTH, "CartPole-v1", n_envs=256, policy_kwargs=WIDE, native=True),
    Case(BOTH, "CartPole-v1", policy_kwargs=CUSTOM),
    Case(BOTH, "20 states"),
    Case(BOTH, "20,000 states"),
    Case(BOTH, "Dict CartPole", "MultiInputPolicy"),
    Case(BOTH, "CartPole-v1", "MlpLstmPolicy"),
    Case(BOTH, "knapsack", "MaskableMlpPolicy"),
    Case(BOTH, "one-step"),
    Case(BOTH, "one-step", n_envs=256),
    Case(BOTH, "LunarLander-v3"),
    Case(BOTH, "LunarLander-v3", n_envs=8),
    Case(BOTH, "HalfCheetah-v5"),
    Case(BOTH, "HalfCheetah-v5", n_envs=8),
    Case(BOTH, "Breakout", "CnnPolicy"),
    Case((ActorCritic, AverageRewardActorCritic), "CartPole-v1"),
    Case((ActorCritic,), "CartPole-v1", logged=True),
    Case((ActorCritic,), "CartPole-v1", "LinearPolicy"),
    Case((ActorCritic,), "CartPole-v1", policy_kwargs=WIDE),
    Case((ActorCritic,), "CartPole-v1", n_envs=8),
    Case((ActorCritic,), "CartPole-v1", n_envs=256, native=True),
    Case((ActorCritic,), "HalfCheetah-v5"),
]


def training_rates(model, seconds, callbacks):
    """Steps simulated and steps learned from, per second, over whole updates after a first one that warms up."""
    steps, elapsed, learned = 1, 0.0, []
    if hasattr(model, "estimate_gradient"):
        train = model.train
        model.train = lambda: (learned.append(len(model.rollout_buffer.get())), train())
    model.learn(1)
    # The budget grows until one call lasts long enough to time.
    while elapsed < seconds / 2:
        learned.clear()
        before, began = model.num_timesteps, time.perf_counter()
        model.learn(steps, callbacks or None, reset_num_timesteps=False, log_interval=log_interval(model))
        elapsed, made = time.perf_counter() - began, model.num_timesteps - before
        steps = int(made * min(seconds / elapsed, 20)) + 1
    return made / elapsed, (sum(learned) or made) / elapsed


def log_interval(model):
    return 100 if isinstance(model, A2C) and model.n_steps == 1 else 1


def seconds_per_call(function, budget=0.15):
    function()
    number = max(1, int(budget / 3 / timeit.timeit(function, number=1)))
    return min(timeit.repeat(function, number=number, repeat=3)) / number


def bare_rate(case):
    """Steps per second of the env alone, under random actions."""
    env = case.make_env(ours=True)
    if case.native or case.env == "Breakout":
        env.reset()
        draw = env.action_space.sample if case.native else lambda: np.array([env.action_space.sample()] * case.n_envs)
        actions = [draw() for _ in range(200)]
        return 200 * case.n_envs / seconds_per_call(lambda: [env.step(action) for action in actions])
    single = env.envs[0].env
    single.reset(seed=0)
    actions = [single.action_space.sample() for _ in range(1000)]

    def play():
        for action in actions:
            if any(single.step(single.action_masks().argmax() if case.env == "knapsack" else action)[2:4]):
                single.reset()

    return 1000 / seconds_per_call(play)


def tianshou_rate(case, python, seconds):
    if not python or case.online or case.logged or case.policy != "MlpPolicy" or case.env not in gym.registry or case.native:
        return None
    if case.policy_kwargs is CUSTOM:
        return None
    arguments = case.env, case.n_envs, case.policy_kwargs.get("net_arch", [64])[0], seconds
    command = [python, Path(__file__).with_name("tianshou_reinforce.py"), *map(str, arguments)]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.split()[-1])


def thousands(rate):
    return "" if rate is None else f"{rate / 1000:,.{0 if rate >= 1e5 else 1 if rate >= 1e3 else 2}f}"


def training(args):
    columns = "Simulated", "Learned from", "SB3 peer", "Tianshou", "Bare env", "x best peer", "x, learned from"
    print("\nThousands of steps per second:")
    print_header("Case", "Class", *columns)
    for case in CASES:
        if args.only not in f"{case.name} {case.algorithms[0].__name__}":
            continue
        with tempfile.TemporaryDirectory() as folder:
            common = dict(seed=0, device=args.device, tensorboard_log=folder if case.logged else None)
            callbacks = [CheckpointCallback(10**9, folder), StopTrainingOnMaxEpisodes(10**9)] if case.logged else []
            peer, _ = training_rates(case.make_peer(**common), args.seconds, callbacks)
            tianshou, bare = tianshou_rate(case, args.tianshou_python, args.seconds), bare_rate(case)
            best = max(peer, tianshou or 0)
            for algorithm in case.algorithms:
                model = algorithm(case.policy, case.make_env(ours=True), policy_kwargs=case.policy_kwargs, **common)
                simulated, learned = training_rates(model, args.seconds, callbacks)
                rates = map(thousands, (simulated, learned, peer, tianshou, bare))
                print_row(case.name, algorithm.__name__, *rates, f"{simulated / best:.1f}", f"{learned / best:.1f}")


def call_times(algorithm):
    model, file = algorithm("MlpPolicy", "CartPole-v1", device="cpu").learn(1), io.BytesIO()
    one, many = np.zeros(4, np.float32), np.zeros((256, 4), np.float32)
    model.save(file)
    command = [sys.executable, "-c", f"import {algorithm.__module__.split('.')[0]}"]
    with tempfile.TemporaryDirectory() as folder:
        return {
            "predict, one observation": seconds_per_call(lambda: model.predict(one)),
            "predict, one, deterministic": seconds_per_call(lambda: model.predict(one, deterministic=True)),
            "predict, 256": seconds_per_call(lambda: model.predict(many)),
            "save": seconds_per_call(lambda: model.save(f"{folder}/model")),
            "load": seconds_per_call(lambda: algorithm.load(file, device="cpu")),
            "import": seconds_per_call(lambda: subprocess.run(command, check=True)),
        }


def calls():
    print_header("Call", "BaselineREINFORCE, ms", "PPO, ms", "x PPO")
    ours, theirs = call_times(BaselineREINFORCE), call_times(PPO)
    for name in ours:
        print_row(name, f"{ours[name] * 1e3:.4g}", f"{theirs[name] * 1e3:.4g}", f"{theirs[name] / ours[name]:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the training rows whose case or first class contains this")
    parser.add_argument("--seconds", type=float, default=1.5, help="about how long to time each row")
    parser.add_argument("--device", default="cpu", help="for the training rows, ours and SB3's")
    parser.add_argument("--tianshou-python", help="the interpreter of an environment that has Tianshou 2")
    args = parser.parse_args()
    training(args)
    if not args.only:
        calls()


if __name__ == "__main__":
    main()
