"""One scale for returns: an offset, a rare large reward and generous bounds leave learning right."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.hard_cases import Aim, Shop, Sign
from benchmarks.tasks import Dial
from benchmarks.trials import score_of
from sb3_reinforce import REINFORCE, ActorCritic, BaselineREINFORCE
from sb3_reinforce.estimators.overflow import Overflow
from sb3_reinforce.scaling.returns import ReturnScale
from tests.helpers import TWO_FORCES, SubclassedPolicy, quick, wander, weights


@pytest.mark.parametrize(
    ("algorithm", "task", "options"),
    [
        (REINFORCE, Sign, {}),
        (ActorCritic, Sign, {}),
        (BaselineREINFORCE, Sign, {}),
        (BaselineREINFORCE, Sign, dict(gamma=1.0)),
        (BaselineREINFORCE, Dial, {}),
        (BaselineREINFORCE, Dial, dict(gae_lambda=0.9)),
    ],
)
@pytest.mark.parametrize("offset", [100, -30])
def test_where_no_episode_ends_early_a_constant_in_the_rewards_changes_nothing(algorithm, task, options, offset):
    def learned(offset):
        env = gym.wrappers.TransformReward(task(), lambda reward: reward + offset)
        policy = algorithm("MlpPolicy", env, seed=0, **options).learn(400 if algorithm is ActorCritic else 2000).policy
        return policy.action_net.weight.detach().numpy()

    assert np.linalg.norm(learned(offset) - learned(0)) < 0.1 * np.linalg.norm(learned(0))


def test_a_constant_reward_still_counts_where_an_episode_can_end_early():
    batch = BaselineREINFORCE("MlpPolicy", "CartPole-v1", gamma=1.0, seed=0).learn(2000).rollout_buffer.get()
    np.testing.assert_array_equal(batch.returns[batch.first_steps], batch.episode_lengths)


def test_the_scale_is_the_root_mean_square_but_one_batch_counts_as_at_most_four_times_it():
    scale = ReturnScale().joined_by(0.0).joined_by(1.0).joined_by(7.0)
    assert scale.unit == pytest.approx(2, rel=1e-3)
    assert scale.joined_by(1e12).unit == pytest.approx(((1 + 7 + 16 * (0.7 + 7) / 1.7) / 3) ** 0.5, rel=2e-3)


def test_it_follows_the_rewards_down_to_a_new_low_by_at_most_four_times_an_update():
    scale, factors = ReturnScale(reward_size=300.0).joined_by(1e4), []
    for size in (200, 1, 1, 1, 1, 300, 1):
        scale, factor = scale.following(size, pace=1)
        factors.append(factor)
    np.testing.assert_allclose(factors, [1, 1 / 4, 1 / 4, 1 / 4, 64 / 100, 1, 1])
    assert scale.unit == pytest.approx(1)


@given(st.integers(0, 2**31), st.floats(1, 15))
def test_a_large_gradient_is_spread_over_later_updates_and_none_of_it_is_lost(seed, size):
    rng = np.random.default_rng(seed)
    gradients = rng.normal(size=(40, 3))
    gradients /= np.linalg.norm(gradients, axis=1, keepdims=True)
    gradients[10] *= size
    overflow, followed = Overflow(), []
    for gradient in gradients:
        overflow, now = overflow.spread(gradient, np.linalg.norm, decay=0.5)
        followed.append(now)
    np.testing.assert_allclose(np.sum(followed, axis=0), gradients.sum(axis=0), atol=1e-9)
    assert np.linalg.norm(followed, axis=1).max() < 2 * 2**0.5 + 0.01  # one outlier raises the usual norm by the root of 2


@pytest.mark.parametrize("sign", [1, -1])
def test_a_rare_large_reward_outweighs_many_small_ones(sign):
    def gamble(episode):  # action 1 pays -2 sign on average
        return episode.actions * sign * np.where(rng.random(len(episode.actions)) < 0.01, -300, 1)

    rng, env = np.random.default_rng(0), Sign(lambda x, rng: [0.0])
    model = BaselineREINFORCE("MlpPolicy", env, n_steps=50, gamma=0.0, reward_hook=gamble, seed=0).learn(20_000)
    assert model.policy.get_distribution(th.zeros(1, 1)).distribution.probs[0, int(sign < 0)] > 0.8


def test_a_target_within_generous_bounds_is_hit():
    assert score_of(BaselineREINFORCE("MlpPolicy", Aim(1000), seed=0).learn(40_000), Aim) > 0.9


@pytest.mark.parametrize("policy", ["MlpPolicy", SubclassedPolicy])
@pytest.mark.parametrize("algorithm", [BaselineREINFORCE, ActorCritic])
def test_a_mean_far_beyond_a_bound_comes_back(algorithm, policy):
    model = algorithm(policy, Shop(), seed=0).learn(1)
    model.policy.action_net.bias.data -= 1200  # six sigmas below 0
    model.learn(400 if algorithm is ActorCritic else 10_000)
    assert model.policy.get_distribution(th.zeros(1, 1)).distribution.mean.item() > -870  # from -950


def test_the_pull_is_the_gradient_of_the_squared_excess_and_is_in_no_estimate():
    sgd = dict(auto_scale=True, max_grad_norm=None, policy_kwargs=dict(optimizer_class=th.optim.SGD, net_arch=[]))
    pays_nothing = dict(reward_hook=lambda episode: 0 * episode.rewards)
    model = quick(REINFORCE, env=wander(action_space=TWO_FORCES, limit=1), learning_rate=0.1, **sgd, **pays_nothing).learn(1)
    layer = model.policy.action_net
    layer.weight.data.zero_()
    layer.bias.data[:] = th.tensor([1.2, -2.5])
    assert not any(part.any() for part in model.estimate_gradient().values())
    mean = model.learn(1).policy.get_distribution(th.tensor(model.rollout_buffer.observations)).distribution.mean.mean(0)
    assert mean.tolist() == pytest.approx([1.2, -2.5 + 0.1 * 0.2 * (2.5 - 1 - 0.5 * 0.6) / 0.6**2], abs=0.01)


def test_without_max_grad_norm_nothing_is_clipped_online():
    def move(reward, **options):
        env = gym.wrappers.TransformReward(Sign(), lambda paid: paid if model.num_timesteps < 128 else reward)
        sgd = dict(auto_scale=True, policy_kwargs=dict(optimizer_class=th.optim.SGD))
        model = ActorCritic("MlpPolicy", env, 1e-9, critic_learning_rate=0.0, seed=0, **sgd, **options)
        return np.linalg.norm(weights(model.learn(128)) - weights(model.learn(1, reset_num_timesteps=False)))

    assert move(1e8, max_grad_norm=None) == pytest.approx(100 * move(1e6, max_grad_norm=None), rel=0.01)
    assert move(1e8) == pytest.approx(move(1e6), rel=0.01)


def test_sparse_rewards_do_not_wear_the_scale_down():
    rng = np.random.default_rng(0)
    env = gym.wrappers.TransformReward(Sign(), lambda _: 1.0 if rng.random() < 0.02 else -1e-3)
    model = BaselineREINFORCE("MlpPolicy", env, n_steps=50, gamma=0.0, seed=0).learn(10_000)
    assert model.running_statistics.returns.unit == pytest.approx(0.02**0.5, rel=0.5)


def test_narrowing_follows_the_learning_rate_and_survives_batches_of_one_step():
    model = REINFORCE("MlpPolicy", Aim(1000), 1e-9, seed=0).learn(2000)
    assert model.policy.log_std.exp().item() == pytest.approx(600, rel=1e-4)
    model = REINFORCE("MlpPolicy", wander(action_space=TWO_FORCES, limit=1), n_episodes=1, seed=0).learn(200)
    assert np.isfinite(weights(model)).all()
