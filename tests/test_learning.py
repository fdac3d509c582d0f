"""Short runs that must learn. The long ones, over many seeds, are in benchmarks/."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_reinforce import REINFORCE, ActorCritic, AverageRewardActorCritic, BaselineREINFORCE
from sb3_reinforce.analysis import EpisodeRecorder, exact_average_reward, exact_score
from tests.helpers import MONTE_CARLO, weights


class Quiz(gym.Env):
    """Pays ``scale`` at the very end if the action of the step ``graded`` named the cue."""

    observation_space = spaces.Box(-1, 1, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, length=1, scale=1.0, graded=0, hide=False):
        self.length, self.scale, self.graded, self.hide = length, scale, graded, hide

    def _observe(self):
        return np.array([0 if self.hide and self.t else 2 * self.cue - 1, self.t / self.length], dtype=np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.cue = 0, int(self.np_random.integers(2))
        return self._observe(), {}

    def step(self, action):
        if self.t == self.graded:
            self.right = action == self.cue
        self.t += 1
        done = self.t == self.length
        return self._observe(), self.scale * float(done and self.right), done, False, {}


def recent_score(model):
    assert np.isfinite(weights(model)).all()
    return np.mean([episode["r"] for episode in model.ep_info_buffer])


@pytest.mark.parametrize("algorithm", [*MONTE_CARLO, ActorCritic])
@pytest.mark.parametrize("length", [1, 4])
def test_one_step_episodes_and_rewards_only_at_the_end(algorithm, length):
    # No later state shows whether the answer was right, so an online learner needs traces to find out.
    settings, steps = (dict(actor_lambda=0.9), 8000) if algorithm is ActorCritic else ({}, 25_000)
    assert recent_score(algorithm("MlpPolicy", Quiz(length), seed=0, **settings).learn(steps)) > 0.9


@pytest.mark.parametrize("algorithm", [REINFORCE, BaselineREINFORCE])
@pytest.mark.parametrize("normalize", [True, "batch"])
def test_a_batch_of_a_single_step_still_learns(algorithm, normalize):
    assert recent_score(algorithm("MlpPolicy", Quiz(), n_episodes=1, normalize_advantage=normalize, seed=0).learn(500)) > 0.9


@pytest.mark.parametrize("algorithm", MONTE_CARLO)
@pytest.mark.parametrize("scale", [1e-5, 1e6])
def test_the_size_of_the_rewards_does_not_matter(algorithm, scale):
    assert recent_score(algorithm("MlpPolicy", Quiz(2, scale), seed=0).learn(20_000)) > 0.9 * scale


@pytest.mark.parametrize("algorithm", [REINFORCE, BaselineREINFORCE])
def test_rewards_that_never_vary_leave_the_weights_finite(algorithm):
    assert recent_score(algorithm("MlpPolicy", Quiz(3, 0.0), seed=0).learn(2000)) == 0


@pytest.mark.parametrize("algorithm", [REINFORCE, BaselineREINFORCE])
def test_the_one_liner_solves_cartpole(algorithm):
    recorder = EpisodeRecorder(stop_at=475)
    algorithm("MlpPolicy", "CartPole-v1", seed=0).learn(150_000, recorder)
    assert recorder.run.solved_at(475) is not None


def test_learn_needs_no_argument():
    assert 100_000 <= REINFORCE("LinearPolicy", gym.make_vec("CartPole-v1", 64)).learn().num_timesteps < 140_000


def test_a_task_that_needs_memory_is_solved_with_an_lstm_and_not_without():
    def score(policy, **policy_kwargs):
        env = make_vec_env(Quiz, 16, env_kwargs=dict(length=5, graded=4, hide=True))
        return recent_score(BaselineREINFORCE(policy, env, policy_kwargs=policy_kwargs, seed=0).learn(30_000))

    assert score("MlpLstmPolicy", lstm_hidden_size=16) > 0.95
    assert score("MlpPolicy") < 0.65


def test_reinforce_finds_the_corridors_best_stochastic_policy():
    start = dict(initial_weights=[[1.47], [-1.47]])
    assert (
        exact_score(BaselineREINFORCE("LinearPolicy", "ShortCorridor-v0", gamma=1.0, policy_kwargs=start, seed=0).learn())
        > -12
    )


@pytest.mark.parametrize("policy", ["LinearPolicy", "MlpPolicy"])
@pytest.mark.parametrize("lambdas", [0.0, 0.5])
def test_the_average_reward_estimate_reaches_the_exact_rate_and_that_the_best(policy, lambdas):
    env = gym.make("ShortCorridorContinuing-v0", observe_state=True)
    model = AverageRewardActorCritic(policy, env, actor_lambda=lambdas, critic_lambda=lambdas, seed=0).learn(12_000)
    rate = exact_average_reward(model)
    assert model.average_reward == pytest.approx(rate, rel=0.02)
    assert rate > 0.95 / 3  # the shortest way round takes three steps
    assert model.logger.name_to_value["train/average_reward"] == model.average_reward


def test_the_auto_rate_is_stable_when_long_episodes_are_summed():
    settings = dict(n_episodes=1, normalize_advantage=False, max_grad_norm=None, gamma=1.0, critic_learning_rate="auto")
    start = dict(initial_weights=[[1.47], [-1.47]], optimizer_class=th.optim.SGD)
    model = BaselineREINFORCE("LinearPolicy", "ShortCorridor-v0", 0.0, policy_kwargs=start, seed=0, **settings).learn(20_000)
    assert -500 < model.policy.value_net.weight.item() < 0


def test_rounding_errors_are_not_taken_for_advantages():
    model = BaselineREINFORCE("MlpPolicy", "MountainCar-v0", baseline="leave_one_out", n_episodes=7, seed=0)
    np.testing.assert_array_equal(weights(model.learn(1)), weights(model.learn(2000)))  # every episode pays -200


def test_a_critic_brought_from_elsewhere_is_kept():
    model, trained = (BaselineREINFORCE("MlpPolicy", "CartPole-v1", seed=seed) for seed in (0, 1))
    model.policy.load_state_dict(trained.learn(10_000).policy.state_dict())
    before, after = (one.policy.value_net.weight.detach() for one in (trained, model.learn(1)))
    assert (after - before).norm() < 0.3 * before.norm()


def test_a_natural_step_keeps_its_kl_when_the_batch_is_sampled():
    def pi():
        return model.policy.get_distribution(th.tensor([[-1, 0], [1, 0], [0, 0.5], [0, 0.5]])).distribution

    model = REINFORCE("LinearPolicy", Quiz(2, graded=1, hide=True), natural_gradient=True, n_steps=4100, seed=0)
    model.reward_hook = lambda episode: episode.actions * [0, 1]  # all the gradient lies at t = 1
    before = pi()
    model.learn(1)
    assert th.distributions.kl_divergence(before, pi()).mean().item() == pytest.approx(0.01, rel=0.2)
