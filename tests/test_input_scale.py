"""One scale for inputs, which a sentinel, a tail or round-off does not spoil."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import hard_cases as hard
from benchmarks.trials import cartpole, score_of
from sb3_reinforce import ActorCritic, BaselineREINFORCE
from sb3_reinforce.scaling.inputs import InputScale, Prior
from tests.helpers import Wander

seeds = st.integers(0, 2**31)


def measured(*batches, magnitude=1e-8, n_episodes=1000):
    width = batches[0].shape[1]
    prior = Prior(np.ones(width, bool), np.zeros(width), np.zeros(width), np.full(width, magnitude))
    scale = InputScale(*np.zeros((3, width)))
    for batch in batches:
        scale = scale.joined_by(batch, len(batch), n_episodes, prior, centred=True)
    return scale, scale.gains(2, True, prior)


@given(seeds, st.floats(-1e3, 1e3), st.floats(1e-6, 1e6))
def test_for_ordinary_data_it_is_the_mean_and_the_deviation(seed, shift, size):
    rows = np.float32(size * np.random.default_rng(seed).uniform(shift, shift + 1, (500, 2)))
    scale, _ = measured(rows[:200], rows[200:])
    np.testing.assert_allclose(scale.centre, rows.mean(axis=0, dtype=float))
    np.testing.assert_allclose([scale.spread, scale.usual_spread], [rows.std(axis=0, dtype=float)] * 2)


@given(seeds, st.floats(0.01, 0.9), st.sampled_from([-999, 1e9, 50]))
def test_a_sentinel_of_any_frequency_is_left_out_for_half_of_the_units(seed, share, sentinel):
    real = np.float32(np.random.default_rng(seed).uniform(2, 3, 1000))
    missing = np.arange(1000) < 1000 * share
    scale, (bold, cautious) = measured(np.where(missing, sentinel, real)[:, None])
    assert scale.centre == pytest.approx(real[~missing].mean()) and 1 / bold == pytest.approx(real[~missing].std(), rel=1e-4)
    assert 1 / cautious == pytest.approx(abs(sentinel - 2.5) * missing.mean() ** 0.5, rel=0.01)


def test_a_rare_flag_is_no_outlier_and_keeps_its_scale_while_it_is_absent():
    flag = np.arange(1000)[:, None] < 10
    assert measured(flag)[0].usual_spread == measured(flag, np.zeros((2000, 1)))[0].spread == pytest.approx(flag.std())


@pytest.mark.parametrize(
    ("centre", "jitter", "magnitude", "varies"),
    [(0, 1e-16, 1e-8, False), (0, 1e-7, 1, False), (1e7, 1, 1, False), (0, 1e-9, 1e-8, True), (3000, 0.1, 1, True)],
)
def test_round_off_is_no_variation(centre, jitter, magnitude, varies):
    rows = centre + jitter * (np.arange(100)[:, None] % 2)
    assert measured(rows, magnitude=magnitude)[1].any() == varies


@pytest.mark.parametrize(
    ("show", "bound", "played"),
    [
        (hard.with_gaps, np.inf, lambda x, rng: [x]),
        (hard.heavy_tailed, np.inf, None),
        (hard.with_round_off, 10, hard.with_a_nudge),
    ],
)
def test_a_messy_reading_is_learned(show, bound, played):
    model = BaselineREINFORCE("MlpPolicy", hard.Sign(show, bound), seed=0).learn(20_000)
    assert score_of(model, partial(hard.Sign, played or show, bound), 20) > 48


def test_a_sensor_with_gaps_does_not_blind_the_policy_to_the_others():
    rng = np.random.default_rng(0)

    def make_env():
        def with_sensor(seen):
            return np.float32([*seen, -999 if rng.random() < 0.7 else rng.normal()])

        return gym.wrappers.TransformObservation(cartpole(), with_sensor, spaces.Box(-np.inf, np.inf, (5,)))

    assert score_of(BaselineREINFORCE("MlpPolicy", make_env(), seed=0).learn(30_000), make_env, 20) > 300


@pytest.mark.parametrize("algorithm", [BaselineREINFORCE, ActorCritic])
def test_a_level_seen_in_one_long_episode_leaves_half_of_the_units_unsaturated(algorithm):
    class Level(Wander):
        def reset(self, **kwargs):
            observation, info = super().reset(**kwargs)
            self.level = self.np_random.uniform(1, 3)
            return np.float32(self.level + 0.002 * observation), info

        def step(self, action):
            observation, *rest = super().step(action)
            return np.float32(self.level + 0.002 * observation), *rest

    networks = algorithm("MlpPolicy", Level(end_chance=0, limit=600), seed=0).learn(2400).policy.mlp_extractor
    for layer in (networks.policy_net[0], networks.value_net[0]):  # scaled for the jitter, a weight would be in the hundreds
        assert layer.weight[1::2].abs().max() < 10
