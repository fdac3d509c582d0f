"""The trials of the gauntlet. Each takes ``make_model(env)``, which gives a seeded model, and returns one figure."""

import io
import warnings

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from benchmarks.hard_cases import Gamble, Sign, Upkeep, with_bursts
from benchmarks.tasks import Rescaled
from examples import batched
from sb3_reinforce.analysis import EpisodeRecorder, moving_average

EVALUATION_SEED = 10**6
SHIFT, SCALE = 5000, 1000


def cartpole():
    return Monitor(gym.make("CartPole-v1"))


def raw_cartpole():
    return Rescaled(cartpole(), SHIFT, SCALE)


def score_of(model, make_env, n_episodes=100):
    """The deterministic policy's mean."""
    return evaluate_policy(model, make_vec_env(make_env, 20, EVALUATION_SEED), n_episodes)[0]


def final_score(make_env, steps, make_test_env=None, less=0):
    return lambda make_model: score_of(make_model(make_env()).learn(steps), make_test_env or make_env) - less


def steps_to(score, make_env):
    def trial(make_model):
        make_model(make_env()).learn(200_000, recorder := EpisodeRecorder(stop_at=score))
        return np.inf if (end := recorder.run.solved_at(score)) is None else recorder.run.steps[end]

    return trial


def lowest_with_bursts(make_model):
    model, scores = make_model(Sign()).learn(30_000), []
    model.save(file := io.BytesIO())
    model = type(model).load(file, Sign(with_bursts))
    for _ in range(5):
        scores.append(score_of(model.learn(4000, reset_num_timesteps=False), lambda: Sign(with_bursts), 40))
    return min(scores)


def nudge_a_bias(policy):
    policy.mlp_extractor.policy_net[0].bias.data[0] += 1e-7


def draw_every_layer(policy):
    for layer in policy.modules():
        if isinstance(layer, th.nn.Linear):
            th.nn.init.xavier_uniform_(layer.weight)
            th.nn.init.constant_(layer.bias, 0.01)


def after_initialising(initialise):
    def trial(make_model):
        initialise((model := make_model(raw_cartpole())).policy)
        return score_of(model.learn(50_000), raw_cartpole, 20)

    return trial


def upkeep(speed):
    """The reward per step in a long episode; after a message about the odometer, with the argument that it names."""

    def trial(make_model):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model = make_model(Upkeep(speed), gamma=0.9).learn(40_000)
        if speed and sum("observation[1]" in str(one.message) for one in caught) == 1:
            model = make_model(Upkeep(speed), gamma=0.9, bootstrap_truncated=True).learn(40_000)
        return score_of(model, lambda: Upkeep(speed, limit=200), 20) / 200

    return trial


def gamble(sign):
    """The probability of the better action."""

    def trial(make_model):
        policy = make_model(Gamble(sign)).learn(400_000).policy
        return policy.get_distribution(th.zeros(1)).distribution.probs[0, int(sign < 0)].item()

    return trial


def carts(make_model, steps=5_000_000, limit=500):
    model = make_model(batched.Carts(limit=limit)).learn(steps)
    return batched.score(lambda observations: model.predict(observations, deterministic=True)[0])


def lowest_after_solving(make_model):
    make_model(cartpole()).learn(1_000_000, recorder := EpisodeRecorder())
    return -np.inf if (end := recorder.run.solved_at(475)) is None else moving_average(recorder.run.scores, 100)[end:].min()


def after_200_episodes(make_model):
    return score_of(make_model(cartpole()).learn(total_episodes=200), cartpole, 40)


def clone_expert(model, shift=0.0, scale=1.0):
    """Fit the policy to a rule that balances the pole, and then express it in observations of ``shift + scale * x``."""

    def expert(observations):
        return (observations @ np.float32([0.1, 0.3, 3, 1]) > 0).astype(np.int64)

    env = make_vec_env(cartpole, 50, model.seed)
    seen = [env.reset()]
    for step in range(100):  # with some wrong moves, so that the clone sees how to recover
        seen.append(env.step(expert(seen[-1]) ^ (step % 7 == 0))[0])
    observations, optimizer = np.concatenate(seen), th.optim.Adam(model.policy.parameters(), 3e-3)
    for rows in np.random.default_rng(model.seed).integers(len(observations), size=(300, 256)):
        optimizer.zero_grad()
        distribution = model.policy.get_distribution(th.tensor(observations[rows]))
        (-distribution.log_prob(th.tensor(expert(observations[rows]))).mean()).backward()
        optimizer.step()
    first = model.policy.mlp_extractor.policy_net[0]
    first.weight.data /= scale
    first.bias.data -= shift * first.weight.data.sum(dim=1)


def lowest_after_cloning(shift=0.0, scale=1.0, steps=100_000):
    def trial(make_model):
        clone_expert(model := make_model(Rescaled(cartpole(), shift, scale)), shift, scale)
        model.learn(steps, recorder := EpisodeRecorder())
        return moving_average(recorder.run.scores, 5)[4:].min()

    return trial
