"""What was learned stays learned, every update counts, and a run says what is wrong with it."""

import sys
import warnings
from copy import deepcopy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.monitor import Monitor

from benchmarks.tasks import Dial, Rescaled, Shock
from benchmarks.trials import lowest_after_cloning
from sb3_reinforce import REINFORCE, ActorCritic, BaselineREINFORCE
from sb3_reinforce.analysis import EpisodeRecorder
from tests.helpers import ALL, MONTE_CARLO, ONLINE, OverridingPolicy, Wander, quick, wander, weights, whole_state


@pytest.mark.parametrize("policy", ["MlpPolicy", OverridingPolicy])
def test_a_long_step_is_shortened_to_max_kl_and_keeps_its_direction(policy):
    def step(max_kl):
        model = quick(REINFORCE, policy, n_steps=64, learning_rate=0.0, max_kl=max_kl).learn(1)
        before, start, model.learning_rate = deepcopy(model.policy), weights(model), 0.03
        observations = th.tensor(model.learn(1).rollout_buffer.observations)
        pair = (one.get_distribution(observations).distribution for one in (before, model.policy))
        kl = th.distributions.kl_divergence(*pair).mean().item()
        assert model.logger.name_to_value["train/approx_kl"] == pytest.approx(kl, rel=1e-2)
        return weights(model) - start, kl

    (free, free_kl), (bounded, kl) = step(None), step(0.001)
    assert free_kl > 0.005 and 0.0002 < kl <= 0.001
    np.testing.assert_allclose(bounded / np.linalg.norm(bounded), free / np.linalg.norm(free), atol=1e-5)


@pytest.mark.parametrize(
    ("n_envs", "n_steps", "bound"), [(1, 4000, 0.002), (16, 300, 0.008), (400, 30, 0.032), (400, 1, 0.002), (64, 20, 0.005)]
)
def test_the_default_max_kl_grows_with_the_root_of_the_number_of_envs_as_far_as_the_batch_does(n_envs, n_steps, bound):
    model = REINFORCE("MlpPolicy", wander(n_envs, limit=1), learning_rate=0.1, n_steps=n_steps, seed=0).learn(1)
    assert 0.6 * bound < model.logger.name_to_value["train/approx_kl"] <= bound


@pytest.mark.parametrize("algorithm", [REINFORCE, BaselineREINFORCE])
def test_a_cloned_expert_stays_one(algorithm):
    assert lowest_after_cloning(steps=30_000)(partial(algorithm, "MlpPolicy", seed=100)) > 400


def test_a_policy_that_was_handed_over_still_improves():
    model = BaselineREINFORCE("MlpPolicy", "CartPole-v1", seed=0)
    model.policy.load_state_dict(REINFORCE("MlpPolicy", "CartPole-v1", seed=1).learn(1).policy.state_dict())
    model.learn(30_000, recorder := EpisodeRecorder(stop_at=300, window=5))
    assert recorder.run.solved_at(300, window=5) is not None


SHOCKS = {
    "one outlier": lambda reward, step: -1e5 if step == 1500 else reward,
    "large at first": lambda reward, step: 1000 * reward if step <= 2000 else reward,
    "small at first": lambda reward, step: reward / 1000 if step <= 2000 else reward,
}


@pytest.mark.parametrize("algorithm", [REINFORCE, BaselineREINFORCE])
@pytest.mark.parametrize("shock", SHOCKS)
def test_a_shock_to_the_rewards_does_not_stall_learning(algorithm, shock):
    recorder = EpisodeRecorder(stop_at=400, window=10)
    algorithm("MlpPolicy", Shock(Monitor(gym.make("CartPole-v1")), SHOCKS[shock]), seed=0).learn(70_000, recorder)
    assert recorder.run.solved_at(400, window=10) is not None


@pytest.mark.parametrize("algorithm", [REINFORCE, BaselineREINFORCE, ActorCritic])
def test_a_new_env_with_far_smaller_rewards_is_learned(algorithm):
    model = algorithm("MlpPolicy", Rescaled(Dial(), scale=-1, reward_scale=1e4), seed=0).learn(2000)
    model.set_env(Rescaled(Dial()))
    model.get_env().seed(0)  # as in SB3, set_env does not
    low, high = model.learn(12_000 if algorithm is ActorCritic else 25_000).predict([[-1], [1]], deterministic=True)[0]
    assert high - low > 8  # the best is 12


