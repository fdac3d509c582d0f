"""``gae_lambda`` has SB3's meaning, and the natural gradient's defaults hold together."""

import numpy as np
import pytest
import torch as th
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback

from sb3_reinforce import BaselineREINFORCE
from sb3_reinforce.estimators.returns import lambda_returns
from tests.helpers import THREE_CHOICES, TWO_FORCES, VECTOR, MaskedWander, Tape, episodes_of, randomise, textbook, wander


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.floats(0, 1), st.floats(0, 1), st.integers(0, 2**31))
def test_a_lambda_return_is_the_weighted_mean_of_the_n_step_returns(lengths, gamma, decay, seed):
    rng, expected, start = np.random.default_rng(seed), [], 0
    rewards, values, tails = rng.normal(size=sum(lengths)), rng.normal(size=sum(lengths)), rng.normal(size=len(lengths))
    for length, tail in zip(lengths, tails, strict=True):
        r, v = rewards[start : start + length], [*values[start : start + length], tail]
        for t in range(length):
            n_step = [sum(gamma**k * r[t + k] for k in range(n)) + gamma**n * v[t + n] for n in range(1, length - t + 1)]
            mixed = sum((1 - decay) * decay**n * g for n, g in enumerate(n_step[:-1]))
            expected.append(mixed + decay ** (len(n_step) - 1) * n_step[-1])
        start += length
    np.testing.assert_allclose(lambda_returns(rewards, values, np.array(lengths), gamma, decay, tails), expected, atol=1e-9)


@pytest.mark.parametrize("policy", ["MlpPolicy", "MaskableMlpPolicy", "MlpLstmPolicy"])
@pytest.mark.parametrize("gae_lambda", [0.0, 0.8, 1.0])
def test_advantages_and_returns_are_those_of_sb3s_buffer(policy, gae_lambda):
    settings = dict(critic_learning_rate=0.0, gamma=0.9, gae_lambda=gae_lambda, n_episodes=12)
    env = wander() if policy == "MlpPolicy" else wander(env_class=MaskedWander)
    model, tape = textbook(BaselineREINFORCE, policy, env, 0.0, **settings), Tape()
    randomise(model.policy, 0.1)
    batch = model.learn(1, tape).rollout_buffer.get()
    buffer = RolloutBuffer(len(batch), VECTOR, THREE_CHOICES, "cpu", gae_lambda, 0.9)
    for episode in episodes_of(tape.rollouts[0], 0):
        seen = th.tensor(np.array([*(step.observation for step in episode), episode[-1].successor]))
        memory = ((th.zeros(1, 1, 256),) * 2, th.zeros(len(seen))) if "Lstm" in policy else ()
        values = model.policy.predict_values(seen, *memory).detach()
        for t, step in enumerate(episode):
            reward = step.reward + 0.9 * values[-1].item() * step.truncated  # as SB3's collection loop does
            buffer.add(step.observation, np.array([step.action]), reward, t == 0, values[t], th.zeros(1))
    buffer.compute_returns_and_advantage(th.zeros(1), np.ones(1))
    assert 0 < len(batch.final_observations) < 12
    np.testing.assert_allclose(model.compute_advantages(batch), buffer.advantages[:, 0], atol=1e-5)
    np.testing.assert_allclose(batch.returns, buffer.returns[:, 0], atol=1e-5)


@pytest.mark.parametrize("settings", [dict(baseline="leave_one_out"), dict(stepwise=True), dict(reward_to_go=False)])
def test_lambda_returns_need_a_critic(settings):
    with pytest.raises(ValueError, match="Delete gae_lambda"):
        BaselineREINFORCE("LinearPolicy", wander(), gae_lambda=0.9, **settings)


def test_monte_carlo_returns_stay_the_default_except_for_a_natural_step_with_a_critic():
    def default(**settings):
        return BaselineREINFORCE("LinearPolicy", wander(), **settings).gae_lambda

    assert default() == default(natural_gradient=True, baseline="leave_one_out") == 1 > default(natural_gradient=True)


class Divergences(BaseCallback):
    """The KL of each update, from torch's distributions."""

    def __init__(self):
        super().__init__()
        self.kls, self.before = [], None

    def _pi(self):
        with th.no_grad():
            return self.model.policy.get_distribution(self.observations).distribution

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        self.observations = th.tensor(self.model.rollout_buffer.observations)
        self.before = self._pi()

    def _on_rollout_start(self):
        if self.before is not None:
            self.kls.append(th.distributions.kl_divergence(self.before, self._pi()).sum().item() / len(self.observations))
            self.before = None

    _on_training_end = _on_rollout_start


@pytest.mark.parametrize(("actions", "first"), [(TWO_FORCES, 0.04), (THREE_CHOICES, 0.015)])
def test_the_default_natural_step_shortens_with_the_updates_of_all_calls_of_learn(actions, first, monkeypatch):
    monkeypatch.setattr("sb3_reinforce.algorithms.settings.KL_HALVING_UPDATES", 4)
    env = wander(action_space=actions, end_chance=0)  # every batch has exactly 200 steps
    model, seen = BaselineREINFORCE("MlpPolicy", env, natural_gradient=True, n_steps=200, seed=0), Divergences()
    rng = np.random.default_rng(0)
    model.reward_hook = lambda episode: rng.normal(size=5)  # so that the policy never becomes certain
    for _ in range(4):
        model.learn(1000, seen)
    shares = seen.kls / (first / (1 + np.arange(20) / 4))  # a gradient below the usual length takes a shorter step
    assert shares.max() < 1.5 and np.quantile(shares[10:], 0.75) > 0.6


@pytest.mark.parametrize(("n_steps", "critic_steps"), [(500, 3), (5200, 28), (20_000, 64)])
def test_a_large_batch_gives_the_critic_a_step_for_every_192_rows_up_to_64(n_steps, critic_steps):
    model = BaselineREINFORCE("MlpPolicy", wander(end_chance=0, limit=100), n_steps=n_steps, seed=0).learn(1)
    assert model.critic_optimizer.state_dict()["state"].popitem()[1]["step"] == critic_steps


@pytest.mark.parametrize("whole_episodes", [False, True])
@pytest.mark.parametrize("count", [1, 3, 50])
def test_minibatches_cover_the_batch(whole_episodes, count):
    batch = BaselineREINFORCE("LinearPolicy", wander(), n_episodes=6, seed=0).learn(1).rollout_buffer.get()
    parts = batch.minibatches(count, np.random.default_rng(0), whole_episodes)
    assert len(parts) == count and set(np.concatenate(parts)) == set(range(len(batch)))
    assert count > 6 or sum(map(len, parts)) == len(batch)
    assert not whole_episodes or all(batch.episode_starts[part[0]] and batch.episode_ends[part[-1]] for part in parts)
