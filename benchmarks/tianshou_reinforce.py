"""Prints the steps per second of Tianshou's REINFORCE. speed.py runs it in an environment of its own.

Arguments: env id, number of envs, hidden width, seconds.
"""

import sys
import time

import gymnasium as gym
import torch as th
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy, ProbabilisticActorPolicy, Reinforce
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.utils.net.common import Net
from tianshou.utils.net.continuous import ContinuousActorProbabilistic
from tianshou.utils.torch_utils import policy_within_training_step


def make_policy(env, width):
    layers = dict(state_shape=env.observation_space.shape, hidden_sizes=[width] * 2, activation=th.nn.Tanh)
    if isinstance(env.action_space, gym.spaces.Discrete):
        return DiscreteActorPolicy(actor=Net(action_shape=env.action_space.n, **layers), action_space=env.action_space)
    actor = ContinuousActorProbabilistic(preprocess_net=Net(**layers), action_shape=env.action_space.shape)
    return ProbabilisticActorPolicy(
        actor=actor,
        dist_fn=lambda output: th.distributions.Independent(th.distributions.Normal(*output), 1),
        action_space=env.action_space,
    )


def main(env_id, n_envs, width, seconds):
    policy = make_policy(gym.make(env_id), width)
    algorithm = Reinforce(policy=policy, optim=AdamOptimizerFactory(lr=1e-3))
    steps = max(512, 32 * n_envs)
    collector = Collector(algorithm, DummyVectorEnv([lambda: gym.make(env_id)] * n_envs), VectorReplayBuffer(steps, n_envs))
    collector.reset()
    times = []
    while len(times) < 2 or times[-1] - times[0] < seconds:
        with policy_within_training_step(policy):
            collector.collect(n_step=steps)
            algorithm.update(buffer=collector.buffer, batch_size=None, repeat=1)
        collector.reset_buffer(keep_statistics=True)
        times.append(time.perf_counter())
    print(steps * (len(times) - 1) / (times[-1] - times[0]))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]))