@pytest.mark.parametrize("algorithm", ALL)
def test_under_a_linear_schedule_a_call_of_one_batch_counts(algorithm):
    model = quick(algorithm, learning_rate=lambda progress: 1e-3 * progress).learn(40)
    before = model.policy.action_net.weight.clone()
    assert not th.equal(model.learn(1).policy.action_net.weight, before)
    assert model.logger.name_to_value["train/learning_rate"] == 1e-3


@pytest.mark.parametrize("algorithm", ONLINE)
@pytest.mark.parametrize("optimizer_class", [th.optim.Adam, th.optim.RMSprop])
def test_ctrl_c_at_any_line_of_an_online_update_leaves_all_of_it_or_none(algorithm, optimizer_class):
    def state(model):
        parameters, _, average_reward = whole_state(model)
        return parameters, average_reward, model._n_updates

    def interrupted_at(line):
        model, lines = deepcopy(start), iter(range(10**6))

        def trace(frame, event, _):
            if event == "line" and next(lines) == line:
                raise KeyboardInterrupt
            return trace

        def update(*args):
            sys.settrace(lambda frame, *_: trace if "sb3_reinforce" in frame.f_code.co_filename else None)
            try:
                type(model)._update(model, *args)
            finally:
                sys.settrace(None)

        model._update = update
        try:
            with th.enable_grad():  # an interrupt on the very line that leaves a no_grad() would skip its exit
                model.learn(1, reset_num_timesteps=False)
        except KeyboardInterrupt:
            return state(model)

    start = quick(algorithm, policy_kwargs=dict(net_arch=[2], optimizer_class=optimizer_class)).learn(20)
    outcomes = str(state(start)), str(state(deepcopy(start).learn(1, reset_num_timesteps=False)))
    seen = {str(interrupted_at(line)) for line in range(100, 420, 7)} - {"None"}
    assert outcomes[0] in seen and seen <= set(outcomes)


@pytest.mark.parametrize("algorithm", MONTE_CARLO)
def test_a_run_of_too_few_updates_says_so_once(algorithm):
    model = algorithm("LinearPolicy", Rescaled(Wander(end_chance=0, limit=1500)))
    with pytest.warns(UserWarning, match=r"updates.*about 3.*1,500 steps.*whole_episodes=False") as caught:
        model.learn(4000).learn(4000)
    assert [warning.filename for warning in caught] == [__file__]


def test_an_ordinary_run_and_a_trial_run_are_silent():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for steps in (1, 2000, 20_000):
            REINFORCE("LinearPolicy", "CartPole-v1", seed=0).learn(steps)


@pytest.mark.parametrize(
    ("n_envs", "settings", "asked", "expected"),
    [
        (1, {}, 37, 37),
        (1, {}, 450, 450),
        (4, {}, 37, 40),
        (4, dict(n_steps=9), 37, 40),
        (2, dict(n_episodes=5), 23, 24),
        (2, dict(baseline="leave_one_out", group_size=3, n_episodes=6), 13, 18),
        (1, dict(baseline="leave_one_out", n_episodes=4), 9, 12),
        (1, dict(baseline="greedy", n_episodes=4), 9, 9),
    ],
)
def test_total_episodes_are_all_learned_from(n_envs, settings, asked, expected):
    class Counting(BaselineREINFORCE):
        def update_policy(self, batch):
            batches.append(len(batch.episode_lengths))
            super().update_policy(batch)

    batches, progress = [], []
    model = Counting("LinearPolicy", wander(n_envs), lambda left: progress.append(left) or 0.01, seed=0, **settings)
    model.learn(total_episodes=asked, progress_bar=True)
    assert sum(batches) == expected
    np.testing.assert_allclose(progress[-len(batches) :], 1 - np.cumsum([0, *batches[:-1]]) / expected)
    model.learn(total_episodes=asked, reset_num_timesteps=False)
    assert sum(batches) == 2 * expected


def test_total_episodes_has_no_step_budget_unless_one_is_given():
    env = gym.make_vec("CartPole-v1", 500)
    assert REINFORCE("LinearPolicy", env, 0.0, seed=0).learn(total_episodes=2000).num_timesteps > 100_000
    assert quick(REINFORCE, env=wander(end_chance=0)).learn(40, total_episodes=1000).num_timesteps == 40
    assert quick(ActorCritic, env=wander(end_chance=0)).learn(total_episodes=7).num_timesteps == 35
    with pytest.raises(ValueError, match="total_episodes"):
        quick(REINFORCE).learn(total_episodes=0)


def test_a_progress_bar_does_not_initialise_the_callback_again():
    recorder, calls = EpisodeRecorder(), []
    recorder._init_callback = lambda: calls.append(1)
    quick(REINFORCE).learn(10, recorder, progress_bar=True)
    assert calls == [1] and len(recorder.run.scores)
