import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env as gymnasium_check
from stable_baselines3.common.env_checker import check_env as sb3_check

import sb3_reinforce  # noqa: F401


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("env_id", ["ShortCorridor-v0", "ShortCorridorContinuing-v0"])
@pytest.mark.parametrize("observe_state", [False, True])
def test_both_checkers_pass(env_id, observe_state):
    env = gym.make(env_id, observe_state=observe_state, render_mode="rgb_array")
    gymnasium_check(env.unwrapped)
    sb3_check(env, skip_render_check=False)


def walk(env_id, actions):
    env = gym.make(env_id, observe_state=True)
    env.reset()
    return [env.step(action)[:3] for action in actions]


def test_the_second_state_swaps_the_actions():
    states, rewards, ends = zip(*walk("ShortCorridor-v0", [0, 1, 1, 1, 0, 0, 0, 1]), strict=True)
    assert states[:-1] == (0, 1, 0, 1, 2, 1, 2)
    assert rewards == (-1,) * 8 and ends == (False,) * 7 + (True,)


def test_the_continuing_corridor_pays_on_arrival_and_starts_again():
    assert walk("ShortCorridorContinuing-v0", [1, 0, 1, 1]) == [(1, 0, False), (2, 0, False), (0, 1, False), (1, 0, False)]


@pytest.mark.parametrize("action", [0, 1])
def test_a_deterministic_policy_meets_the_time_limit(action):
    env = gym.make("ShortCorridor-v0")
    env.reset()
    assert [env.step(action)[2:4] for _ in range(1000)] == [(False, False)] * 999 + [(False, True)]


def test_rendering_shows_the_walker():
    text, picture = (gym.make("ShortCorridor-v0", render_mode=mode) for mode in ("ansi", "rgb_array"))
    for env in (text, picture):
        env.reset()
        env.step(1)
    assert text.render() == "[S][@][ ][G]\n"
    red, _, blue = picture.render()[32, 32::64].T.astype(int)
    assert (blue - red > 100).tolist() == [False, True, False, False]


@pytest.mark.parametrize("action", [2, -1, 0.5])
def test_a_bad_action_is_refused(action):
    single, vector = gym.make("ShortCorridor-v0").unwrapped, gym.make_vec("ShortCorridor-v0", 2)
    for env, actions in ((single, action), (vector, [0, action])):
        with pytest.raises(ValueError, match=r"0 \(left\) or 1"):
            env.step(actions)


@pytest.mark.parametrize("observe_state", [False, True])
def test_the_vector_corridor_is_many_single_ones(observe_state):
    native, synchronous = (
        gym.make_vec("ShortCorridor-v0", 5, mode, observe_state=observe_state, max_episode_steps=9)
        for mode in ("vector_entry_point", "sync")
    )
    np.testing.assert_equal(native.reset(), synchronous.reset())
    for actions in np.random.default_rng(0).integers(2, size=(200, 5)):
        np.testing.assert_equal(native.step(actions), synchronous.step(actions))
