"""``normalize_advantage="local"`` reweights states, and never looks at what an action led to."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sb3_reinforce import REINFORCE, AllActionsPolicyGradient, BaselineREINFORCE
from sb3_reinforce.estimators.batch import Batch
from sb3_reinforce.estimators.normalization import LocalNormalizer
from sb3_reinforce.estimators.statistics import Statistics
from sb3_reinforce.ranks import Ranks
from sb3_reinforce.scaling.returns import ReturnScale
from tests.helpers import THREE_CHOICES, TWO_FORCES, quick, wander

episode_lengths = st.lists(st.integers(1, 8), min_size=1, max_size=4).map(np.array)
seeds = st.integers(0, 2**31)
USUAL_SQUARE = 4.0


def divisors(rewards, values, lengths, gamma=0.9, gae_lambda=0.8):
    batch = Batch(None, np.arange(len(rewards)), rewards, lengths, None, None, {}, 1, 1, None, None)
    batch.values = values
    normalizer = LocalNormalizer(
        Statistics(returns=ReturnScale().joined_by(USUAL_SQUARE)), Ranks(), gamma, gae_lambda, floor=0.15
    )
    return 1 / normalizer(np.ones(len(rewards)), batch)


@given(episode_lengths, st.floats(0, 1), st.floats(0, 1), seeds)
def test_the_divisor_is_the_documented_running_size(lengths, gamma, gae_lambda, seed):
    (rewards, values), expected = np.random.default_rng(seed).normal(size=(2, lengths.sum())), []
    for r, v in zip(*(np.split(part, lengths.cumsum()[:-1]) for part in (rewards, values)), strict=True):
        trace, square = 0.0, USUAL_SQUARE
        for t in range(len(r)):
            expected.append((square + 0.15 * USUAL_SQUARE) ** 0.5)
            square += (trace**2 - square) / 30
            if t + 1 < len(r):
                trace = gamma * gae_lambda * trace + r[t] + gamma * v[t + 1] - v[t]
    np.testing.assert_allclose(divisors(rewards, values, lengths, gamma, gae_lambda), expected)


@given(episode_lengths, seeds)
def test_no_action_affects_its_own_divisor(lengths, seed):
    rng = np.random.default_rng(seed)
    rewards, values = rng.normal(size=(2, lengths.sum()))
    row, rows = rng.integers(len(rewards)), np.arange(len(rewards))
    episodes = np.arange(len(lengths)).repeat(lengths)
    later_or_elsewhere = (rows > row) | (episodes != episodes[row])
    changed = divisors(rewards + 50 * (later_or_elsewhere | (rows == row)), values - 30 * later_or_elsewhere, lengths)
    assert changed[row] == divisors(rewards, values, lengths)[row]


@pytest.mark.parametrize(("actions", "floor"), [(THREE_CHOICES, 0.03), (TWO_FORCES, 0.15)])
def test_the_floor_follows_the_action_space(actions, floor):
    assert quick(BaselineREINFORCE, env=wander(action_space=actions), natural_gradient=True)._normalizer().floor == floor


def test_it_is_the_default_only_for_natural_steps_on_lambda_returns():
    def default(**settings):
        return BaselineREINFORCE("LinearPolicy", wander(), **settings).normalize_advantage

    assert default(natural_gradient=True) == "local"
    assert default(natural_gradient=True, gae_lambda=1.0) is default(gae_lambda=0.9) is default() is True
    assert default(natural_gradient=True, normalize_advantage=True) is True


def test_the_advantages_are_the_same_in_any_unit_of_reward():
    def seen(unit):
        class Recording(BaselineREINFORCE):
            def policy_loss(self, data):
                advantages.extend(data.advantages.tolist())
                return super().policy_loss(data)

        advantages, hook = [], lambda episode: unit * episode.rewards
        env = wander(end_chance=0, limit=60)
        quick(Recording, env=env, learning_rate=0.0, normalize_advantage="local", reward_hook=hook).learn(240)
        return advantages

    np.testing.assert_allclose(seen(2.0**20), seen(2.0**-20), atol=1e-3)


def test_a_reward_after_a_long_time_of_almost_none_is_learned_from():
    batch = Batch(None, np.arange(2), np.zeros(2), np.array([2]), None, None, {}, 1, 1, None, None)
    batch.returns, normalizer = np.zeros(2), LocalNormalizer(Statistics(), Ranks(), 0.9, 0.8, floor=0.03)
    for size in [1.0] * 10 + [1e-30] * 500:
        normalizer.update(np.full(2, size), batch)
    assert 1 < normalizer(np.ones(2), batch).max() < 1e5


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (REINFORCE, {}),
        (AllActionsPolicyGradient, {}),
        (BaselineREINFORCE, dict(baseline=0.0)),
        (BaselineREINFORCE, dict(stepwise=True)),
    ],
)
def test_it_needs_a_critic_of_states(algorithm, settings):
    with pytest.raises(ValueError, match="normalize_advantage"):
        quick(algorithm, normalize_advantage="local", **settings)
